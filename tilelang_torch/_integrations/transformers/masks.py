"""Masks for transformers that are built only if something reads them.

A sliding window or a packed batch would otherwise cost a mask of length x length, where the kernels
need two numbers or the sequences' offsets. Only the attention call knows those, so the mask keeps
its recipe until then, and says whether they describe it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Whether, in an item of the batch, the query at one key sees another."""


class DeferredMask(Tensor):
    """Each of its rows shows one run of keys. Its last query stands at its last key."""

    _build: Callable[[], Tensor]
    _shows: Rule | None
    _answers: dict[int | None, tuple[Tensor | None, bool]]

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: Any,
        build: Callable[[], Tensor],
        shows: Rule | None = None,
    ) -> "DeferredMask":
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask._build, mask._shows, mask._answers = build, shows, {}
        return mask

    @cached_property
    def built(self) -> Tensor:
        return self._build()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any, options: Any = None) -> Any:
        if operator is torch.ops.aten.detach.default and (mask := arguments[0])._is_unread():
            # As checkpointing needs.
            return cls(mask.shape, mask.dtype, mask.device, mask._build, mask._shows)
        arguments, options = tree_map_only(cls, lambda mask: mask.built, (arguments, options or {}))
        return operator(*arguments, **options)

    # A layer that is compiled by itself gets the built mask, through these two.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["built"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, __: Any) -> Tensor:
        built = inner["built"]
        return DeferredMask(shape, built.dtype, built.device, lambda: built)

    def _is_unread(self) -> bool:
        """Whatever has read it may also have written to it, and its recipe would not show that."""
        return self._shows is not None and "built" not in vars(self)

    def is_causal_within(self, window: int | None, offsets: Tensor | None) -> bool:
        """Whether, of its own packed sequence, a query sees just the latest `window` keys."""
        if self._shows is None or not self._is_unread():
            return False
        if window not in self._answers or self._answers[window][0] is not offsets:
            # Some models' masks part the sequences, and others leave that to the offsets.
            has_edges = partial(self._has_edges, self._shows, window)
            answer = has_edges(offsets) or (offsets is not None and has_edges(None))
            self._answers[window] = offsets, answer
        return self._answers[window][1]

    def _has_edges(self, rule: Rule, window: int | None, offsets: Tensor | None) -> bool:
        batch, _, queries, keys = self.shape
        items = torch.arange(batch, device=self.device)[:, None]
        last = torch.arange(keys - queries, keys, device=self.device).expand(batch, -1)
        first = (last - (window or keys) + 1).clamp(min=0)
        if offsets is not None:
            starts = offsets[sequence_numbers(offsets, batch, queries)]
            first = first.maximum(starts - items * queries)

        def shows(key: Tensor) -> Tensor:
            inside = key.clamp(0, keys - 1)
            return rule(items, last, inside) & (key == inside)

        return bool((shows(first) & shows(last) & ~shows(first - 1) & ~shows(last + 1)).all())


def sequence_numbers(offsets: Tensor, batch: int, length: int) -> Tensor:
    """Of each token, where the offsets count through the whole batch."""
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.searchsorted(offsets, tokens, right=True) - 1


def deferring(build: Callable[..., Tensor], additive: bool = False) -> Callable[..., Tensor]:
    """`build` is transformers' `sdpa_mask` or, if `additive`, its `eager_mask`."""

    def mask_function(*arguments: Any, **recipe: Any) -> Tensor:
        if additive:
            recipe["allow_is_causal_skip"] = False
        if arguments or torch.compiler.is_compiling() or not _may_defer(recipe):
            return build(*arguments, **recipe)

        def shows(item: Tensor, place: Tensor, key: Tensor) -> Any:
            first = recipe["kv_offset"]
            return recipe["mask_function"](item, 0, first + place, first + key)

        shape = recipe["batch_size"], 1, recipe["q_length"], recipe["kv_length"]
        whole = recipe | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        dtype = recipe.get("dtype", torch.float32) if additive else torch.bool
        return DeferredMask(shape, dtype, recipe["device"], partial(build, **whole), shows)

    return mask_function


def _may_defer(recipe: dict[str, Any]) -> bool:
    sizes: list[Any] = [
        recipe.get(name) for name in ("q_length", "q_offset", "kv_length", "kv_offset")
    ]
    if not all(type(size) is int for size in sizes) or "device" not in recipe:
        return False
    queries, first_query, keys, first_key = sizes
    device = torch.device(recipe["device"]).type
    is_windowed = keys >= (recipe.get("local_size") or keys + 1)
    may_be_none = recipe.get("allow_is_causal_skip", True) or recipe.get(
        "allow_is_bidirectional_skip"
    )
    if (
        queries == 1
        or first_query + queries != first_key + keys
        or (may_be_none and not is_windowed)
        or recipe.get("use_vmap", True)  # A model's own rule, which may be anything.
        or (device == "cuda" and torch.cuda.is_current_stream_capturing())
        or device == "meta"
    ):
        return False
    padding = recipe.get("attention_mask")
    return padding is None or (padding.shape[-1] >= first_key + keys and bool(padding.all()))
