"""The interface of the `flash_attn` package, on our operators.

Its tensors are (batch, length, heads, head size), and its diagonal is the lower right one.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .._base import autocast
from .._families.attention import cache as attention_cache
from .._families.attention.operators import log_sum_exp, seeded_forward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[SupportsIndex] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Attention on tensors of (batch, length, heads, head size), with gradients.

    With `return_attn_probs` it gives `(out, lse, None)`, where `lse` is (batch, heads, length).
    """
    _check_shapes("flash_attn_func", q, k, v, _BATCHED, _BATCHED)
    q, k, v = (autocast.cast(tensor).transpose(1, 2) for tensor in (q, k, v))
    options: dict[str, Any] = {"softcap": softcap, "alibi_slopes": alibi_slopes}
    out, maxima, sums = seeded_forward(
        *(q, k, v, None, dropout_p, causal, softmax_scale, True, _window(window_size)),
        sinks=sinks,
        deterministic=deterministic,
        **options,
    )
    if not return_attn_probs:
        return out.transpose(1, 2)
    return out.transpose(1, 2), _lse(maxima, sums, q, softmax_scale, options), None


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: SupportsIndex,
    max_seqlen_k: SupportsIndex,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[SupportsIndex] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
) -> Any:
    """Attention within each sequence of tensors of (tokens, heads, head size), with gradients.

    Sequence i has the queries from `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and its keys
    likewise. With a `block_table`, `k` and `v` are (pages, page size, heads, head size).
    With `return_attn_probs` it gives `(out, lse, None)`, where `lse` is (heads, tokens).
    """
    if block_table is None and k.element_size() == 1 and k.is_floating_point():
        raise RuntimeError(
            "flash_attn_varlen_func: 8-bit keys must lie in pages. Pass block_table."
        )
    layout = _PACKED if block_table is None else _PAGED
    _check_shapes("flash_attn_varlen_func", q, k, v, _PACKED, layout)
    q, k, v = (
        (x if x.element_size() == 1 else autocast.cast(x)).transpose(1, 2)
        for x in (tensor if tensor.dim() == 4 else tensor.unsqueeze(0) for tensor in (q, k, v))
    )
    options: dict[str, Any] = {"softcap": softcap, "alibi_slopes": alibi_slopes}
    out, maxima, sums = seeded_forward(
        *(q, k, v, None, dropout_p, causal, softmax_scale, True, _window(window_size)),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=_longest(max_seqlen_q, q.shape[2]),
        block_table=block_table,
        k_descale=_scale(k_descale, q),
        v_descale=_scale(v_descale, q),
        sinks=sinks,
        deterministic=deterministic,
        **options,
    )
    out = out.squeeze(0).transpose(0, 1)
    if not return_attn_probs:
        return out
    return out, _lse(maxima, sums, q, softmax_scale, options).squeeze(0), None


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[SupportsIndex] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on one tensor of (batch, length, 3, heads, head size)."""
    q, k, v = _unpack("flash_attn_qkvpacked_func", "qkv", qkv, _BATCHED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs, sinks=sinks)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[SupportsIndex] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_func` with k and v in one tensor of (batch, length, 2, heads, head size)."""
    k, v = _unpack("flash_attn_kvpacked_func", "kv", kv, _BATCHED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs, sinks=sinks)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: SupportsIndex,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[SupportsIndex] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` on one tensor of (tokens, 3, heads, head size)."""
    q, k, v = _unpack("flash_attn_varlen_qkvpacked_func", "qkv", qkv, _PACKED)
    inputs = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *inputs, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(*arguments, sinks=sinks)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: SupportsIndex,
    max_seqlen_k: SupportsIndex,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[SupportsIndex] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with k and v in one tensor of (tokens, 2, heads, head size)."""
    k, v = _unpack("flash_attn_varlen_kvpacked_func", "kv", kv, _PACKED)
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *inputs, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(*arguments, sinks=sinks)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[SupportsIndex] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
) -> Any:
    """One step of decoding: writes `k` and `v` into the caches at `cache_seqlens`, and attends.

    The caller advances `cache_seqlens`. With `return_softmax_lse` it gives `(out, lse)`, where
    `lse` is (batch, heads, length). There is no gradient.
    """
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        length = _integer(cache_seqlens)
        _check_length(length, k_cache, k, rotary_cos, block_table)
        cache_seqlens = q.new_full(q.shape[:1], length, dtype=torch.int32)
    if torch._C._is_any_autocast_enabled():  # The caches cannot be cast, so the rest follow them.
        is_narrow = k_cache.element_size() == 1
        q, k, v = (autocast.cast(x) if is_narrow else _cast_to(k_cache.dtype, x) for x in (q, k, v))
    options: dict[str, Any] = {"softcap": softcap, "alibi_slopes": alibi_slopes}
    out, maxima, sums = attention_cache.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin),
        *(cache_seqlens, cache_batch_idx, cache_leftpad, block_table, softmax_scale, causal),
        window_size=_window(window_size),
        rotary_interleaved=rotary_interleaved,
        num_splits=num_splits,
        k_descale=_scale(k_descale, q),
        v_descale=_scale(v_descale, q),
        sinks=sinks,
        **options,
    )
    if not return_softmax_lse:
        return out
    return out, _lse(maxima, sums, q, softmax_scale, options)


_BATCHED = "batch", "length", "heads", "head size"
_PACKED = "tokens", "heads", "head size"
_PAGED = "pages", "page size", "heads", "head size"


def _scale(scale: Tensor | float | None, q: Tensor) -> Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return scale
    return q.new_full((), scale, dtype=torch.float32)


def _check_shapes(
    function: str, q: Tensor, k: Tensor, v: Tensor, of_q: Sequence[str], of_k: Sequence[str]
) -> None:
    """The operator would check these too, but would name the shapes as it sees them."""
    if (q.dim(), k.dim(), v.dim()) != (len(of_q), len(of_k), len(of_k)):
        remedy = f"Give q ({', '.join(of_q)}), and k and v ({', '.join(of_k)})."
    elif k.shape[:-1] != v.shape[:-1]:
        remedy = "Give k and v the same sizes, but for the last."
    elif q.shape[-1] != k.shape[-1] or (of_q == _BATCHED and q.shape[0] != k.shape[0]):
        remedy = f"Give q and k the same head size{' and batch size' * (of_q == _BATCHED)}."
    else:
        return
    shapes = f"q has shape {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
    raise RuntimeError(f"{function}: {shapes}. {remedy}")


def _unpack(function: str, name: str, tensor: Tensor, layout: Sequence[str]) -> Sequence[Tensor]:
    """A view for each letter of `name`. They lie along a dimension before the heads."""
    if tensor.dim() != len(layout) + 1 or tensor.shape[-3] != len(name):
        wanted = ", ".join((*layout[:-2], str(len(name)), *layout[-2:]))
        raise RuntimeError(
            f"{function}: {name} has shape {tuple(tensor.shape)}. Give it ({wanted})."
        )
    return tensor.unbind(-3)


def _integer(value: Any) -> Any:
    """From a 0-d tensor or a NumPy integer. A tracer's symbols stay symbols."""
    if isinstance(value, (int, torch.SymInt)):
        return value
    return value.item() if torch.compiler.is_compiling() else operator.index(value)


def _window(window_size: Any) -> Any:
    return None if window_size is None else [_integer(side) for side in window_size]


def _longest(max_seqlen: Any, tokens: int) -> Any:
    """It only guides the choice of tiles, which is worth no wait and no break in a graph."""
    if isinstance(max_seqlen, (int, torch.SymInt)):
        return max_seqlen
    is_on_device = isinstance(max_seqlen, Tensor) and not max_seqlen.is_cpu
    return tokens if is_on_device or torch.compiler.is_compiling() else operator.index(max_seqlen)


def _check_length(
    length: int, cache: Tensor, k: Tensor | None, cosines: Tensor | None, table: Tensor | None
) -> None:
    """The operator takes lengths on the device, where a GPU cannot go on after refusing one."""
    ranks = (cache, 4), (k, 4), (cosines, 2), (table, 2)
    if any(tensor is not None and tensor.dim() != rank for tensor, rank in ranks):
        return  # The operator names that.
    tokens = 0 if k is None else k.shape[1]
    capacity = cache.shape[1] * (1 if table is None else table.shape[1])
    if _is_known(length < 0):
        fault = "is negative. Pass the number of slots in use."
    elif _is_known(length + tokens > capacity):
        fault = (
            f"and {tokens} new tokens exceed the cache's capacity of {capacity}. Give it more room."
        )
    elif cosines is not None and tokens > 0 and _is_known(length + tokens > cosines.shape[0]):
        fault = (
            f"and {tokens} new tokens reach beyond the {cosines.shape[0]} rows of rotary_cos and "
            "rotary_sin. Give them more rows."
        )
    else:
        return
    raise RuntimeError(f"flash_attn_with_kvcache: cache_seqlens={length} {fault}")


def _is_known(condition: bool) -> bool:
    """A tracer cannot decide about a number that came from a tensor. The device does then."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


def _cast_to(dtype: torch.dtype, tensor: Any) -> Any:
    return tensor.to(dtype) if tensor is not None and tensor.is_floating_point() else tensor


def _lse(
    maxima: Tensor, sums: Tensor, q: Tensor, scale: float | None, options: dict[str, Any]
) -> Tensor:
    """In this interface a row that sees no key has +inf."""
    call = {"q": q, "scale": scale, **options}
    return log_sum_exp(maxima, sums, call).masked_fill(sums == 0, math.inf)
