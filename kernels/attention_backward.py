"""Attention's gradients, from recomputed scores.

With weights P and the output's gradient dO:

    dV = P.T @ dO      dP = dO @ V.T      dS = P * (dP - rowsum(dO * O))
    dK = dS.T @ Q * scale                 dQ = dS @ K * scale              dMask = dS

The gradient of a row's log-sum-exp, if it has one, comes off its rowsum(dO * O).

A block that owns `block_n` keys walks the queries, `block_m` at a time, for dK and dV. It either
adds its share of dQ to a float32 sum, in no fixed order, or leaves dQ to a second kernel, which
costs two more gemms and repeats bit for bit.
"""

from collections.abc import Callable
from typing import Any

from scores import (
    SMALL_SHIFT,
    Keys,
    Mask,
    Outputs,
    Queries,
    RowValues,
    Rules,
    Seed,
    Tile,
    Values,
    apply_masks,
    block_k,
    block_m,
    block_n,
    block_v,
    change_scores,
    corner_distance,
    dtype,
    fuses_shift,
    has_dropout,
    head_size,
    in_base_two,
    is_kept,
    key_steps,
    mask_dtype,
    query_steps,
    route_type,
    score_arguments,
    stages,
    threads,
    visit,
)
from sequences import (
    Sequence,
    batch,
    dense_sequence,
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

import tilelang_torch.language as T

sums_dq, one_mask_row, has_d_sums = T.const("sums_dq, one_mask_row, has_d_sums", "bool")
# Where it is known that no heads share their keys, the loop over a group goes.
is_ungrouped = T.const("is_ungrouped", "bool")
workspace_length = T.if_then_else(is_packed, T.dynamic("padded_length"), q_length)
mask_batch, mask_heads, mask_rows, mask_columns = T.dynamic(
    "mask_batch, mask_heads, mask_rows, mask_columns"
)

# The first kernel keeps four numbers for each query. From the first two, a weight is
#
#     exp2((score - SHIFT) * gain - LOG_SUM)
#
# The forward's shift is usually small, and is then added into LOG_SUM, which saves a subtraction
# for each score. A large one would round LOG_SUM's digits away, so it stays in SHIFT. ANY_SHIFT is
# zero if all of ROWS neighbouring queries have a SHIFT of zero, so that a tile can skip that step.
# DELTA is rowsum(dO * O).
SHIFT, LOG_SUM, DELTA, ANY_SHIFT, STATISTICS = range(5)

# The rows that one block of the element-wise kernels takes.
ROWS = 32
MOST_QUERIES = 128  # Of a tile whose ANY_SHIFT is read.

# Where one key has all of a row's weight, dP equals rowsum(dO * O), and dS is zero. Dropout's gain
# makes O round, which would leave a false dS. So a kept weight above this gets a dS of zero.
SOLE_WEIGHT = 1 - 2**-14

# In a row of few elements, no other element outweighs the error of one sum that cancels. So dQ and
# dK then also take what rounding dS to 16 bits has left over.
has_short_rows = (head_size < 8) & (dtype != T.float32)

Statistics = T.StridedTensor((batch, heads, STATISTICS, workspace_length), dtype=T.float32)
SumOfDq = T.StridedTensor((batch, heads, workspace_length, head_size), dtype=T.float32)
MaskGradient = T.StridedTensor((mask_batch, mask_heads, mask_rows, mask_columns), dtype=mask_dtype)

Statistic = Callable[[int, Any], Any]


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
def differentiate(
    scores: Any,
    slopes: Any,
    tile: Tile,
    is_masked: Any,
    statistic: Statistic,
    rules: Rules,
    is_for_mask: bool = False,
    is_summed: Any = False,
) -> None:
    """Turns products into the weights that met V, and `slopes` from dP into dS.

    A mask is added after the score options, so its gradient does not go through them. Where a row
    `is_summed`, its weights are left as they were before dropout.
    """
    queries, _ = tile.query_and_key(*tile.shape)
    flags = (statistic(ANY_SHIFT, T.min(row, queries - 1)) for row in range(0, MOST_QUERIES, ROWS))
    is_covered = queries <= MOST_QUERIES and (queries % ROWS == 0 or ROWS % queries == 0)
    # This comes first, so that its loads overlap the gemms that are still running.
    has_shifts = not (fuses_shift and is_covered) or sum(flags) != 0
    key = rules.seed[0]

    def dropout_gain(i: Any, j: Any) -> Any:
        return T.if_then_else(is_kept(tile, i, j, key, rules), rules.kept_gain, 0.0)

    # The options' slope depends on the products, which the next step overwrites. So it goes onto
    # dP - DELTA here, and the weight later.
    is_chained = not is_for_mask and T.is_given(rules.change_score)
    if is_chained:
        corner = corner_distance(tile)
        changed = T.alloc_fragment(tile.shape, T.float32)
        for i, j in T.Parallel(*tile.shape):  # Apart, so that it overlaps the gemm for dP.
            changed[i, j] = rules.change_score(*score_arguments(scores, tile, corner, i, j, rules))
        for i, j in T.Parallel(*tile.shape):
            query, _ = tile.query_and_key(i, j)
            if has_dropout:
                slopes[i, j] *= dropout_gain(i, j)
            slope = T.derivative(rules.change_score)(
                *score_arguments(scores, tile, corner, i, j, rules)
            )
            slopes[i, j] = (slopes[i, j] - statistic(DELTA, query)) * slope
            scores[i, j] = changed[i, j]
    else:
        change_scores(scores, tile, rules)
    apply_masks(scores, tile, is_masked, rules)
    if has_shifts:
        for i, j in T.Parallel(*tile.shape):
            query, _ = tile.query_and_key(i, j)
            scores[i, j] -= statistic(SHIFT, query)
    for i, j in T.Parallel(*tile.shape):
        query, _ = tile.query_and_key(i, j)
        scores[i, j] = T.exp2(in_base_two(scores[i, j], rules) - statistic(LOG_SUM, query))
        if has_dropout:
            gain = dropout_gain(i, j)
            excess = slopes[i, j] if is_chained else slopes[i, j] * gain - statistic(DELTA, query)
            is_sole = dtype != T.float32 and not has_d_sums and scores[i, j] > SOLE_WEIGHT
            slopes[i, j] = 0.0 if is_sole and gain != 0 and not is_summed else scores[i, j] * excess
            scores[i, j] *= 1.0 if is_summed else gain
        else:
            excess = slopes[i, j] if is_chained else slopes[i, j] - statistic(DELTA, query)
            slopes[i, j] = scores[i, j] * excess


def reader(statistics: Any, tile: Tile) -> Statistic:
    """Reads a tile's statistics straight from global memory."""
    item = tile.sequence.number
    return lambda which, query: statistics[item, tile.head, which, tile.first_query + query]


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
    statistics: T.Workspace[Statistics],
    dq_sum: T.Workspace[SumOfDq, sums_dq],
    query_route: route_type("query_route"),
    key_route: route_type("key_route"),
    d_sums: T.Optional[RowValues],
    row_plan: plan_type("row_plan"),
    key_plan: plan_type("key_plan"),
    query_plan: plan_type("query_plan"),
    scale: T.float32,
    diagonal: T.int32,
    drop_below: T.int32,
    kept_gain: T.float32,
    overhang: T.int32,
    window_start: T.Function,
    window_end: T.Function,
    change_score: T.Function,
) -> None:
    rules = Rules(mask, seed, scale, drop_below, kept_gain, window_start, window_end, change_score)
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
    grid = grid_of(kv_length, block_n, kv_heads, key_plan)
    with T.Kernel(*grid, threads=threads, name="keys") as (x, y, item):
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

        sequence, kv_head, block = find_tile((x, y, item), kv_heads, key_plan, diagonal)
        first_key, kept_start = block * block_n, workspace_start(sequence, overhang)
        group = 1 if is_ungrouped else heads // kv_heads
        load(k, sequence.keys, kv_head, first_key, k_tile)
        load(v, sequence.keys, kv_head, first_key, v_tile)
        T.clear(dk_total)
        T.clear(dv_total)
        for head in T.serial(kv_head * group, (kv_head + 1) * group):
            first, end = query_steps(query_route, sequence, head, block, (block_n, block_m), rules)
            for step in T.Pipelined(first, end, num_stages=stages):
                number, is_masked = visit(query_route, item, head, block, step)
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
        store(dk_total, dk, sequence.keys, kv_head, first_key, 0)
        store(dv_total, dv, sequence.keys, kv_head, first_key, 0)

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

    # dMask. A block owns a tile of it, and sums dS over everything that the mask is broadcast to.
    if T.is_given(d_mask):
        planes = mask_batch * mask_heads
        grid = T.ceildiv(mask_columns, block_m), T.ceildiv(mask_rows, block_m), planes
        with T.Kernel(*grid, threads=threads, name="mask") as (column, row, plane):
            q_tile = T.alloc_shared((block_m, block_k), dtype)
            k_tile = T.alloc_shared((block_m, block_k), dtype)
            v_tile = T.alloc_shared((block_m, block_v), dtype)
            d_out_tile = T.alloc_shared((block_m, block_v), dtype)
            scores = T.alloc_fragment((block_m, block_m), T.float32)
            slopes = T.alloc_fragment((block_m, block_m), T.float32)
            total = T.alloc_fragment((block_m, block_m), T.float32)
            row_slope = T.alloc_fragment((block_m,), T.float32)
            share = T.alloc_fragment((block_m,), T.float32)

            mask_item, mask_head = plane // mask_heads, plane % mask_heads
            shared_heads = heads // mask_heads
            row_tiles = T.ceildiv(q_length, block_m) if one_mask_row else 1
            # One number for a whole row still moves its log-sum-exp, and its weight beside a sink.
            # With `share` the keys' weight, its gradient is (1 - share) * rowsum(P * dP), and
            # share * dLSE. Written so, it does not depend on the rounded output.
            sums_rows = mask_columns == 1
            key_tiles = T.ceildiv(kv_length, block_m) if sums_rows else 1
            T.clear(total)
            for use in T.serial(batch // mask_batch * shared_heads * row_tiles):
                sharer, first_row = use // row_tiles, (row + use % row_tiles) * block_m
                item, head = mask_item + sharer // shared_heads, mask_head + sharer % shared_heads
                kv_head = head // (heads // kv_heads)
                sequence = dense_sequence(item, diagonal)
                T.clear(row_slope)
                T.clear(share)
                for step in T.serial(key_tiles):
                    first_key = (column + step) * block_m
                    tile = Tile(sequence, head, first_row, first_key, (block_m, block_m))
                    T.copy(q[item, head, first_row, 0], q_tile)
                    T.copy(k[item, kv_head, first_key, 0], k_tile)
                    T.copy(v[item, kv_head, first_key, 0], v_tile)
                    T.copy(d_out[item, head, first_row, 0], d_out_tile)
                    T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
                    T.gemm(d_out_tile, v_tile, slopes, transpose_B=True, clear_accum=True)
                    statistic = reader(statistics, tile)
                    differentiate(scores, slopes, tile, True, statistic, rules, True, sums_rows)
                    if sums_rows:
                        T.reduce_sum(slopes, row_slope, dim=1, clear=False)
                        T.reduce_sum(scores, share, dim=1, clear=False)
                    else:
                        for i, j in T.Parallel(block_m, block_m):
                            total[i, j] += slopes[i, j]
                if sums_rows:
                    for i in T.Parallel(block_m):
                        at = item, head, first_row + i
                        d_lse = d_sums[at] * sums[at] if has_d_sums and sums[at] != 0 else 0.0
                        delta = statistics[item, head, DELTA, first_row + i]
                        weighted = row_slope[i] + share[i] * delta
                        row_slope[i] = (1 - share[i]) * weighted + share[i] * d_lse
                    for i, j in T.Parallel(block_m, block_m):
                        total[i, j] += row_slope[i]

            if one_mask_row:
                summed = T.alloc_fragment((block_m,), T.float32)
                T.reduce_sum(total, summed, dim=0)
                T.copy(summed, d_mask[mask_item, mask_head, 0, column * block_m])
            else:
                T.copy(total, d_mask[mask_item, mask_head, row * block_m, column * block_m])
