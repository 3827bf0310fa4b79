"""Parallel loops that are wider than a fragment which they index.

TileLang runs only the part of a storing loop that lies in the fragment. It also lets another loop
read past the end, where each thread finds what it stored itself. Here such a fragment grows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .blocks import Block, KernelBlock, Line, ParallelLoop
from .errors import TraceError
from .expressions import Integer, all_of, as_expr, text_of
from .text import Name, Text

_COMPARISONS = frozenset((" < ", " <= ", " > ", " >= "))


@dataclass
class Overreach:
    """What goes past the end of one fragment."""

    fragment: Any
    loads: list[tuple[Text, ParallelLoop, tuple[int, ...]]] = field(default_factory=list)
    """Each one's text, its loop, and the shape that would hold it."""
    guards: list[tuple[Block, Sequence[Integer]]] = field(default_factory=list)
    """The branch that keeps each store inside, and its indices."""

    def settle(self, kernel: KernelBlock) -> None:
        found = [
            (line, shape)
            for text, loop, shape in self.loads
            if not loop.is_cut_short
            for line in loop.body
            if isinstance(line, Line) and _has(line.text, text)
            if _COMPARISONS.isdisjoint(line.text)  # The author may have seen to the range.
        ]
        if not found:
            return
        fragment = self.fragment
        lines = [x for part in (kernel, *kernel.later) for x in part.lines(0)]
        is_fixed = fragment.declared.text != fragment.declaration or any(
            _takes_a_region(line.text, fragment.name) for line in lines
        )
        if is_fixed or not self.guards:
            raise TraceError(
                f"{found[0][0].location} reads `{fragment}` as if it had shape {found[0][1]}, but "
                f"it has {fragment.shape}. Make the loop and the fragment agree."
            )
        fragment.shape = tuple(map(max, fragment.shape, *(shape for _, shape in found)))
        fragment.declared.text = fragment.declaration
        kernel.shapes[fragment.name] = fragment.shape
        for guard, indices in self.guards:
            pairs = zip(indices, fragment.shape, strict=True)
            guard.operands = text_of(all_of([as_expr(index) < size for index, size in pairs]))


def _has(text: Text, part: Text) -> bool:
    return any(text[n : n + len(part)] == part for n, each in enumerate(text) if each is part[0])


def _takes_a_region(text: Text, name: Name) -> bool:
    return name in text and str(text[0]).startswith(("copy ", "gemm ", "reduce "))
