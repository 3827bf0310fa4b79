"""What the loops of the quantised products need from the compiler on Hopper."""

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on
from tilelang_torch import _compiler
from tilelang_torch._base.cases import Sample
from tilelang_torch._commands import inspect
from tilelang_torch._families import SUBJECTS


def build(operator, shape, lacking, **options):
    try:
        _compiler.toolchain("sm_90a")
    except RuntimeError as error:
        lacking(str(error))
    built = inspect.build_for(Sample(SUBJECTS[operator], shape, **options), "sm_90a")
    assert {kernel.resources.scratch_bytes for kernel in built.kernels} == {0}
    assert "declined" not in built.report.replace("declined TMA for `partials`", "")
    return built


@each("blocks", [False, True])
def test_a_large_product_of_8_bits_is_rotated(lacking, blocks):
    report = build("scaled_gemm", (8192, 8192, 8192), lacking, blocks=blocks).report
    assert "while the last gemm of the one before runs" in report
    assert "TMA stores to `out`" in report
    assert ("fills `a_scale_tile` by TMA" in report) == blocks


@each("mxfp4", [False, True])
def test_4_bit_weights_go_from_registers_to_wgmma(lacking, mxfp4):
    report = build("gemm_4bit", (8, 8192, 8192), lacking, mxfp4=mxfp4).report
    assert "uses wgmma on 4 x 1 warps, as its transpose" in report
    assert "converted" not in report


@each("shift", [0, 3, 9, 14])
@on("sm_90a", "gpu")
def test_no_bit_crosses_between_a_pairs_halves(place, shift):
    @tlt.jit
    def unpack(words):
        words: T.Tensor((64, 32), T.int32)
        out = T.empty((64, 64), T.float16)
        with T.Kernel(1):
            tile = T.alloc_shared((64, 32), T.int32)
            values = T.alloc_fragment((64, 64), T.float16)
            T.copy(words, tile)
            for i, j in T.Parallel(64, 64):
                half = tile[i, j // 2] >> j % 2 * 16
                bits = (half >> shift & 0x00F0) | (half << shift & 0x3F0F)
                values[i, j] = T.reinterpret(T.cast(bits, T.uint16), T.float16)
            T.copy(values, out)
        return out

    words = torch.randint(-(2**31), 2**31, (64, 32), dtype=torch.int32, device=place.device)
    halves = torch.stack([words, words >> 16], -1).flatten(1)
    expected = (halves >> shift & 0x00F0) | (halves << shift & 0x3F0F)
    assert torch.equal(unpack(words).view(torch.int16).int(), expected)
