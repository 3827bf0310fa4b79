"""Makes `attn_implementation="tilelang"` known to Hugging Face transformers.

Importing transformers takes seconds, so this waits until the program does that itself.
"""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._attention import attend
from ._imports import after_import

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
    for name, feature in (("softcap", "capped scores"), ("s_aux", "attention sinks")):
        if options.get(name) is not None:
            raise ValueError(
                f'attn_implementation="{NAME}" has no {feature}, which this model uses ({name}). '
                'Use attn_implementation="eager".'
            )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds causality, padding and windows. Without one, a lone query sees every key.
    causal = False
    if is_causal and attention_mask is None and query.shape[2] > 1:
        causal = True

    mask = attention_mask
    if position_bias is not None:
        if mask is None:
            mask = position_bias
        elif mask.dtype == torch.bool:
            mask = position_bias.where(mask, -torch.inf)
        else:
            mask = position_bias + mask
    out = attend(query, key, value, mask, dropout, causal, scaling, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None


def _register(models: ModuleType) -> None:
    masks = sys.modules.get("transformers.masking_utils")
    # Without a mask function a model would ignore padding, so an old release gets neither.
    if masks is not None and hasattr(masks, "AttentionMaskInterface"):
        masks.AttentionMaskInterface.register(NAME, masks.sdpa_mask)
        models.AttentionInterface.register(NAME, attention)


after_import("transformers.modeling_utils", _register)
