"""The kernels that one function has led to, by what each trace depended on."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .kernel import JITKernel
from .sizes import Reading
from .snapshot import PLAIN_TYPES, Snapshot, take_snapshot

MOST_KERNELS = 1024

_EXACT_TYPES = PLAIN_TYPES - {float, complex}  # 0.0 equals -0.0, and no NaN equals another.
_clock = itertools.count()


@dataclass(eq=False)
class Variant:
    """What one choice of settings, and one state of all else that the function reads, led to."""

    key: Hashable
    holds: Snapshot
    readings: list[Reading] | None = None  # Of the constants, once a call has tensors.
    kernels: dict[tuple[int, ...], JITKernel] = field(default_factory=dict)
    last_uses: dict[tuple[int, ...], int] = field(default_factory=lambda: {(): next(_clock)})

    def use(self, sizes: tuple[int, ...]) -> JITKernel | None:
        if (kernel := self.kernels.get(sizes)) is not None:
            self.last_uses[sizes] = next(_clock)
        return kernel


class Variants:
    """Keeps `MOST_KERNELS`. It takes no lock: threads that race only trace once more."""

    def __init__(self, *functions: object) -> None:
        self.functions = functions
        self._by_key: dict[Hashable, tuple[Variant, ...]] = {}

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Variant:
        values = (*args, *kwargs.values())
        types = tuple(map(type, values))  # 1, 1.0 and True are equal, but trace differently.
        key = (values if _EXACT_TYPES.issuperset(types) else _outline(values), types, *kwargs)
        known = self._by_key.get(key, ())
        for variant in known:
            if variant.holds(self.functions, values):
                if variant is not known[0]:
                    self._by_key[key] = (variant, *self._without(variant))
                return variant
        variant = Variant(key, take_snapshot(self.functions, values))
        self._by_key[key] = (variant, *known)
        self.trim()
        return variant

    def trim(self) -> None:
        """If there are too many kernels, drops the one that was used longest ago."""
        variants = list(itertools.chain(*list(self._by_key.values())))
        if sum(len(each.kernels) or 1 for each in variants) <= MOST_KERNELS:
            return
        entries = [(each, sizes) for each in variants for sizes in list(each.kernels) or [()]]
        variant, sizes = min(entries, key=lambda entry: entry[0].last_uses.get(entry[1], -1))
        variant.kernels.pop(sizes, None)
        variant.last_uses.pop(sizes, None)
        if variant.kernels:
            return
        if others := self._without(variant):
            self._by_key[variant.key] = others
        else:
            self._by_key.pop(variant.key, None)

    def _without(self, variant: Variant) -> tuple[Variant, ...]:
        return tuple(each for each in self._by_key.get(variant.key, ()) if each is not variant)


def _outline(value: Any) -> Hashable:
    """A key with the plain values in a setting. The snapshot tells other objects apart."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        return value if kind in _EXACT_TYPES else repr(value)
    if isinstance(value, tuple | list):
        return tuple([_outline(item) for item in value])
    if isinstance(value, Mapping):
        return _outline(list(value.items()))
    if isinstance(value, Tensor) or not isinstance(value, Hashable):
        raise TypeError(
            f"a {kind.__name__} is passed as a compile-time value. Use numbers, strings, "
            "types and containers of them; annotate a tensor as `x: T.Tensor(shape, dtype)`."
        )
    return None
