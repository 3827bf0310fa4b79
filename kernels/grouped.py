"""Matrix products over runs of rows, such as each expert's tokens. `offs` has each run's end.

    grouped_gemm    out[run] = a[run] @ b[group]      The rows after the last run are zero.
    grouped_sums    out[group] = a[run].T @ b[run]    An empty run gives zeros.

Only the device reads `offs`, so new offsets change neither a kernel nor its grid.
"""

from typing import Any

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

CHUNK = 128  # The groups, or the tiles, that a block of the plan takes in a step.
FIELDS = 3  # Of a tile in the plan: its group, its first row and the number of its rows.

dtype = T.const("dtype", "type")
reads_on = T.const("reads_on", "bool")  # Whether to load whole tiles, past a run's end.
block_m, block_n, block_k = (T.knob(f"block_{side}", range(1, 1025)) for side in "mnk")
threads, stages = T.knob("threads", range(1, 1025)), T.knob("stages", range(1, 9))
band = T.knob("band", range(1, 1025))
groups, m, n, k, slots = T.dynamic("groups, m, n, k, slots")

Offsets = T.StridedTensor((groups,), dtype=T.int32)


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


@T.prim_func
def grouped_gemm(
    a: T.StridedTensor((m, k), dtype=dtype),
    b: T.StridedTensor((groups, k, n), dtype=dtype),
    offs: Offsets,
    out: T.StridedTensor((m, n), dtype=dtype),
    plan: T.Workspace[T.Tensor((slots, FIELDS), T.int32)],
) -> None:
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

        start, length = run_of(offs, group, m)
        taken = T.ceildiv(length, block_m) if group < groups else slots - first[0]
        for chunk in T.serial(T.ceildiv(taken, CHUNK)):
            for i in T.Parallel(CHUNK):
                tile = chunk * CHUNK + i
                done = T.min(tile, T.ceildiv(length, block_m)) * block_m
                if tile < taken:
                    for field, value in enumerate((group, start + done, length - done)):
                        plan[first[0] + tile, field] = value

    with T.Kernel(T.ceildiv(n, block_n), slots, threads=threads) as (tile_n, slot):
        a_tile = T.alloc_shared((block_m, block_k), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        group, row, rows = (T.max(plan[slot, field], 0) for field in range(FIELDS))
        column = tile_n * block_n
        T.use_swizzle(band)

        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, block_k) if group < groups else 0, num_stages=stages):
            if reads_on:
                T.copy(a[row, step * block_k], a_tile)
            else:
                T.copy(a[row, step * block_k], a_tile, rows=rows)
            T.copy(b[group, step * block_k, column], b_tile)
            T.gemm(a_tile, b_tile, total)
        T.copy(total, out[row, column], rows=rows)


@T.prim_func
def grouped_sums(
    a: T.StridedTensor((k, m), dtype=dtype),
    b: T.StridedTensor((k, n), dtype=dtype),
    offs: Offsets,
    out: T.StridedTensor((groups, m, n), dtype=dtype),
) -> None:
    """Both tiles end with the run, since a zero times the next run's NaN would be NaN."""
    with T.Kernel(groups, threads=CHUNK, name="check") as group:
        check_offset(offs, group, k)

    tiles = T.ceildiv(n, block_n), T.ceildiv(m, block_m)
    with T.Kernel(*tiles, groups, threads=threads) as (tile_n, tile_m, group):
        a_tile = T.alloc_shared((block_k, block_m), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        start, length = run_of(offs, group, k)
        row, column = tile_m * block_m, tile_n * block_n
        T.use_swizzle(band)

        T.clear(total)
        for step in T.Pipelined(T.ceildiv(length, block_k), num_stages=stages):
            done = step * block_k
            T.copy(a[start + done, row], a_tile, rows=length - done)
            T.copy(b[start + done, column], b_tile, rows=length - done)
            T.gemm(a_tile, b_tile, total, transpose_A=True)
        T.copy(total, out[group, row, column])
