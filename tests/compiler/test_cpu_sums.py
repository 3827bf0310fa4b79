"""On the CPU, sums keep their smallest terms, and those of several blocks keep their order."""

from contextlib import contextmanager

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, gemm
from support.oracle import check_training
from support.programs import attention_program, meta
from tilelang_torch import _compiler


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("rows", "transposed"), [(4, True), (40, True), (40, False)])
def test_subnormal_bfloat16_operands_and_products_count(rows, transposed):
    """Each result is one product, which a dot product instruction would flush to zero."""
    size = 256
    for left, right in [(-130, 100), (100, -130), (-65, -65), (-56, -56)]:
        for place in (0, 77, size - 1):
            a, b = torch.zeros(rows, size), torch.zeros(size, size)
            a[-1, place], b[place, place] = 2.0**left, 2.0**right
            exact = (a.double() @ b.double()).bfloat16()
            assert exact.count_nonzero() == 1
            assert torch.equal(gemm(a.bfloat16(), (b.T if transposed else b).bfloat16()), exact)


@tlt.jit(out_idx=[1])
def sum_of_planes(by_element):
    """Neighbouring tiles overlap by half, and their rows cross pages of memory."""
    planes, tiles = T.dynamic("planes, tiles")

    @T.prim_func
    def kernel(x: T.Tensor((planes, tiles, 24, 100)), out: T.Tensor((tiles * 12 + 6, 99))):
        with T.Kernel(tiles, planes) as (tile, plane):
            part = T.alloc_fragment((24, 100), T.float32)
            T.copy(x[plane, tile, 0, 0], part)
            if by_element:
                for i, j in T.Parallel(24, 100):
                    T.atomic_add(out[tile * 12 + i, j], part[i, j])
            else:
                T.atomic_add(out[tile * 12, 0], part)

    return kernel


@each("by_element", [False, True])
def test_threads_lose_no_atomic_add_of_a_tile(by_element):
    kernel = sum_of_planes(by_element)
    assert "atomic_add_rows(out" in kernel.get_kernel_source("cpu")
    for tiles in (1, 6):  # Too few for a thread to take all of a tile's planes, and enough.
        x = torch.randint(-9, 10, (1000, tiles, 24, 100)).float()
        expected = torch.zeros(tiles * 12 + 12, 100)
        for tile in range(tiles):
            expected[tile * 12 : tile * 12 + 24] += x[:, tile].sum(0)
        with threads(3):
            assert torch.equal(kernel(x), expected[:-6, :-1])


@each("option", ["causal", "window", "mask"])
def test_one_thread_takes_the_keys_of_a_head(option):
    """That keeps the order in which they add to dQ."""
    q, k = meta(2, 8, 300, 64), meta(2, 2, 300, 64)
    options = {option: meta(300, 300) if option == "mask" else True}
    program = attention_program("generic", q, k, k, backward=True, **options)
    assert "blocks along `x` add to the same tiles" in _compiler.build(*program, "generic").report


@each("kv_heads", [1, 3])
def test_gradients_repeat_with_too_few_heads_for_the_threads_or_enough(kv_heads):
    q, (k, v) = torch.randn(1, 3, 400, 32), torch.randn(2, 1, kv_heads, 400, 32)
    results = []
    with threads(3):
        for _ in range(3):
            torch.manual_seed(1)
            results.append(check_training(q, k, v, is_causal=True, enable_gqa=True))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
