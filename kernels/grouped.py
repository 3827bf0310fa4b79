"""Matrix products over runs of rows, such as each expert's tokens. `offs` has each run's end.

grouped_gemm    out[run] = a[run] @ b[group]      The rows after the last run are zero.
grouped_sums    out[group] = a[run].T @ b[run]    An empty run gives zeros.
"""

from runs import CHUNK, Offsets, Plan, check_offset, groups, plan_runs, run_of, slots, tile_at

import tilelang_torch.language as T

dtype = T.const("dtype", "type")
reads_on = T.const("reads_on", "bool")  # Whether to load whole tiles, past a run's end.
block_m, block_n, block_k = (T.knob(f"block_{side}", range(1, 1025)) for side in "mnk")
threads, stages = T.knob("threads", range(1, 1025)), T.knob("stages", range(1, 9))
band = T.knob("band", range(1, 1025))
m, n, k = T.dynamic("m, n, k")


@T.prim_func
def grouped_gemm(
    a: T.StridedTensor((m, k), dtype=dtype),
    b: T.StridedTensor((groups, k, n), dtype=dtype),
    offs: Offsets,
    out: T.StridedTensor((m, n), dtype=dtype),
    plan: Plan,
) -> None:
    plan_runs(offs, plan, m, block_m)
    with T.Kernel(T.ceildiv(n, block_n), slots, threads=threads) as (tile_n, slot):
        a_tile = T.alloc_shared((block_m, block_k), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        group, row, rows = tile_at(plan, slot)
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
