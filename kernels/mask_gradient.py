"""The gradient of a mask that is added to the scores.

A block owns a tile of it, and sums dS over the tile's uses: the items, heads and rows that the mask
is broadcast to. Where that leaves too few blocks, `mask_splits` of them share a tile's uses.
"""

from dataclasses import replace
from typing import Any

from score_gradients import DELTA, differentiate, has_d_sums
from scores import Rules, Tile, block_k, block_m, block_v, dtype, mask_dtype, stages, threads
from sequences import batch, dense_sequence, heads, kv_heads, kv_length, q_length
from splits import merge, merged_tiles, share_of

import tilelang_torch.language as T

one_mask_row, one_mask_column = T.const("one_mask_row, one_mask_column", "bool")
mask_batch, mask_heads, mask_rows, mask_columns, mask_splits = T.dynamic(
    "mask_batch, mask_heads, mask_rows, mask_columns, mask_splits"
)
mask_planes = mask_batch * mask_heads
shared_heads = heads // mask_heads
row_tiles = T.if_then_else(one_mask_row, T.ceildiv(q_length, block_m), 1)
split_planes = mask_planes * T.min(T.max(mask_splits - 1, 0), 1)  # None, unless it is split.

MaskGradient = T.StridedTensor((mask_batch, mask_heads, mask_rows, mask_columns), dtype=mask_dtype)
MaskParts = T.StridedTensor((split_planes, mask_splits, mask_rows, mask_columns), dtype=T.float32)


@T.macro
def tile_of(use: Any, plane: Any, row: Any, column: Any, diagonal: Any) -> Tile:
    sharer, first_row = use // row_tiles, (row + use % row_tiles) * block_m
    item = plane // mask_heads + sharer // shared_heads
    head = plane % mask_heads + sharer % shared_heads
    first_key = column * block_m
    return Tile(dense_sequence(item, diagonal), head, first_row, first_key, (block_m, block_m))


@T.macro
def recompute(scores: Any, slopes: Any, tile: Tile, inputs: Any, rules: Rules) -> None:
    """A tile's weights and dS."""
    q, k, v, d_out, _, _, statistics = inputs
    q_tile = T.alloc_shared((block_m, block_k), dtype)
    k_tile = T.alloc_shared((block_m, block_k), dtype)
    v_tile = T.alloc_shared((block_m, block_v), dtype)
    d_out_tile = T.alloc_shared((block_m, block_v), dtype)
    item, kv_head = tile.sequence.number, tile.head // (heads // kv_heads)

    def statistic(which: int, query: Any) -> Any:
        return statistics[item, tile.head, which, tile.first_query + query]

    T.copy(q[item, tile.head, tile.first_query, 0], q_tile)
    T.copy(k[item, kv_head, tile.first_key, 0], k_tile)
    T.copy(v[item, kv_head, tile.first_key, 0], v_tile)
    T.copy(d_out[item, tile.head, tile.first_query, 0], d_out_tile)
    T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
    T.gemm(d_out_tile, v_tile, slopes, transpose_B=True, clear_accum=True)
    differentiate(scores, slopes, tile, True, statistic, rules, True, one_mask_column)


@T.macro
def add_rows(total: Any, tile: Tile, inputs: Any, rules: Rules) -> None:
    """For a mask that has one number for a whole row.

    That still moves the row's log-sum-exp, and its weight beside a sink. With `share` the keys'
    weight, its gradient is (1 - share) * rowsum(P * dP), and share * dLSE. Written so, it does not
    depend on the rounded output.
    """
    *_, sums, d_sums, statistics = inputs
    scores = T.alloc_fragment((block_m, block_m), T.float32)
    slopes = T.alloc_fragment((block_m, block_m), T.float32)
    row_slope = T.alloc_fragment((block_m,), T.float32)
    share = T.alloc_fragment((block_m,), T.float32)
    T.clear(row_slope)
    T.clear(share)
    for column in T.serial(T.ceildiv(kv_length, block_m)):
        recompute(scores, slopes, replace(tile, first_key=column * block_m), inputs, rules)
        T.reduce_sum(slopes, row_slope, dim=1, clear=False)
        T.reduce_sum(scores, share, dim=1, clear=False)
    item, head, first_row = tile.sequence.number, tile.head, tile.first_query
    for i in T.Parallel(block_m):
        at = item, head, first_row + i
        d_lse = d_sums[at] * sums[at] if has_d_sums and sums[at] != 0 else 0.0
        weighted = row_slope[i] + share[i] * statistics[item, head, DELTA, first_row + i]
        row_slope[i] = (1 - share[i]) * weighted + share[i] * d_lse
    for i, j in T.Parallel(block_m, block_m):
        total[i, j] += row_slope[i]


@T.macro
def store_tile(total: Any, summed: Any, tensor: Any, *corner: Any) -> None:
    if one_mask_row:
        T.copy(summed, tensor[corner])
    else:
        T.copy(total, tensor[corner])


@T.macro
def mask_gradient(d_mask: Any, parts: Any, inputs: Any, diagonal: Any, rules: Rules) -> None:
    grid = T.ceildiv(mask_columns, block_m), T.ceildiv(mask_rows, block_m)
    with T.Kernel(*grid, mask_planes * mask_splits, threads=threads, name="mask") as (x, y, z):
        scores = T.alloc_fragment((block_m, block_m), T.float32)
        slopes = T.alloc_fragment((block_m, block_m), T.float32)
        total = T.alloc_fragment((block_m, block_m), T.float32)
        summed = T.alloc_fragment((block_m,), T.float32)
        plane, split = z // mask_splits, z % mask_splits
        uses = share_of(0, batch // mask_batch * shared_heads * row_tiles, split, mask_splits)

        T.clear(total)
        if one_mask_column:
            for use in T.serial(*uses):
                add_rows(total, tile_of(use, plane, y, 0, diagonal), inputs, rules)
        else:
            for use in T.Pipelined(*uses, num_stages=stages):
                recompute(scores, slopes, tile_of(use, plane, y, x, diagonal), inputs, rules)
                for i, j in T.Parallel(block_m, block_m):
                    total[i, j] += slopes[i, j]

        if one_mask_row:
            T.reduce_sum(total, summed, dim=0)
        if mask_splits > 1:
            store_tile(total, summed, parts, plane, split, y * block_m, x * block_m)
        else:
            item, head = plane // mask_heads, plane % mask_heads
            store_tile(total, summed, d_mask, item, head, y * block_m, x * block_m)

    grid = merged_tiles(mask_rows, mask_columns)
    with T.Kernel(*grid, split_planes, threads=256, name="merge_mask") as (x, y, plane):
        merge(parts, d_mask, plane, x, y, at_once=16)  # A small mask has over a hundred parts.
