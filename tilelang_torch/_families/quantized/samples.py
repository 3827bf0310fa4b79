"""The calls that the commands make."""

import torch

from ..._base.cases import Subject, Tensors
from ..._base.library import Call
from ..gemm.samples import growing_runs
from .operators import gemm_4bit, quantize_float8
from .packing import IN_WORD, RUN

GROUP = 128


def _product(
    tensor: Tensors, m: int, n: int, k: int, *, mxfp4: bool = False, experts: int = 0
) -> Call:
    """Integers have groups of 128 with zero points. Experts share the rows unevenly."""
    x, outer = tensor(m, k), [experts] * (experts > 0)
    words, groups = -(-k // RUN) * RUN // IN_WORD, -(-k // (RUN if mxfp4 else GROUP))
    halves = (tensor(*outer, n, 2 * words).float() * 2**20).int().short()
    scales = tensor(*outer, groups, n)
    return {
        "x": x,
        "codes": halves.view(torch.int32),
        "scales": (scales + 124).byte() if mxfp4 else scales.abs(),
        "zeros": None if mxfp4 else (tensor(*scales.shape) + 8).clamp(0, 15).short(),
        "offs": growing_runs(m, experts, x.device) if experts else None,
    }


def _activations(tensor: Tensors, rows: int, k: int) -> Call:
    return {"x": tensor(rows, k)}


GEMM_4BIT = Subject("gemm_4bit", gemm_4bit, "M,N,K", _product, {"mxfp4": bool, "experts": int})
QUANTIZE = Subject("quantize_float8", quantize_float8, "rows,K", _activations)
