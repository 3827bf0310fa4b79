"""The calls that `selftest` makes."""

from torch import float16, float32

from .._families.attention.samples import Attention, Packed
from .._families.gemm.operators import FLOAT8_FORMATS
from .._families.gemm.samples import GatedGemm, Gemm, ScaledGemm

Case = Gemm | Attention | Packed

# Every family of kernels, in as few compilations as that takes.
QUICK: list[Case] = [
    Gemm(70, 136, 200, bias=True),
    Gemm(33, 50, 41, float32, transposed=False),
    GatedGemm(70, 136, 200, bias=True),
    Attention((2, 2, 70, 64), keys=150, group=2, causal=True, backward="atomic"),
    Attention((1, 1, 70, 32), float16, keys=200, mask="bool"),
    Attention((1, 2, 40, 32), float16, mask="float", dropout=0.25, backward="deterministic"),
    Attention((2, 4, 1, 64), keys=200, group=4),
    Attention((1, 1, 40, 32), float32, keys=70),
]

# The larger shapes fill a GPU, so they get the tiles that real work gets.
FULL: list[Case] = [
    *QUICK,
    Gemm(4000, 4088, 520),
    Gemm(4000, 4088, 520, float16, transposed=False, bias=True),
    GatedGemm(4000, 4088, 520, bias=True),
    Gemm(8, 4096, 4096),
    Gemm(1000, 1001, 333, float16),
    Gemm(1000, 1000, 1000, float32),
    Attention((40, 2, 1100, 128), backward="atomic"),
    Attention((40, 2, 1100, 128), group=2, causal=True, backward="atomic"),
    Attention((40, 2, 1100, 64), float16, causal=True, backward="deterministic"),
    Attention((40, 2, 1100, 128), float16, mask="bool", backward="atomic"),
    Attention((2, 4, 500, 64), causal=True, dropout=0.1, backward="atomic"),
    Attention((2, 2, 500, 128), mask="float", backward="atomic"),
    Attention((2, 2, 500, 256), causal=True, backward="atomic"),
    Attention((2, 8, 1, 128), keys=3000, group=4),
    Attention((2, 2, 500, 64), float32, causal=True, backward="atomic"),
    Packed((700, 0, 33, 1100)),
    Packed((500, 1, 130), page_size=16),
]

TIMED: list[Case] = [
    Gemm(4096, 4096, 4096),
    Gemm(8192, 8192, 8192),
    Attention((4, 16, 4096, 128)),
    Attention((4, 16, 4096, 128), causal=True),
    Attention((4, 16, 4096, 128), backward="atomic"),
    Attention((4, 16, 4096, 128), causal=True, backward="atomic"),
]


def float8_cases(target: str, quick: bool) -> list[Case]:
    """In the card's own format, if it has one."""
    shapes = [(70, 136, 208)] if quick else [(70, 136, 208), (4000, 4088, 528)]
    dtype = FLOAT8_FORMATS.get(target)
    return [ScaledGemm(*shape, dtype) for shape in shapes] if dtype else []
