"""`scaled_gemm`: products of 8-bit floats, with scales for each tensor or each row."""

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import amid_nan, configured, each, on, our_kernels_into_nan
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import plain_scaled_gemm

scaled_gemm = torch.ops.tilelang.scaled_gemm
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def format_of(place):
    is_mi300 = place.name == "gpu" and "gfx942" in torch.cuda.get_device_properties(0).gcnArchName
    return FNUZ if place.name == "gfx942" or is_mi300 else OCP


def operands(place, shape, by_row=True):
    m, n, k = shape
    a, b = (place.randn(size, k, dtype=format_of(place)) for size in (m, n))
    shapes = [(m, 1), (1, n)] if by_row else [(), ()]
    return a, b.T, *((0.5 + torch.rand(shape)).to(place.device) for shape in shapes)


def check(*inputs, out_dtype=torch.bfloat16, **options):
    with our_kernels_into_nan():
        out = scaled_gemm(*inputs, out_dtype=out_dtype, **options)
    accuracy.check(out, plain_scaled_gemm, *inputs, out_dtype=out_dtype)


@pytest.mark.sweep(keep=2, per=["place"])
@each("fast", [False, True])
@each("by_row", [False, True])
@each("shape", [(256, 256, 256), (150, 200, 144), (1, 128, 2048), (17, 5, 1030), (300, 16, 48)])
def test_scales_for_each_tensor_and_each_row(place, shape, by_row, fast):
    bias = [place.randn(shape[1])] * by_row
    check(*operands(place, shape, by_row), *bias, use_fast_accum=fast)


@on("sm_90a", "gpu")
@each("splits", [1, 2])
def test_a_tile_of_two_strips(place, splits):
    if place.name == "gpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper adds up each step by itself")
    inputs = *operands(place, (150, 304, 400)), place.randn(304)
    tile = {"block_m": 128, "block_n": 256, "block_k": 128, "threads": 256, "stages": 3}
    with configured(
        lambda: scaled_gemm(*inputs, out_dtype=torch.bfloat16), tile | {"splits": splits}
    ):
        check(*inputs)


@on("gfx950", "gfx1201")
def test_newer_amd_cards_take_the_ocp_format(place):
    check(*operands(place, (70, 72, 160)))


@pytest.mark.sweep(keep=1, per=["dtype"])
@each("dtype", [OCP, FNUZ])
@on("gfx1100", "gfx90a", "sm_80")
def test_a_card_without_float8_converts_every_value(place, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)[:, None].repeat(1, 32)
    one = torch.ones(1, 1)
    out = scaled_gemm(values, torch.eye(32).to(dtype), one, one, out_dtype=torch.float32)
    torch.testing.assert_close(out, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.sweep(keep=1, per=["place"])
@each("layout", ["row-major b", "column-major a", "misaligned"])
def test_any_strides(place, layout):
    a, b, *scales = operands(place, (80, 96, 160))
    if layout == "misaligned":
        a = amid_nan(a, 1, 3)
    a = a.T.contiguous().T if layout == "column-major a" else a
    check(a, b.contiguous() if layout == "row-major b" else b, *scales, out_dtype=torch.float16)


def test_every_value_passes_through_unchanged(place):
    """The result has the inputs' format unless `out_dtype` names another."""
    values = torch.arange(256, dtype=torch.uint8).view(format_of(place)).to(place.device)[:, None]
    one = torch.ones(1, 1, device=place.device)
    out = scaled_gemm(values, one.to(values.dtype), one, one)
    assert out.dtype == values.dtype
    torch.testing.assert_close(out.float(), values.float(), rtol=0, atol=0, equal_nan=True)


@each("dtype", [OCP, FNUZ])
def test_an_8_bit_result_rounds_to_nearest_even_and_saturates(dtype):
    grid = torch.arange(128, dtype=torch.uint8).view(dtype).float().nan_to_num(480)
    ties = (grid[1:] + grid[:-1]) / 2
    scales = torch.cat([ties, ties * 1.001, ties * 0.999, torch.tensor([1e-9, 1e9, torch.inf])])
    scales = torch.cat([scales, -scales])[:, None]
    ones = torch.ones(len(scales), 1).to(dtype)
    largest = torch.finfo(dtype).max
    out = scaled_gemm(ones, ones[:1], scales, torch.ones(()))
    assert torch.equal(
        out.view(torch.uint8), scales.clamp(-largest, largest).to(dtype).view(torch.uint8)
    )


@on("cpu", "gpu")
def test_it_matches_scaled_mm(place):
    inputs = operands(place, (32, 48, 64), by_row=False)
    theirs = torch._scaled_mm(*inputs, out_dtype=torch.bfloat16)
    torch.testing.assert_close(scaled_gemm(*inputs, out_dtype=torch.bfloat16), theirs)


@pytest.mark.parametrize(
    ("target", "dtype", "message"),
    [
        ("sm_90a", FNUZ, "float8_e4m3fnuz, but sm_90a multiplies float8_e4m3fn. Quantise"),
        ("gfx1201", FNUZ, "float8_e4m3fnuz, but gfx1201 multiplies float8_e4m3fn. Quantise"),
    ],
)
def test_the_wrong_format_for_a_device(target, dtype, message):
    a, one = torch.ones(16, 16).to(dtype), torch.ones(())
    with tlt.simulate(target), pytest.raises(RuntimeError, match=message):
        scaled_gemm(a, a.T, one, one)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"a": torch.ones(4, 4)}, "a has dtype float32. Convert it to float8_e4m3fn or"),
        ({"b": torch.ones(4, 4).to(FNUZ)}, "b has dtype float8_e4m3fnuz, but a has float8_e4m3fn"),
        ({"scale_a": torch.ones(4)}, r"scale_a has shape \(4,\). Give it one element, or"),
        ({"scale_b": torch.ones(4, 1)}, r"scale_b has shape \(4, 1\)"),
        ({"scale_b": torch.ones(()).half()}, "scale_b has dtype float16. Convert it to float32"),
        ({"out_dtype": torch.int8}, "out_dtype is Char"),
    ],
)
def test_bad_input(options, message):
    a, one = torch.ones(4, 4).to(OCP), torch.ones(())
    with pytest.raises(RuntimeError, match=message):
        scaled_gemm(**{"a": a, "b": a, "scale_a": one, "scale_b": one, **options})


@on("cpu")
def test_it_traces_and_refuses_a_gradient(place):
    a, b, scale_a, scale_b = operands(place, (3, 4, 5))
    utils = "test_faketensor", "test_aot_dispatch_dynamic"
    inputs = a, b, scale_a, scale_b, None, torch.float32
    torch.library.opcheck(scaled_gemm.default, inputs, test_utils=utils)
    with pytest.raises(NotImplementedError, match="scaled_gemm has no derivative"):
        scaled_gemm(a, b, scale_a.requires_grad_(), *inputs[3:]).sum().backward()
