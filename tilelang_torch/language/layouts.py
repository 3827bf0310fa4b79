"""Layouts that an author writes as functions, and their translation into the IR's digits.

A function is tabulated, and each dimension's digits are read off from where its steps lead:

    T.Layout((4, 8), lambda i, j: [j // 2, i, j % 2])
    i: 0 2 4 6              (offset 4 @2)
    j: 0 1 8 9 16 17 ...    (offset 2 @1) (offset 4 @8)
"""

import functools
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .buffers import Buffer, Indices, Shape, as_shape
from .errors import TraceError, caller
from .expressions import Integer, is_literal
from .text import Text

Point = tuple[int, ...]
Placing = Callable[[Point], Point]
"""From an element's indices to its position along each hardware axis."""


def flatten(indices: Indices, shape: Indices) -> Any:
    """An element's number in row-major order."""
    number = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=True):
        number = index if is_literal(number, 0) else number * size + index
    return number


class _Function:
    """What the two kinds of layout share."""

    def __init__(self, shape: Shape) -> None:
        self.shape = as_shape(shape)

    def check_shape(self, shape: Indices, subject: str) -> None:
        if repr(tuple(shape)) != repr(self.shape):
            raise TraceError(
                f"the layout has shape {self.shape}, but {subject} has {tuple(shape)}. "
                "Make the two agree."
            )

    def _tabulate(self, shape: Indices, subject: str, place: Placing) -> dict[Point, Point]:
        self.check_shape(shape, subject)
        table = {point: place(point) for point in itertools.product(*map(range, shape))}
        first_at: dict[Point, Point] = {}
        for point, position in table.items():
            if first_at.setdefault(position, point) != point:
                raise TraceError(
                    f"the layout of {subject} puts the elements {first_at[position]} and {point} "
                    "in one place. Give each a place of its own."
                )
        return table

    def __repr__(self) -> str:
        return f"T.{type(self).__name__}({self.shape})"


class Layout(_Function):
    """Where each element lies in memory.

    `forward_fn` maps an element's indices to indices of a row-major array, or to an offset.
    """

    def __init__(self, shape: Shape, forward_fn: Callable[..., Any]) -> None:
        super().__init__(shape)
        self._forward = forward_fn

    def __call__(self, *indices: Integer) -> list[Any]:
        return _as_list(self._forward(*indices))

    @functools.cached_property
    def output_shape(self) -> tuple[Integer, ...]:
        """Found from the edges that meet in the last element, since a tensor may be vast."""
        last = [size - 1 for size in self.shape]
        if not all(isinstance(size, int) for size in self.shape):
            return tuple(index + 1 for index in self(*last))
        edges = [
            self(*last[:dimension], index, *last[dimension + 1 :])
            for dimension, size in enumerate(self.shape)
            for index in range(size)
        ]
        return tuple(max(values) + 1 for values in zip(*edges, strict=True))

    @functools.cached_property
    def fingerprint(self) -> int:
        """Equal for two spellings of one function, whatever the tensor's sizes."""
        axes = range(len(self.shape))
        edges = ([n * (each == axis) for each in axes] for axis in axes for n in range(256))
        inner = ([n * (2 * each + 3) % 257 for each in axes] for n in range(256))
        return hash(repr([self(*point) for point in itertools.chain(edges, inner)]))

    def annotation(self, shape: Indices, subject: str) -> Text:
        places = self._tabulate(shape, subject, lambda point: tuple(self(*point)))
        extents = [max(values) + 1 for values in zip(*places.values(), strict=True)]
        offsets = {point: flatten(place, extents) for point, place in places.items()}
        for swizzle in _swizzles(max(offsets.values())):
            digits = _fit(shape, ("offset",), functools.partial(swizzle.undone, offsets))
            if digits:
                return (f" layout {{{digits}{swizzle}}}",)
        return _decline(subject)


class Fragment(_Function):
    """Which thread holds each element, and in which of its registers.

    `forward_fn` gives both, or `forward_thread_fn` and `forward_index_fn` one each. Registers that
    are not given follow row-major order. With `replicate`, the first two also take a copy's number.
    """

    def __init__(
        self,
        shape: Shape,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(shape)
        if forward_fn is None and forward_thread_fn is None:
            raise TraceError("T.Fragment got no function. Give forward_fn or forward_thread_fn.")
        self._functions: Any = forward_fn, forward_thread_fn, forward_index_fn
        self._first_copy = (0,) if replicate > 1 else ()  # The compiler fills spare threads itself.

    def annotation(self, shape: Indices, subject: str) -> Text:
        both, thread_of, index_of = self._functions
        used: Counter[int] = Counter()

        def place(point: Point) -> Point:
            if both:
                thread, index = both(*point, *self._first_copy)
            else:
                thread = thread_of(*point, *self._first_copy)
                index = index_of(*point) if index_of else used[thread]
            used[thread] += 1
            return (thread, *_as_list(index))

        places = self._tabulate(shape, subject, place)
        _, *extents = (max(values) + 1 for values in zip(*places.values(), strict=True))
        # The compiler splits the lanes among the warps, since only it knows their width.
        digits = _fit(
            shape, ("lane", "reg"), lambda at: (places[at][0], flatten(places[at][1:], extents))
        )
        return (f" layout {{{digits}}}",) if digits else _decline(subject)


def make_swizzled_layout(buffer: Buffer, k_major: bool = True, allow_pad: bool = True) -> None:
    """Asks for a layout free of bank conflicts. That is what a tile with no layout gets."""


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def _decline(subject: str) -> Text:
    warnings.warn(
        f"{caller()}: the layout of {subject} is not made of `//`, `%` and at most one XOR, so "
        "the compiler chooses another. The results are the same.",
        stacklevel=4,
    )
    return ()


class _Swizzle(NamedTuple):
    """As in csrc/layout/layout.h."""

    unit: int = 1
    period: int = 1
    phases: int = 1

    def undone(self, offsets: dict[Point, int], point: Point) -> Point:
        offset = offsets[point]
        return (offset ^ (offset // self.period % self.phases * self.unit),)

    def __str__(self) -> str:
        return f" swizzle {self.unit} {self.period} {self.phases}" if self.phases > 1 else ""


def _swizzles(largest_offset: int) -> Iterator[_Swizzle]:
    yield _Swizzle()
    powers = [2**bit for bit in range(largest_offset.bit_length())]
    for unit, period, phases in itertools.product(powers, powers, powers[1:]):
        if unit * phases <= period and period * phases <= 2 * powers[-1]:
            yield _Swizzle(unit, period, phases)


class _Digit(NamedTuple):
    axis: int
    extent: int
    stride: int


def _fit(shape: Any, axes: Sequence[str], place: Placing) -> str | None:
    """The digits of every dimension, if they give `place` for every element."""
    dimensions = [_digits_along(shape, dimension, place) for dimension in range(len(shape))]
    for point in itertools.product(*map(range, shape)):
        position = [0] * len(axes)
        for index, digits in zip(point, dimensions, strict=True):
            for axis, extent, stride in digits:
                index, digit = divmod(index, extent)
                position[axis] += digit * stride
        if tuple(position) != place(point):
            return None
    return "; ".join(
        " ".join(f"({axes[axis]} {extent} @{stride})" for axis, extent, stride in digits)
        for digits in dimensions
    )


def _digits_along(shape: Point, dimension: int, place: Placing) -> list[_Digit]:
    """A guess, from the elements whose other indices are zero."""

    def at(index: int) -> Point:
        return place(tuple(index if each == dimension else 0 for each in range(len(shape))))

    digits: list[_Digit] = []
    while (weight := math.prod(digit.extent for digit in digits)) < shape[dimension]:
        step = at(weight)
        extent = 2
        while extent * weight < shape[dimension] and at(extent * weight) == tuple(
            extent * each for each in step
        ):
            extent += 1
        digits.append(_Digit(step.index(max(step)), extent, max(step)))
    return digits
