"""What attention's forward and backward share: from products q . k to weights.

A weight is exp2((score - shift) * gain), where the shift is near the row's largest score. With a
positive scale, no score option and no mask to add, the scale commutes with that maximum and joins
the gain. Otherwise scores are scaled first. The shift comes off before the gain goes on, so that
huge scores, and masks as low as the lowest float32, stay exact.
"""

import math
from dataclasses import dataclass
from typing import Any

from philox import philox
from routes import MASKED, MOST_WORDS, UNTOUCHED, WORD, steps_over
from sequences import Sequence, batch, heads, kv_batch, kv_heads, kv_length, q_length

import tilelang_torch.language as T

LOG2_E = math.log2(math.e)

# Below this, in base 2, rounding a shift costs a 16-bit weight none of its accuracy. Under
# `fuses_shift` such a shift goes after the gain, in one multiply-add.
SMALL_SHIFT = 256.0

dtype, mask_dtype, sink_dtype = T.const("dtype, mask_dtype, sink_dtype", "type")
causal, has_dropout = T.const("causal, has_dropout", "bool")
late_scale, fuses_shift = T.const("late_scale, fuses_shift", "bool")
# A tile's rows are one token's heads, which share their keys. Each has its own slope and sink.
rows_are_heads = T.const("rows_are_heads", "bool")
# The blocks' columns are the sizes rounded up, or the share of the values that one block takes.
head_size, value_size, block_k, block_v = T.const("head_size, value_size, block_k, block_v")
block_m, block_n = (T.knob(name, range(1, 1025)) for name in ("block_m", "block_n"))
threads, stages = T.knob("threads", range(1, 1025)), T.knob("stages", range(1, 9))
seeds = T.dynamic("seeds")
# The size of a BlockMask's blocks, if a tile may meet several. Each score then looks its own up.
kind_rows, kind_columns = T.const("kind_rows, kind_columns")

Queries = T.StridedTensor((batch, heads, q_length, head_size), dtype=dtype)
Keys = T.StridedTensor((kv_batch, kv_heads, kv_length, head_size), dtype=dtype)
Values = T.StridedTensor((kv_batch, kv_heads, kv_length, value_size), dtype=dtype)
Outputs = T.StridedTensor((batch, heads, q_length, value_size), dtype=dtype)
RowValues = T.StridedTensor((batch, heads, q_length), dtype=T.float32)
Mask = T.Optional[T.StridedTensor((batch, heads, q_length, kv_length), dtype=mask_dtype)]
Kinds = T.Optional[
    T.StridedTensor((batch, heads, *T.dynamic("listed_rows, listed_columns")), dtype=T.int32)
]
Seed = T.Optional[T.Tensor((seeds,), T.int64)]


@dataclass
class Rules:
    """The arguments that say which scores count, and by how much."""

    mask: Any
    seed: Any
    scale: Any
    drop_below: Any  # Out of 65,536.
    kept_gain: Any  # On the weights that dropout spares.
    first_key: Any  # From a query's place to the first key that it sees, if there is a window,
    last_key: Any  # and to the last, if the call is `causal`.
    change_score: Any
    keeps: Any  # FlexAttention's `mask_mod`, for the tiles that a route marks.
    kinds: Any
    bits: Any = None, None  # In place of `keeps`, for plain tiles and for transposed ones.

    @property
    def has_window(self) -> Any:
        return T.is_given(self.first_key)

    @property
    def reach(self) -> Any:
        """The keys of its window that a query sees before its own place."""
        return -self.first_key(0)


@T.function
def window_left(place: Any, keys: T.int32) -> Any:
    return place - keys


@T.function
def window_right(place: Any, keys: T.int32) -> Any:
    return place + keys


@dataclass
class Tile:
    """Where a tile of scores lies. Its rows are keys if it is transposed."""

    sequence: Sequence
    head: Any
    first_query: Any
    first_key: Any
    shape: tuple[Any, Any]
    transposed: bool = False

    def query_and_key(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.transposed else (row, column)


def place_of(query: Any, sequence: Sequence) -> Any:
    """Where a query stands among the keys."""
    return T.if_then_else(rows_are_heads, 0, query) + sequence.diagonal


@T.macro
def key_steps(
    route: Any, sequence: Sequence, head: Any, block: Any, shape: Any, rules: Rules
) -> Any:
    """For a block that owns shape[0] queries and takes shape[1] keys a step."""
    length = sequence.keys.length
    after = rules.last_key(place_of((block + 1) * shape[0], sequence))
    keys = T.clamp(after, 0, length) if causal else length
    before = T.clamp(rules.first_key(place_of(block * shape[0], sequence)), 0, keys)
    tiles = before // shape[1], T.ceildiv(keys, shape[1])
    first, end = steps_over(*tiles, route, sequence.number, head, block)
    return first if rules.has_window else 0, end


@T.macro
def query_steps(
    route: Any, sequence: Sequence, head: Any, block: Any, shape: Any, rules: Rules
) -> Any:
    """For a block that owns shape[0] keys and takes shape[1] queries a step."""
    length, place = sequence.queries.length, place_of(0, sequence)
    before = T.max(block * shape[0] - rules.last_key(place), 0) if causal else 0
    after = (block + 1) * shape[0] - rules.first_key(place)
    queries = T.clamp(after, 0, length) if rules.has_window else length
    tiles = before // shape[1], T.ceildiv(queries, shape[1])
    return steps_over(*tiles, route, sequence.number, head, block)


def corner_distance(tile: Tile) -> Any:
    return T.float32(place_of(tile.first_query, tile.sequence) - tile.first_key)


def indices_of(tile: Tile, i: Any, j: Any) -> tuple[Any, Any, Any, Any]:
    """A score's item, head, query and key, as the caller counts them."""
    row, column = tile.query_and_key(i, j)
    query = tile.first_query + row
    head = T.if_then_else(rows_are_heads, tile.head * q_length + query, tile.head)
    query = T.if_then_else(rows_are_heads, 0, query)
    return tile.sequence.number, head, query, tile.first_key + column


def score_arguments(scores: Any, tile: Tile, corner: Any, i: Any, j: Any, rules: Rules) -> Any:
    """What the functions of score_options.py take, and then the rest of `indices_of`.

    `corner` is the tile's `corner_distance`.
    """
    query, key = tile.query_and_key(i, j)
    distance = corner + (T.if_then_else(rows_are_heads, 0, query) - key)
    row = T.if_then_else(rows_are_heads, tile.first_query + query, 0)
    item, *indices = indices_of(tile, i, j)
    return scores[i, j] * rules.scale, distance, item, tile.head, row, *indices


@T.macro
def change_scores(scores: Any, tile: Tile, rules: Rules) -> None:
    """Applies the scale, unless that comes late, and the score options."""
    if T.is_given(rules.change_score):
        corner = corner_distance(tile)
        for i, j in T.Parallel(*tile.shape):
            scores[i, j] = rules.change_score(*score_arguments(scores, tile, corner, i, j, rules))
    elif not late_scale:
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] *= rules.scale


def is_visible(tile: Tile, i: Any, j: Any, rules: Rules) -> Any:
    item, head, query, key = indices_of(tile, i, j)
    queries, keys = tile.query_and_key(*tile.shape)

    def block_of(place: Any, first: Any, side: Any, size: Any) -> Any:
        return T.if_then_else(size % side == 0, first, place) // T.max(size, 1)

    first_query = T.if_then_else(rows_are_heads, 0, tile.first_query)
    block = (
        block_of(query, first_query, queries, kind_rows),
        block_of(key, tile.first_key, keys, kind_columns),
    )
    kind = T.if_then_else(kind_rows > 0, rules.kinds[(item, tile.head, *block)], MASKED)
    return (kind == UNTOUCHED) | ((kind == MASKED) & rules.keeps(True, item, head, query, key))


@T.macro
def apply_bits(scores: Any, tile: Tile, bits: Any) -> None:
    first_row, first_column = tile.query_and_key(tile.first_query, tile.first_key)
    words = [T.alloc_fragment(tile.shape[:1], T.int32) for _ in range(MOST_WORDS)]
    for number, word in enumerate(words):
        if number * WORD < tile.shape[1]:
            T.copy(bits[tile.sequence.number, first_column // WORD + number, first_row], word)
    for i, j in T.Parallel(*tile.shape):
        is_kept = (word_at(words, i, j, tile.shape[1]) & (1 << j % WORD)) != 0
        scores[i, j] = scores[i, j] if is_kept else -T.infinity(T.float32)


def word_at(words: Any, row: Any, column: Any, columns: Any) -> Any:
    found = words[0][row]
    for number, word in list(enumerate(words))[1:]:
        is_its = (number * WORD < columns) & (column // WORD == number)
        found = T.if_then_else(is_its, word[row], found)
    return found


@T.macro
def apply_masks(scores: Any, tile: Tile, is_masked: Any, rules: Rules) -> None:
    """Adds to a tile of scores, after `change_scores`. Those that are hidden become -inf."""
    sequence = tile.sequence
    if T.is_given(rules.mask) and is_masked:
        mask_tile = T.alloc_fragment(tile.query_and_key(*tile.shape), mask_dtype)
        T.copy(rules.mask[sequence.number, tile.head, tile.first_query, tile.first_key], mask_tile)
        for i, j in T.Parallel(*tile.shape):
            entry = mask_tile[tile.query_and_key(i, j)]
            if mask_dtype == T.bool:
                scores[i, j] = scores[i, j] if entry else -T.infinity(T.float32)
            else:
                scores[i, j] += entry
    bits = rules.bits[tile.transposed]
    has_bits = bits is not None and T.is_given(bits)
    if has_bits and is_masked:
        apply_bits(scores, tile, bits)
    if T.is_given(rules.keeps) and not has_bits and is_masked:
        for i, j in T.Parallel(*tile.shape):
            scores[i, j] = scores[i, j] if is_visible(tile, i, j, rules) else -T.infinity(T.float32)
    if rules.has_window:
        for i, j in T.Parallel(*tile.shape):
            query, key = tile.query_and_key(i, j)
            if tile.first_key + key < rules.first_key(place_of(tile.first_query + query, sequence)):
                scores[i, j] = -T.infinity(T.float32)
    for i, j in T.Parallel(*tile.shape):
        query, key = tile.query_and_key(i, j)
        after_query = rules.last_key(place_of(tile.first_query + query, sequence)) + 1
        end = T.clamp(after_query, 0, sequence.keys.length) if causal else sequence.keys.length
        # Where queries are summed over, those past the end must not turn an infinite key into NaN.
        if tile.first_key + key >= end or (
            tile.transposed and tile.first_query + query >= sequence.queries.length
        ):
            scores[i, j] = -T.infinity(T.float32)


def in_base_two(scores: Any, rules: Rules) -> Any:
    return scores * T.if_then_else(late_scale, rules.scale * LOG2_E, LOG2_E)


def is_kept(tile: Tile, row: Any, column: Any, seed: Any, rules: Rules) -> Any:
    """Whether dropout spares a weight. It depends on the seed and the weight's place alone.

    Eight weights take 16 bits each of one draw: those whose places differ only in bit 3 of the
    query and bits 0 and 3 of the key. One thread of a matrix instruction holds many of them.
    """
    query_in_tile, key_in_tile = tile.query_and_key(row, column)
    query = tile.first_query + query_in_tile
    key = tile.sequence.skipped + tile.first_key + key_in_tile
    draw = key // 16 * 4 + key % 8 // 2, query // 16 * 8 + query % 8
    words = philox((*draw, tile.head, tile.sequence.number), seed)
    pair = [T.if_then_else(query // 8 % 2, words[i + 2], words[i]) for i in (0, 1)]
    word = T.if_then_else(key // 8 % 2, pair[1], pair[0])
    return T.if_then_else(key % 2, word >> 16, word & 0xFFFF) >= rules.drop_below
