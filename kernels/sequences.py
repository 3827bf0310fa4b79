"""Where a sequence's queries and keys lie, and which tile of which sequence a block takes.

    dense     Sequence i is item i of every tensor, whole.
    packed    The tensors have one item, in which sequences follow one another. See plan_tiles.py.
    cached    The keys are a range of one item of a cache, which lengths on the device give.
    paged     Packed or cached, but a table gives the page of each run of keys.

Rows count from their sequence's first. Those past its end are loaded as zeros and never stored,
so whatever lies beside a sequence cannot reach it.
"""

from dataclasses import dataclass, replace
from typing import Any

import tilelang_torch.language as T

is_packed, is_cached, lower_right = T.const("is_packed, is_cached, lower_right", "bool")
is_paged = T.const("has_pages", "bool")
# A tile of keys is loaded in pieces of `piece_rows`, which divides a page. Smaller ones than these
# are gathered row by row.
page_size, piece_rows = T.const("page_size, piece_rows")
FEWEST_PIECE_ROWS = 16
whole_steps = T.const("whole_steps")  # A step's keys where results must not depend on the batch.

batch, heads, kv_heads, q_length, kv_length = T.dynamic(
    "batch, heads, kv_heads, q_length, kv_length"
)
cache_items = T.dynamic("cache_items")
kv_batch = T.if_then_else(is_cached | is_paged, cache_items, batch)

FIELDS = 7  # Of a slot of a plan: those that `find_tile` reads.

paged_sequences, most_pages = T.dynamic("paged_sequences, most_pages")
Pages = T.Optional[T.StridedTensor((paged_sequences, most_pages), dtype=T.int32)]


def plan_type(name: str) -> Any:
    return T.Optional[T.Tensor((T.dynamic(f"{name}_slots"), FIELDS), T.int32)]


def scales_type(name: str) -> Any:
    """What an 8-bit cache is multiplied by, for each sequence and KV head."""
    return T.Optional[T.StridedTensor((T.dynamic(f"{name}_count"), kv_heads), dtype=T.float32)]


def one_each(name: str) -> Any:
    """An integer for each sequence. If the tensor is absent, it is empty and reads as zeros."""
    return T.Optional[T.StridedTensor((T.dynamic(f"{name}_count"),), dtype=T.int32)]


@dataclass
class Span:
    """A sequence's rows in a tensor."""

    item: Any
    start: Any
    length: Any
    ends_early: Any  # Whether the tensor may go on after them.


@dataclass
class Sequence:
    number: Any
    queries: Span
    keys: Span
    diagonal: Any  # Query i stands at key i + diagonal.
    skipped: Any = 0  # The keys before `keys`, in pages that a window has left behind.
    first_page: Any = 0  # That `keys` may read, if it starts before its window.


@dataclass
class Cache:
    lengths: Any
    items: Any
    pages: Any

    @property
    def capacity(self) -> Any:
        return T.if_then_else(is_paged, self.pages.shape[1] * page_size, kv_length)

    def length_of(self, number: Any) -> Any:
        """Before this call appends. Blocks may get here before another refuses the length."""
        return T.clamp(self.lengths[number], 0, self.capacity)

    def item_of(self, number: Any) -> Any:
        return T.if_then_else(self.items.shape[0] > 0, self.items[number], number)


def dense_sequence(item: Any, diagonal: Any) -> Sequence:
    return Sequence(item, Span(item, 0, q_length, False), Span(item, 0, kv_length, False), diagonal)


def grid_of(
    length: Any, tile_rows: Any, head_count: Any, plan: Any, ascends: Any = False
) -> tuple[Any, Any, Any]:
    """A packed batch's tiles come in pairs, whose work adds up alike, unless their order counts."""
    together = T.if_then_else(ascends, 1, 2)
    tiles = T.if_then_else(is_packed, together, T.ceildiv(length, tile_rows))
    groups = T.if_then_else(is_packed, plan.shape[0] // together * head_count, head_count)
    return tiles, groups, batch


@T.macro
def find_tile(indices: Any, head_count: Any, plan: Any, diagonal: Any, ascends: Any = False) -> Any:
    """The sequence, the head and the tile's number for a block of `grid_of`.

    A packed sequence's heads follow one another, and a head's tiles go first, last, second and so
    on. So blocks that run together share their keys, and under a causal mask a pair is never light.
    """
    block, head, item = indices
    position = head if ascends else 2 * head + block
    slot = position // head_count
    record = tuple(T.max(plan[slot, field], 0) for field in range(FIELDS))
    entry, first_slot, tiles, query_start, query_count, key_start, key_count = record
    within = T.max(position - first_slot * head_count, 0)
    turn = within % T.max(tiles, 1)
    in_pairs = turn // 2 if turn % 2 == 0 else T.max(tiles - 1 - turn // 2, 0)
    packed_block = turn if ascends else in_pairs

    def span(start: Any, count: Any, whole: Any) -> Span:
        start, length = T.if_then_else(is_packed, start, 0), T.if_then_else(is_packed, count, whole)
        return Span(item, start, length, is_packed)

    sequence = Sequence(
        number=entry - 1 if is_packed else item,
        queries=span(query_start, query_count, q_length),
        keys=span(key_start, key_count, kv_length),
        diagonal=key_count - query_count if is_packed and lower_right else diagonal,
    )
    packed_head = within // T.max(tiles, 1)
    return sequence, packed_head if is_packed else head, packed_block if is_packed else block


@T.macro
def find_keys(
    sequence: Sequence, cache: Cache, appended: Any, pads: Any, tokens: Any, reach: Any
) -> Any:
    """The sequence with its keys in a cache, if it has one.

    They start after the padding, and about `reach` before the first of its `tokens` queries. With
    `whole_steps` they skip a multiple of that, so that a key's place in its step never changes.
    """
    number, given = sequence.number, sequence.keys
    stored = cache.length_of(number) + appended if is_cached else given.length
    end = T.min(stored, cache.capacity)
    oldest = T.clamp(T.max(pads[number], end - tokens - reach), 0, end)
    pad = T.min(pads[number], oldest) if whole_steps > 0 else 0
    unit = whole_steps if whole_steps > 0 else piece_rows if is_paged else 1
    start = T.max(pad + (oldest - pad) // unit * unit, 0)
    length = T.max(end - start, 0)

    uses_cache = is_cached or is_paged
    keys = Span(
        item=cache.item_of(number) if is_cached else given.item,
        start=start if uses_cache else given.start,
        length=length if uses_cache else given.length,
        ends_early=uses_cache or is_packed,
    )
    diagonal = length - tokens if uses_cache else sequence.diagonal
    skipped = start if is_paged else 0
    first_page = oldest // page_size if whole_steps > 0 else 0
    return replace(sequence, keys=keys, diagonal=diagonal, skipped=skipped, first_page=first_page)


@T.macro
def load(tensor: Any, span: Span, head: Any, row: Any, tile: Any, column: Any = 0) -> None:
    if span.ends_early:
        T.copy(tensor[span.item, head, span.start + row, column], tile, rows=span.length - row)
    else:
        T.copy(tensor[span.item, head, row, column], tile)


@T.macro
def load_keys(
    tensor: Any, sequence: Sequence, pages: Any, head: Any, row: Any, tile: Any, column: Any = 0
) -> None:
    if is_paged and piece_rows < FEWEST_PIECE_ROWS:
        first, left = sequence.keys.start + row, sequence.keys.length - row
        for i, j in T.Parallel(*tile.shape):
            entry, slot = (first + i) // page_size, (first + i) % page_size
            is_used = (i < left) & (entry >= sequence.first_page)
            tile[i, j] = tensor[
                pages[sequence.number, entry] if is_used else -1, head, slot, column + j
            ]
    elif is_paged:
        for piece in T.unroll(tile.shape[0] // piece_rows):
            top = piece * piece_rows
            slot, left = sequence.keys.start + row + top, sequence.keys.length - row - top
            is_used = (left > 0) & (slot // page_size >= sequence.first_page)
            page = pages[sequence.number, slot // page_size] if is_used else -1
            target = tile[top : top + piece_rows, :]
            T.copy(tensor[page, head, slot % page_size, column], target, rows=left)
    else:
        load(tensor, sequence.keys, head, row, tile, column)


@T.macro
def store(values: Any, tensor: Any, span: Span, head: Any, row: Any, *column: Any) -> None:
    """A tile, or without a column one value a row."""
    if span.ends_early:
        T.copy(values, tensor[(span.item, head, span.start + row, *column)], rows=span.length - row)
    else:
        T.copy(values, tensor[(span.item, head, row, *column)])


def value_of(tensor: Any, span: Span, head: Any, row: Any) -> Any:
    """One row's, from a tensor with one value a row."""
    value = tensor[span.item, head, span.start + row]
    return T.if_then_else(span.ends_early & (row >= span.length), 0.0, value)
