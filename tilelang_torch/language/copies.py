"""Copies, and how their two sides are matched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .buffers import BoxedAlias, Element, Region, Span, Tile, allocate, as_region
from .builder import current
from .element_copies import copy_elements, disagreement, wide_spans
from .errors import TraceError, not_built
from .expressions import (
    Integer,
    as_integer,
    is_coded,
    is_literal,
    is_run_time,
    simplified,
    text_of,
)
from .scalars import min


def copy(
    src: Tile | Element,
    dst: Tile | Element,
    *,
    rows: "Integer | None" = None,
    coalesced_width: object = None,
    disable_tma: bool = False,
    eviction_policy: object = None,
    prefer_instruction: object = None,
    annotations: object = None,
    loop_layout: object = None,
) -> None:
    """Copies and converts. A single element stands for a region of the other side's shape.

    A tensor counts as ending after the tile's first `rows`, a run-time number: the rest are loaded
    as zeros, or not stored.
    """
    if isinstance(src, Element) and isinstance(dst, Element) and rows is None:
        dst.store(src)
    else:
        transfer("T.copy", src, dst, rows=rows)


def needs_a_loop(region: Region) -> bool:
    """Whether the IR's operations on whole tiles cannot take the region here."""
    is_ragged = any(map(is_run_time, region.shape))
    is_disguised = region.buffer.alias is not None or is_coded(region.buffer.dtype)
    return is_ragged or is_disguised or bool(current().parallel_loops)


@contextmanager
def declared(user: str, tile: object, scope: str, is_written: bool = False) -> Iterator[Region]:
    """The region itself, or for one of a view, a copy of it in a buffer that the IR knows."""
    region = as_region(user, tile)
    if is_written and is_coded(region.buffer.dtype):
        raise not_built(
            f"{user} into a tile of {region.buffer.dtype}", "Use float32, and copy that."
        )
    if region.buffer.alias is None:
        yield region
        return
    held = allocate(user, scope, region.shape, region.buffer.dtype, f"{region.buffer}_held")
    transfer(user, region, held)
    yield Region(held)
    if is_written:
        transfer(user, held, region)


def transfer(
    user: str,
    source: object,
    target: object,
    operator: str = "=",
    rows: "Integer | None" = None,
) -> None:
    """A copy, or under another `operator` an atomic update."""
    if isinstance(source, Element):
        source = region_from(user, source, as_region(user, target))
    elif isinstance(target, Element):
        target = region_from(user, target, as_region(user, source))
    source, target = _matched(user, as_region(user, source), as_region(user, target))
    if rows is not None:
        if not (source.buffer.is_global or target.buffer.is_global):
            raise TraceError(f"{user} got `rows`, but neither side is a tensor. Leave it out.")
        source, target = _first_rows(source, rows), _first_rows(target, rows)
    source, target = _as_declared(source), _as_declared(target)
    if needs_a_loop(source) or needs_a_loop(target) or operator not in ("=", "add"):
        copy_elements(user, source, target, operator)
    else:
        is_atomic = operator == "add"
        text = ("copy ", *source.text, " -> ", *target.text, " atomic" * is_atomic)
        current().emit(user, text, None if is_atomic else target.store)


def _as_declared(region: Region) -> Region:
    """The same elements as a box of the IR's own buffer, if they are one."""
    alias = region.buffer.alias
    return alias.box(region) if isinstance(alias, BoxedAlias) else region


def region_from(user: str, start: Element, like: Region) -> Region:
    """The region that begins at `start` and has the shape of `like` in its last dimensions."""
    rank = len(start.indices)
    extents = [span.extent for span in like.spans]
    if len(extents) > rank:
        extents = [extent for extent in like.shape if not is_literal(extent, 1)]
    if len(extents) > rank:
        raise TraceError(
            f"{user}: `{start}` has too few dimensions for `{like}`, of shape {like.shape}. "
            "Slice both to one shape."
        )
    extents = [None] * (rank - len(extents)) + extents
    return Region(start.buffer, list(map(Span, start.indices, extents)))


def _matched(user: str, source: Region, target: Region) -> tuple[Region, Region]:
    """Settles slices of unequal extents, as docs/language.md describes.

    What is still unequal afterwards is an error that the compiler reports, or a run-time extent.
    """
    from_places, to_places = wide_spans(source), wide_spans(target)
    if len(from_places) != len(to_places) and any(map(is_run_time, source.shape + target.shape)):
        from_places, to_places = (  # A run-time extent may face one of 1.
            [place for place, span in enumerate(side.spans) if span.extent is not None]
            for side in (source, target)
        )
    if (source.is_whole and target.is_whole) or len(from_places) != len(to_places):
        return source, target
    is_load = source.buffer.is_global and not target.buffer.is_global
    is_store = target.buffer.is_global and not source.buffer.is_global
    takes_a_part = is_store or (source.is_whole and not is_load)
    refusal = disagreement(user, source, target)
    for here, there in zip(from_places, to_places, strict=True):
        given: Any = source.spans[here].extent
        wanted: Any = target.spans[there].extent
        if isinstance(given, int) and isinstance(wanted, int):
            if given < wanted and is_load:
                source = _cut_short(source, here, wanted)
            elif given > wanted and takes_a_part:
                source = _changed(source, here, Span(source.spans[here].start, wanted))
            elif given < wanted:
                target = _changed(target, there, Span(target.spans[there].start, given))
            elif given > wanted:
                raise TraceError(refusal)
        elif source.buffer.is_global and is_run_time(given) and not is_run_time(wanted):
            source = _cut_short(source, here, wanted)
        elif target.buffer.is_global and is_run_time(wanted) and not is_run_time(given):
            target = _cut_short(target, there, given)
        elif is_load and is_run_time(wanted) and text_of(given) != text_of(wanted):
            source = _cut_short(source, here, wanted)
    return source, target


def _changed(region: Region, place: int, span: Span) -> Region:
    return Region(region.buffer, [*region.spans[:place], span, *region.spans[place + 1 :]])


def _cut_short(region: Region, place: int, extent: Integer) -> Region:
    """A tensor's slice, as one of `extent` in a tensor that ends at its stop."""
    span: Any = region.spans[place]
    stop = span.start + span.extent
    ends_anyway = is_literal(simplified(region.buffer.shape[place] - stop), 0)
    return _changed(region, place, Span(span.start, extent, None if ends_anyway else stop))


def _first_rows(region: Region, rows: Integer) -> Region:
    if not region.buffer.is_global:
        return region
    first = next(place for place, span in enumerate(region.spans) if span.extent is not None)
    start, extent, end = region.spans[first]
    stop = start + as_integer(rows, "`rows`")
    return _changed(region, first, Span(start, extent, stop if end is None else min(stop, end)))
