"""AMD's block order, addressing and rounding, in the simulator."""

import re

import torch

from support.helpers import ROOT, check_attention, check_gemm, each
from support.programs import gemm_program
from tilelang_torch import _compiler, simulate


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def gemm_tile(target, m, n, batch=1):
    a, b = (
        torch.empty(batch, *shape, dtype=torch.bfloat16, device="meta")
        for shape in ((m, 512), (512, n))
    )
    sizes = dict(gemm_program(target, a, b)[1].constants)
    return sizes["block_m"], sizes["block_n"]


def test_gemm_tiles_fill_the_card():
    rows, columns = gemm_tile("gfx942", 4096, 4096)
    assert -(-4096 // rows) * -(-4096 // columns) == 304
    assert gemm_tile("gfx950", 4096, 4096) == (256, 256)  # It has 256 compute units.
    assert gemm_tile("gfx942", 8, 4096) == (16, 16)


def test_dies_share_out_every_tile():
    with simulate("gfx942"):  # 3 x 19 x 3 tiles: eight divides none, and the last band is narrow.
        check_gemm(randn(3, 300, 16), randn(3, 16, 40))
        for heads in (3, 8):
            q = randn(1, heads, 130, 32)
            check_attention(q, q, q, is_causal=True)


def test_long_strides_take_64_bit_addresses():
    a = torch.empty(3, 1 << 20, dtype=torch.bfloat16)[:, :64].copy_(randn(3, 64))
    _, key = gemm_program("gfx942", a, a.T)
    assert [each.short_strides for each in key.tensors[:4]] == [False, False, False, True]
    with simulate("gfx942"):
        check_gemm(a, a.T)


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
    (kernel,) = _compiler.build(
        ROUNDING, _compiler.Specialization([], []), "gfx942", binaries=False
    ).kernels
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
