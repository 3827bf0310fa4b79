"""Runs of rows, such as each expert's tokens, and a list of their tiles. `offs` has their ends.

Only the device reads `offs`, so new offsets change neither a kernel nor its grid.
"""

from typing import Any

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

CHUNK = 128  # The groups, or the tiles, that a block of the plan takes in a step.
FIELDS = 3  # Of a tile in the plan: its group, its first row and the number of its rows.

groups, slots = T.dynamic("groups, slots")

Offsets = T.StridedTensor((groups,), dtype=T.int32)
# The first tile has one more field: the number of tiles that have a group.
Tiles = T.Tensor((slots, FIELDS + 1), T.int32)
Plan = T.Workspace[Tiles]


def run_of(offs: Any, group: Any, rows: Any) -> tuple[Any, Any]:
    """Its first row and its length. One more group than `offs` has takes the rows that are left."""
    start = T.clamp(offs[group - 1], 0, rows)
    end = T.clamp(T.if_then_else(group < groups, offs[group], rows), 0, rows)
    return start, T.max(end - start, 0)


@T.macro
def check_offset(offs: Any, group: Any, rows: Any) -> None:
    if group < groups:
        offset, previous = offs[group], T.max(offs[group - 1], 0)
        abort_unless(
            0 <= offset <= rows,
            "offs has an offset outside the tensor. Give ends from 0 to the size that it cuts.",
            "offs[{}] is {}, and the limit is {}.",
            *(group, offset, rows),
        )
        abort_unless(
            previous <= offset,
            "offs decreases. Give the running sum of the groups' sizes.",
            "offs[{}] is {}, after {}.",
            *(group, offset, previous),
        )


@T.macro
def plan_runs(offs: Any, plan: Any, m: Any, block_m: Any) -> None:
    """`slots` is the most tiles that any offsets could need. The spare ones come last."""
    with T.Kernel(groups + 1, threads=CHUNK, name="plan") as group:
        earlier = T.alloc_fragment((CHUNK,), T.int32)
        first = T.alloc_fragment((1,), T.int32)
        check_offset(offs, group, m)
        T.clear(earlier)
        for chunk in T.serial(T.ceildiv(group, CHUNK)):
            for i in T.Parallel(CHUNK):
                if chunk * CHUNK + i < group:
                    earlier[i] += T.ceildiv(run_of(offs, chunk * CHUNK + i, m)[1], block_m)
        T.reduce_sum(earlier, first, dim=0)

        if group == groups:
            T.copy(first, plan[0, FIELDS])
        start, length = run_of(offs, group, m)
        taken = T.ceildiv(length, block_m) if group < groups else slots - first[0]
        for chunk in T.serial(T.ceildiv(taken, CHUNK)):
            for i in T.Parallel(CHUNK):
                tile = chunk * CHUNK + i
                done = T.min(tile, T.ceildiv(length, block_m)) * block_m
                if tile < taken:
                    for field, value in enumerate((group, start + done, length - done)):
                        plan[first[0] + tile, field] = value


def has_group(plan: Any, slot: Any) -> Any:
    """Every tile reads the same element for this, so its loop need not wait for its own entry."""
    return slot < plan[0, FIELDS]


def tile_at(plan: Any, slot: Any) -> Any:
    """Its group, its first row, and the rows from there to its run's end."""
    return tuple(T.max(plan[slot, field], 0) for field in range(FIELDS))
