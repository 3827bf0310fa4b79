"""Attention with each row's log-sum-exp, by which results over parts of the keys are merged."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._base import autocast
from ..._base.autograd import with_packed_rows
from ..._base.library import library
from .operators import (
    draw_seed,
    flash_attn_backward,
    flash_attn_forward,
    log_sum_exp,
    unit_of_maxima,
)
from .options import with_options


def _define(schema: str) -> None:
    library.define(with_options(schema))


_define(
    "flash_attn_with_lse(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool lower_right=False, "
    "int[]? window_size=None, float softcap=0.0, Tensor? alibi_slopes=None, Tensor? sinks=None) "
    "-> (Tensor out, Tensor lse)"
)
_define(
    "flash_attn_backward_from_lse(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, "
    "Tensor lse, Tensor? attn_mask=None, bool is_causal=False, *, float? scale=None, "
    "bool lower_right=False, int[]? window_size=None, float softcap=0.0, "
    "Tensor? alibi_slopes=None) -> (Tensor dq, Tensor dk, Tensor dv)"
)
flash_attn_with_lse = torch.ops.tilelang.flash_attn_with_lse.default
flash_attn_backward_from_lse = torch.ops.tilelang.flash_attn_backward_from_lse.default


def _with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    lower_right: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    seed = draw_seed(q, dropout_p, k)
    out, maxima, sums = flash_attn_forward(
        q, k, v, attn_mask, dropout_p, seed, is_causal, scale, lower_right, **options
    )
    unit = unit_of_maxima(q, attn_mask, scale, options)
    return out, log_sum_exp(maxima, sums, unit)


def _backward_from_lse(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    lower_right: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    if lse.dtype != torch.float32 or lse.shape != q.shape[:3]:
        raise RuntimeError(
            f"flash_attn_backward_from_lse: lse is {lse.dtype} {tuple(lse.shape)}. "
            f"Give it the forward's, torch.float32 {tuple(q.shape[:3])}."
        )
    lse = lse.contiguous()
    sees_keys = lse != -math.inf
    maxima = lse.where(sees_keys, 0) / unit_of_maxima(q, attn_mask, scale, options)
    dq, dk, dv, _ = flash_attn_backward(
        *(with_packed_rows(grad_out), q, k, v, out, maxima, sees_keys.float()),
        *(attn_mask, 0.0, None, is_causal, scale, lower_right),
        False,
        torch.are_deterministic_algorithms_enabled(),
        **options,
    )
    return dq, dk, dv


library.impl(flash_attn_with_lse, _with_lse, "CompositeImplicitAutograd")
library.impl(flash_attn_with_lse, _with_lse, "FuncTorchVmapMode")
library.impl(flash_attn_backward_from_lse, _backward_from_lse, "CompositeImplicitAutograd")
autocast.register(flash_attn_with_lse)
