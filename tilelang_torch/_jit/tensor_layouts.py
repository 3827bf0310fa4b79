"""Remembers which tensors a kernel wrote under a `T.Layout`, so that the next one agrees."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..language.builder import Parameter

laid_out = WeakIdKeyDictionary()
"""For each such tensor: its version then, the layout's fingerprint and the kernel's name."""


def check(
    name: str, readers: Mapping[int, tuple[Parameter, int | None]], values: Sequence[Any]
) -> None:
    """`readers` has the parameter and its layout for each position whose values the kernel uses."""
    for position, (parameter, layout) in readers.items():
        tensor = values[position]
        version, found, writer = laid_out.get(tensor, (None, layout, ""))
        if found != layout and version == _version(tensor):
            raise RuntimeError(
                f"{name}: {writer} wrote {parameter.name} under a T.Layout, and this kernel has "
                f"{'none' if layout is None else 'another'} for it. Annotate both alike, or pass "
                f"{parameter.name}[:] to take the elements as they lie."
            )


def note(name: str, writers: Mapping[int, int | None], values: Sequence[Any]) -> None:
    for position, layout in writers.items():
        if layout is None:
            laid_out.pop(values[position], None)
        else:
            laid_out[values[position]] = _version(values[position]), layout, name


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
