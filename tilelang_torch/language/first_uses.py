"""Finds the buffers that a program sets before it reads them. The others must start as zeros.

A store sets a whole tensor if each index counts through its dimension, as a number's digits do:

    kernel grid [tile < ceildiv(m, 64)] {
      parallel i < 64 { out[tile * 64 + i] = ... }      `i` reaches 64, and `tile` steps by that
    }
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .blocks import Block, Branch, Index, KernelBlock, Line, ParallelLoop, SerialLoop, Store
from .expressions import Expr, Integer, Terms, is_literal, terms_of
from .scalars import ceildiv
from .text import Name, Symbol, Text, names_in


class _Use(NamedTuple):
    store: Store | None  # If it only sets the buffer.
    around: tuple[Block, ...]


def _statements(
    block: Block, around: tuple[Block, ...]
) -> Iterator[tuple[Line, tuple[Block, ...]]]:
    if isinstance(block, SerialLoop):
        yield from _statements(block.preamble, around)
    if block.keyword:
        yield Line(block.header()), around
    for statement in block.body:
        if isinstance(statement, Line):
            yield statement, (*around, block)
        else:
            yield from _statements(statement, (*around, block))
    if block.otherwise:
        yield from _statements(block.otherwise, around)


def _uses(kernel: KernelBlock) -> dict[Name, list[_Use]]:
    uses: dict[Name, list[_Use]] = {}
    for line, around in _statements(kernel, ()):
        if kernel.buffers not in around:
            for name in names_in(line.text):
                only_sets = line.store and line.store.buffer is name and line.text.count(name) == 1
                uses.setdefault(name, []).append(_Use(line.store if only_sets else None, around))
    return uses


def clear_tiles_read_first(kernel: KernelBlock) -> None:
    """Fills with zeros each buffer on chip whose first use, under no condition, reads it."""
    uses = _uses(kernel)
    for declaration in kernel.buffers.body[::-1]:
        if isinstance(declaration, Line) and (name := next(names_in(declaration.text))) in uses:
            store, around = uses[name][0]
            if store is None and not any(block.keyword in ("if", "else") for block in around):
                kernel.body.insert(1, Line(("fill ", name, ", 0"), declaration.location))


def overwritten(
    kernels: Sequence[KernelBlock], shapes: dict[Name, tuple[Integer, ...]]
) -> set[Name]:
    """The tensors whose every element is surely set by the first kernel that uses them."""
    first: dict[Name, list[_Use]] = {}
    for kernel in kernels:
        first = _uses(kernel) | first
    return {
        name
        for name, uses in first.items()
        if name in shapes
        and all(use.store for use in uses)
        and any(store and _covers(store, around, shapes[name]) for store, around in uses)
    }


def _covers(store: Store, around: Sequence[Block], shape: Sequence[Integer]) -> bool:
    in_range = [
        (_sum(terms_of(start)), _sum(terms_of(size)))
        for (start, extent), size in zip(store.ranges, shape, strict=True)
        if is_literal(extent, 1)
    ]
    indices: list[Index] = []
    for block in around:
        if isinstance(block, KernelBlock) and not block.conditions:
            indices += block.grid
        elif isinstance(block, ParallelLoop):
            indices += block.indices
        elif isinstance(block, SerialLoop) and block.index and not block.conditions:
            indices.append(block.index)
        elif isinstance(block, Branch) and block.bounds:
            if any((_sum(index), _sum(end)) not in in_range for index, end in block.bounds):
                return False
        elif block.keyword:
            return False
    unused: dict[Text, Integer] = {(name,): extent for name, extent in indices}
    return all(
        _counts_through(start, extent, size, unused)
        for (start, extent), size in zip(store.ranges, shape, strict=True)
    ) and all(isinstance(count, int) and count > 0 for count in unused.values())


def _counts_through(
    start: Integer, reach: Integer, size: Integer, unused: dict[Text, Integer]
) -> bool:
    """Takes the loops that it uses out of `unused`."""
    digits = sorted((each for each in terms_of(start).items() if each[1]), key=lambda x: x[1])
    for place, (index, step) in enumerate(digits, 1):
        if index not in unused or not isinstance(reach, int) or not 0 < step <= reach:
            return False
        count = unused.pop(index)
        if isinstance(count, Expr):
            rounded_up = size + step - 1, size + (step - 1)
            enough = size, ceildiv(size, step), *(each // step for each in rounded_up)
            return place == len(digits) and _sum(count.terms) in map(_sum, map(terms_of, enough))
        if count <= 0:
            return False
        reach += step * (count - 1)
    return isinstance(reach, int) and isinstance(size, int) and reach >= size


def _sum(terms: Terms) -> Terms:
    """A form to compare, in which two symbols of one name are one symbol."""
    return {
        tuple(str(piece.hint) if isinstance(piece, Symbol) else piece for piece in term): weight
        for term, weight in terms.items()
        if weight
    }
