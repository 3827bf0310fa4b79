"""Attention with each row's log-sum-exp, by which results over parts of the keys are merged."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._base import autocast
from ..._base.autograd import with_packed_rows
from ..._base.library import in_order, library, named
from .operators import flash_attn_backward, log_sum_exp, seeded_forward, unit_of_maxima
from .options import with_options

_WITH_LSE = (
    "flash_attn_with_lse(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool lower_right=False, "
    "int[]? window_size=None, float softcap=0.0, Tensor? alibi_slopes=None, Tensor? sinks=None) "
    "-> (Tensor out, Tensor lse)"
)
_FROM_LSE = (
    "flash_attn_backward_from_lse(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, "
    "Tensor lse, Tensor? attn_mask=None, bool is_causal=False, *, float? scale=None, "
    "bool lower_right=False, int[]? window_size=None, float softcap=0.0, "
    "Tensor? alibi_slopes=None) -> (Tensor dq, Tensor dk, Tensor dv)"
)
library.define(with_options(_WITH_LSE))
library.define(with_options(_FROM_LSE))
flash_attn_with_lse = torch.ops.tilelang.flash_attn_with_lse.default
flash_attn_backward_from_lse = torch.ops.tilelang.flash_attn_backward_from_lse.default


def _with_lse(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    out, maxima, sums = seeded_forward(*arguments, **options)
    return out, log_sum_exp(maxima, sums, named(flash_attn_with_lse, arguments) | options)


def _backward_from_lse(*arguments: Any, **options: Any) -> Any:
    call = named(flash_attn_backward_from_lse, arguments) | options
    q, lse = call["q"], call["lse"].contiguous()
    if lse.dtype != torch.float32 or lse.shape != q.shape[:3]:
        raise RuntimeError(
            f"flash_attn_backward_from_lse: lse is {lse.dtype} {tuple(lse.shape)}. "
            f"Give it the forward's, torch.float32 {tuple(q.shape[:3])}."
        )
    sees_keys = lse != -math.inf
    call["maxima"], call["sums"] = lse.where(sees_keys, 0) / unit_of_maxima(call), sees_keys.float()
    call["grad_out"] = with_packed_rows(call["grad_out"])
    call["dropout_p"], call["mask_grad"] = 0.0, False
    call["deterministic"] = torch.are_deterministic_algorithms_enabled()
    return flash_attn_backward(*in_order(flash_attn_backward, call))[:3]


library.impl(flash_attn_with_lse, _with_lse, "CompositeImplicitAutograd")
library.impl(flash_attn_with_lse, _with_lse, "FuncTorchVmapMode")
library.impl(flash_attn_backward_from_lse, _backward_from_lse, "CompositeImplicitAutograd")
autocast.register(flash_attn_with_lse)
