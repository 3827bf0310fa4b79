"""Ways in which users' kernels cut up their tiles, and tiles that are too large for a target."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on


@tlt.jit
def sums_of_groups(a, b, group):
    """The operands have a main part and a tail, and the product's columns come in groups."""
    n = T.const("n")
    a: T.Tensor((64, 80), T.float16)
    b: T.Tensor((n, 80), T.float16)
    out, squares = T.empty((64, n // group), T.float32), T.empty((64, n), T.float32)
    with T.Kernel(1):
        left, right = T.alloc_shared((64, 80), T.float16), T.alloc_shared((n, 80), T.float16)
        product = T.alloc_fragment((64, n), T.float32)
        sums = T.alloc_fragment((64, n // group), T.float32)
        groups = T.reshape(product, (64, n // group, group))
        T.copy(a, left)
        T.copy(b[:, :64], right[:, :64])
        T.copy(b[:, 64:], right[:, 64:])
        T.gemm(left[:, :64], right[:, :64], product, transpose_B=True, clear_accum=True)
        T.gemm(left[:, 64:], right[:, 64:], product, transpose_B=True)
        for g, i, j in T.Parallel(n // group, 64, group):
            groups[i, g, j] = groups[i, g, j] + g
        T.reduce_sum(groups, sums)
        T.copy(sums, out)
        for i in T.serial(64):
            if i < 60:
                for j in T.Parallel(n):
                    squares[i, j] = product[i, j] * product[i, j]
    return out, squares


@on("gfx942", "sm_90a", "gpu")
@pytest.mark.parametrize(("n", "group"), [(64, 16), (48, 6)])
def test_parts_reshapes_and_row_loops_keep_their_meaning(place, n, group):
    a, b = (torch.randint(-2, 3, (rows, 80)).to(place.device, torch.float16) for rows in (64, n))
    out, squares = sums_of_groups(a, b, group)
    product = a.float() @ b.float().T + torch.arange(n, device=place.device) // group
    assert torch.equal(out, product.view(64, -1, group).sum(2))
    assert torch.equal(squares[:60], product[:60] ** 2) and not squares[60:].any()


def test_they_need_no_shared_memory_of_their_own():
    report = sums_of_groups.compile(n=64, group=16).explain("sm_90a").report
    assert "shared memory:" not in report and "changes its shape" not in report
    assert report.count("uses wgmma") == 2


@on("gfx942", "gpu")
def test_steps_that_depend_on_each_other_stay_in_order(place):
    @T.prim_func
    def running(x: T.Tensor((4, 128)), y: T.Tensor((5, 128))):
        with T.Kernel(1):
            rows = T.alloc_fragment((4, 128), T.float32)
            T.copy(x, rows)
            for i in T.serial(4):
                for j in T.Parallel(128):
                    y[i + 1, j] = y[i, j] + rows[i, j]

    x = torch.arange(512.0, device=place.device).view(4, 128)
    assert torch.equal(tlt.compile(running, -1)(x)[1:], x.cumsum(0))


def test_a_masked_loop_over_a_fragments_half_does_not_spill_it():
    @T.prim_func
    def halves(x: T.Tensor((32, 64)), y: T.Tensor((2, 16, 64))):
        with T.Kernel(1):
            whole = T.alloc_fragment((32, 64), T.float32)
            T.copy(x, whole)
            for half in T.serial(2):
                for i, j in T.Parallel(32, 64):
                    if i < 16:
                        y[1 - half, i, j] = whole[half * 16 + i, j]

    kernel, x = tlt.compile(halves, -1), torch.randn(32, 64)
    assert " 0 bytes of shared memory" in kernel.explain("sm_90a").report
    with tlt.simulate("sm_90a"):
        assert torch.equal(kernel(x), x.view(2, 16, 64).flip(0))


@on("gfx942")
def test_tiles_that_exceed_the_lds_leave_it(place):
    @T.prim_func
    def twice(
        q: T.Tensor((32, 64), "half"), k: T.Tensor((1024, 64), "half"), o: T.Tensor((32, 64))
    ):
        with T.Kernel(1, threads=256):
            query, keys = T.alloc_shared((32, 64), "half"), T.alloc_shared((512, 64), "half")
            scores = T.alloc_fragment((32, 512), T.float32)
            weights = T.alloc_shared((32, 512), "half")
            total = T.alloc_fragment((32, 64), T.float32)
            T.copy(q, query)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(k[step * 512, 0], keys)
                T.gemm(query, keys, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                T.gemm(weights, keys, total)
            T.copy(total, o)

    q, k = (torch.randint(-1, 2, (rows, 64)).half() for rows in (32, 1024))
    kernel = tlt.compile(twice, -1)
    assert "does not fit in shared memory" in kernel.explain("gfx942").report
    assert torch.equal(kernel(q, k), q.float() @ k.float().T @ k.float())


@on("cpu", "gfx942")
def test_a_loop_that_is_wider_than_a_fragment_stores_only_inside_it(place):
    @T.prim_func
    def doubles(x: T.Tensor((16, 8))):
        with T.Kernel(1):
            narrow = T.alloc_fragment((16, 8), T.float32)
            T.copy(x, narrow)
            for i, j in T.Parallel(16, 64):
                narrow[i, j] *= 2
            T.copy(narrow, x)

    x = torch.ones(16, 8)
    tlt.compile(doubles)(x)
    assert x.eq(2).all()


@tlt.jit
def reverse_runs(x, shift):
    n = T.dynamic("n")
    x: T.Tensor((n,), T.float16)
    y = T.empty((n,), T.float16)
    with T.Kernel(1, threads=64):
        tile = T.alloc_shared((1024,), T.float16)
        first = T.get_thread_binding() * 16
        for j in T.vectorized(16):
            tile[first + j] = x[first + j + shift]
        for j in T.vectorized(16):
            at = first + j
            y[at] = tile[1008 - first + j] + x[at]
    return y


@on("gfx942", "sm_90a", "gpu")
@pytest.mark.parametrize(("n", "shift"), [(1000, -8), (1001, 3)])
def test_a_threads_runs_move_as_vectors_where_they_are_aligned(place, n, shift):
    x = torch.randint(0, 99, (n,)).to(place.device, torch.float16)
    tile = torch.nn.functional.pad(x, (8, 64))[8 + shift :][:1024]
    assert torch.equal(reverse_runs(x, shift), tile.view(64, 16).flip(0).flatten()[:n] + x)
    source = reverse_runs.compile(shift=shift).explain("sm_90a", n=n).source
    assert "store_shared<8>(tile" in source
    assert source.count("load_global<8>(x_run") == (4 if n == 1000 else 0)
