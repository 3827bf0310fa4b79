"""Attention and GEMM in PyTorch's elementary operators, each step rounded to the inputs' dtype.

They are what results are checked against, and what a second derivative differentiates.
"""

import math
from typing import Any

import torch
from torch import Tensor


def plain_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Accumulates in float32 or wider, as PyTorch does, without its slow 16-bit CPU kernels."""
    product = (widened(a) @ widened(b)).to(a.dtype)
    return product if bias is None else product + bias


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    keep: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    """KV heads may be grouped. Dropout keeps the weights where `keep` is true.

    The other options are those of `_weights`.
    """
    weights = _weights(q, _ungrouped(k, q), attn_mask, **options)
    return plain_gemm(_dropped(weights, keep, dropout_p), _ungrouped(v, q))


def plain_attention_gradients(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    keep: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the scores, for tensors of four dimensions."""
    keys, values = _ungrouped(k, q), _ungrouped(v, q)
    weights = _weights(q, keys, attn_mask, **options)
    grad_weights = _dropped(plain_gemm(grad_out, values.mT), keep, dropout_p)
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))
    grad_products = grad_scores * _scale(q, options.get("scale"))
    groups = k.shape[1], q.shape[1] // max(k.shape[1], 1)
    return (
        plain_gemm(grad_products, keys),
        plain_gemm(grad_products.mT, q).unflatten(1, groups).sum(2),
        plain_gemm(_dropped(weights, keep, dropout_p).mT, grad_out).unflatten(1, groups).sum(2),
        grad_scores,
    )


def causal_mask(q: Tensor, k: Tensor, diagonal: int) -> Tensor:
    """True where query i sees a key: up to key i + `diagonal`."""
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(diagonal)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _weights(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool = False,
    diagonal: int = 0,
    scale: float | None = None,
) -> Tensor:
    scores = plain_gemm(q, k.mT) * _scale(q, scale)
    if attn_mask is not None:
        hides = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if hides else scores + attn_mask
    if is_causal:
        scores = scores.where(causal_mask(q, k, diagonal), -math.inf)
    return torch._safe_softmax(scores, -1).to(q.dtype)  # A row that sees no key gets zeros.


def _scale(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale


def _dropped(weights: Tensor, keep: Tensor | None, dropout_p: float) -> Tensor:
    if dropout_p == 1:
        return weights * 0
    return weights if keep is None else weights * keep / (1 - dropout_p)


def _ungrouped(tensor: Tensor, q: Tensor) -> Tensor:
    if min(tensor.dim(), q.dim()) < 3 or not 1 < tensor.shape[-3] < q.shape[-3]:
        return tensor
    return tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3)
