"""Makes `attn_implementation="tilelang"` known to Hugging Face transformers.

Importing transformers takes seconds, so this waits until the program does that itself.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base import autocast
from ..._base.imports import after_import
from ..._families.attention.formulas import causal_mask
from .. import reasons
from ..flash_attn import flash_attn_varlen_func
from ..sdpa.function import attend, attend_with_rules
from . import absorbed as absorbed
from . import keywords as keywords
from .latents import Unexpanded
from .masks import DeferredMask, deferring, sequence_numbers
from .models import NAME, WITH_EAGER_MASKS, check_on_loading


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Unexpanded,
    value: Tensor | Unexpanded,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, head size), and gives (batch, length, heads, head size)."""
    keywords.check(module, options, getattr(module, "_tilelang_words", None))
    if isinstance(key, Unexpanded):
        is_plain = not dropout and position_bias is None
        if is_plain and absorbed.serves(module, query, key, attention_mask, options):
            return absorbed.attend(module, query, key, attention_mask, scaling, options), None
        key, value = key.expand(module, key.latents, key.rotaries)
    assert not isinstance(value, Unexpanded)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    takes_offsets = getattr(module, "_tilelang_takes_offsets", is_causal)
    offsets = options.get("cu_seq_lens_q") if takes_offsets else None
    rules: dict[str, Any] = {
        "softcap": options.get("softcap") or 0.0,
        "sinks": options.get("s_aux"),
    }
    query_sinks = options.get("sinks")
    queries, keys = query.shape[2], key.shape[2]

    # A mask holds causality, padding and windows. Without one, a lone query stands at the last key.
    mask, lower_right = attention_mask, attention_mask is None and queries == 1
    causal = is_causal and mask is None and queries > 1
    if isinstance(mask, DeferredMask):
        window = options.get("sliding_window")
        may_ask = is_causal and query_sinks is None and not torch.compiler.is_compiling()
        if may_ask and isinstance(window, int | None) and mask.is_causal_within(window, offsets):
            mask, causal, lower_right = None, True, True
            if window is not None and keys > window:
                rules["window_size"] = window - 1, 0
        else:
            mask = mask.built
    if position_bias is not None:
        mask = _joined(position_bias, mask)
    if options.get("indices") is not None:
        mask = _joined(mask, _selection(options["indices"], query.shape[1], keys))

    if torch._C._is_any_autocast_enabled():
        query, key, value = map(autocast.cast, (query, key, value))
    if offsets is not None:
        key_offsets = offsets if options.get("cu_seq_lens_k") is None else options["cu_seq_lens_k"]
        skipped = offsets[-1] - query.shape[0] * queries  # A layer may keep only the last queries.
        torch._assert_async(skipped >= 0, "cu_seq_lens_q ends before the row of tokens does.")
        is_plain = mask is None and query_sinks is None
        if is_plain and reasons.reason_for(query, key, value, None) is None:
            q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
            layout = offsets.int(), key_offsets.int(), options.get("max_length_q") or queries, keys
            out = flash_attn_varlen_func(q, k, v, *layout, dropout, scaling, causal, **rules)
            return out.unflatten(0, (-1, queries)), None
        rows = sequence_numbers(offsets - skipped, query.shape[0], queries)[:, None, :, None]
        mask = _joined(
            mask, rows == sequence_numbers(key_offsets, key.shape[0], keys)[:, None, None]
        )

    if query_sinks is not None:
        # The kernels take one sink for a head. One for each query is a key of zeros, with a bias.
        if causal:
            mask, causal = _joined(mask, causal_mask(query, key, 0)), False
        mask = _with_sinks(mask, query_sinks.to(query.dtype), query, keys)
        key, value = (F.pad(tensor, (0, 0, 0, 1)) for tensor in (key, value))

    arguments = query, key, value, mask, dropout, causal, scaling
    if rules["softcap"] or rules["sinks"] is not None or "window_size" in rules:
        out = attend_with_rules(*arguments, lower_right, rules)
    else:
        out = attend(*arguments, enable_gqa=True, lower_right=causal and lower_right)
    return out.transpose(1, 2).contiguous(), None


def attention_with_eager_masks(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Unexpanded,
    value: Tensor | Unexpanded,
    attention_mask: Tensor | None,
    *arguments: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """As in eager attention, only a mask makes it causal."""
    options["is_causal"] = attention_mask is not None
    return attention(module, query, key, value, attention_mask, *arguments, **options)


def _selection(indices: Tensor, heads: int, keys: int) -> Tensor:
    """The mask for (batch, queries, chosen keys), with or without a dimension of heads.

    An index that names no key fills an unused place.
    """
    if indices.dim() == 3:
        indices = indices[:, None]
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    chosen = places.new_zeros(*places.shape[:3], keys + 1, dtype=torch.bool)
    chosen = chosen.scatter_(-1, places, True)[..., :keys]
    return chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(heads // len(chosen[0]), 1)


def _with_sinks(mask: Tensor | None, sinks: Tensor, query: Tensor, keys: int) -> Tensor:
    """A float mask whose last column holds the sinks."""
    rows = query.shape[:3]
    bias = _joined(sinks.new_zeros(()), mask)
    assert bias is not None
    return torch.cat([bias.expand(*rows, keys), sinks.expand(*rows, 1)], -1)


def _joined(mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    """`mask` is a float one if either is."""
    if mask is None or other is None:
        return other if mask is None else mask
    if other.dtype != torch.bool:
        return mask + other
    return mask & other if mask.dtype == torch.bool else mask.where(other, -torch.inf)


def _register(models: ModuleType) -> None:
    name = "transformers.masking_utils"  # Not every model imports it.
    masks = import_module(name) if find_spec(name) else None
    # Without a mask function a model would ignore padding, so an old release gets neither.
    if masks is not None and hasattr(masks, "AttentionMaskInterface"):
        masks.AttentionMaskInterface.register(NAME, deferring(masks.sdpa_mask))
        models.AttentionInterface.register(NAME, attention)
        eager_masks = deferring(masks.eager_mask, additive=True)
        masks.AttentionMaskInterface.register(WITH_EAGER_MASKS, eager_masks)
        models.AttentionInterface.register(WITH_EAGER_MASKS, attention_with_eager_masks)
        check_on_loading(models.PreTrainedModel)


after_import("transformers.modeling_utils", _register)
