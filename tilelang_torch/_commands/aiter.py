"""AITER, AMD's library of tuned kernels, as a rival in `selftest`."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._base.cases import Case, Inputs, Sample
from .._families.attention.cases import Attention
from .._families.gemm.samples import GEMM

Call = Callable[[], Sequence[Tensor]]


def release() -> str | None:
    """None if it is not installed. A broken installation may raise anything."""
    if importlib.util.find_spec("aiter") is None:
        return None
    if not hasattr(importlib.import_module("aiter"), "flash_attn_func"):
        return None  # An unrelated package has the same name.
    try:
        return importlib.metadata.version("amd-aiter")
    except importlib.metadata.PackageNotFoundError:
        return "of an unknown release"


def call_for(case: Case, inputs: Inputs) -> Call | None:
    """Its way to the case's results, if it has one. Operands are first put in its own layouts."""
    if isinstance(case, Attention):
        # Its causal mask starts in the other corner, which is the same only for a square.
        is_square = case.keys in (None, case.shape[2])
        suits = not (case.mask or case.dropout) and (is_square or not case.causal)
        return _attention(case, inputs) if suits else None
    if isinstance(case, Sample) and case.subject is GEMM:
        a, b, bias, *epilogue = inputs
        if all(each is None for each in epilogue):
            product, weight = importlib.import_module("aiter.tuned_gemm").tgemm.mm, b.T.contiguous()
            return lambda: [product(a, weight, bias)]
    return None


def _attention(case: Attention, inputs: Inputs) -> Call:
    attend, trains = importlib.import_module("aiter").flash_attn_func, case.backward is not None
    *operands, grad_out = (x.transpose(1, 2).contiguous() for x in (*inputs[:3], inputs[-1]))
    # By default its backward is deterministic, which is slower. It needs the log-sum-exp.
    options = {"deterministic": case.backward == "deterministic", "return_lse": trains}

    def call() -> Sequence[Tensor]:
        leaves = [x.detach().requires_grad_(trains) for x in operands]
        given = attend(*leaves, causal=case.causal, **options)
        results = torch.autograd.grad(given[0], leaves, grad_out) if trains else [given]
        return [result.transpose(1, 2) for result in results]

    return call
