"""What attention's forward and backward share: from products q . k to weights.

A weight is exp2((score - shift) * gain), where the shift is near the row's largest score. With a
positive scale, no cap and nothing to add, the scale commutes with that maximum and joins the gain.
Otherwise scores are scaled first. The shift comes off before the gain goes on, so that huge scores,
and masks as low as the lowest float32, stay exact.
"""

import math
from dataclasses import dataclass
from typing import Any

from philox import philox
from sequences import Sequence, batch, heads, kv_batch, kv_heads, kv_length, q_length

import tilelang_torch.language as T

LOG2_E = math.log2(math.e)

# Below this, in base 2, rounding a shift costs a 16-bit weight none of its accuracy. Under
# `fuses_shift` such a shift goes after the gain, in one multiply-add.
SMALL_SHIFT = 256.0

dtype, mask_dtype, sink_dtype = T.const("dtype, mask_dtype, sink_dtype", "type")
causal, has_mask, has_dropout, late_scale, fuses_shift = T.const(
    "causal, has_mask, has_dropout, late_scale, fuses_shift", "bool"
)
has_window, has_softcap, has_alibi = T.const("has_window, has_softcap, has_alibi", "bool")
# A tile's rows are one token's heads, which share their keys. Each has its own slope and sink.
rows_are_heads = T.const("rows_are_heads", "bool")
head_size, value_size = T.const("head_size, value_size")
block_m, block_n, block_k, block_v = T.const("block_m, block_n, block_k, block_v")
threads, stages = T.const("threads, stages")
seeds = T.dynamic("seeds")

Queries = T.StridedTensor((batch, heads, q_length, head_size), dtype=dtype)
Keys = T.StridedTensor((kv_batch, kv_heads, kv_length, head_size), dtype=dtype)
Values = T.StridedTensor((kv_batch, kv_heads, kv_length, value_size), dtype=dtype)
Outputs = T.StridedTensor((batch, heads, q_length, value_size), dtype=dtype)
RowValues = T.StridedTensor((batch, heads, q_length), dtype=T.float32)
Mask = T.StridedTensor((batch, heads, q_length, kv_length), dtype=mask_dtype)
Slopes = T.StridedTensor((T.dynamic("sloped_sequences"), heads, q_length), dtype=T.float32)
Seed = T.Tensor((seeds,), T.int64)


def route_type(name: str) -> Any:
    """The tiles that each block must visit under a mask. See plan_mask.py."""
    return T.StridedTensor(
        (batch, heads, *T.dynamic(f"{name}_blocks, {name}_stops")), dtype=T.int32
    )


@dataclass
class Rules:
    """The arguments that say which scores count, and by how much."""

    mask: Any
    seed: Any
    scale: Any
    drop_below: Any  # Out of 65,536.
    kept_gain: Any  # On the weights that dropout spares.
    window_left: Any  # The keys that a query sees before its own place, under `has_window`.
    window_right: Any  # Those after it, if the call is also `causal`.
    softcap: Any
    alibi_slopes: Any

    def first_key(self, place: Any) -> Any:
        """That a query at `place` sees, under `has_window`."""
        return place - self.window_left

    def last_key(self, place: Any) -> Any:
        """That it sees under `causal`."""
        return place + T.if_then_else(has_window, self.window_right, 0)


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
def visit(route: Any, item: Any, head: Any, block: Any, step: Any) -> Any:
    """The tile of a block's step, and whether the mask changes any of its scores."""
    stop = T.max(route[item, head, block, 1 + step], 0) if has_mask else 2 * step
    return stop // 2, stop % 2 == 1


@T.macro
def steps_over(first: Any, end: Any, route: Any, item: Any, head: Any, block: Any) -> Any:
    """A range of steps that visits every visible tile from `first` up to `end`."""
    stops = route[item, head, block, 0]
    left_out = route.shape[3] - 1 - stops
    first_step = T.max(first - left_out, 0) if has_mask else first
    return first_step, T.min(end, stops) if has_mask else end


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
    return first if has_window else 0, end


@T.macro
def query_steps(
    route: Any, sequence: Sequence, head: Any, block: Any, shape: Any, rules: Rules
) -> Any:
    """For a block that owns shape[0] keys and takes shape[1] queries a step."""
    length, place = sequence.queries.length, place_of(0, sequence)
    before = T.max(block * shape[0] - rules.last_key(place), 0) if causal else 0
    after = (block + 1) * shape[0] - rules.first_key(place)
    queries = T.clamp(after, 0, length) if has_window else length
    tiles = before // shape[1], T.ceildiv(queries, shape[1])
    return steps_over(*tiles, route, sequence.number, head, block)


@T.macro
def scale_and_cap(scores: Any, rules: Rules) -> None:
    if has_softcap:
        gain = rules.scale / rules.softcap
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = rules.softcap * T.tanh(scores[i, j] * gain)
    elif not late_scale:
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] *= rules.scale


@T.macro
def add_alibi(scores: Any, tile: Tile, rules: Rules) -> None:
    slopes, head = rules.alibi_slopes, (tile.sequence.number, tile.head)
    head_slope = slopes[(*head, 0)]
    corner = T.float32(place_of(tile.first_query, tile.sequence) - tile.first_key)
    for i, j in T.Parallel(*tile.shape):
        query, key = tile.query_and_key(i, j)
        slope = slopes[(*head, tile.first_query + query)] if rows_are_heads else head_slope
        scores[i, j] -= slope * T.abs(corner + ((0 if rows_are_heads else query) - key))


@T.macro
def apply_rules(scores: Any, tile: Tile, is_masked: Any, rules: Rules) -> None:
    """Adds to a tile of scores, after `scale_and_cap`. Those that are hidden become -inf."""
    sequence = tile.sequence
    if has_alibi:
        add_alibi(scores, tile, rules)
    if has_mask and is_masked:
        mask_tile = T.alloc_fragment(tile.query_and_key(*tile.shape), mask_dtype)
        T.copy(rules.mask[sequence.number, tile.head, tile.first_query, tile.first_key], mask_tile)
        for i, j in T.Parallel(*tile.shape):
            entry = mask_tile[tile.query_and_key(i, j)]
            if mask_dtype == T.bool:
                scores[i, j] = scores[i, j] if entry else -T.infinity(T.float32)
            else:
                scores[i, j] += entry
    if has_window:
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
    query, key = tile.first_query + query_in_tile, tile.first_key + key_in_tile
    draw = key // 16 * 4 + key % 8 // 2, query // 16 * 8 + query % 8
    words = philox((*draw, tile.head, tile.sequence.number), seed)
    pair = [T.if_then_else(query // 8 % 2, words[i + 2], words[i]) for i in (0, 1)]
    word = T.if_then_else(key // 8 % 2, pair[1], pair[0])
    return T.if_then_else(key % 2, word >> 16, word & 0xFFFF) >= rules.drop_below
