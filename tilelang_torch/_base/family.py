"""The record of a family of kernels. The commands, `verify` and the FLOP counter know no more."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .cases import Case, Sample, Subject
from .flops import Count
from .library import Call
from .references import Reference


@dataclass(frozen=True)
class Family:
    """Each module of `_families` has one, as `FAMILY`.

    As it is imported, that module also registers its operators' fake kernels and derivatives.
    """

    references: Mapping[Any, Reference]
    """For each operator that launches kernels, how its results are judged."""
    flops: Mapping[Any, Callable[[Call], Count]]
    """By operator, what `FlopCounterMode` counts."""
    subjects: Sequence[Subject]
    """What `inspect`, `tune` and `warm` can be asked for."""
    quick: Sequence[Case]
    """What `selftest --quick` checks: every kernel, in as few compilations as that takes."""
    large: Sequence[Case] = ()
    """What `selftest` also checks. Shapes that fill a GPU get the tiles that real work gets."""
    timed: Sequence[Case] = ()
    crowded: Sequence[Sample] = ()
    """The common calls that need the most registers. `doctor` sees whether they spill."""
    composites: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    """Public operators whose C++ kernel calls no inner one. `verify` runs these in its place."""
    unseen: Callable[[Any, Call, Any], Call] = lambda operator, call, results: {}
    """`verify` shows it every call. It gives what the call's reference needs of earlier ones."""
