"""On the CPU, a user's long loop of gemms is summed in blocks, and keeps its meaning."""

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each

SIZE = 16


@tlt.jit(out_idx=[3])
def sum_of_products(first, negates):
    """Adds to `start` the products from step `first` on. It may negate the sum before each."""
    k = T.dynamic("k")
    Square = T.Tensor((SIZE, SIZE), T.float32)

    @T.prim_func
    def kernel(
        a: T.Tensor((SIZE, k), T.float32),
        b: T.Tensor((k, SIZE), T.float32),
        start: Square,
        out: Square,
    ):
        with T.Kernel(1, threads=128):
            a_tile, b_tile = (T.alloc_shared((SIZE, SIZE), T.float32) for _ in "ab")
            total = T.alloc_fragment((SIZE, SIZE), T.float32)
            T.copy(start, total)
            for step in T.serial(first, T.ceildiv(k, SIZE)):
                T.copy(a[0, step * SIZE], a_tile)
                T.copy(b[step * SIZE, 0], b_tile)
                if negates:
                    for i, j in T.Parallel(SIZE, SIZE):
                        total[i, j] = -total[i, j]
                T.gemm(a_tile, b_tile, total)
            T.copy(total, out)

    return kernel


@each("negates", [False, True])
def test_any_number_of_steps_gives_the_exact_sum_of_integers(negates):
    for steps in (3, 4, 64, 67, 68, 128, 129, 200):
        a, b = torch.randint(-4, 5, (2, SIZE, steps * SIZE)).float()
        expected = start = torch.randint(-4, 5, (SIZE, SIZE)).float()
        for left, right in list(zip(a.split(SIZE, 1), b.split(SIZE, 1), strict=True))[3:]:
            expected = (-expected if negates else expected) + left @ right.T
        assert torch.equal(sum_of_products(3, negates)(a, b.T.contiguous(), start), expected)


def test_thousands_of_short_steps_keep_float32_accuracy():
    a, b = torch.randn(SIZE, 128256), torch.randn(128256, SIZE)
    out, exact = sum_of_products(0, False)(a, b, torch.zeros(SIZE, SIZE)), a.double() @ b.double()
    assert (out - exact).norm() < 4 * torch.finfo(torch.float32).eps * exact.norm()
