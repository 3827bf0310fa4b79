"""Finds the tiles of scores that a mask leaves visible, so that attention can skip the others."""

from typing import Any

from routes import HIDDEN, MASKED, UNTOUCHED

import tilelang_torch.language as T

mask_dtype = T.const("mask_dtype", "type")
block_m, block_n = T.const("block_m, block_n")
batch, heads, rows, columns, blocks, tiles, stops = T.dynamic(
    "batch, heads, rows, columns, blocks, tiles, stops"
)


@T.macro
def kind_of(entry: Any) -> Any:
    hides = not entry if mask_dtype == T.bool else entry == -T.infinity(T.float32)
    leaves = entry == (1 if mask_dtype == T.bool else 0)
    return HIDDEN if hides else UNTOUCHED if leaves else MASKED


@T.prim_func
def plan_mask(
    mask: T.StridedTensor((batch, heads, rows, columns), dtype=mask_dtype),
    kinds: T.Workspace[T.Tensor((batch, heads, blocks, tiles), T.int32)],
    route: T.Tensor((batch, heads, blocks, stops), T.int32),
) -> None:
    with T.Kernel(tiles, blocks, batch * heads, threads=256, name="kinds") as (tile, block, plane):
        entries = T.alloc_fragment((block_m, block_n), mask_dtype)
        votes = T.alloc_fragment((block_m, block_n), T.int32)
        row_sums = T.alloc_fragment((block_m,), T.int32)
        total = T.alloc_fragment((1,), T.int32)
        item, head = plane // heads, plane % heads
        height = T.min(block_m, rows - block * block_m)
        width = T.min(block_n, columns - tile * block_n)

        # The first entry of a learned bias settles its tile.
        if kind_of(mask[item, head, block * block_m, tile * block_n]) == MASKED:
            kinds[item, head, block, tile] = MASKED
        else:
            # Each entry votes, and the sum reaches either end only if all agree.
            T.copy(mask[item, head, block * block_m, tile * block_n], entries)
            for i, j in T.Parallel(block_m, block_n):
                vote = kind_of(entries[i, j])
                votes[i, j] = vote if i < height and j < width else 0
            T.reduce_sum(votes, row_sums, dim=1)
            T.reduce_sum(row_sums, total, dim=0)
            for i in T.Parallel(1):
                all_agree = T.abs(total[i]) == height * width
                kinds[item, head, block, tile] = (
                    total[i] // (height * width) if all_agree else MASKED
                )

    # A mask that is broadcast along the route has one kind for all of its tiles.
    with T.Kernel(blocks, heads, batch, threads=64, name="routes") as (block, head, item):
        count = T.alloc_var(T.int32)
        for tile in T.serial(stops - 1):
            kind = kinds[item, head, block, T.min(tile, tiles - 1)]
            if kind != HIDDEN:
                count += 1
                route[item, head, block, count] = 2 * tile + (kind == MASKED)
        route[item, head, block, 0] = count
