"""Makes `attn_implementation="tilelang"` known to Hugging Face transformers.

Importing transformers takes seconds, so this waits until the program does that itself.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._attention import attend

NAME = "tilelang"
_MODELS = "transformers.modeling_utils"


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


class _RegisterOnImport:
    """A finder that leaves finding to the others, and registers once the module has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODELS:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run(module)
            if module.__name__ == _MODELS:  # An archive has one loader for all its modules.
                _register(module)

        spec.loader.exec_module = run_and_register  # type: ignore[method-assign]
        return spec


if _MODELS in sys.modules:
    _register(sys.modules[_MODELS])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
