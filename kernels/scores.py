"""What attention's forward and backward share: from products q . k to weights.

A weight is exp2((score - shift) * gain), where the shift is near the row's largest score. With a
positive scale and nothing to add, the scale commutes with that maximum and is part of the gain.
Otherwise scores are scaled first. The shift comes off before the gain goes on, so that huge scores,
and masks as low as the lowest float32, stay exact.
"""

import math
from dataclasses import dataclass
from typing import Any

from philox import philox

import tilelang_torch.language as T

LOG2_E = math.log2(math.e)

# Below this, in base 2, rounding a shift costs a 16-bit weight none of its accuracy. Under
# `fuses_shift` such a shift goes after the gain, in one multiply-add.
SMALL_SHIFT = 256.0

dtype, mask_dtype = T.const("dtype, mask_dtype", "type")
causal, has_mask, has_dropout, late_scale, fuses_shift = T.const(
    "causal, has_mask, has_dropout, late_scale, fuses_shift", "bool"
)
head_size, value_size = T.const("head_size, value_size")
block_m, block_n, block_k, block_v = T.const("block_m, block_n, block_k, block_v")
threads, stages = T.const("threads, stages")
batch, heads, kv_heads, q_length, kv_length = T.dynamic(
    "batch, heads, kv_heads, q_length, kv_length"
)
seeds = T.dynamic("seeds")

Queries = T.StridedTensor((batch, heads, q_length, head_size), dtype=dtype)
Keys = T.StridedTensor((batch, kv_heads, kv_length, head_size), dtype=dtype)
Values = T.StridedTensor((batch, kv_heads, kv_length, value_size), dtype=dtype)
Outputs = T.StridedTensor((batch, heads, q_length, value_size), dtype=dtype)
RowValues = T.StridedTensor((batch, heads, q_length), dtype=T.float32)
Mask = T.StridedTensor((batch, heads, q_length, kv_length), dtype=mask_dtype)
Seed = T.Tensor((seeds,), T.int64)


def route_type(name: str) -> Any:
    """The tiles that each block must visit under a mask. See plan_mask.py."""
    return T.StridedTensor(
        (batch, heads, *T.dynamic(f"{name}_blocks, {name}_stops")), dtype=T.int32
    )


@dataclass
class Rules:
    """The arguments that say which scores count."""

    mask: Any
    seed: Any
    scale: Any
    diagonal: Any  # Under `causal`, query i sees the keys up to i + diagonal.
    drop_below: Any  # Out of 65,536.
    kept_gain: Any  # On the weights that dropout spares.


@dataclass
class Tile:
    """Where a tile of scores lies. Its rows are keys if it is transposed."""

    item: Any
    head: Any
    first_query: Any
    first_key: Any
    shape: tuple[Any, Any]
    transposed: bool = False

    def query_and_key(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.transposed else (row, column)


@T.macro
def visit(route: Any, item: Any, head: Any, block: Any, step: Any) -> Any:
    """The tile of a block's step, and whether the mask changes any of its scores."""
    stop = T.max(route[item, head, block, 1 + step], 0) if has_mask else 2 * step
    return stop // 2, stop % 2 == 1


@T.macro
def count_key_steps(route: Any, item: Any, head: Any, block: Any, shape: Any, rules: Rules) -> Any:
    """For a block that owns shape[0] queries and takes shape[1] keys a step."""
    keys = T.clamp((block + 1) * shape[0] + rules.diagonal, 0, kv_length) if causal else kv_length
    steps = T.ceildiv(keys, shape[1])
    return T.min(steps, route[item, head, block, 0]) if has_mask else steps


@T.macro
def apply_rules(scores: Any, tile: Tile, is_masked: Any, rules: Rules) -> None:
    """Scales and masks a tile of products. Those that are hidden become -inf."""
    if not late_scale:
        for i, j in T.Parallel(*tile.shape):
            scores[i, j] *= rules.scale
    if has_mask and is_masked:
        mask_tile = T.alloc_fragment(tile.query_and_key(*tile.shape), mask_dtype)
        T.copy(rules.mask[tile.item, tile.head, tile.first_query, tile.first_key], mask_tile)
        for i, j in T.Parallel(*tile.shape):
            entry = mask_tile[tile.query_and_key(i, j)]
            if mask_dtype == T.bool:
                scores[i, j] = scores[i, j] if entry else -T.infinity(T.float32)
            else:
                scores[i, j] += entry
    for i, j in T.Parallel(*tile.shape):
        query, key = tile.query_and_key(i, j)
        after_query = tile.first_query + query + rules.diagonal + 1
        end = T.clamp(after_query, 0, kv_length) if causal else kv_length
        # Where queries are summed over, those past the end must not turn an infinite key into NaN.
        if tile.first_key + key >= end or (
            tile.transposed and tile.first_query + query >= q_length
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
    words = philox((*draw, tile.head, tile.item), seed)
    pair = [T.if_then_else(query // 8 % 2, words[i + 2], words[i]) for i in (0, 1)]
    word = T.if_then_else(key // 8 % 2, pair[1], pair[0])
    return T.if_then_else(key % 2, word >> 16, word & 0xFFFF) >= rules.drop_below
