"""Copies that the IR's `copy` cannot express, as loops over their elements."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from .buffers import Buffer, Element, Region, allocate
from .builder import current
from .errors import TraceError, not_built
from .expressions import Expr, Integer, all_of, is_literal, is_run_time, simplified
from .loops import parallel_nest, serial_loop
from .scalars import ceildiv, if_then_else

_PIECE = 64, 8  # Of a run-time extent that overlaps its target: the last one, and any other.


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
        with parallel_nest(extents or [1]) as indices:
            store(indices, value_at(indices))
        return
    # Code that a single thread may run cannot share a fragment.
    is_private = bool(current().parallel_loops or current().kernel(user).thread)
    with _pieces(user, source, target, extents) as (corner, shape):
        aside = allocate(user, "local" if is_private else "fragment", shape, source.buffer.dtype)
        for is_reading in (True, False):
            with _serial_nest(user, shape) if is_private else parallel_nest(shape) as within:
                indices = [start + index for start, index in zip(corner, within, strict=True)]
                held = Element(aside, within)
                limits = zip(indices, extents, strict=True)
                with current().branch(all_of([i < n for i, n in limits if is_run_time(n)])):
                    if is_reading:
                        held.store(value_at(indices))
                    else:
                        store(indices, held)


def _memory_of(buffer: Buffer) -> Buffer:
    return _memory_of(buffer.alias.base) if buffer.alias else buffer


def _may_overlap(source: Region, target: Region) -> bool:
    if source.buffer is not target.buffer:
        return _memory_of(source.buffer).name is _memory_of(target.buffer).name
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
    with ExitStack() as loops:
        for i, extent in enumerate(extents):
            if not is_run_time(extent):
                continue
            if source.buffer is not target.buffer or places != wide_spans(target):
                raise not_built(
                    f"{user} of a run-time extent between `{source}` and `{target}`, which share "
                    "memory along different dimensions,",
                    "Copy through another buffer.",
                )
            shape[i] = _PIECE[i < len(extents) - 1]
            count = current().let(ceildiv(extent, shape[i]), "pieces")
            step = loops.enter_context(serial_loop(user, 0, count, "piece"))
            moves_up = source.spans[places[i]].start < target.spans[places[i]].start
            corner[i] = if_then_else(moves_up, count - 1 - step, step) * shape[i]
        yield corner, shape


@contextmanager
def _serial_nest(user: str, shape: Sequence[Integer]) -> Iterator[list[Expr]]:
    with ExitStack() as loops:
        yield [loops.enter_context(serial_loop(user, 0, extent)) for extent in shape]


def _element(region: Region, indices: list[Expr]) -> Element:
    """`indices` leave out the extents of 1."""
    wide = iter(indices)
    return region.element([0 if is_literal(extent, 1) else next(wide) for extent in region.shape])


def _before_ends(region: Region, element: Element) -> list[Any]:
    pairs = zip(element.indices, region.spans, strict=True)
    return [index < span.end for index, span in pairs if span.end is not None]
