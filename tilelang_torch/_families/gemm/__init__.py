"""Matrix products, with their epilogues."""

import math
from typing import Any

import torch
from torch import float16, float32

from ..._base.cases import Sample
from ..._base.family import Family
from ..._base.flops import Count
from ..._base.library import Call
from . import autograd, vmap  # noqa: F401
from .operators import FLOAT8_FORMATS, grouped_gemm, scaled_gemm
from .references import REFERENCES
from .samples import GEMM, GROUPED_GEMM, SCALED_GEMM


def _flops(call: Call) -> Count:
    a, b = call["a"], call["b"]
    matrices = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    weights = 1 if call.get("up") is None else 2
    return 2 * weights * matrices * a.shape[-2] * a.shape[-1] * b.shape[-1]


def _grouped_flops(call: Call) -> Count:
    """As if the groups took every row."""
    a, b = call["a"], call["b"]
    return _flops(call) if call["offs"] is None else 2 * math.prod(a.shape[-2:]) * b.shape[-1]


def _in_float8(*shape: int, **options: Any) -> list[Sample]:
    return [
        Sample(SCALED_GEMM, shape, target=target, operands=dtype, **options)
        for target, dtype in FLOAT8_FORMATS.items()
    ]


FAMILY = Family(
    references=REFERENCES,
    flops=dict.fromkeys(REFERENCES, _flops)
    | dict.fromkeys([grouped_gemm, scaled_gemm], _grouped_flops),
    subjects=[GEMM, GROUPED_GEMM, SCALED_GEMM],
    quick=[
        Sample(GEMM, (70, 136, 200), bias=True),
        Sample(GEMM, (33, 50, 41), float32, transposed=False),
        Sample(GEMM, (70, 136, 200), bias=True, gated=True),
        *(Sample(GROUPED_GEMM, (5, 150, 72, 136), sums=sums) for sums in (False, True)),
        *_in_float8(70, 136, 208),
        *_in_float8(70, 136, 208, blocks=True, experts=3),
    ],
    large=[
        Sample(GEMM, (4000, 4088, 520)),
        Sample(GEMM, (4000, 4088, 520), float16, transposed=False, bias=True),
        Sample(GEMM, (4000, 4088, 520), bias=True, gated=True),
        Sample(GEMM, (8, 4096, 4096)),
        Sample(GEMM, (1000, 1001, 333), float16),
        Sample(GEMM, (1000, 1000, 1000), float32),
        *(Sample(GROUPED_GEMM, (8, 8000, 2040, 520), sums=sums) for sums in (False, True)),
        *_in_float8(4000, 4088, 528),
        *_in_float8(4000, 4088, 528, blocks=True),
    ],
    timed=[Sample(GEMM, (size, size, size)) for size in (4096, 8192)],
    crowded=[Sample(GEMM, (8192, 8192, 8192))],
)
