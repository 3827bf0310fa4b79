"""Tensors made from addresses."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on


def table(tensors):
    return torch.tensor([each.data_ptr() for each in tensors], device=tensors[0].device)


@tlt.jit
def multiply_each(lefts, rights, results):
    lefts: T.Tensor((2,), T.ptr)
    rights: T.Tensor((2,), T.ptr)
    results: T.Tensor((2,), T.ptr)
    with T.Kernel(2) as group:
        a = T.make_tensor(lefts[group], (40, 72), T.float16)
        b = T.make_tensor(rights[group], (72, 64), T.float16)
        c = T.make_tensor(results[group], (40, 64), T.float32)
        a_tile, b_tile = T.alloc_shared((64, 32), T.float16), T.alloc_shared((32, 64), T.float16)
        total = T.alloc_fragment((64, 64), T.float32)
        T.clear(total)
        for k in T.Pipelined(3, num_stages=2):
            T.copy(a[0, k * 32], a_tile)
            T.copy(b[k * 32, 0], b_tile)
            T.gemm(a_tile, b_tile, total)
        T.copy(total, c[0, 0])


@on("cpu", "sm_90a", "gfx942", "gpu")
def test_tiles_stop_at_the_edges_of_tensors_from_a_table(place):
    lefts, rights = (
        [torch.randint(-3, 4, shape, device=place.device).half() for _ in range(2)]
        for shape in ((40, 72), (72, 64))
    )
    results = torch.full((2, 64, 64), 0.5, device=place.device)
    multiply_each(table(lefts), table(rights), table(results))
    assert torch.equal(results[:, :40], torch.stack(lefts).float() @ torch.stack(rights).float())
    assert results[:, 40:].eq(0.5).all()


@T.prim_func
def sum_rows(source: T.ptr, target: T.ptr, rows: T.int32, columns: T.int32):
    x = T.make_tensor(source, (rows, columns), T.int32, strides=(1, rows))
    y = T.make_tensor(target, (rows,), T.int32)
    with T.Kernel(1):
        for i in T.Parallel(32):
            for j in T.serial(columns + 1):
                y[i] += x[i, j]


@on("cpu", "sm_90a", "gpu")
def test_a_pointer_takes_a_tensor_and_sizes_may_be_scalars(place):
    x = torch.arange(1 + 7 * 5, dtype=torch.int32, device=place.device)[1:].view(7, 5)
    y = torch.ones(8, dtype=torch.int32, device=place.device)
    tlt.compile(sum_rows)(x, y[1:], 5, 7)
    assert y.tolist() == [1, *(x.sum(0) + 1).tolist(), 1, 1]


@tlt.jit
def reverse_bits_of(addresses, lengths):
    """Writes under one type, and reads another thread's element back under another."""
    addresses: T.Tensor((2,), T.ptr)
    lengths: T.Tensor((2,), T.int32)
    bits = T.empty((2, 128), T.int32)
    with T.Kernel(2) as block:
        values = T.make_tensor(addresses[block], (lengths[block],), T.float32)
        words = T.make_tensor(addresses[block], (128,), T.int32)
        for i in T.Parallel(128):
            values[i] = i
        for i in T.Parallel(128):
            bits[block, i] = words[127 - i]
    return bits


@on("cpu", "gfx942", "gpu")
def test_sizes_may_be_loaded_and_two_tensors_may_share_an_address(place):
    x = torch.full((2, 128), -1.0, device=place.device)
    lengths = torch.tensor([128, 3], dtype=torch.int32, device=place.device)
    bits = reverse_bits_of(table(x), lengths)
    assert x.tolist() == [[*range(128)], [0, 1, 2, *[-1] * 125]]
    assert torch.equal(bits, x.view(torch.int32).flip(1))


def test_a_compiled_function_keeps_a_launch_that_seems_to_write_nothing():
    kernel = tlt.compile(sum_rows)

    @torch.compile(backend="aot_eager")
    def function(x):
        y = torch.zeros(5, dtype=torch.int32)
        kernel(x * 2, y, 5, 7)
        return y + 1

    assert function(torch.ones(7, 5, dtype=torch.int32)).tolist() == [15] * 5


def test_bad_addresses_and_sizes_are_refused():
    x, lengths = torch.zeros(2, 129), torch.zeros(2, dtype=torch.int32)
    with pytest.raises(RuntimeError, match=r"py:\d+: T.make_tensor needs an address aligned to 16"):
        reverse_bits_of(table(x), lengths)
    with pytest.raises(AssertionError, match="aligned to 4 bytes"):
        tlt.compile(sum_rows)(x.data_ptr() + 1, x, 1, 1)
    with pytest.raises(RuntimeError, match="got the size -1"):
        tlt.compile(sum_rows)(x, x, -1, 1)
    with pytest.raises(ValueError, match="no address can be made up"):
        tlt.compile(sum_rows).get_profiler().do_bench()
