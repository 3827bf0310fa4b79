"""Joins the parts of a softmax that lanes have shared (lanes.py), always in one order."""

from typing import Any

from lanes import lanes, slot_of_part

import tilelang_torch.language as T

ROWS, PARTS = 4, 8  # That a block of the merge loads at once.
SHIFT, SUM = 0, 1

part_rows = T.dynamic("part_rows")  # The most rows that a tile really has.


def parts_types(blocks: Any, columns: Any) -> tuple[Any, Any]:
    """For a lane of so many blocks: the unscaled totals, and each row's SHIFT and SUM."""
    totals = T.StridedTensor((2 * lanes, blocks, part_rows, columns), dtype=T.float32)
    return T.Workspace[totals], T.Workspace[T.Tensor((2 * lanes, blocks, 2, part_rows), T.float32)]


@T.macro
def store_part(parts: Any, slot: Any, block: Any, total: Any, shifts: Any, sums: Any) -> None:
    totals, rows = parts
    T.copy(total, totals[slot, block, 0, 0])
    T.copy(shifts, rows[slot, block, SHIFT, 0])
    T.copy(sums, rows[slot, block, SUM, 0])


@T.macro
def merge_parts(parts: Any, lane: Any, count: Any, block: Any, row: Any, in_base_two: Any) -> Any:
    """The total, the shift and the sum of ROWS rows."""
    stored_totals, stored_rows = parts
    columns = stored_totals.shape[3]
    totals = T.alloc_fragment((ROWS, columns), T.float32)
    shifts, sums = (T.alloc_fragment((ROWS,), T.float32) for _ in range(2))
    loaded = [T.alloc_fragment((ROWS, columns), T.float32) for _ in range(PARTS)]
    gains = [T.alloc_fragment((ROWS,), T.float32) for _ in range(PARTS + 1)]
    T.clear(totals)
    T.clear(sums)
    T.fill(shifts, T.min_value(T.float32))
    for step in T.serial(T.ceildiv(count, PARTS)):
        numbers = [step * PARTS + each for each in range(PARTS)]
        slots = [T.if_then_else(each < count, slot_of_part(lane, each), -1) for each in numbers]
        for slot, tile in zip(slots, loaded, strict=True):
            T.copy(stored_totals[slot, block, row, 0], tile)
        for i in T.Parallel(ROWS):
            lowest = T.min_value(T.float32)
            found = tuple(
                T.if_then_else(slot >= 0, stored_rows[slot, block, SHIFT, row + i], lowest)
                for slot in slots
            )
            weights = (sums[i], *(stored_rows[slot, block, SUM, row + i] for slot in slots))
            top = T.max(shifts[i], *found)
            for gain, shift in zip(gains, (shifts[i], *found), strict=True):
                gain[i] = T.exp2(in_base_two(shift - top))
            sums[i] = sum(gain[i] * weight for gain, weight in zip(gains, weights, strict=True))
            shifts[i] = top
        for i, j in T.Parallel(ROWS, columns):
            tiles = zip(gains, (totals, *loaded), strict=True)
            totals[i, j] = sum(gain[i] * tile[i, j] for gain, tile in tiles)
    return totals, shifts, sums
