"""Masks for transformers that are built only if something reads them.

A sliding window or a packed batch would otherwise cost a mask of length x length, where the kernels
need two numbers or the sequences' offsets. Only the attention call knows those, so the mask keeps
its recipe until then, and says whether they describe it.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class DeferredMask(Tensor):
    """Each of its rows shows one run of keys. Its last query stands at its last key."""

    _build: Callable[..., Tensor]
    _recipe: dict[str, Any]
    _answers: dict[int | None, tuple[Tensor | None, bool]]

    def __new__(cls, build: Callable[..., Tensor], recipe: dict[str, Any]) -> "DeferredMask":
        shape = recipe["batch_size"], 1, recipe["q_length"], recipe["kv_length"]
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=recipe["device"])
        mask._build, mask._recipe, mask._answers = build, recipe, {}
        return mask

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any, options: Any = None) -> Any:  # type: ignore[override]
        if operator is torch.ops.aten.detach.default:  # As checkpointing does.
            return cls(arguments[0]._build, arguments[0]._recipe)
        arguments, options = tree_map_only(cls, lambda mask: mask.built, (arguments, options or {}))
        return operator(*arguments, **options)

    @cached_property
    def built(self) -> Tensor:
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return self._build(**{**self._recipe, **skips})

    def is_causal_within(self, window: int | None, offsets: Tensor | None) -> bool:
        """Whether a query sees just the latest `window` keys of its own packed sequence."""
        if window not in self._answers or self._answers[window][0] is not offsets:
            self._answers[window] = offsets, self._has_edges(window, offsets)
        return self._answers[window][1]

    def _has_edges(self, window: int | None, offsets: Tensor | None) -> bool:
        batch, _, queries, keys = self.shape
        items = torch.arange(batch, device=self.device)[:, None]
        last = torch.arange(keys - queries, keys, device=self.device).expand(batch, -1)
        first = (last - (window or keys) + 1).clamp(min=0)
        if offsets is not None:
            starts = offsets[sequence_numbers(offsets, batch, queries)]
            first = first.maximum(starts - items * queries)

        def shows(key: Tensor) -> Tensor:
            offset, inside = self._recipe["kv_offset"], key.clamp(0, keys - 1)
            shown: Tensor = self._recipe["mask_function"](items, 0, last + offset, inside + offset)
            return shown & (key == inside)

        return bool((shows(first) & shows(last) & ~shows(first - 1) & ~shows(last + 1)).all())


def sequence_numbers(offsets: Tensor, batch: int, length: int) -> Tensor:
    """Of each token, where the offsets count through the whole batch."""
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.searchsorted(offsets, tokens, right=True) - 1


def deferring(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`build` is transformers' `sdpa_mask`."""

    def mask_function(*arguments: Any, **recipe: Any) -> Tensor:
        if arguments or torch.compiler.is_compiling() or not _may_defer(recipe):
            return build(*arguments, **recipe)
        return DeferredMask(build, recipe)

    return mask_function


def _may_defer(recipe: dict[str, Any]) -> bool:
    sizes: list[Any] = [
        recipe.get(name) for name in ("q_length", "q_offset", "kv_length", "kv_offset")
    ]
    if not all(type(size) is int for size in sizes) or "device" not in recipe:
        return False
    queries, first_query, keys, first_key = sizes
    is_windowed = keys >= (recipe.get("local_size") or keys + 1)
    may_be_none = recipe.get("allow_is_causal_skip", True) or recipe.get(
        "allow_is_bidirectional_skip"
    )
    if (
        queries == 1
        or first_query + queries != first_key + keys
        or (may_be_none and not is_windowed)
        or recipe.get("use_vmap", True)  # A model's own rule, which may be anything.
        or (
            torch.device(recipe["device"]).type == "cuda"
            and torch.cuda.is_current_stream_capturing()
        )
        or torch.device(recipe["device"]).type == "meta"
    ):
        return False
    padding = recipe.get("attention_mask")
    return padding is None or (padding.shape[-1] >= first_key + keys and bool(padding.all()))
