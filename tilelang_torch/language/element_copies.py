"""Copies and fills that the IR's own cannot express, as loops over their elements."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from .buffers import Buffer, Element, Region, Span, allocate
from .builder import current
from .errors import TraceError, not_built
from .expressions import Expr, Integer, Scalar, all_of, is_literal, is_run_time, simplified
from .loops import parallel_nest, serial_loop, serial_nest
from .scalars import ceildiv, if_then_else
from .text import names_in

_MOST_AT_ONCE = 256  # Of an extent that may overlap its target. A longer one goes in pieces,
_PIECE = 64, 8  # which are this long in the last dimension, and in any other.


def wide_spans(region: Region) -> list[int]:
    return [
        place
        for place, (_, extent, _) in enumerate(region.spans)
        if extent is not None and not is_literal(extent, 1)
    ]


def disagreement(user: str, source: Region, target: Region) -> str:
    return (
        f"{user}: `{source}` has shape {source.shape}, but `{target}` has {target.shape}. "
        "Make the two agree."
    )


def copy_elements(user: str, source: Region, target: Region, operator: str) -> None:
    source, target = _settled(source, target), _settled(target, target)
    from_places, to_places = wide_spans(source), wide_spans(target)
    pairs: list[tuple[Any, Any]] = [
        (source.spans[here].extent, target.spans[there].extent)
        for here, there in zip(from_places, to_places, strict=False)
    ]
    if len(from_places) != len(to_places) or any(
        isinstance(given, int) and isinstance(wanted, int) and given != wanted
        for given, wanted in pairs
    ):
        raise TraceError(disagreement(user, source, target))
    extents = [wanted if is_run_time(given) else given for given, wanted in pairs]

    def value_at(indices: list[Expr]) -> Any:
        read = _element(source, indices)
        return if_then_else(all_of(_before_ends(source, read)), read, 0)

    def store(indices: list[Expr], value: Any) -> None:
        inside = [
            index < limit
            for index, extent, pair in zip(indices, extents, pairs, strict=False)
            for limit in pair
            if is_run_time(limit) and limit is not extent
        ]
        written = _element(target, indices)
        with current().branch(all_of(inside + _before_ends(target, written))):
            written.store(value, operator)

    if not (extents and _may_overlap(source, target)):
        with _nest_over(user, extents or [1], source, target) as indices:
            store(indices, value_at(indices))
        return
    # Code that a single thread may run cannot share a fragment.
    is_private = bool(current().parallel_loops or current().kernel(user).thread) or _is_local(
        source
    )
    with _pieces(user, source, target, extents) as (corner, shape):
        aside = allocate(user, "local" if is_private else "fragment", shape, source.buffer.dtype)
        for is_reading in (True, False):
            with serial_nest(user, shape) if is_private else parallel_nest(shape) as within:
                indices = [start + index for start, index in zip(corner, within, strict=True)]
                held = Element(aside, within)
                limits = zip(indices, extents, shape, strict=True)
                with current().branch(all_of([i < n for i, n, size in limits if size is not n])):
                    if is_reading:
                        held.store(value_at(indices))
                    else:
                        store(indices, held)


def fill_elements(user: str, region: Region, value: Scalar, operator: str = "=") -> None:
    value, region = _read_before(value, region), _settled(region, region)
    with _nest_over(user, region.shape, region) as indices:
        region.element(indices).store(value, operator)


def _read_before(value: Any, target: Region) -> Any:
    """A scalar, under a name of its own if it is loaded from what a loop is about to write."""
    is_loaded = isinstance(value, Expr) and _memory_of(target.buffer).name in names_in(value.text)
    return current().let(value) if is_loaded else value


def _settled(region: Region, target: Region) -> Region:
    """The region, with every bound that is loaded from the target read beforehand."""
    spans = [Span(*(_read_before(part, target) for part in span)) for span in region.spans]
    return Region(region.buffer, spans)


def _nest_over(
    user: str, extents: Sequence[Integer], *regions: Region
) -> AbstractContextManager[list[Expr]]:
    """Threads share the elements, unless each has a region of its own."""
    thread, target = current().kernel(user).thread, regions[-1]
    starts = [span.start for span in target.spans if isinstance(span.start, Expr)]
    is_own = any(thread in start.without_lets().text for start in starts)
    if not current().parallel_loops and (is_own or any(map(_is_local, regions))):
        return serial_nest(user, extents)
    return parallel_nest(extents)


def _is_local(region: Region) -> bool:
    return region.buffer.scope == "local"


def _memory_of(buffer: Buffer) -> Buffer:
    return _memory_of(buffer.alias.base) if buffer.alias else buffer


def _may_overlap(source: Region, target: Region) -> bool:
    if source.buffer is not target.buffer:
        return _memory_of(source.buffer).name is _memory_of(target.buffer).name
    if all(
        a.extent is b.extent is None or a.text == b.text
        for a, b in zip(source.spans, target.spans, strict=True)
    ):
        return False  # They are disjoint, or each element goes to its own place.
    for first, second in (source.spans, target.spans), (target.spans, source.spans):
        for (start, extent, _), (later, _, _) in zip(first, second, strict=True):
            gap = simplified(later - start - (1 if extent is None else extent))
            if isinstance(gap, int) and gap >= 0:
                return False
    return True


@contextmanager
def _pieces(
    user: str, source: Region, target: Region, extents: Sequence[Integer]
) -> Iterator[tuple[list[Any], list[Integer]]]:
    """Each piece's corner, and their shape. No piece overwrites the source of a later one."""
    corner: list[Any] = [0] * len(extents)
    shape, places = list(extents), wide_spans(source)
    is_shift = source.buffer is target.buffer and places == wide_spans(target)
    with ExitStack() as loops:
        for i, extent in enumerate(extents):
            if not is_shift:
                shape[i] = source.buffer.shape[places[i]] if is_run_time(extent) else extent
                continue
            if isinstance(extent, int) and extent <= _MOST_AT_ONCE:
                continue
            shape[i] = _PIECE[i < len(extents) - 1]
            count = current().let(ceildiv(extent, shape[i]), "pieces")
            step = loops.enter_context(serial_loop(user, 0, count, "piece"))
            moves_up = source.spans[places[i]].start < target.spans[places[i]].start
            corner[i] = if_then_else(moves_up, count - 1 - step, step) * shape[i]
        if any(map(is_run_time, shape)) or math.prod(shape) > _MOST_AT_ONCE**2:
            raise not_built(
                f"{user} of so much between `{source}` and `{target}`, which share memory along "
                "different dimensions,",
                "Copy through another buffer.",
            )
        yield corner, shape


def _element(region: Region, indices: list[Expr]) -> Element:
    """`indices` leave out the extents of 1."""
    wide = iter(indices)
    return region.element([0 if is_literal(extent, 1) else next(wide) for extent in region.shape])


def _before_ends(region: Region, element: Element) -> list[Any]:
    pairs = zip(element.indices, region.spans, strict=True)
    return [index < span.end for index, span in pairs if span.end is not None]
