"""Attention in PyTorch's elementary operators, each step rounded to the inputs' dtype.

They are what results are checked against, and what a second derivative differentiates.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..gemm.formulas import plain_gemm, widened
from .options import OPTIONS, changed_scores, options_in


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
    grad_products = _through_options(grad_scores, q, keys, options)
    return (
        plain_gemm(grad_products, keys),
        _summed_over_groups(plain_gemm(grad_products.mT, q), k),
        _summed_over_groups(plain_gemm(_dropped(weights, keep, dropout_p).mT, grad_out), k),
        grad_scores,
    )


def rounding_terms(
    grad_out: Tensor,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None = None,
    *,
    share: Tensor | None = None,
    **options: Any,
) -> list[Tensor]:
    """The accuracy rule's term for each row of the gradients of q, k, v and a float mask.

    A fused backward takes each query's sum of `out * grad_out` from the rounded `out`. With `r` the
    norm of those products, that acts as a gradient of about `epsilon * r` on the query's
    log-sum-exp. The term is a row's norm in the gradient of `sum(r * lse)`, as the root mean square
    over random signs on `r`. The tensors have four dimensions, and are best given in float64.
    """
    keys = _ungrouped(k, q)
    sizes = (out * grad_out).norm(dim=-1) * (1 if share is None else share)
    grad_scores = _weights(plain_scores(q, keys, attn_mask, **options)) * sizes[..., None]
    grad_products = _through_options(grad_scores, q, keys, options)
    of_keys = grad_products.square().mT @ q.square().sum(-1, keepdim=True)
    terms = [
        (grad_products @ keys).norm(dim=-1),
        _summed_over_groups(of_keys, k).sum(-1).sqrt(),
        k.new_zeros(k.shape[:-1]),
    ]
    if attn_mask is not None and attn_mask.is_floating_point():
        by_query = grad_scores.sum_to_size(*grad_scores.shape[:3], *attn_mask.shape[-1:] or [1])
        terms.append(by_query.square().sum_to_size(attn_mask.shape).sum(-1).sqrt())
    return terms


def plain_scores(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    diagonal: int = 0,
    scale: float | None = None,
    window_size: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """Query i stands at key i + `diagonal`. A hidden score is -inf."""
    scores = _changed(plain_gemm(q, _ungrouped(k, q).mT) * _scale(q, scale), diagonal, options)
    if attn_mask is not None:
        hides = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if hides else scores + attn_mask
    left, right = window_size or (-1, -1)
    if is_causal or right >= 0:
        scores = scores.where(causal_mask(q, k, diagonal + (0 if is_causal else right)), -math.inf)
    if left >= 0:
        scores = scores.masked_fill(causal_mask(q, k, diagonal - left - 1), -math.inf)
    return scores


def plain_log_sum_exp(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Of each row of `plain_scores` and its sink, in float32 or wider."""
    lse = widened(plain_scores(q, k, attn_mask, **options)).logsumexp(-1)
    return lse if sinks is None else lse.logaddexp(sinks[:, None].to(lse.dtype))


def plain_rotation(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding, of as many pairs of each row as `cos` has columns. It rounds once."""
    pairs = cos.shape[-1]
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    wide, turned = widened(x), x.clone()
    turned[..., first] = wide[..., first] * cos - wide[..., second] * sin
    turned[..., second] = wide[..., second] * cos + wide[..., first] * sin
    return turned


def causal_mask(q: Tensor, k: Tensor, diagonal: int) -> Tensor:
    """True where query i sees a key: up to key i + `diagonal`."""
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(diagonal)


def _weights(scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    """A row that sees no key gets zeros."""
    if sinks is None:
        return torch._safe_softmax(scores, -1)
    column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    return torch._safe_softmax(torch.cat([scores, column], -1), -1)[..., :-1]


def _scale(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale


def _changed(scores: Tensor, diagonal: int, options: dict[str, Any]) -> Tensor:
    if unknown := options.keys() - OPTIONS.keys():
        raise TypeError(f"attention has no option {min(unknown)}")
    if not options_in(options):
        return scores
    places, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    distance = places[:, None] + diagonal - keys
    return changed_scores(scores, distance.to(widened(scores).dtype), options)


def _through_options(grad_scores: Tensor, q: Tensor, keys: Tensor, call: dict[str, Any]) -> Tensor:
    """From the gradient of the scores to that of the products."""
    scale = _scale(q, call.get("scale"))
    if not (options := options_in(call)):
        return grad_scores * scale
    change = partial(_changed, diagonal=call.get("diagonal", 0), options=options)
    changed, pull_back, *_ = torch.func.vjp(change, plain_gemm(q, keys.mT) * scale)
    result: Tensor = pull_back(grad_scores.to(changed.dtype))[0] * scale
    return result


def _summed_over_groups(tensor: Tensor, k: Tensor) -> Tensor:
    groups = k.shape[1], tensor.shape[1] // max(k.shape[1], 1)
    return torch.unflatten(tensor, 1, groups).sum(2)


def _dropped(weights: Tensor, keep: Tensor | None, dropout_p: float) -> Tensor:
    if dropout_p == 1:
        return weights * 0
    return weights if keep is None else weights * keep / (1 - dropout_p)


def _ungrouped(tensor: Tensor, q: Tensor) -> Tensor:
    if min(tensor.dim(), q.dim()) < 3 or not 1 < tensor.shape[-3] < q.shape[-3]:
        return tensor
    return tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3)
