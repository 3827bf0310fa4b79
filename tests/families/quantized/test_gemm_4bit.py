"""`repack_4bit` and `gemm_4bit`. The checkpoints here are packed a nibble at a time."""

from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import (
    DTYPES,
    HALF_DTYPES,
    amid_nan,
    configured,
    each,
    on,
    our_kernels_into_nan,
)
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import bias_of_runs, plain_grouped_gemm
from tilelang_torch._families.quantized.formulas import plain_gemm_4bit

gemm_4bit = torch.ops.tilelang.gemm_4bit
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LAYOUTS = ["gptq", "gptq_v2", "awq", "compressed-tensors", "mxfp4"]


def words(values, dimension, order=range(8)):
    """Nibble `i` of a word takes value `order[i]` of its eight."""
    eights = values.long().movedim(dimension, -1).unflatten(-1, (-1, 8))
    packed = sum(eights[..., value] << 4 * nibble for nibble, value in enumerate(order))
    return packed.int().movedim(-1, dimension).contiguous()


def checkpoint(layout, n, k, dtype=torch.bfloat16, group=128, experts=(), g_idx=None):
    """Its tensors, and the (..., N, K) weights that they stand for."""
    codes = torch.randint(16, (*experts, n, k))
    if layout == "mxfp4":
        exponents = torch.randint(120, 130, (*experts, n, k // 32), dtype=torch.uint8)
        blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().unflatten(-1, (-1, 16))
        scales = torch.exp2(exponents.double() - 127).repeat_interleave(32, -1)
        return (blocks, exponents), E2M1[codes % 8] * (1 - codes // 8 * 2) * scales
    scales = torch.randn(*experts, n, -(-k // group)).exp().to(dtype)
    zeros = (
        torch.full(scales.shape, 8) if layout == "symmetric" else torch.randint(16, scales.shape)
    )
    groups = torch.arange(k) // group if g_idx is None else g_idx
    exact = (codes - zeros[..., groups]) * scales[..., groups].double()
    if layout == "symmetric":
        return (words(codes, -1), scales), exact
    if layout == "compressed-tensors":
        return (words(codes, -1), scales, words(zeros, -2)), exact
    if layout == "awq":
        interleaved = partial(words, dimension=-1, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return (interleaved(codes.mT), scales.mT, interleaved(zeros.mT)), exact
    stored_zeros = (zeros - (layout == "gptq") * 1) % 16
    return (words(codes.mT, -2), scales.mT, words(stored_zeros.mT, -1)), exact


def weights(place, layout, n, k, dtype=torch.bfloat16, group=128, experts=(), g_idx=None):
    tensors, exact = checkpoint(layout, n, k, dtype, group, experts, g_idx)
    name = "compressed-tensors" if layout == "symmetric" else layout
    weight = tlt.repack_4bit(name, *tensors, g_idx=g_idx, group_size=group)
    return weight.to(place.device), exact.to(place.device)


def check(x, weight, exact, bias=None, offs=None):
    with our_kernels_into_nan():
        out = gemm_4bit(x, *weight, bias, offs)
    expected = plain_grouped_gemm(x.double(), exact.mT, offs)
    if bias is not None:
        expected += bias if offs is None else bias_of_runs(bias, offs, len(x))
    plain = plain_gemm_4bit(x, *weight, bias, offs)
    accuracy.check_against(plain, expected)
    accuracy.check_result(out, plain, expected)
    return out


@on("cpu")
@each("experts", [(), (2,)])
@each("group", [32, 96, 128, 200])
@each("layout", [*LAYOUTS, "symmetric"])
def test_each_layout_gives_the_checkpoints_weights(place, layout, group, experts):
    k = 224 if layout == "mxfp4" else 200
    weight, exact = weights(place, layout, 24, k, torch.float16, group, experts)
    assert (weight.zeros is None) == (layout in ("mxfp4", "symmetric"))
    offs = torch.tensor([k, 2 * k], dtype=torch.int32) if experts else None
    out = gemm_4bit(torch.eye(k).repeat(len(experts) + 1, 1), *weight, offs=offs)
    assert torch.equal(out.double(), exact.mT.flatten(0, -2))


@pytest.mark.sweep(keep=2, per=["place"])
@each("dtype", HALF_DTYPES)
@each("layout", ["awq", "symmetric", "mxfp4"])
def test_every_weight_is_rounded_once(place, layout, dtype):
    """A tie may go either way."""
    weight, exact = weights(place, layout, 72, 128, dtype, 64)
    out = gemm_4bit(torch.eye(128, dtype=dtype, device=place.device), *weight)
    assert torch.equal((out - exact.T).abs(), (exact.to(dtype) - exact).T.abs())


@pytest.mark.sweep(keep=3, per=["place"])
@each("dtype", DTYPES)
@each("layout", ["gptq", "symmetric", "mxfp4"])
@each("shape", [(1, 136, 2080), (13, 72, 1056), (30, 200, 288), (150, 136, 160)])
def test_ragged_shapes(place, shape, layout, dtype):
    m, n, k = shape
    bias = place.randn(n, dtype=dtype)
    check(place.randn(m, k, dtype=dtype), *weights(place, layout, n, k, dtype), bias)


@pytest.mark.sweep(keep=2, per=["place"])
@each("layout", ["compressed-tensors", "mxfp4"])
@each("rows", [20, 300])
def test_experts(place, rows, layout):
    offs = torch.tensor([7, 7, rows - 9, rows - 3], dtype=torch.int32, device=place.device)
    weight = weights(place, layout, 72, 288, group=32, experts=(4,))
    assert not check(place.randn(rows, 288), *weight, place.randn(4, 72), offs)[-3:].any()


@pytest.mark.sweep(keep=1, per=["place"])
@each("layout", ["awq", "mxfp4"])
@each("rows", [5, 140])
@on("sm_80", "gfx90a", "gfx950", "gfx1100", "gfx1201")
def test_the_other_cards(place, rows, layout):
    check(place.randn(rows, 288), *weights(place, layout, 136, 288))


@pytest.mark.sweep(keep=2, per=["place"])
@each("tile", [(8, 128, 256, 256), (256, 128, 64, 256), (128, 256, 128, 256), (16, 64, 512, 128)])
@on("sm_90a")
def test_hoppers_tiles(place, tile):
    x, weight = place.randn(tile[0] + 3, 1056), weights(place, "awq", 264, 1056)
    knobs = dict(zip(["block_m", "block_n", "block_k", "threads"], tile, strict=True))
    with configured(lambda: gemm_4bit(x, *weight[0]), knobs | {"stages": 3}):
        check(x, *weight)


@pytest.mark.sweep(keep=2, per=["place"])
@each("case", ["misaligned", "by columns", "permuted", "vector", "odd n", "other scales", "a row"])
def test_any_strides_and_scales(place, case):
    n, group = 37 if case == "odd n" else 72, 264 if case == "a row" else 128
    scales = torch.float16 if case == "other scales" else torch.bfloat16
    x = place.randn(2, 3, 4, 264)
    laid_out = {"misaligned": amid_nan(x, 1, 3), "by columns": x[0, 0].T.contiguous().T}
    laid_out |= {"permuted": x.transpose(0, 1), "vector": x[0, 0, 0]}
    check(laid_out.get(case, x), *weights(place, "symmetric", n, 264, scales, group))


def test_gptqs_order_of_activations(place):
    weight, exact = weights(place, "gptq", 72, 256, group=64, g_idx=torch.randperm(256) // 64)
    assert weight.order is not None
    check(place.randn(5, 256), weight, exact)


def test_the_ends_of_mxfp4s_scales(place):
    exponents = torch.tensor([50, 127, 176, 255], dtype=torch.uint8).repeat(2)[:, None]
    weight = tlt.repack_4bit("mxfp4", torch.full((8, 1, 16), 0x44, dtype=torch.uint8), exponents)
    out = gemm_4bit(torch.eye(32).to(place.device, torch.bfloat16)[:1], *weight.to(place.device))
    expected = torch.tensor([2.0**-76, 2.0, 2.0**50, torch.nan]).repeat(1, 2)
    torch.testing.assert_close(out.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@on("cpu")
@each("experts", [(), (2,)])
def test_it_traces_casts_and_maps(place, experts):
    weight, _ = weights(place, "awq", 24, 256, torch.float16, experts=experts)
    x, offs = torch.randn(6, 256), torch.tensor([2, 6], dtype=torch.int32) if experts else None
    torch.library.opcheck(gemm_4bit.default, (x, *weight, None, offs))
    call = lambda x: gemm_4bit(x, *weight, offs=offs)  # noqa: E731
    with torch.autocast("cpu", torch.bfloat16):
        cast = call(x)
    assert torch.equal(cast, call(x.bfloat16()))
    accuracy.check_against(torch.vmap(call)(torch.stack([x, -x])), torch.stack([call(x), -call(x)]))
    with pytest.raises(NotImplementedError, match="gemm_4bit has no derivative"):
        call(x.requires_grad_()).sum().backward()


def ones(*shape, dtype=torch.int32):
    return torch.ones(shape, dtype=dtype)


GROUPED = {"codes": ones(2, 8, 32), "scales": torch.ones(2, 2, 8)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": torch.ones(4, 128)}, "Give x as many columns as the weight that was repacked"),
        ({"codes": ones(8, 32, dtype=torch.uint8)}, "codes has dtype uint8"),
        ({"scales": torch.ones(8, 2)}, r"scales has shape \(8, 2\).*a row of N for each group"),
        ({"scales": torch.ones(3, 8)}, "a power of two from 32"),
        ({"zeros": ones(1, 8, dtype=torch.int16)}, "Give them one shape"),
        ({"zeros": ones(2, 8, dtype=torch.int16), "scales": ones(2, 8).byte()}, "which has none"),
        ({"order": ones(255)}, "one index for each column"),
        ({"bias": torch.ones(4, 8)}, r"Give it the shape \(8,\)"),
        (GROUPED, "Give it 2 dimensions, or 3 and offs"),
        (GROUPED | {"offs": ones(3)}, "Give one end for each matrix"),
        (GROUPED | {"offs": torch.tensor([3, 2]).int()}, "offs decreases"),
        (GROUPED | {"offs": torch.tensor([3, 5]).int()}, "offs has an offset outside the tensor"),
    ],
)
def test_bad_input(options, message):
    call = {"x": torch.ones(4, 256), "codes": ones(8, 32), "scales": torch.ones(2, 8)}
    with pytest.raises(RuntimeError, match=message):
        gemm_4bit(**call | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "nf4"}, "layout is 'nf4'. Give one of gptq"),
        ({"layout": "awq"}, "the weight has 64 outputs, and scales has .* for 8"),
        ({"layout": "mxfp4"}, "Give MXFP4's blocks as uint8"),
        (
            {"layout": "mxfp4", "weight": ones(8, 1, 16).byte(), "scales": 177 * ones(8, 1).byte()},
            "at most 176",
        ),
        ({"weight": torch.ones(32, 8)}, r"weight is float32 \(32, 8\). Give int32"),
        ({"scales": torch.ones(3, 8)}, "Pass group_size if the last one is shorter"),
        ({"scales": torch.ones(2, 2, 8)}, "Give one for each expert of scales"),
        ({"zeros": ones(1, 1)}, "zeros holds 8 points for 16 scales"),
        ({"g_idx": torch.zeros(256)}, "Give each group 128 columns"),
    ],
)
def test_a_bad_checkpoint(options, message):
    call = {"layout": "gptq", "weight": ones(32, 8), "scales": torch.ones(2, 8)}
    with pytest.raises(ValueError, match=message):
        tlt.repack_4bit(**call | options)
