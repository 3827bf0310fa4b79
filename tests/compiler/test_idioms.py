"""What TileLang's users habitually write is rewritten for speed, and keeps its meaning."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on
from tilelang_torch import _compiler


@tlt.jit
def masked_product(a, b, hidden=-torch.inf, peeks=False):
    a: T.Tensor((64, 32), T.float16)
    b: T.Tensor((192, 32), T.float16)
    out, first = T.empty((64, 192), T.float16), T.empty((64, 64))
    with T.Kernel(3) as block:
        a_tile, b_tile = (T.alloc_shared((64, 32), T.float16) for _ in "ab")
        scores, out_tile = T.alloc_fragment((64, 64), "float"), T.alloc_shared((64, 64), "float16")
        for i, j in T.Parallel(64, 64):
            key = block * 64 + j
            scores[i, j] = T.if_then_else(key <= i + 70, 0, hidden)
        T.copy(a, a_tile)
        T.copy(b[block * 64, 0], b_tile)
        if peeks and block == 0:
            T.copy(scores, first)
        T.gemm(a_tile, b_tile, scores, transpose_B=True)
        T.copy(scores, out_tile)
        T.copy(out_tile, out[0, block * 64])
    return out, first


@pytest.mark.parametrize(("hidden", "peeks"), [(-torch.inf, False), (-torch.inf, True), (9, False)])
def test_a_mask_before_a_gemm_and_a_result_through_a_tile(place, hidden, peeks):
    a, b = (torch.randint(-3, 4, (rows, 32)).to(place.device).half() for rows in (64, 192))
    b[-1, 0] = torch.nan  # Hidden, but a sum with infinity keeps it.
    out, first = masked_product(a, b, hidden, peeks)
    start = torch.full((64, 192), hidden, device=place.device).triu(71)
    expected = (start + a.float() @ b.float().T).half()
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert not peeks or not first.any()

    report = masked_product.compile(a, b, hidden, peeks).explain("sm_90a").report
    assert ("the mask runs only when" in report) == (not peeks)
    assert "`scores` leaves without `out_tile`" in report


@tlt.jit
def divide_rows(x, divisors):
    x: T.Tensor((512, 64))
    divisors: T.Tensor((512,))
    out = T.empty((512, 64))
    with T.Kernel(8) as block:
        held = T.alloc_fragment(64, T.float32)
        T.copy(divisors[block * 64], held)
        for i, j in T.Parallel(64, 64):
            out[block * 64 + i, j] = x[block * 64 + i, j] / held[i]
    return out


@on("sm_90a", "gpu")
def test_quotients_from_a_shared_reciprocal_are_rounded_correctly(place):
    x, divisors = (
        torch.randint(-(2**31), 2**31, s).int().view(torch.float32) for s in [(512, 64), (512,)]
    )
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-45, 3e38, 1, 3, -7])
    x[:, :10], divisors[:10] = special, special
    x[:, 10] = divisors
    out, expected = (
        divide_rows(x.to(place.device), divisors.to(place.device)).cpu(),
        x / divisors[:, None],
    )
    assert "share their divisor" in divide_rows.compile().explain("sm_90a").report

    torch.testing.assert_close(out, expected, rtol=2**-23, atol=2**-149, equal_nan=True)
    is_exact = (x.abs() >= 2**-100) & (expected.abs() >= 2**-100) | (x == 0) & (expected == 0)
    assert torch.equal(out[is_exact].view(torch.int32), expected[is_exact].view(torch.int32))


@each("target", ["cpu", "gfx942", "sm_90a"])
def test_a_kernel_may_have_the_name_of_a_vendors_function(target, lacking):
    @T.prim_func
    def sqrtf(x: T.Tensor((64,))):
        with T.Kernel(1):
            for printf in T.Parallel(64):
                x[printf] = T.sqrt(x[printf])

    explanation = tlt.compile(sqrtf).explain(target)
    try:
        _compiler.toolchain(explanation.target)
    except RuntimeError as error:
        lacking(str(error))
    assert "kernel sqrtf for" in explanation.compile()
