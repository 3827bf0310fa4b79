"""Attention with each row's log-sum-exp, by which results over parts of the keys are merged."""

import math

import torch
from torch import Tensor

from . import autocast
from .attention import draw_seed, flash_attn_backward, flash_attn_forward
from .autograd import with_packed_rows
from .library import library

library.define(
    "flash_attn_with_lse(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool lower_right=False) "
    "-> (Tensor out, Tensor lse)"
)
library.define(
    "flash_attn_backward_from_lse(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, "
    "Tensor lse, Tensor? attn_mask=None, bool is_causal=False, *, float? scale=None, "
    "bool lower_right=False) -> (Tensor dq, Tensor dk, Tensor dv)"
)
flash_attn_with_lse = torch.ops.tilelang.flash_attn_with_lse.default
flash_attn_backward_from_lse = torch.ops.tilelang.flash_attn_backward_from_lse.default


def unit_of_maxima(q: Tensor, attn_mask: Tensor | None, scale: float | None) -> float:
    """What the forward's maxima lack of their scale. See `late_scale` in kernels/scores.py."""
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        return 1.0
    if scale is None:
        return 1 / math.sqrt(max(q.shape[-1], 1))
    return scale if scale > 0 else 1.0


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
) -> tuple[Tensor, Tensor]:
    seed = draw_seed(q, dropout_p)
    out, maxima, sums = flash_attn_forward(
        q, k, v, attn_mask, dropout_p, seed, is_causal, scale, lower_right
    )
    return out, sums.log().add(maxima, alpha=unit_of_maxima(q, attn_mask, scale))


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
) -> tuple[Tensor, Tensor, Tensor]:
    if lse.dtype != torch.float32 or lse.shape != q.shape[:3]:
        raise RuntimeError(
            f"flash_attn_backward_from_lse: lse is {lse.dtype} {tuple(lse.shape)}. "
            f"Give it the forward's, torch.float32 {tuple(q.shape[:3])}."
        )
    lse = lse.contiguous()
    sees_keys = lse != -math.inf
    maxima = lse.where(sees_keys, 0) / unit_of_maxima(q, attn_mask, scale)
    dq, dk, dv, _ = flash_attn_backward(
        *(with_packed_rows(grad_out), q, k, v, out, maxima, sees_keys.float()),
        *(attn_mask, 0.0, None, is_causal, scale, lower_right),
        False,
        torch.are_deterministic_algorithms_enabled(),
    )
    return dq, dk, dv


library.impl(flash_attn_with_lse, _with_lse, "CompositeImplicitAutograd")
library.impl(flash_attn_with_lse, _with_lse, "FuncTorchVmapMode")
library.impl(flash_attn_backward_from_lse, _backward_from_lse, "CompositeImplicitAutograd")
autocast.register(flash_attn_with_lse)
