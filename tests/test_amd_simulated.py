"""Every tiling that AMD's three targets can choose, in the simulator, and how bfloat16 rounds."""

import itertools
import re

import pytest
import torch

from helpers import DTYPES, HALF_DTYPES, ROOT, amid_nan, check_attention, check_gemm, each
from tilelang_torch import _accuracy, _compiler, simulate
from tilelang_torch._amd_report import simulate_one_processor

TARGETS = ["gfx90a", "gfx942", "gfx950"]
GEMM_TILES = [
    (256, 256), (256, 224), (256, 192), (256, 128), (128, 128), (128, 64),
    (64, 64), (16, 64), (16, 16),
]  # fmt: skip
HEAD_SIZES = [24, 64, 80, 128, 160, 192, 224, 256]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def gemm_tile(target, m, n, batch=1):
    a, b, out = (
        torch.empty(batch, *shape, dtype=torch.bfloat16, device="meta")
        for shape in ((m, 512), (512, n), (m, n))
    )
    sizes = dict(_compiler.gemm_specialization((a, b, None, out), target).constants)
    return sizes["block_m"], sizes["block_n"]


@each("target", TARGETS)
def test_the_gemm_sweep_has_every_tile(target):
    sizes = [8, 64, 128, 192, 224, 256, 1024, 3000, 4096, 8192]
    shapes = itertools.product(sizes, sizes, [1, 1000])
    assert {gemm_tile(target, *shape) for shape in shapes} == set(GEMM_TILES)


def test_gemm_tiles_fill_the_card():
    rows, columns = gemm_tile("gfx942", 4096, 4096)
    assert -(-4096 // rows) * -(-4096 // columns) == 304
    assert gemm_tile("gfx950", 4096, 4096) == (256, 256)  # It has 256 compute units.
    assert gemm_tile("gfx942", 8, 4096) == (16, 16)


@pytest.mark.sweep(keep=2, per=["target"])
@each("dtype", HALF_DTYPES)
@each("transposed", ["", "a", "b", "ab"])
@each("tile", GEMM_TILES)
@each("target", TARGETS)
def test_each_gemm_tile(target, tile, transposed, dtype):
    m, n, k = tile[0] - 8, tile[1] - 8, 520
    a = (
        amid_nan(randn(k, m, dtype=dtype)).T
        if "a" in transposed
        else amid_nan(randn(m, k, dtype=dtype))
    )
    b = (
        amid_nan(randn(n, k, dtype=dtype)).T
        if "b" in transposed
        else amid_nan(randn(k, n, dtype=dtype))
    )
    with simulate_one_processor(target):
        check_gemm(a, b, randn(n, dtype=dtype))


@pytest.mark.sweep(keep=1, per=["target"])
@each("dtype", DTYPES)
@each("rows", [50, 130])
@each("target", TARGETS)
def test_each_unaligned_gemm_tile(target, rows, dtype):
    with simulate(target):
        check_gemm(randn(rows, 99, dtype=dtype), randn(99, 70, dtype=dtype))


def test_dies_share_out_every_tile():
    with simulate("gfx942"):  # 3 x 19 x 3 tiles: eight divides none, and the last band is narrow.
        check_gemm(randn(3, 300, 16), randn(3, 16, 40))
        for heads in (3, 8):
            q = randn(1, heads, 130, 32)
            check_attention(q, q, q, is_causal=True)


def test_long_strides_take_64_bit_addresses():
    a = torch.empty(3, 1 << 20, dtype=torch.bfloat16)[:, :64].copy_(randn(3, 64))
    key = _compiler.gemm_specialization((a, a.T, None, randn(3, 3)), "gfx942")
    assert [each.short_strides for each in key.tensors] == [False, False, False, True]
    with simulate("gfx942"):
        check_gemm(a, a.T)


def attention_inputs(queries, keys, size, dtype, aligned):
    shapes = (1, 2, queries, size), (1, 1, keys, size), (1, 1, keys, size)
    return [amid_nan(randn(*shape, dtype=dtype), offset=int(not aligned)) for shape in shapes]


@pytest.mark.sweep(keep=2, per=["target"])
@each("dtype", DTYPES)
@each("aligned", [True, False])
@each("queries", [40, 270])
@each("size", [*HEAD_SIZES, 320, 512])
@each("target", TARGETS)
def test_each_attention_tile(target, size, queries, aligned, dtype):
    with simulate_one_processor(target):
        check_attention(
            *attention_inputs(queries, 150, size, dtype, aligned), is_causal=queries > 150
        )


@pytest.mark.sweep(keep=1, per=["target"])
@each("deterministic", [False, True])
@each("dtype", DTYPES)
@each("aligned", [True, False])
@each("size", HEAD_SIZES)
@each("target", TARGETS)
def test_each_backward_tile(target, size, aligned, dtype, deterministic):
    inputs = attention_inputs(210, 200, size, dtype, aligned)
    d_out, causal = randn(1, 2, 210, size, dtype=dtype), aligned != deterministic
    options = None, 0.0, None, causal, None, False
    results = torch.ops.tilelang.flash_attn_forward(*inputs, *options)
    with simulate_one_processor(target):
        gradients = torch.ops.tilelang.flash_attn_backward(
            d_out, *inputs, *results, *options, False, deterministic
        )

    def by_formula(precision):
        leaves = [each.detach().to(precision).requires_grad_() for each in inputs]
        out = _accuracy.plain_attention(*leaves, is_causal=causal)
        return torch.autograd.grad(out, leaves, d_out.to(precision))

    _accuracy.check_gradients(gradients[:3], by_formula(dtype), by_formula(torch.float64))


ROUNDING = """
program rounding {
  dynamic tiles: int32
  tensor x: float32[tiles, 16, 16] strides [256, 16, 1]
  tensor identity: bfloat16[16, 16] strides [16, 1]
  tensor y: float32[tiles, 16, 16] strides [256, 16, 1]
  kernel rounding grid [block < 1] threads 64 {
    shared unit: bfloat16[16, 16]
    fragment wide: float32[16, 16]
    fragment narrow: bfloat16[16, 16]
    fragment product: float32[16, 16]
    copy identity -> unit
    for tile in 0 .. tiles {
      copy x[tile, 0 +: 16, 0 +: 16] -> wide
      copy wide -> narrow
      gemm narrow, unit -> product clear
      copy product -> y[tile, 0 +: 16, 0 +: 16]
    }
  }
}
"""


@each("rounding", ["operand", "stored"])
def test_bfloat16_rounds_to_nearest_without_bias(rounding):
    kernel = _compiler.EditableKernel(ROUNDING, _compiler.Specialization([], []), "gfx942")
    body = kernel.body
    assert "= to_bf16_operand(" in body
    if rounding == "stored":  # The simulator has its own conversion, so put the prelude's back.
        prelude = (ROOT / "csrc/backends/hip/prelude/instructions.h").read_text()
        functions = re.search(
            r"DEVICE u32 round_to_bf16.*?DEVICE bf16 to_bf16.*?\n", prelude, re.S
        )[0]
        body = functions.replace(" to_bf16(", " stored(") + body.replace(
            "= to_bf16_operand(", "= stored("
        )

    x = (torch.rand(256, 16, 16) * 40 - 20).exp2() * torch.randn(256, 1, 1).sign()
    x[0, 0] = torch.tensor([257.0, 259.0, -257.0, 0.0] * 4)  # Ties.
    specials = [0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000, 0x7F800000, 0x7F7FFFFF]
    x[1, :6, 0] = torch.tensor(specials, dtype=torch.int32).view(torch.float32)
    y = torch.empty_like(x)
    kernel.simulate(body, [x, torch.eye(16, dtype=torch.bfloat16), y], [], 1)

    assert y[0, 0, :4].tolist() == (
        [258, 260, -258, 0] if rounding == "operand" else [256, 260, -256, 0]
    )
    assert y[1, :4, 0].isnan().all()
    assert y[1, 4:6, 0].isposinf().all()
    x, y = x[2:].double(), y[2:].double()
    assert torch.equal((y - x).abs(), (x.bfloat16().double() - x).abs())
    assert abs((y / x - 1).mean()) < 3e-5  # Truncation gives 3e-3.
