"""Attention's gradients, from recomputed scores.

With weights P and the output's gradient dO:

    dV = P.T @ dO      dP = dO @ V.T      dS = P * (dP - rowsum(dO * O))
    dK = dS.T @ Q * scale                 dQ = dS @ K * scale              dMask = dS

The gradient of a row's log-sum-exp, if it has one, comes off its rowsum(dO * O).

A block that owns `block_n` keys walks the queries, `block_m` at a time, for dK and dV. It either
adds its share of dQ to a float32 sum, in no fixed order, or leaves dQ to a second kernel, which
costs two more gemms and repeats bit for bit. Where such blocks are too few, several take a tile's
steps in turn.
"""

from dataclasses import replace
from typing import Any

from mask_gradient import MaskGradient, MaskParts, mask_gradient
from routes import in_order, order_type, route_type, visit
from score_gradients import (
    ANY_SHIFT,
    DELTA,
    LOG_SUM,
    ROWS,
    SHIFT,
    STATISTICS,
    Statistics,
    differentiate,
    has_d_sums,
    workspace_length,
)
from scores import (
    SMALL_SHIFT,
    Keys,
    Kinds,
    Mask,
    Outputs,
    Queries,
    RowValues,
    Rules,
    Seed,
    Tile,
    Values,
    block_k,
    block_m,
    block_n,
    block_v,
    dtype,
    fuses_shift,
    head_size,
    in_base_two,
    key_steps,
    query_steps,
    stages,
    threads,
    value_size,
)
from sequences import (
    Sequence,
    batch,
    find_tile,
    grid_of,
    heads,
    is_packed,
    kv_heads,
    kv_length,
    load,
    plan_type,
    q_length,
    store,
    value_of,
)
from splits import is_split, merge, merged_tiles, pieces, splits

import tilelang_torch.language as T

sums_dq = T.const("sums_dq", "bool")
# Where it is known that no heads share their keys, the loop over a group goes.
is_ungrouped = T.const("is_ungrouped", "bool")

# In a row of few elements, no other element outweighs the error of one sum that cancels. So dQ and
# dK then also take what rounding dS to 16 bits has left over.
has_short_rows = (head_size < 8) & (dtype != T.float32)

SumOfDq = T.StridedTensor((batch, heads, workspace_length, head_size), dtype=T.float32)
kv_planes = batch * kv_heads
KeyParts = T.StridedTensor((kv_planes, splits, kv_length, head_size), dtype=T.float32)
ValueParts = T.StridedTensor((kv_planes, splits, kv_length, value_size), dtype=T.float32)


@T.macro
def workspace_start(sequence: Sequence, overhang: Any) -> Any:
    """Where a sequence's rows start in the workspaces.

    A packed sequence's last tile reaches past its end. In the workspaces each sequence therefore
    starts on a multiple of ROWS and has at least `overhang` blank rows after it, so that whole
    tiles can be read and added to with no check of their rows.
    """
    spread = sequence.queries.start + (sequence.number + 1) * (overhang + 2 * ROWS)
    return T.max(spread, 0) // ROWS * ROWS if is_packed else 0


@T.macro
def multiply(values: Any, factor: Any) -> None:
    for i, j in T.Parallel(*values.shape):
        values[i, j] *= factor


@T.macro
def keep_remainder(rounded: Any, exact: Any) -> None:
    for i, j in T.Parallel(*exact.shape):
        rounded[i, j] = exact[i, j] - rounded[i, j]


@T.prim_func
def flash_attn_backward(
    q: Queries,
    k: Keys,
    v: Values,
    mask: Mask,
    seed: Seed,
    out: Outputs,
    maxima: RowValues,
    sums: RowValues,
    d_out: Outputs,
    dq: Queries,
    dk: Keys,
    dv: Values,
    d_mask: T.Optional[MaskGradient],
    statistics: Statistics,
    dq_sum: T.Workspace[SumOfDq, sums_dq],
    dk_parts: T.Workspace[KeyParts, is_split],
    dv_parts: T.Workspace[ValueParts, is_split],
    mask_parts: T.Workspace[MaskParts, T.const("has_d_mask", "bool")],
    query_route: route_type("query_route"),
    key_route: route_type("key_route"),
    order: order_type("order"),
    kinds: Kinds,
    d_sums: T.Optional[RowValues],
    row_plan: plan_type("row_plan"),
    key_plan: plan_type("key_plan"),
    query_plan: plan_type("query_plan"),
    scale: T.float32,
    diagonal: T.int32,
    drop_below: T.int32,
    kept_gain: T.float32,
    overhang: T.int32,
    captures: T.Function,
    window_start: T.Function,
    window_end: T.Function,
    change_score: T.Function,
    keeps: T.Function,
) -> None:
    functions = window_start, window_end, change_score, keeps
    rules = Rules(mask, seed, scale, drop_below, kept_gain, *functions, kinds)
    rows_grid = grid_of(q_length, ROWS, heads, row_plan)

    # Each query's statistics.
    with T.Kernel(*rows_grid, threads=128, name="statistics") as (x, y, item):
        outputs = T.alloc_fragment((ROWS, block_v), T.float32)
        products = T.alloc_fragment((ROWS, block_v), T.float32)
        delta = T.alloc_fragment((ROWS,), T.float32)
        row_sums = T.alloc_fragment((ROWS,), T.float32)
        large_shifts = T.alloc_fragment((ROWS,), T.float32)
        largest = T.alloc_fragment((1,), T.float32)
        sequence, head, block = find_tile((x, y, item), heads, row_plan, diagonal)
        queries, first_row = sequence.queries, block * ROWS
        kept_row = workspace_start(sequence, overhang) + first_row
        load(out, queries, head, first_row, outputs)
        load(d_out, queries, head, first_row, products)
        for i in T.Parallel(ROWS):  # Ahead of every store, so that all loads wait together.
            row_sums[i] = value_of(sums, queries, head, first_row + i)
            large_shifts[i] = value_of(maxima, queries, head, first_row + i)
        for i, j in T.Parallel(ROWS, block_v):
            products[i, j] *= outputs[i, j]
        T.reduce_sum(products, delta, dim=1)
        for i in T.Parallel(ROWS):
            row, row_sum, shift = first_row + i, row_sums[i], large_shifts[i]
            log_sum = T.infinity(T.float32) if row_sum == 0 else T.log2(row_sum)
            joins = fuses_shift and T.abs(in_base_two(shift, rules)) < SMALL_SHIFT
            large_shifts[i] = 0.0 if joins else shift
            joined = in_base_two(shift, rules) if joins else 0.0
            if has_d_sums and row_sum != 0:
                delta[i] -= value_of(d_sums, queries, head, row) * row_sum
            statistics[item, head, SHIFT, kept_row + i] = large_shifts[i]
            statistics[item, head, LOG_SUM, kept_row + i] = log_sum + joined
            statistics[item, head, DELTA, kept_row + i] = delta[i]
        T.reduce_absmax(large_shifts, largest, dim=0)
        for i in T.Parallel(ROWS):
            statistics[item, head, ANY_SHIFT, kept_row + i] = largest[0]
        if sums_dq:
            zeros = T.alloc_fragment((ROWS, block_k), T.float32)
            T.clear(zeros)
            T.copy(zeros, dq_sum[item, head, kept_row, 0])

    # dK and dV. Scores are transposed, so that P and dS are left operands as they stand.
    *tiles, _ = grid_of(kv_length, block_n, kv_heads, key_plan)
    with T.Kernel(*tiles, batch * pieces, threads=threads, name="keys") as (x, y, item_split):
        k_tile = T.alloc_shared((block_n, block_k), dtype)
        v_tile = T.alloc_shared((block_n, block_v), dtype)
        q_tile = T.alloc_shared((block_m, block_k), dtype)
        d_out_tile = T.alloc_shared((block_m, block_v), dtype)
        row_tile = T.alloc_shared((STATISTICS, block_m), T.float32)
        scores = T.alloc_fragment((block_n, block_m), T.float32)
        slopes = T.alloc_fragment((block_n, block_m), T.float32)
        weights = T.alloc_fragment((block_n, block_m), dtype)
        d_scores = T.alloc_fragment((block_n, block_m), dtype)
        d_scores_tile = T.alloc_shared((block_n, block_m), dtype)
        dq_share = T.alloc_fragment((block_m, block_k), T.float32)
        dk_total = T.alloc_fragment((block_n, block_k), T.float32)
        dv_total = T.alloc_fragment((block_n, block_v), T.float32)

        item, split = item_split // pieces, item_split % pieces
        sequence, kv_head, block = find_tile((x, y, item), kv_heads, key_plan, diagonal)
        block = in_order(order, item, kv_head * (heads // kv_heads), block)
        first_key, kept_start = block * block_n, workspace_start(sequence, overhang)
        group = 1 if is_ungrouped else heads // kv_heads
        load(k, sequence.keys, kv_head, first_key, k_tile)
        load(v, sequence.keys, kv_head, first_key, v_tile)
        T.clear(dk_total)
        T.clear(dv_total)
        for head in T.serial(kv_head * group, (kv_head + 1) * group):
            stops = query_steps(query_route, sequence, head, block, (block_n, block_m), rules)
            stops = 0 if T.is_given(order) else stops[0], stops[1]
            first, end = ((stop + T.max(pieces - 1 - split, 0)) // pieces for stop in stops)
            for step in T.Pipelined(first, end, num_stages=stages):
                number, is_masked = visit(query_route, item, head, block, step * pieces + split)
                first_row = number * block_m
                tile = Tile(
                    sequence, head, first_row, first_key, (block_n, block_m), transposed=True
                )
                load(q, sequence.queries, head, first_row, q_tile)
                load(d_out, sequence.queries, head, first_row, d_out_tile)
                T.copy(statistics[item, head, 0, kept_start + first_row], row_tile)
                T.gemm(k_tile, q_tile, scores, transpose_B=True, clear_accum=True)
                T.gemm(v_tile, d_out_tile, slopes, transpose_B=True, clear_accum=True)
                differentiate(scores, slopes, tile, is_masked, lambda *at: row_tile[at], rules)

                T.copy(scores, weights)
                T.copy(slopes, d_scores)
                if sums_dq:
                    T.copy(d_scores, d_scores_tile)
                T.gemm(weights, d_out_tile, dv_total)
                if sums_dq:
                    T.gemm(d_scores_tile, k_tile, dq_share, transpose_A=True, clear_accum=True)
                T.gemm(d_scores, q_tile, dk_total)
                if has_short_rows:
                    keep_remainder(d_scores, slopes)
                    T.gemm(d_scores, q_tile, dk_total)
                    if sums_dq:
                        T.copy(d_scores, d_scores_tile)
                        T.gemm(d_scores_tile, k_tile, dq_share, transpose_A=True)
                if sums_dq:
                    T.atomic_add(dq_sum[item, head, kept_start + first_row, 0], dq_share)
        multiply(dk_total, scale)
        if is_split:
            part = replace(sequence.keys, item=item * kv_heads + kv_head)
            store(dk_total, dk_parts, part, split, first_key, 0)
            store(dv_total, dv_parts, part, split, first_key, 0)
        else:
            store(dk_total, dk, sequence.keys, kv_head, first_key, 0)
            store(dv_total, dv, sequence.keys, kv_head, first_key, 0)

    if is_split:
        across, down = merged_tiles(kv_length, T.max(head_size, value_size))
        with T.Kernel(across, down, kv_planes, threads=256, name="merge") as (x, y, plane):
            merge(dk_parts, dk, plane, x, y)
            merge(dv_parts, dv, plane, x, y)

    # dQ, from its sum.
    if sums_dq:
        with T.Kernel(*rows_grid, threads=128, name="round_dq") as (x, y, item):
            total = T.alloc_fragment((ROWS, block_k), T.float32)
            sequence, head, block = find_tile((x, y, item), heads, row_plan, diagonal)
            T.copy(dq_sum[item, head, workspace_start(sequence, overhang) + block * ROWS, 0], total)
            multiply(total, scale)
            store(total, dq, sequence.queries, head, block * ROWS, 0)

    # Or dQ by itself. A block owns `block_n` queries and walks the keys.
    if not sums_dq:
        grid = grid_of(q_length, block_n, heads, query_plan)
        with T.Kernel(*grid, threads=threads, name="queries") as (x, y, item):
            q_tile = T.alloc_shared((block_n, block_k), dtype)
            d_out_tile = T.alloc_shared((block_n, block_v), dtype)
            row_tile = T.alloc_shared((STATISTICS, block_n), T.float32)
            k_tile = T.alloc_shared((block_m, block_k), dtype)
            v_tile = T.alloc_shared((block_m, block_v), dtype)
            scores = T.alloc_fragment((block_n, block_m), T.float32)
            slopes = T.alloc_fragment((block_n, block_m), T.float32)
            d_scores = T.alloc_fragment((block_n, block_m), dtype)
            total = T.alloc_fragment((block_n, block_k), T.float32)

            sequence, head, block = find_tile((x, y, item), heads, query_plan, diagonal)
            first_row, kept_start = block * block_n, workspace_start(sequence, overhang)
            kv_head = head // (heads // kv_heads)
            first, end = key_steps(key_route, sequence, head, block, (block_n, block_m), rules)
            load(q, sequence.queries, head, first_row, q_tile)
            load(d_out, sequence.queries, head, first_row, d_out_tile)
            T.copy(statistics[item, head, 0, kept_start + first_row], row_tile)
            T.clear(total)
            for step in T.Pipelined(first, end, num_stages=stages):
                number, is_masked = visit(key_route, item, head, block, step)
                tile = Tile(sequence, head, first_row, number * block_m, (block_n, block_m))
                load(k, sequence.keys, kv_head, tile.first_key, k_tile)
                load(v, sequence.keys, kv_head, tile.first_key, v_tile)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
                T.gemm(d_out_tile, v_tile, slopes, transpose_B=True, clear_accum=True)
                differentiate(scores, slopes, tile, is_masked, lambda *at: row_tile[at], rules)
                T.copy(slopes, d_scores)
                T.gemm(d_scores, k_tile, total)
                if has_short_rows:
                    keep_remainder(d_scores, slopes)
                    T.gemm(d_scores, k_tile, total)
            multiply(total, scale)
            store(total, dq, sequence.queries, head, first_row, 0)

    if T.is_given(d_mask):
        inputs = q, k, v, d_out, sums, d_sums, statistics
        mask_gradient(d_mask, mask_parts, inputs, diagonal, rules)
