"""Makes `attn_implementation="tilelang"` known to Hugging Face transformers.

Importing transformers takes seconds, so this waits until the program does that itself.
"""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import _fallbacks
from ._attention import attend, attend_with_rules
from ._flash_attn import flash_attn_varlen_func
from ._imports import after_import
from ._operators import autocast
from ._transformers_masks import DeferredMask, deferring, sequence_numbers

NAME = "tilelang"


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, head size), and gives (batch, length, heads, head size)."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    window, offsets = options.get("sliding_window"), options.get("cu_seq_lens_q")
    rules: dict[str, Any] = {
        "softcap": options.get("softcap") or 0.0,
        "sinks": options.get("s_aux"),
    }
    queries, keys = query.shape[2], key.shape[2]

    # A mask holds causality, padding and windows. Without one, a lone query stands at the last key.
    mask, causal, lower_right = attention_mask, False, False
    if isinstance(mask, DeferredMask):
        may_ask = is_causal and not torch.compiler.is_compiling()
        mask = None if may_ask and mask.is_causal_within(window, offsets) else mask.built
    if is_causal and mask is None and queries > 1:
        causal = True
    if mask is None and (queries == 1 or attention_mask is not None):
        lower_right = True
    if mask is None and window is not None and keys > window:
        rules["window_size"] = window - 1, 0 if causal else window - 1
    if position_bias is not None:
        mask = _joined(position_bias, mask)

    if torch._C._is_any_autocast_enabled():
        query, key, value = map(autocast.cast, (query, key, value))
    if offsets is not None:
        key_offsets = offsets if options.get("cu_seq_lens_k") is None else options["cu_seq_lens_k"]
        if mask is None and _fallbacks.reason_for(query, key, value, None) is None:
            q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
            layout = offsets.int(), key_offsets.int(), options.get("max_length_q") or queries, keys
            out = flash_attn_varlen_func(q, k, v, *layout, dropout, scaling, causal, **rules)
            return out.unflatten(0, (-1, queries)), None
        rows = sequence_numbers(offsets, query.shape[0], queries)[:, None, :, None]
        mask = _joined(
            mask, rows == sequence_numbers(key_offsets, key.shape[0], keys)[:, None, None]
        )

    arguments = query, key, value, mask, dropout, causal, scaling
    if rules["softcap"] or rules["sinks"] is not None or "window_size" in rules:
        out = attend_with_rules(*arguments, lower_right, rules)
    else:
        out = attend(*arguments, enable_gqa=True, lower_right=causal and lower_right)
    return out.transpose(1, 2).contiguous(), None


def _joined(mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    """`mask` is a float one if either is."""
    if mask is None or other is None:
        return other if mask is None else mask
    if other.dtype != torch.bool:
        return mask + other
    return mask & other if mask.dtype == torch.bool else mask.where(other, -torch.inf)


def _register(models: ModuleType) -> None:
    masks = sys.modules.get("transformers.masking_utils")
    # Without a mask function a model would ignore padding, so an old release gets neither.
    if masks is not None and hasattr(masks, "AttentionMaskInterface"):
        masks.AttentionMaskInterface.register(NAME, deferring(masks.sdpa_mask))
        models.AttentionInterface.register(NAME, attention)


after_import("transformers.modeling_utils", _register)
