"""`scaled_gemm` with a scale for each block of 128, dense and over runs of rows."""

from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import amid_nan, configured, each, on, our_kernels_into_nan
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import plain_scaled_gemm
from tilelang_torch._families.quantized.formulas import plain_quantize

scaled_gemm = partial(torch.ops.tilelang.scaled_gemm, out_dtype=torch.bfloat16)
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def operands(place, shape, by_column=False, experts=(), streamed=True):
    """Neighbouring scales differ widely. Streamed ones lie as TMA wants them."""
    m, n, k = shape
    blocks = -(-k // 128)
    weight = place.randn(*experts, n, k, dtype=OCP)
    of_b = place.randn(*experts, n if by_column else -(-n // 128), blocks).float().exp()
    weight, of_b = tlt.repack_float8(weight, of_b, FNUZ if place.name == "gfx942" else None)
    sizes = place.randn(m, blocks).float().exp().repeat_interleave(128, 1)[:, :k]
    a, of_a = (
        each.to(place.device) for each in plain_quantize(place.randn(m, k) * sizes, weight.dtype)
    )
    if not streamed:
        return a, weight.mT, of_a, of_b.mT
    return (
        a,
        weight.mT,
        in_aligned_rows(of_a.T).T,
        in_aligned_rows(of_b.mT) if by_column else of_b.mT,
    )


def in_aligned_rows(scales):
    return amid_nan(scales, padding=-scales.shape[-1] % 4)


def check(a, b, scale_a, scale_b, bias=None, offs=None):
    with our_kernels_into_nan():
        out = scaled_gemm(a, b, scale_a, scale_b, bias, offs=offs)
    accuracy.check(out, plain_scaled_gemm, a, b, scale_a, scale_b, bias, offs, out_dtype=out.dtype)
    return out


def ends(place, *values):
    return torch.tensor(values, dtype=torch.int32, device=place.device)


@pytest.mark.sweep(keep=3, per=["place"])
@each("streamed", [False, True])
@each("by_column", [False, True])
@each("shape", [(150, 300, 400), (1, 136, 2304), (20, 130, 272), (17, 5, 130), (70, 260, 64)])
def test_ragged_shapes(place, shape, by_column, streamed):
    check(*operands(place, shape, by_column, streamed=streamed), place.randn(shape[1]))


@pytest.mark.sweep(keep=2, per=["place"])
@each("streamed", [False, True])
@each("by_column", [False, True])
@each("rows", [30, 300])
def test_runs_of_rows(place, rows, by_column, streamed):
    inputs = operands(place, (rows, 136, 272), by_column, [4], streamed)
    out = check(*inputs, place.randn(4, 136), ends(place, 7, 7, rows - 9, rows - 3))
    assert not out[-3:].any()


@pytest.mark.sweep(keep=2, per=["place"])
@each("streamed", [False, True])
@each("experts", [(), (2,)])
@on("sm_90a", "gfx942", "gpu")
def test_the_largest_tile(place, experts, streamed):
    """Its scales of b come in more than one tile."""
    is_amd = place.name == "gfx942" or (place.name == "gpu" and torch.version.hip)
    tile = {"block_m": 128, "block_n": 256, "block_k": 128, "threads": 512 if is_amd else 256}
    tile |= {} if is_amd else {"stages": 3}
    inputs = operands(place, (140, 264, 2192), False, experts, streamed)
    offs = ends(place, 5, 139) if experts else None
    with configured(lambda: scaled_gemm(*inputs, offs=offs), tile):
        check(*inputs, offs=offs)


@pytest.mark.sweep(keep=1, per=["place"])
@each("experts", [(), (2,)])
@on("sm_80", "gfx90a", "gfx950", "gfx1100", "gfx1201")
def test_the_other_cards(place, experts):
    inputs = operands(place, (70, 136, 272), experts=experts)
    check(*inputs, offs=ends(place, 33, 70) if experts else None)


@pytest.mark.sweep(keep=2, per=["place"])
@each("layout", ["row-major b", "misaligned", "batch", "batched b", "rows of a", "one for b"])
def test_any_strides_and_broadcasts(place, layout):
    a, b, of_a, of_b = operands(place, (48, 136, 272), experts=[2] * (layout == "batched b"))
    if layout in ("batch", "batched b"):
        a, of_a = (each.unflatten(0, (2, 24))[:, :20] for each in (a, of_a))
    a = amid_nan(a, 1, 3) if layout == "misaligned" else a
    of_a = of_a[:, :1] if layout == "rows of a" else of_a
    of_b = of_b[0, 0] if layout == "one for b" else of_b
    check(a, b.contiguous() if layout == "row-major b" else b, of_a, of_b)


@on("gpu")
@each("by_column", [False, True])
def test_a_large_product_copies_scales_that_lie_otherwise(place, by_column):
    a, b, of_a, of_b = operands(place, (2049, 2056, 2880), by_column, streamed=False)
    check(a, b, of_a, of_b if by_column else of_b.contiguous())


@each("how", ["as it is", "repacked", "with one scale", "in runs"])
@on("gfx942")
def test_an_e4m3_checkpoint_on_gfx942(place, how):
    """Every byte, with the negative zero that FNUZ takes for NaN, and the NaNs that it does not."""
    weight = torch.arange(256, dtype=torch.uint8).view(OCP)[:, None].repeat(1, 144)
    scales, x = torch.tensor([[1, 0.5], [4, 2]]), torch.eye(144)[[0, 143]]
    scales = scales[:1, :1] if how == "with one scale" else scales
    expected = plain_scaled_gemm(x, weight.T, torch.ones(()), scales.T, out_dtype=torch.float32)
    if how == "repacked":
        weight, scales = tlt.repack_float8(weight, scales, FNUZ)
    b, offs = (weight.T[None], ends(place, 2)) if how == "in runs" else (weight.T, None)
    inputs = x.to(weight.dtype), b, torch.ones(()), scales.T
    out = scaled_gemm(*inputs, out_dtype=torch.float32, offs=offs)
    assert out[:, 0x80].tolist() == [0, 0]
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@on("cpu")
def test_the_formula_scales_each_block(place):
    a, b, of_a, of_b = operands(place, (3, 200, 300))
    expected = sum(
        a[:, k : k + 128].double() @ b[k : k + 128].double()
        * of_a[:, k // 128, None] * of_b[k // 128, torch.arange(200) // 128]
        for k in (0, 128, 256)
    )  # fmt: skip
    wide = (each.double() for each in (a, b, of_a, of_b))
    torch.testing.assert_close(plain_scaled_gemm(*wide, out_dtype=torch.float64), expected)


@on("cpu", "sm_90a", "gpu")
def test_an_empty_sum_leaves_the_bias(place):
    a, b, of_a, of_b = operands(place, (4, 136, 256))
    bias = place.randn(136)
    assert torch.equal(
        scaled_gemm(a[:, :0], b[:0], of_a[:, :0], of_b[:0], bias), bias.expand(4, -1)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_a": torch.ones(4, 2)}, r"scale_a has shape \(4, 2\).*last sizes \(4, 3\)"),
        ({"scale_a": torch.ones(3, 4)}, r"scale_a has shape \(3, 4\)"),
        ({"scale_a": torch.ones(2, 4, 3)}, r"scale_a has shape \(2, 4, 3\)"),
        ({"scale_b": torch.ones(2, 3)}, r"scale_b has shape \(2, 3\).*\(3, 2\) or \(3, 200\)"),
        ({"scale_b": torch.ones(3, 2).half()}, "scale_b has dtype float16"),
        ({"b": torch.ones(300, 200).to(OCP)}, r"With offs, give them the shapes \(T, K\) and"),
        ({"offs": torch.tensor([1, 4])}, "offs has dtype int64"),
        ({"offs": torch.tensor([1, 2, 4]).int()}, "Give one end for each of its matrices"),
        ({"offs": torch.tensor([3, 2]).int()}, r"offs decreases.*offs\[1\] is 2, after 3"),
        ({"offs": torch.tensor([3, 5]).int()}, "offs has an offset outside the tensor"),
        ({"bias": torch.ones(200)}, r"With offs, give it the shape \(2, 200\)"),
    ],
)
def test_bad_input(options, message):
    call = {"a": torch.ones(4, 300).to(OCP), "b": torch.ones(2, 300, 200).to(OCP)}
    call |= {"scale_a": torch.ones(4, 3), "scale_b": torch.ones(3, 2)}
    for offs in [torch.tensor([1, 4]).int()] + [None] * ("scale" in next(iter(options))):
        with pytest.raises(RuntimeError, match=message):
            scaled_gemm(**call | {"offs": offs} | options)


@on("cpu")
@each("experts", [(), (2,)])
def test_it_traces_and_maps(place, experts):
    a, b, of_a, of_b = operands(place, (6, 136, 272), experts=experts)
    offs = ends(place, 2, 6) if experts else None
    inputs = a, b, of_a, of_b, None, torch.bfloat16, False, offs
    utils = "test_faketensor", "test_aot_dispatch_dynamic"
    torch.library.opcheck(torch.ops.tilelang.scaled_gemm.default, inputs, test_utils=utils)
    both = torch.stack([of_a, of_a * 2])
    mapped = torch.vmap(lambda scales: scaled_gemm(a, b, scales, of_b, offs=offs))(both)
    out = scaled_gemm(a, b, of_a, of_b, offs=offs)
    assert torch.equal(mapped, torch.stack([out, out * 2]))
