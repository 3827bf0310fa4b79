"""Matrix products over runs of rows, such as each expert's tokens. `offs` has each run's end.

grouped_gemm    out[run] = a[run] @ b[group]      The rows after the last run are zero.
grouped_sums    out[group] = a[run].T @ b[run]    An empty run gives zeros.

With `sources`, an operand's rows are gathered: row i of the runs is its row sources[i].
"""

from typing import Any

from runs import (
    CHUNK,
    Offsets,
    Plan,
    check_offset,
    groups,
    has_group,
    plan_runs,
    run_of,
    slots,
    tile_at,
)

import tilelang_torch.language as T

dtype = T.const("dtype", "type")
reads_on = T.const("reads_on", "bool")  # Whether to load whole tiles, past a run's end.
clears_rest = T.const(
    "clears_rest", "bool"
)  # Otherwise the rows after the last run stay unwritten.
block_m, block_n, block_k = (T.knob(f"block_{side}", range(1, 1025)) for side in "mnk")
threads, stages = T.knob("threads", range(1, 1025)), T.knob("stages", range(1, 9))
band = T.knob("band", range(1, 1025))
m, n, k, a_rows, b_rows = T.dynamic("m, n, k, a_rows, b_rows")

Weights = T.StridedTensor((groups, k, n), dtype=dtype)
Bias = T.Optional[T.StridedTensor((groups, n), dtype=dtype)]
Result = T.StridedTensor((m, n), dtype=dtype)


def sources_type(name: str) -> Any:
    return T.Optional[T.Tensor((T.dynamic(f"{name}_count"),), T.int32)]


@T.macro
def load_rows(
    tensor: Any, sources: Any, corner: Any, rows: Any, tile: Any, may_read_on: Any
) -> None:
    row, column = corner
    if T.is_given(sources):
        for i, j in T.Parallel(*tile.shape):
            tile[i, j] = tensor[sources[row + i] if i < rows else -1, column + j]
    elif may_read_on:
        T.copy(tensor[row, column], tile)
    else:
        T.copy(tensor[row, column], tile, rows=rows)


@T.macro
def finish_product(total: Any, bias: Any, product: Any, group: Any, corner: Any, rows: Any) -> None:
    if T.is_given(bias):
        by_column = T.alloc_fragment((block_n,), dtype)
        T.copy(bias[group, corner[1]], by_column)
        for i, j in T.Parallel(block_m, block_n):
            total[i, j] += by_column[j]
    if T.is_given(product):
        T.copy(total, product[corner], rows=rows)


@T.prim_func
def grouped_gemm(
    a: T.StridedTensor((a_rows, k), dtype=dtype),
    b: Weights,
    offs: Offsets,
    out: Result,
    plan: Plan,
    sources: sources_type("sources"),
    bias: Bias,
    product: T.Optional[Result],
    up: T.Optional[Weights],
    up_bias: Bias,
    up_product: T.Optional[Result],
    activation: T.Function,
    change_up: T.Function,
) -> None:
    """An expert's first product is activation(a @ b + bias) * change_up(a @ up + up_bias)."""
    is_gated = T.is_given(up)
    plan_runs(offs, plan, m, block_m)
    with T.Kernel(T.ceildiv(n, block_n), slots, threads=threads) as (tile_n, slot):
        a_tile = T.alloc_shared((block_m, block_k), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        up_tile = T.alloc_shared((block_k, block_n), dtype)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        up_total = T.alloc_fragment((block_m, block_n), T.float32)
        group, row, left = tile_at(plan, slot)
        rows = left if clears_rest or group < groups else 0
        column = tile_n * block_n
        T.use_swizzle(band)

        T.clear(total)
        if is_gated:
            T.clear(up_total)
        steps = T.ceildiv(k, block_k) if has_group(plan, slot) else 0
        for step in T.Pipelined(steps, num_stages=stages):
            load_rows(a, sources, (row, step * block_k), rows, a_tile, reads_on)
            T.copy(b[group, step * block_k, column], b_tile)
            if is_gated:
                T.copy(up[group, step * block_k, column], up_tile)
            T.gemm(a_tile, b_tile, total)
            if is_gated:
                T.gemm(a_tile, up_tile, up_total)

        finish_product(total, bias, product, group, (row, column), rows)
        if T.is_given(activation):
            for i, j in T.Parallel(block_m, block_n):
                total[i, j] = activation(total[i, j])
        if is_gated:
            finish_product(up_total, up_bias, up_product, group, (row, column), rows)
            for i, j in T.Parallel(block_m, block_n):
                total[i, j] *= change_up(up_total[i, j])
        T.copy(total, out[row, column], rows=rows)


@T.prim_func
def grouped_sums(
    a: T.StridedTensor((a_rows, m), dtype=dtype),
    b: T.StridedTensor((b_rows, n), dtype=dtype),
    offs: Offsets,
    out: T.StridedTensor((groups, m, n), dtype=dtype),
    a_sources: sources_type("a_sources"),
    b_sources: sources_type("b_sources"),
) -> None:
    """Both tiles end with the run, since a zero times the next run's NaN would be NaN."""
    limit = T.if_then_else(T.is_given(a_sources), a_sources.shape[0], a_rows)
    with T.Kernel(groups, threads=CHUNK, name="check") as group:
        check_offset(offs, group, limit)

    tiles = T.ceildiv(n, block_n), T.ceildiv(m, block_m)
    with T.Kernel(*tiles, groups, threads=threads) as (tile_n, tile_m, group):
        a_tile = T.alloc_shared((block_k, block_m), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        start, length = run_of(offs, group, limit)
        row, column = tile_m * block_m, tile_n * block_n
        T.use_swizzle(band)

        T.clear(total)
        for step in T.Pipelined(T.ceildiv(length, block_k), num_stages=stages):
            done = step * block_k
            load_rows(a, a_sources, (start + done, row), length - done, a_tile, False)
            load_rows(b, b_sources, (start + done, column), length - done, b_tile, False)
            T.gemm(a_tile, b_tile, total, transpose_A=True)
        T.copy(total, out[group, row, column])
