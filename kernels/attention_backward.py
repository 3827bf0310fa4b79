"""Attention's gradients, from recomputed scores.

With weights P and the output's gradient dO:

    dV = P.T @ dO      dP = dO @ V.T      dS = P * (dP - rowsum(dO * O))
    dK = dS.T @ Q * scale                 dQ = dS @ K * scale              dMask = dS

The gradient of a row's log-sum-exp, if it has one, comes off its rowsum(dO * O).

A block that owns `block_n` keys walks the queries, `block_m` at a time, for dK and dV. It either
adds its share of dQ to a float32 sum, in a fixed order or in none, or leaves dQ to another kernel,
which costs two more gemms. Wide heads give dV a kernel too, for one more gemm, or take fewer keys.
"""

from dataclasses import replace
from typing import Any

from key_blocks import (
    KeyParts,
    ValueParts,
    adds_parts,
    clear_parts,
    find_key_block,
    join_parts,
    key_grid,
    orders_dq,
    sharers,
    steps_of,
    store_sum,
    ticket_of,
    tile_at,
    visit_in_lap,
)
from mask_gradient import MaskGradient, MaskParts, mask_gradient
from routes import bits_type, order_type, route_type, visit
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
    weigh,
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
    stages,
    threads,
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
from splits import is_split

import tilelang_torch.language as T
from tilelang_torch.language.tickets import add_in_turn

sums_dq = T.const("sums_dq", "bool")
# Whether dV has a kernel to itself, because the registers cannot hold it beside dK.
has_value_kernel = T.const("has_value_kernel", "bool")
value_rows = T.const("value_rows")  # The queries of its steps.
# Whether P and dS reach all of their gemms through shared memory. Warpgroups can then divide the
# columns of dK and dV, or their transposes, so that fewer than 128 keys fill the registers.
shares_weights = T.const("shares_weights", "bool")

# In a row of few elements, no other element outweighs the error of one sum that cancels. So dQ and
# dK then also take what rounding dS to 16 bits has left over.
has_short_rows = (head_size < 8) & (dtype != T.float32)

SumOfDq = T.StridedTensor((batch, heads, workspace_length, head_size), dtype=T.float32)
counted_rows = T.min(block_m, ROWS)  # Every tile of queries starts on a multiple of this.
Counters = T.Tensor((batch, heads, T.ceildiv(workspace_length, counted_rows)), T.int32)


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
    counters: T.Workspace[Counters, orders_dq],
    dk_parts: T.Workspace[KeyParts, is_split],
    dv_parts: T.Workspace[ValueParts, is_split],
    mask_parts: T.Workspace[MaskParts, T.const("has_d_mask", "bool")],
    query_route: route_type("query_route"),
    key_route: route_type("key_route"),
    order: order_type("order"),
    kinds: Kinds,
    key_bits: bits_type("key_bits", q_length),
    query_bits: bits_type("query_bits", kv_length),
    d_sums: T.Optional[RowValues],
    row_plan: plan_type("row_plan"),
    key_plan: plan_type("key_plan"),
    query_plan: plan_type("query_plan"),
    scale: T.float32,
    diagonal: T.int32,
    drop_below: T.int32,
    kept_gain: T.float32,
    overhang: T.int32,
    head_splits: T.int32,
    step_splits: T.int32,
    captures: T.Function,
    window_start: T.Function,
    window_end: T.Function,
    change_score: T.Function,
    keeps: T.Function,
) -> None:
    functions = window_start, window_end, change_score, keeps
    rules = Rules(
        mask, seed, scale, drop_below, kept_gain, *functions, kinds, (key_bits, query_bits)
    )
    shares = sharers(head_splits, step_splits)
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
        if sums_dq and (not is_packed or first_row < queries.length):
            zeros = T.alloc_fragment((ROWS, block_k), T.float32)
            T.clear(zeros)
            T.copy(zeros, dq_sum[item, head, kept_row, 0])
            if orders_dq:
                for i in T.Parallel(ROWS // counted_rows):
                    counters[item, head, kept_row // counted_rows + i] = 0

    if is_split and adds_parts:
        clear_parts(dk_parts, dv_parts)

    # dK and dV. Scores are transposed, so that P and dS are left operands as they stand.
    with T.Kernel(*key_grid(shares, key_plan), threads=threads, name="keys") as (x, y, z):
        k_tile = T.alloc_shared((block_n, block_k), dtype)
        v_tile = T.alloc_shared((block_n, block_v), dtype)
        q_tile = T.alloc_shared((block_m, block_k), dtype)
        d_out_tile = T.alloc_shared((block_m, block_v), dtype)
        row_tile = T.alloc_shared((STATISTICS, block_m), T.float32)
        scores = T.alloc_fragment((block_n, block_m), T.float32)
        slopes = T.alloc_fragment((block_n, block_m), T.float32)
        weights = T.alloc_fragment((block_n, block_m), dtype)
        d_scores = T.alloc_fragment((block_n, block_m), dtype)
        weights_tile = T.alloc_shared((block_n, block_m), dtype)
        d_scores_tile = T.alloc_shared((block_n, block_m), dtype)
        dq_share = T.alloc_fragment((block_m, block_k), T.float32)
        dk_total = T.alloc_fragment((block_n, block_k), T.float32)
        dv_total = T.alloc_fragment((block_n, block_v), T.float32)

        owner = find_key_block((x, y, z), shares, key_plan, order, diagonal)
        sequence, item = owner.sequence, owner.item
        kept_start = workspace_start(sequence, overhang)
        load(k, sequence.keys, owner.kv_head, owner.first_key, k_tile)
        load(v, sequence.keys, owner.kv_head, owner.first_key, v_tile)
        T.clear(dk_total)
        if not has_value_kernel:
            T.clear(dv_total)
        for lap in T.serial(*owner.laps):
            first, end = steps_of(owner, lap, block_m, query_route, order, rules)
            in_lap = owner.heads_in_lap
            for count in T.Pipelined(first * in_lap, end * in_lap, num_stages=stages):
                tile, is_masked = tile_at(
                    owner, *visit_in_lap(owner, lap, count, (first, end)), block_m, query_route
                )
                first_row = tile.first_query
                load(q, sequence.queries, tile.head, first_row, q_tile)
                load(d_out, sequence.queries, tile.head, first_row, d_out_tile)
                T.copy(statistics[item, tile.head, 0, kept_start + first_row], row_tile)
                T.gemm(k_tile, q_tile, scores, transpose_B=True, clear_accum=True)
                T.gemm(v_tile, d_out_tile, slopes, transpose_B=True, clear_accum=True)
                differentiate(scores, slopes, tile, is_masked, lambda *at: row_tile[at], rules)

                if not has_value_kernel:
                    T.copy(scores, weights)
                T.copy(slopes, d_scores)
                if sums_dq or shares_weights:
                    T.copy(d_scores, d_scores_tile)
                if shares_weights:
                    T.copy(weights, weights_tile)
                    T.gemm(weights_tile, d_out_tile, dv_total)
                elif not has_value_kernel:
                    T.gemm(weights, d_out_tile, dv_total)
                if sums_dq:
                    T.gemm(d_scores_tile, k_tile, dq_share, transpose_A=True, clear_accum=True)
                if shares_weights:
                    T.gemm(d_scores_tile, q_tile, dk_total)
                else:
                    T.gemm(d_scores, q_tile, dk_total)
                if has_short_rows:
                    keep_remainder(d_scores, slopes)
                    T.gemm(d_scores, q_tile, dk_total)
                    if sums_dq:
                        T.copy(d_scores, d_scores_tile)
                        T.gemm(d_scores_tile, k_tile, dq_share, transpose_A=True)
                if orders_dq:
                    row, ticket = kept_start + first_row, ticket_of(owner, tile, rules)
                    place = item, tile.head, row // counted_rows
                    add_in_turn(dq_sum[item, tile.head, row, 0], dq_share, ticket, counters[place])
                elif sums_dq:
                    T.atomic_add(dq_sum[item, tile.head, kept_start + first_row, 0], dq_share)
        multiply(dk_total, scale)
        store_sum(dk_total, dk, dk_parts, owner)
        if not has_value_kernel:
            store_sum(dv_total, dv, dv_parts, owner)

    # Or dV by itself.
    if has_value_kernel:
        with T.Kernel(*key_grid(shares, key_plan), threads=threads, name="values") as (x, y, z):
            k_tile = T.alloc_shared((block_n, block_k), dtype)
            q_tile = T.alloc_shared((value_rows, block_k), dtype)
            d_out_tile = T.alloc_shared((value_rows, block_v), dtype)
            row_tile = T.alloc_shared((STATISTICS, value_rows), T.float32)
            scores = T.alloc_fragment((block_n, value_rows), T.float32)
            weights = T.alloc_fragment((block_n, value_rows), dtype)
            total = T.alloc_fragment((block_n, block_v), T.float32)

            owner = find_key_block((x, y, z), shares, key_plan, order, diagonal)
            sequence, item = owner.sequence, owner.item
            kept_start = workspace_start(sequence, overhang)
            load(k, sequence.keys, owner.kv_head, owner.first_key, k_tile)
            T.clear(total)
            for head in T.serial(*owner.heads):
                first, end = steps_of(owner, head, value_rows, query_route, order, rules)
                for step in T.Pipelined(first, end, num_stages=stages):
                    tile, is_masked = tile_at(owner, head, step, value_rows, query_route)
                    load(q, sequence.queries, head, tile.first_query, q_tile)
                    T.copy(statistics[item, head, 0, kept_start + tile.first_query], row_tile)
                    T.gemm(k_tile, q_tile, scores, transpose_B=True, clear_accum=True)
                    weigh(scores, tile, is_masked, lambda *at: row_tile[at], rules)
                    T.copy(scores, weights)
                    load(d_out, sequence.queries, head, tile.first_query, d_out_tile)
                    T.gemm(weights, d_out_tile, total)
            store_sum(total, dv, dv_parts, owner)

    if is_split:
        join_parts(dk_parts, dk, dv_parts, dv)

    # dQ, from its sum.
    if sums_dq:
        with T.Kernel(*rows_grid, threads=128, name="round_dq") as (x, y, item):
            total = T.alloc_fragment((ROWS, block_k), T.float32)
            sequence, head, block = find_tile((x, y, item), heads, row_plan, diagonal)
            kept = replace(sequence.queries, start=workspace_start(sequence, overhang))
            load(dq_sum, kept, head, block * ROWS, total)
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
