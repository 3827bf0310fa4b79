"""Keeps transformers' layers of multi-head latent attention from expanding their cache.

Such a layer caches one latent and one rotary key for each token. On every call, its `expand_kv`
makes each head's keys and values of them all, and the layer hands those to its attention function.
Under our attention that method only wraps its arguments, and the attention function decides.
"""

import inspect
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .code import mentions, uses_of_variables

Expansion = Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass
class Unexpanded:
    """Stands for a layer's keys or values. It is no tensor, so nothing can mistake it for them."""

    latents: Tensor
    """(batch, 1, keys, rank)"""
    rotaries: Tensor
    """(batch, 1, keys, rotary size)"""
    shape: tuple[int, ...]
    expand: Expansion


def defer_expansion(kind: type[Any], implementations: Container[str]) -> None:
    """Changes nothing for a layer that trains, or that has another implementation."""
    if not hasattr(kind, "expand_kv") or hasattr(vars(kind).get("expand_kv"), "_tilelang_expand"):
        return
    expand: Expansion = getattr(kind.expand_kv, "_tilelang_expand", kind.expand_kv)
    if not (_only_hands_them_on(kind) and _is_one_projection(expand)):
        return
    forward = kind.forward

    def expand_kv(layer: Any, *arguments: Tensor, **options: Tensor) -> tuple[Any, Any]:
        defers = (
            layer.config._attn_implementation in implementations
            and not layer.training
            and type(layer) is kind
            and kind.expand_kv is expand_kv
            and "expand_kv" not in layer.__dict__
            and runs(layer, forward)
        )
        if options or not defers:
            return expand(layer, *arguments, **options)
        latents, rotaries = arguments
        widths = layer.qk_nope_head_dim + layer.qk_rope_head_dim, layer.v_head_dim
        rows = latents.shape[0], layer.num_heads, latents.shape[2]
        keys, values = (Unexpanded(latents, rotaries, (*rows, width), expand) for width in widths)
        return keys, values

    kind.expand_kv = wraps(expand)(expand_kv)
    vars(expand_kv)["_tilelang_expand"] = expand


def runs(module: Any, forward: Callable[..., Any]) -> bool:
    """Whether that is still its method. accelerate may wrap it, to move tensors between devices."""
    if type(module).forward is not forward:
        return False
    # Dynamo guards on reading the attribute, and not on looking in `__dict__`.
    if isinstance(module.forward, MethodType) and "forward" not in module.__dict__:
        return True
    hook = getattr(module, "_hf_hook", None)
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and getattr(getattr(module.forward, "func", None), "__module__", "") == "accelerate.hooks"
        and getattr(module._old_forward, "__func__", None) is forward
    )


def _only_hands_them_on(kind: type[Any]) -> bool:
    """Whether it reads just the shapes of its keys and values, and any mask that it makes is
    that of its `indices`. Other code than transformers' own gets no such trust.
    """
    forward = inspect.unwrap(kind.forward)
    if not forward.__module__.startswith("transformers.models."):
        return False
    uses = uses_of_variables(forward)
    expanded = [use for use in uses if use[1] in ("key_states", "value_states")]
    made = [("store", "key_states"), ("store", "value_states")]
    given = [("load", "key_states"), ("load", "value_states"), ("load", "attention_mask")]
    code = mentions(kind, "forward")
    is_sparse = "indices" in code.strings
    return (
        [use for use in expanded if use[0] != "shape"] == made + given[:2]
        and any(uses[start : start + 3] == given for start in range(len(uses)))
        and is_sparse == ("build_attention_mask_from_topk" in code.names)
        and uses.count(("store", "attention_mask")) == is_sparse
    )


@cache
def _is_one_projection(expand: Expansion) -> bool:
    """Whether `kv_b_proj` gives each head's key, less the rotary part, and then its value."""
    with _disable_current_modes(), suppress(AttributeError, RuntimeError, TypeError, ValueError):
        numbers = torch.arange(1, 131, dtype=torch.float64, device="cpu").sin()
        latents, rotaries, projected = numbers.view(2, 1, 5, 13).split([2, 1, 10], -1)
        layer = SimpleNamespace(
            qk_nope_head_dim=3,
            qk_rope_head_dim=1,
            v_head_dim=2,
            kv_b_proj=lambda given: projected.contiguous() if given is latents else None,
        )
        keys, values = projected.reshape(2, 5, 2, 5).transpose(1, 2).split([3, 2], -1)
        keys = torch.cat([keys, rotaries.expand(-1, 2, -1, -1)], -1)
        found_keys, found_values = expand(layer, latents, rotaries)
        return torch.equal(found_keys, keys) and torch.equal(found_values, values)
    return False
