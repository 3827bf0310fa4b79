"""Attention and GEMM in PyTorch's elementary operators, each step rounded to the inputs' dtype.

They are what results are checked against, and what a second derivative differentiates.
"""

import math
from collections.abc import Sequence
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
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """KV heads may be grouped. Dropout keeps the weights where `keep` is true.

    The other options are those of `plain_scores`.
    """
    weights = _weights(plain_scores(q, k, attn_mask, **options), sinks).to(q.dtype)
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
    share: Tensor | None = None,
    out: Tensor | None = None,
    grad_lse: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the scores, for tensors of four dimensions.

    Beside sinks or other keys, these keys have only a `share` of each row's weight, and of `out`.
    """
    keys, values = _ungrouped(k, q), _ungrouped(v, q)
    weights = _weights(plain_scores(q, keys, attn_mask, **options))
    weights = (weights if share is None else weights * share[..., None]).to(q.dtype)
    grad_weights = _dropped(plain_gemm(grad_out, values.mT), keep, dropout_p)
    delta = (grad_weights * weights).sum(-1)
    if share is not None and out is not None:
        delta = delta.where(share == 1, (grad_out * out).sum(-1))
    if grad_lse is not None:
        delta = (delta - grad_lse).to(q.dtype)
    grad_scores = weights * (grad_weights - delta[..., None])
    scale = _scale(q, options.get("scale"))
    grad_products = grad_scores * scale
    if softcap := options.get("softcap"):
        grad_products = grad_products * (1 - (plain_gemm(q, keys.mT) * scale / softcap).tanh() ** 2)
    groups = k.shape[1], q.shape[1] // max(k.shape[1], 1)
    return (
        plain_gemm(grad_products, keys),
        plain_gemm(grad_products.mT, q).unflatten(1, groups).sum(2),
        plain_gemm(_dropped(weights, keep, dropout_p).mT, grad_out).unflatten(1, groups).sum(2),
        grad_scores,
    )


def plain_scores(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    diagonal: int = 0,
    scale: float | None = None,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """Query i stands at key i + `diagonal`. A hidden score is -inf."""
    scores = plain_gemm(q, _ungrouped(k, q).mT) * _scale(q, scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        places, keys = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
        scores = scores - alibi_slopes[..., None, None] * (places[:, None] + diagonal - keys).abs()
    if attn_mask is not None:
        hides = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if hides else scores + attn_mask
    left, right = window_size or (-1, -1)
    if is_causal or right >= 0:
        scores = scores.where(causal_mask(q, k, diagonal + (0 if is_causal else right)), -math.inf)
    if left >= 0:
        scores = scores.masked_fill(causal_mask(q, k, diagonal - left - 1), -math.inf)
    return scores


def causal_mask(q: Tensor, k: Tensor, diagonal: int) -> Tensor:
    """True where query i sees a key: up to key i + `diagonal`."""
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(diagonal)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _weights(scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    """A row that sees no key gets zeros."""
    if sinks is None:
        return torch._safe_softmax(scores, -1)
    column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    return torch._safe_softmax(torch.cat([scores, column], -1), -1)[..., :-1]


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
