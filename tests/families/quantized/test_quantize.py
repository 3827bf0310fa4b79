"""`quantize_float8`: activations in 8 bits, with a scale for each 128 of a row."""

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import DTYPES, amid_nan, each, on, our_kernels_into_nan
from tilelang_torch._families.quantized.formulas import plain_quantize

quantize = torch.ops.tilelang.quantize_float8
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def check(x, dtype=OCP):
    with our_kernels_into_nan():
        out, scales = quantize(x, dtype)
    expected, expected_scales = plain_quantize(x.cpu(), dtype)
    torch.testing.assert_close(scales.cpu(), expected_scales, rtol=0, atol=0)
    torch.testing.assert_close(out.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    return out, scales


@pytest.mark.sweep(keep=2, per=["place"])
@each("to", [OCP, FNUZ])
@each("dtype", DTYPES)
@each("shape", [(33, 384), (2, 3, 200), (130,)])
def test_it_rounds_as_the_formula_does(place, shape, dtype, to):
    out, _ = check(place.randn(*shape, dtype=dtype) * place.randn(shape[-1], dtype=dtype).exp(), to)
    assert (out[..., :128].float().abs().amax(-1) == torch.finfo(to).max).all()


@pytest.mark.sweep(keep=1, per=["place"])
@each("layout", ["misaligned", "by columns", "permuted"])
@on("cpu", "sm_80", "gfx1100", "gpu")
def test_any_strides(place, layout):
    x = place.randn(3, 4, 5, 136)
    laid_out = {"misaligned": amid_nan(x, 1, 3), "by columns": x.mT.contiguous().mT}
    check(laid_out.get(layout, x.transpose(0, 1)))


def test_zeros_and_nan_stay_what_they_are(place):
    x = place.randn(2, 256)
    x[0, :128], x[1, 200] = 0, torch.nan
    out, scales = check(x)
    assert scales.isfinite().all()
    assert not out[0, :128].float().any()
    assert out.float().isnan().nonzero().tolist() == [[1, 200]]


@on("cpu", "sm_90a", "gpu")
def test_a_linear_layer_in_8_bits(place):
    x, weight = place.randn(2, 5, 256), place.randn(136, 256, dtype=OCP)
    weight, of_weight = tlt.repack_float8(weight, torch.ones(2, 2, device=place.device))
    a, of_a = quantize(x, weight.dtype)
    out = torch.ops.tilelang.scaled_gemm(a, weight.T, of_a, of_weight.T, None, torch.float32)
    exact = x.float() @ weight.float().T * of_weight[0, 0]
    assert (out - exact).norm() < exact.norm() / 16  # A value has three bits after its first.


@each("shape", [(5, 200), (2, 3, 128), (300,), (0, 128), (3, 0)])
def test_it_traces(shape):
    utils = "test_faketensor", "test_aot_dispatch_dynamic"
    torch.library.opcheck(quantize.default, (torch.randn(shape), FNUZ), test_utils=utils)


def test_it_maps_and_refuses_a_gradient():
    x = torch.randn(4, 3, 200)
    for mapped, plain in zip(torch.vmap(quantize, 1)(x), quantize(x.transpose(0, 1)), strict=True):
        assert torch.equal(mapped.float(), plain.float())
    with pytest.raises(NotImplementedError, match="quantize_float8 has no derivative"):
        quantize(x.requires_grad_())[1].sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(()),), "Give it at least one dimension"),
        ((torch.ones(4).int(),), "x has dtype int32"),
        ((torch.ones(4), torch.float8_e5m2), "Pass float8_e4m3fn or float8_e4m3fnuz"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        quantize(*arguments)
