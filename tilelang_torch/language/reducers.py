"""Reducers: tiles that many iterations of a parallel loop may update at once.

Each iteration gets an element of its own in a larger fragment, and finalising reduces that:

    for i, j in T.Parallel(m, n):           parallel i < m, j < n {
        total[i] += x[i, j]           ->      total_parts[i, j] = total_parts[i, j] + x[i, j] }
    T.finalize_reducer(total)               reduce sum total_parts -> total along 1 accumulate
"""

import math
from typing import Any

from . import scalars
from .blocks import Block
from .buffers import Buffer, Element, Indices, Region, Shape, Tile, allocate, declare
from .builder import current
from .copies import copy
from .errors import TraceError, not_built
from .expressions import DType, Expr, Integer, Scalar, text_of
from .loops import parallel_nest
from .operations import fill
from .reductions import Reduction
from .text import Name

_COMBINE: dict[str, Any] = {"sum": lambda a, b: a + b, "max": scalars.max, "min": scalars.min}


class Reducer(Buffer):
    def __init__(self, shape: Shape, dtype: object, kind: str) -> None:
        super().__init__(Name(), "fragment", shape, dtype)
        self.kind = kind
        self._start: Block | None = None  # Where parts are initialised; None once finalised.
        self._parts: dict[object, Buffer] = {}

    @property
    def identity(self) -> Scalar:
        if self.kind == "sum":
            return 0
        if not isinstance(self.dtype, DType) or self.dtype.is_float:
            return -math.inf if self.kind == "max" else math.inf
        return (scalars.min_value if self.kind == "max" else scalars.max_value)(self.dtype)

    def note_fill(self) -> None:
        self._start, self._parts = Block(), {}
        current().blocks[-1].add(self._start)

    def load(self, indices: Indices) -> Expr:
        return self._part(indices) if self._is_shared_out() else super().load(indices)

    def store(self, indices: Indices, value: object, operator: str = "=") -> None:
        if not self._is_shared_out():
            super().store(indices, value, operator)
            return
        part: Any = self._part(indices)
        part.store(value if operator == "=" else part + value)

    def _is_shared_out(self) -> bool:
        return self._start is not None and bool(current().parallel_loops)

    def _part(self, indices: Indices) -> Element:
        """The reducer's indices, followed by those of the loop that are not among them."""
        builder = current()
        texts = [text_of(index) for index in indices]
        loop = [index for each in builder.parallel_loops for index in each.indices]
        others = [index for index in loop if (index.name,) not in texts]
        shape: list[Integer] = [*self.shape, *(index.extent for index in others)]
        key = tuple(map(text_of, shape))
        if key not in self._parts and self._start:
            self._parts[key] = allocate("a reducer", "fragment", shape, self.dtype, f"{self}_parts")
            text = ("fill ", self._parts[key].name, ", ", *text_of(self.identity))
            self._start.add(builder.line(text, Region(self._parts[key]).store))
        return Element(self._parts[key], [*indices, *(index.value for index in others)])

    def finalize(self) -> None:
        self._start = None
        reduce = Reduction(self.kind)
        for parts in self._parts.values():
            while len(parts.shape) > len(self.shape) + 1:
                fewer = allocate("a reducer", "fragment", parts.shape[:-1], self.dtype, str(parts))
                reduce(parts, fewer)
                parts = fewer
            if len(parts.shape) > len(self.shape):
                reduce(parts, self, clear=False)
            else:
                with parallel_nest(self.shape) as at:
                    self[at] = _COMBINE[self.kind](self[at], parts[at])
        self._parts = {}


def alloc_reducer(shape: Shape, dtype: object, op: str = "sum", replication: object = None) -> Any:
    """A fragment that starts as the identity of `op`: "sum", "max" or "min"."""
    if op not in _COMBINE:
        raise not_built(f"T.alloc_reducer with op={op!r}", 'Use "sum", "max" or "min".')
    reducer = Reducer(shape, dtype, op)
    declare("T.alloc_reducer", reducer)
    reducer_init(reducer)
    return reducer


def reducer_init(reducer: Buffer, init: "Scalar | None" = None) -> None:
    """Starts again, from `init` or from the identity. So do T.fill and T.clear."""
    fill(reducer, _checked("T.reducer_init", reducer).identity if init is None else init)


def reducer_update(target: Element, value: Scalar) -> None:
    """Combines `value` into `target`, an element of a reducer."""
    reducer = _checked("T.reducer_update", getattr(target, "buffer", target))
    target.store(_COMBINE[reducer.kind](target, value))


def finalize_reducer(
    reducer: Buffer, dst: Tile | None = None, batch: int = 1, annotations: object = None
) -> None:
    """Completes the updates. The result can then be read in the reducer, and in `dst`."""
    _checked("T.finalize_reducer", reducer).finalize()
    if dst is not None:
        copy(reducer, dst)


def _checked(user: str, reducer: object) -> Reducer:
    if not isinstance(reducer, Reducer):
        raise TraceError(f"{user} got `{reducer}`. Allocate it with T.alloc_reducer.")
    return reducer
