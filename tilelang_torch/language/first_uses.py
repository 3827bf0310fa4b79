"""Finds the buffers that a program sets before it reads them. The others must start as zeros.

A store sets a whole tensor if each index counts through its dimension, as a number's digits do:

    kernel grid [tile < ceildiv(m, 64)] {
      parallel i < 64 { out[tile * 64 + i] = ... }      `i` reaches 64, and `tile` steps by that
    }
"""

import itertools
import math
from collections import Counter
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


def clear_tiles_read_unset(kernel: KernelBlock) -> None:
    """Fills with zeros each buffer on chip that a read may find unset, in whole or in part.

    The fill comes as late as it can outside every loop, so that tiles still share memory. Its
    brackets tell it from the author's own fills.
    """
    uses = _uses(kernel)
    # Only the shipped programs keep constants symbolic, so all their branches would look open.
    if any(isinstance(name, Symbol) and name.keyword == "const" for name in uses):
        return
    for name, shape in kernel.shapes.items():
        size = math.prod(each for each in shape if isinstance(each, int))
        if _is_read_unset(uses.get(name, ()), size):
            place, first = next(
                (place, line)
                for place, statement in enumerate(kernel.body[1:], 1)
                for line in statement.lines(0)
                if name in line.text
            )
            kernel.body.insert(place, Line(("fill ", name, ", (0)"), first.location))


def _is_read_unset(uses: Sequence[_Use], size: int) -> bool:
    """Stores that are enough for `size` elements are taken to set different ones."""
    stores: list[tuple[Store, tuple[Block, ...]]] = []
    entered: set[Block] = set()
    for store, around in uses:
        if store:
            stores.append((store, around))
            entered.update(around)
            continue
        reached = (
            _most_set(each, blocks)
            for each, blocks in stores
            if all(block in around or _surely_stores(block, entered) for block in blocks)
        )
        if all(total < size for total in itertools.accumulate(reached)):
            return True
    return False


def _surely_stores(block: Block, with_stores: set[Block]) -> bool:
    """It runs at least once, or is one of two branches that both store."""
    if block.keyword == "if":
        return block.otherwise in with_stores
    if block.keyword == "else":
        return any(each.otherwise is block for each in with_stores)
    counts = [count for _, count in _indices(block)]
    return all(isinstance(x, int) and x > 0 for x in counts) if counts else not block.keyword


def _most_set(store: Store, around: Sequence[Block]) -> float:
    """The number of elements. There is no bound if a thread's index or data choose them."""
    counts = dict(index for block in around for index in _indices(block))
    terms = [term for start, _ in store.ranges for term in terms_of(start)]
    factors = [counts.get(name) for name in {name for term in terms for name in names_in(term)}]
    factors += [extent for _, extent in store.ranges]
    return math.prod(each if isinstance(each, int) else math.inf for each in factors)


def _indices(block: Block) -> list[Index]:
    if isinstance(block, ParallelLoop):
        return block.indices
    return [block.index] if isinstance(block, SerialLoop) and block.index else []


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
        and any(store and _covers(store, around, shapes[name]) for store, around in _joined(uses))
    }


def _joined(uses: Sequence[_Use]) -> Iterator[_Use]:
    """The uses, and what each store makes together with those before it in its block."""
    whole: dict[tuple[Block, ...], Store] = {}
    for store, around in uses:
        if store:
            earlier = whole.get(around)
            whole[around] = (earlier and (_join(earlier, store) or _join(store, earlier))) or store
            yield from (_Use(store, around), _Use(whole[around], around))


def _join(first: Store, second: Store) -> Store | None:
    """One store for both, if the second starts where the first ends."""

    def is_same(a: Integer, b: Integer) -> bool:
        return _sum(terms_of(a)) == _sum(terms_of(b))

    pairs = list(zip(first.ranges, second.ranges, strict=True))
    differing = [i for i, (a, b) in enumerate(pairs) if not all(map(is_same, a, b))]
    if len(differing) != 1:
        return None
    (start, extent), (next_start, more) = pairs[differing[0]]
    if not (isinstance(extent, int) and isinstance(more, int)):
        return None
    ranges = list(first.ranges)
    ranges[differing[0]] = start, extent + more
    gap = Counter(terms_of(next_start))
    gap.subtract(terms_of(start))
    return Store(first.buffer, ranges) if _sum(gap) == _sum(terms_of(extent)) else None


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
