"""FlashAttention-2 forward: out = softmax(scale * q @ k.T + mask) @ v."""

from dataclasses import replace
from typing import Any

from cache_checks import check_cache, checkers_for
from routes import bits_type, in_order, order_type, route_type, visit
from running_softmax import add_sinks, exponentiate, gain_of, start_rows
from scores import (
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
    apply_masks,
    block_k,
    block_m,
    block_n,
    block_v,
    change_scores,
    dtype,
    has_dropout,
    in_base_two,
    is_kept,
    key_steps,
    rows_are_heads,
    sink_dtype,
    stages,
    threads,
    value_size,
)
from sequences import (
    Cache,
    Pages,
    batch,
    find_keys,
    find_tile,
    grid_of,
    heads,
    kv_heads,
    load,
    load_keys,
    most_pages,
    one_each,
    plan_type,
    q_length,
    store,
)
from splits import is_split, pieces, share_of, splits

import tilelang_torch.language as T

checks_cache, planes = T.const("checks_cache", "bool"), T.dynamic("planes")
# A block of the merge holds this many parts. With fewer, more of them run at once.
most_splits = T.const("most_splits")
ends_flush = T.const("ends_flush", "bool")
SplitTotals = T.StridedTensor((planes, splits, q_length, value_size), dtype=T.float32)
SplitRows = T.StridedTensor((planes, splits, q_length), (None, None, 1), T.float32)


def sinks_of(sinks: Any, head: Any, first_row: Any) -> Any:
    return lambda i: sinks[0, head, T.if_then_else(rows_are_heads, first_row + i, 0)]


def first_row_of(block: Any) -> Any:
    """A causal head's last tile takes the most steps, so it should be the full one.

    Under `ends_flush` the tiles move back by whole warpgroups' rows. The first one then overlaps
    the second, and both store the same values.
    """
    lead = (T.ceildiv(q_length, block_m) * block_m - q_length) // 64 * 64
    return T.if_then_else(ends_flush, T.max(block * block_m - lead, 0), block * block_m)


@T.macro
def check_step(cache: Cache, item: Any, share: Any, appended: Any, pads: Any, rules: Rules) -> None:
    """A `share` is this block's number, and the count of those that check the sequence."""
    tokens = 1 if rows_are_heads else q_length
    used = tokens + rules.reach if rules.has_window else cache.capacity
    check_cache(cache, item, appended, pads, used, *share)


@T.prim_func
def flash_attn(
    q: Queries,
    k: Keys,
    v: Values,
    mask: Mask,
    seed: Seed,
    out: Outputs,
    maxima: RowValues,
    sums: RowValues,
    route: route_type("route"),
    order: order_type("order"),
    kinds: Kinds,
    key_bits: bits_type("key_bits", q_length),
    split_totals: T.Workspace[SplitTotals, is_split],
    split_maxima: T.Workspace[SplitRows, is_split],
    split_sums: T.Workspace[SplitRows, is_split],
    sinks: T.Optional[T.StridedTensor((1, heads, q_length), dtype=sink_dtype)],
    plan: plan_type("plan"),
    pages: Pages,
    lengths: one_each("lengths"),
    items: one_each("items"),
    pads: one_each("pads"),
    scale: T.float32,
    diagonal: T.int32,
    drop_below: T.int32,
    kept_gain: T.float32,
    slack: T.float32,
    appended: T.int32,
    captures: T.Function,
    window_start: T.Function,
    window_end: T.Function,
    change_score: T.Function,
    keeps: T.Function,
) -> None:
    """A block owns a tile of queries, and up to `block_v` columns of their output."""
    functions = window_start, window_end, change_score, keeps
    rules = Rules(mask, seed, scale, drop_below, kept_gain, *functions, kinds, (key_bits, None))
    has_sinks = T.is_given(sinks)
    cache = Cache(lengths, items, pages)
    parts = T.max(T.ceildiv(value_size, block_v), 1)
    *tiles, _ = grid_of(q_length, block_m, heads * parts, plan)
    with T.Kernel(*tiles, batch * pieces, threads=threads) as (x, y, item_split):
        q_tile = T.alloc_shared((block_m, block_k), dtype)
        k_tile = T.alloc_shared((block_n, block_k), dtype)
        v_tile = T.alloc_shared((block_n, block_v), dtype)
        scores = T.alloc_fragment((block_m, block_n), T.float32)
        weights = T.alloc_fragment((block_m, block_n), dtype)
        total = T.alloc_fragment((block_m, block_v), T.float32)
        row_max = T.alloc_fragment((block_m,), T.float32)
        limit = T.alloc_fragment((block_m,), T.float32)
        fused = T.alloc_fragment((block_m,), T.float32)
        row_sum = T.alloc_fragment((block_m,), T.float32)
        factor = T.alloc_fragment((block_m,), T.float32)

        item, split = item_split // pieces, item_split % pieces
        sequence, head_part, block = find_tile((x, y, item), heads * parts, plan, diagonal)
        queries = sequence.queries
        tokens = 1 if rows_are_heads else queries.length
        reach = rules.reach if rules.has_window else cache.capacity
        sequence = find_keys(sequence, cache, appended, pads, tokens, reach)
        head, first_column = head_part // parts, head_part % parts * block_v
        kv_head = head // (heads // kv_heads)
        block = in_order(order, item, head, block)
        first_row = first_row_of(block)
        moved = replace(sequence, diagonal=sequence.diagonal + (first_row - block * block_m))
        first, end = key_steps(route, moved, head, block, (block_m, block_n), rules)
        key = seed[0]

        load(q, queries, head, first_row, q_tile)
        T.clear(total)
        start_rows(row_sum, row_max, limit, fused)
        for step in T.Pipelined(*share_of(first, end, split, pieces), num_stages=stages):
            number, is_masked = visit(route, item, head, block, step)
            tile = Tile(sequence, head, first_row, number * block_n, (block_m, block_n))
            load_keys(k, sequence, pages, kv_head, tile.first_key, k_tile)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
            change_scores(scores, tile, rules)
            apply_masks(scores, tile, is_masked, rules)

            exponentiate(scores, row_max, limit, fused, factor, slack, rules)
            for i in T.Parallel(block_m):
                row_sum[i] *= factor[i]
            T.reduce_sum(scores, row_sum, dim=1, clear=False)
            if has_dropout:
                for i, j in T.Parallel(block_m, block_n):
                    scores[i, j] = scores[i, j] if is_kept(tile, i, j, key, rules) else 0.0

            T.copy(scores, weights)
            for i, j in T.Parallel(block_m, block_v):
                total[i, j] *= factor[i]
            load_keys(v, sequence, pages, kv_head, tile.first_key, v_tile, first_column)
            T.gemm(weights, v_tile, total)

        if is_split:
            plane = replace(queries, item=item * heads + head)
            store(total, split_totals, plane, split, first_row, first_column)
            if first_column == 0:
                store(row_max, split_maxima, plane, split, first_row)
                store(row_sum, split_sums, plane, split, first_row)
        else:
            if has_sinks:
                add_sinks(row_max, row_sum, factor, sinks_of(sinks, head, first_row), rules)
            for i in T.Parallel(block_m):
                factor[i] = gain_of(row_sum[i], kept_gain * factor[i] if has_sinks else kept_gain)
            for i, j in T.Parallel(block_m, block_v):
                total[i, j] *= factor[i]
            store(total, out, queries, head, first_row, first_column)
            if first_column == 0:
                store(row_max, maxima, queries, head, first_row)
                store(row_sum, sums, queries, head, first_row)
            # Ahead of the loop, this makes LLVM copy more registers in it.
            if checks_cache and block == 0 and first_column == 0:
                check_step(cache, item, (head, heads), appended, pads, rules)

    # A block brings one query's splits to their largest shift, and adds them up. Those past the
    # last query check the cache: unlike the kernel above, this one can always name a cause.
    if is_split:
        checkers = checkers_for(T.ceildiv(most_pages, T.max(heads, 1))) if checks_cache else 0
        grid = q_length + checkers, parts, planes
        with T.Kernel(*grid, threads=4 * most_splits, name="merge") as (row, part, plane):
            totals = T.alloc_fragment((most_splits, block_v), T.float32)
            total = T.alloc_fragment((block_v,), T.float32)
            shifts = T.alloc_fragment((most_splits,), T.float32)
            shares = T.alloc_fragment((most_splits,), T.float32)
            top = T.alloc_fragment((1,), T.float32)
            row_sum = T.alloc_fragment((1,), T.float32)
            factor = T.alloc_fragment((1,), T.float32)
            item, head, first_column = plane // heads, plane % heads, part * block_v

            if checks_cache and row >= q_length:
                share = (row - q_length) * heads + head, checkers * heads
                check_step(cache, item, share, appended, pads, rules)
            else:
                columns = slice(first_column, first_column + block_v)
                T.copy(split_totals[plane, 0:most_splits, row, columns], totals)
                for i in T.Parallel(most_splits):
                    shifts[i] = (
                        split_maxima[plane, i, row] if i < splits else T.min_value(T.float32)
                    )
                    shares[i] = split_sums[plane, i, row]
                T.reduce_max(shifts, top, dim=0)
                for i in T.Parallel(most_splits):
                    shifts[i] = T.exp2(in_base_two(shifts[i] - top[0], rules))
                    shares[i] *= shifts[i]
                T.reduce_sum(shares, row_sum, dim=0)
                for i, j in T.Parallel(most_splits, block_v):
                    totals[i, j] *= shifts[i]
                T.reduce_sum(totals, total, dim=0)
                if has_sinks:
                    add_sinks(top, row_sum, factor, sinks_of(sinks, head, row), rules)
                for j in T.Parallel(block_v):
                    gain = gain_of(row_sum[0], kept_gain * factor[0] if has_sinks else kept_gain)
                    out[item, head, row, first_column + j] = total[j] * gain
                if part == 0:
                    for i in T.Parallel(1):
                        maxima[item, head, row], sums[item, head, row] = top[i], row_sum[i]
