"""Atomic updates of elements and tiles. All are relaxed."""

from typing import Any

from .buffers import Buffer, Element, Region, Tile, allocate, as_region, update_text
from .builder import current
from .copies import transfer
from .element_copies import fill_elements
from .errors import not_built
from .expressions import Expr, Scalar


def atomic_add(
    dst: Tile | Element,
    value: "Tile | Scalar",
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: object = None,
) -> Any:
    """Adds a scalar or a tile to global or shared memory. `return_prev` gives the old scalar."""
    return _update("add", dst, value, memory_order, return_prev)


def atomic_max(
    dst: Tile | Element,
    value: "Tile | Scalar",
    memory_order: str | None = None,
    return_prev: bool = False,
    annotations: object = None,
) -> Any:
    """Keeps the larger, and like `T.max` ignores a NaN."""
    return _update("max", dst, value, memory_order, return_prev)


def atomic_min(
    dst: Tile | Element,
    value: "Tile | Scalar",
    memory_order: str | None = None,
    return_prev: bool = False,
    annotations: object = None,
) -> Any:
    """Keeps the smaller, and like `T.min` ignores a NaN."""
    return _update("min", dst, value, memory_order, return_prev)


def atomic_or(dst: Tile | Element, value: "Tile | Scalar", memory_order: str | None = None) -> None:
    """Sets bits of an integer."""
    _update("or", dst, value, memory_order, False)


def _update(operator: str, dst: object, value: Any, order: str | None, returns: bool) -> Any:
    user = f"T.atomic_{operator}"
    if order not in (None, "relaxed"):
        raise not_built(f"{user} with memory_order={order!r}", 'Use "relaxed".')
    if returns:
        return _fetch_and_update(user, dst, value, operator)
    if isinstance(dst, Element) and not isinstance(value, Buffer | Region):
        dst.store(value, operator)
    elif isinstance(value, Buffer | Region | Element):
        transfer(user, value, dst, operator)
    else:
        fill_elements(user, as_region(user, dst), value, operator)
    return None


def _fetch_and_update(user: str, target: object, value: object, operator: str) -> Expr:
    if not isinstance(target, Element) or target.buffer.alias:
        raise not_built(f"return_prev=True for `{target}`", "Update one element of a buffer.")
    previous = allocate(user, "local", 1, target.dtype, "previous")
    text = (*target.text, *update_text(operator, value, target.dtype), " returning ", previous.name)
    current().emit(user, text, Region(previous).store)
    return current().let(previous[0])


def atomic_addx2(dst: Element, value: Element) -> None:
    """Adds two elements that follow each other in the last dimension."""
    _add_run(dst, value, 2)


def atomic_addx4(dst: Element, value: Element) -> None:
    """Adds four elements that follow each other in the last dimension."""
    _add_run(dst, value, 4)


def _add_run(target: Element, source: Element, length: int) -> None:
    def after(start: Element, offset: int) -> Element:
        return Element(start.buffer, [*start.indices[:-1], start.indices[-1] + offset])

    for offset in range(length):
        after(target, offset).store(after(source, offset), "add")
