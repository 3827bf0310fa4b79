"""Joins the parts of a softmax that lanes have shared (lanes.py), always in one order."""

from typing import Any, NamedTuple

from lanes import lanes, shared_tile, slot_of_part
from scores import Rules, in_base_two

import tilelang_torch.language as T

SHIFT, SUM = 0, 1

part_rows = T.dynamic("part_rows")  # The most rows that a tile really has.


class Merger(NamedTuple):
    """A block of the merge. In each of its `turns` it takes some rows, `depth` parts at a time."""

    threads: int
    rows: int
    depth: int
    turns: int = 1


def parts_types(blocks: Any, columns: Any) -> tuple[Any, Any]:
    """For a lane of so many blocks: the unscaled totals, and each row's SHIFT and SUM."""
    totals = T.StridedTensor((2 * lanes, blocks, part_rows, columns), dtype=T.float32)
    return T.Workspace[totals], T.Workspace[T.Tensor((2 * lanes, blocks, 2, part_rows), T.float32)]


@T.macro
def store_part(parts: Any, slot: Any, block: Any, sums: Any, column: Any = 0) -> None:
    (totals, rows), (total, row_max, row_sum) = parts, sums
    T.copy(total, totals[slot, block, 0, column])
    if column == 0:
        T.copy(row_max, rows[slot, block, SHIFT, 0])
        T.copy(row_sum, rows[slot, block, SUM, 0])


@T.macro
def merge_parts(parts: Any, merger: Merger, count: Any, corner: Any, rules: Rules) -> Any:
    """The total, the shift and the sum of some rows."""
    (stored_totals, stored_rows), (lane, block, row) = parts, corner
    height, depth = merger.rows, merger.depth
    columns = stored_totals.shape[3]
    totals = T.alloc_fragment((height, columns), T.float32)
    shifts, sums = (T.alloc_fragment((height,), T.float32) for _ in range(2))
    loaded = [T.alloc_fragment((height, columns), T.float32) for _ in range(depth)]
    gains = [T.alloc_fragment((height,), T.float32) for _ in range(depth + 1)]
    T.clear(totals)
    T.clear(sums)
    T.fill(shifts, T.min_value(T.float32))
    for step in T.serial(T.ceildiv(count, depth)):
        numbers = [step * depth + each for each in range(depth)]
        slots = [T.if_then_else(each < count, slot_of_part(lane, each), -1) for each in numbers]
        for slot, tile in zip(slots, loaded, strict=True):
            T.copy(stored_totals[slot, block, row, 0], tile)
        for i in T.Parallel(height):
            lowest = T.min_value(T.float32)
            found = tuple(
                T.if_then_else(slot >= 0, stored_rows[slot, block, SHIFT, row + i], lowest)
                for slot in slots
            )
            weights = (sums[i], *(stored_rows[slot, block, SUM, row + i] for slot in slots))
            top = T.max(shifts[i], *found)
            for gain, shift in zip(gains, (shifts[i], *found), strict=True):
                gain[i] = T.exp2(in_base_two(shift - top, rules))
            sums[i] = sum(gain[i] * weight for gain, weight in zip(gains, weights, strict=True))
            shifts[i] = top
        for i, j in T.Parallel(height, columns):
            tiles = zip(gains, (totals, *loaded), strict=True)
            totals[i, j] = sum(gain[i] * tile[i, j] for gain, tile in tiles)
    return totals, shifts, sums


@T.macro
def merge_lanes(
    merger: Merger,
    jobs: Any,
    plan: Any,
    parts: Any,
    rows_of: Any,
    finish: Any,
    rules: Rules,
    lane_of: Any = lambda job: job,
) -> None:
    """The kernel. Each of its jobs is the tile that goes on from one lane.

    `rows_of(entry, tile, block, row)` finds a tile's rows from that one on, and
    `finish(sums, rows, block)` stores their results.
    """
    height = merger.rows * merger.turns
    grid = T.ceildiv(part_rows, height), parts[0].shape[1], jobs
    name = f"merge_by_{merger.depth}"
    with T.Kernel(*grid, threads=merger.threads, name=name) as (x, block, job):
        lane = lane_of(job)
        entry, tile, count = shared_tile(*plan, lane)
        for turn in T.serial(merger.turns):
            row = x * height + turn * merger.rows
            rows = rows_of(entry, tile, block, row)
            if count > 0 and row < part_rows and rows.count > 0:
                finish(merge_parts(parts, merger, count, (lane, block, row), rules), rows, block)
