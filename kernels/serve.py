"""Attention's forward over a cache, for a server's batches: uneven, and of any number of tokens.

A tile's rows are a sequence's tokens, each with the `group` of heads that share one KV head, so
its keys are read once. Lanes of blocks take equal runs of keys (lanes.py). A lane has a block for
each KV head, and those read the same slots of the cache together.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from cache_checks import LANES, check_cache, checkers_for
from lanes import (
    CHUNK,
    Firsts,
    Line,
    cuts_tiles,
    entries,
    entries_of,
    lanes,
    place_on_line,
    stretch_of,
)
from merge_lanes import Merger, merge_lanes, parts_types, store_part
from running_softmax import add_sinks, exponentiate, gain_of, start_rows
from scores import (
    Outputs,
    Queries,
    RowValues,
    Rules,
    block_k,
    block_m,
    block_n,
    block_v,
    causal,
    dtype,
    head_size,
    late_scale,
    sink_dtype,
    stages,
    threads,
    value_size,
)
from sequences import (
    Cache,
    Pages,
    Sequence,
    Span,
    cache_items,
    find_keys,
    heads,
    is_packed,
    kv_heads,
    kv_length,
    load_keys,
    most_pages,
    one_each,
    q_length,
    scales_type,
)

import tilelang_torch.language as T

HIGHEST_POWER = 14  # Of two, in a scaled query. float16's is 15.

cache_dtype, gemm_dtype = T.const("cache_dtype, gemm_dtype", "type")
group = T.const("group")
checks_cache = T.const("checks_cache", "bool")
lands_narrow = T.const("lands_narrow", "bool")  # Whether 8-bit keys pass through shared memory.
# Whether keys and values stay in the registers that widen them. Warps then divide the keys.
holds_keys = T.const("holds_keys", "bool")
value_parts = T.max(T.ceildiv(value_size, block_v), 1)
PartTotals, PartRows = parts_types(kv_heads * value_parts, block_v)


@dataclass
class Rows:
    """Those of a tile, from `first` on."""

    sequence: Sequence
    kv_head: Any
    first: Any

    @property
    def count(self) -> Any:
        return self.sequence.queries.length * group - self.first

    def head(self, i: Any) -> Any:
        return self.kv_head * group + (self.first + i) % group

    def place(self, i: Any) -> Any:
        """Among the keys."""
        return (self.first + i) // group + self.sequence.diagonal

    def indices(self, i: Any) -> tuple[Any, Any, Any]:
        """Into the queries and the results. A row past the last lies outside them."""
        queries = self.sequence.queries
        token = T.if_then_else(i < self.count, queries.start + (self.first + i) // group, -1)
        return queries.item, self.head(i), token


@T.macro
def sequence_at(
    entry: Any, bounds: Any, cache: Cache, pads: Any, appended: Any, rules: Rules
) -> Any:
    """A packed batch's first and last entries are its unused ends, which have no keys."""
    start = T.max(bounds[0, entry], 0) if is_packed else 0
    tokens = T.max(bounds[0, entry + 1] - start, 0) if is_packed else q_length
    keys = bounds[1, entry + 1] - bounds[1, entry] if 0 < entry < entries - 1 else 0
    queries = Span(0 if is_packed else entry, start, tokens, is_packed)
    sequence = Sequence(entry - 1 if is_packed else entry, queries, Span(0, 0, keys, True), 0)
    reach = rules.reach if rules.has_window else cache.capacity
    return find_keys(sequence, cache, appended, pads, tokens, reach)


@T.macro
def work_of(sequence: Sequence, rules: Rules) -> Any:
    tokens, keys = sequence.queries.length, sequence.keys.length
    tall = T.min(tokens, block_m // group + 1)
    seen = T.max(keys - (tokens - tall) // 2, 0) if causal else keys
    within = (
        T.min(seen, rules.last_key(rules.reach + tall)) if rules.has_window and causal else seen
    )
    return T.ceildiv(tokens * group, block_m), T.float32(T.ceildiv(within, block_n))


@T.macro
def steps_of(rows: Rows, rules: Rules) -> Any:
    length = rows.sequence.keys.length
    after = rules.last_key(rows.place(T.min(rows.count, block_m) - 1)) + 1
    keys = T.clamp(after, 0, length) if causal else length
    before = T.clamp(rules.first_key(rows.place(0)), 0, keys) if rules.has_window else 0
    return before // block_n, T.ceildiv(keys, block_n)


def scale_of(scales: Any, sequence: Sequence, kv_head: Any) -> Any:
    return T.if_then_else(T.is_given(scales), scales[sequence.number, kv_head], 1.0)


def power_of_two(biased_exponent: Any) -> Any:
    return T.reinterpret(biased_exponent << 23, T.float32)


@T.macro
def load_queries(q: Any, rows: Rows, tile: Any, gains: Any) -> None:
    """If they change their type, each row is scaled to fit it, and its gain undoes that."""
    if gemm_dtype == dtype:
        for i, j in T.Parallel(block_m, block_k):
            tile[i, j] = q[(*rows.indices(i), j)]
        T.fill(gains, 1.0)
    else:
        queries = T.alloc_fragment((block_m, block_k), T.float32)
        largest = T.alloc_fragment((block_m,), T.float32)
        exponents = T.alloc_shared((block_m,), T.int32)
        for i, j in T.Parallel(block_m, block_k):
            queries[i, j] = q[(*rows.indices(i), j)]
        T.reduce_absmax(queries, largest, dim=1)
        for i in T.Parallel(block_m):
            exponents[i] = T.clamp(
                (T.reinterpret(largest[i], T.int32) >> 23) - HIGHEST_POWER, 1, 253
            )
        for i, j in T.Parallel(block_m, block_k):
            queries[i, j] *= power_of_two(254 - exponents[i])
        T.copy(queries, tile)
        for i in T.Parallel(block_m):
            gains[i] = power_of_two(exponents[i])


@T.macro
def multiply(left: Any, load: Any, tile: Any, result: Any, **options: Any) -> None:
    """By a tile of the cache, which `load` brings."""
    narrow = T.alloc_shared(tile.shape, cache_dtype)
    raw, held = (T.alloc_fragment(tile.shape, each) for each in (cache_dtype, gemm_dtype))
    if lands_narrow:
        load(narrow)
    else:
        load(tile)
    if holds_keys:
        T.copy(narrow, raw)
        T.copy(raw, held)
        T.gemm(left, held, result, policy=T.GemmWarpPolicy.FullCol, **options)
    else:
        if lands_narrow:
            T.copy(narrow, tile)
        T.gemm(left, tile, result, **options)


@T.macro
def add_values(scores: Any, factor: Any, load: Any, total: Any) -> None:
    weights = T.alloc_fragment(scores.shape, gemm_dtype)
    weights_tile = T.alloc_shared(scores.shape, gemm_dtype)
    v_tile = T.alloc_shared((block_n, block_v), gemm_dtype)
    T.copy(scores, weights)
    for i, j in T.Parallel(block_m, block_v):
        total[i, j] *= factor[i]
    if holds_keys:
        T.copy(weights, weights_tile)
        multiply(weights_tile, load, v_tile, total)
    else:
        multiply(weights, load, v_tile, total)


@T.macro
def adjust_scores(scores: Any, rows: Rows, first_key: Any, rules: Rules) -> None:
    """As `change_scores` and `apply_masks` do where a tile's rows are the tokens of one head."""
    length, number = rows.sequence.keys.length, rows.sequence.number
    if T.is_given(rules.change_score):
        for i, j in T.Parallel(block_m, block_n):
            distance = T.float32(rows.place(i) - first_key) - j
            scores[i, j] = rules.change_score(
                scores[i, j] * rules.scale, distance, number, rows.head(i), 0
            )
    elif not late_scale:
        for i, j in T.Parallel(block_m, block_n):
            scores[i, j] *= rules.scale
    # A row past the last sees what the last one does, or it would ask for the mask in every step.
    last = rows.place(rows.count - 1)
    if rules.has_window:
        for i, j in T.Parallel(block_m, block_n):
            if first_key + j < rules.first_key(T.min(rows.place(i), last)):
                scores[i, j] = -T.infinity(T.float32)
    for i, j in T.Parallel(block_m, block_n):
        end = T.clamp(rules.last_key(rows.place(i)) + 1, 0, length) if causal else length
        if first_key + j >= end:
            scores[i, j] = -T.infinity(T.float32)


@T.macro
def finish(
    sums: Any, results: Any, rows: Rows, column: Any, sinks: Any, gain: Any, rules: Rules
) -> None:
    (total, row_max, row_sum), (out, maxima, row_sums) = sums, results
    factor = T.alloc_fragment(row_max.shape, T.float32)
    has_sinks = T.is_given(sinks)
    if has_sinks:
        add_sinks(row_max, row_sum, factor, lambda i: sinks[0, rows.head(i), 0], rules)
    for i in T.Parallel(*row_max.shape):
        factor[i] = gain_of(row_sum[i], gain * factor[i] if has_sinks else gain)
    for i, j in T.Parallel(*total.shape):
        total[i, j] *= factor[i]
    for i, j in T.Parallel(*total.shape):
        out[(*rows.indices(i), column + j)] = total[i, j]
    if column == 0:
        for i in T.Parallel(*row_max.shape):
            maxima[rows.indices(i)], row_sums[rows.indices(i)] = row_max[i], row_sum[i]


@T.prim_func
def serve(
    q: Queries,
    k: T.StridedTensor((cache_items, kv_heads, kv_length, head_size), dtype=cache_dtype),
    v: T.StridedTensor((cache_items, kv_heads, kv_length, value_size), dtype=cache_dtype),
    out: Outputs,
    maxima: RowValues,
    sums: RowValues,
    sinks: T.Optional[T.StridedTensor((1, heads, q_length), dtype=sink_dtype)],
    bounds: T.Optional[T.Tensor((2, T.dynamic("bound_count")), T.int32)],
    pages: Pages,
    lengths: one_each("lengths"),
    items: one_each("items"),
    pads: one_each("pads"),
    k_scales: scales_type("k_scales"),
    v_scales: scales_type("v_scales"),
    line: Line,
    firsts: Firsts,
    part_totals: PartTotals,
    part_sums: PartRows,
    scale: T.float32,
    slack: T.float32,
    appended: T.int32,
    window_start: T.Function,
    window_end: T.Function,
    change_score: T.Function,
) -> None:
    rules = Rules(None, None, scale, 0, 1, window_start, window_end, change_score, None, None)
    cache, parts = Cache(lengths, items, pages), (part_totals, part_sums)

    def sequence_of(entry: Any) -> Any:
        return sequence_at(entry, bounds, cache, pads, appended, rules)

    def rows_of(entry: Any, tile: Any, block: Any, row: Any) -> Rows:
        return Rows(sequence_of(entry), block // value_parts, tile * block_m + row)

    def store(running: Any, rows: Rows, block: Any) -> None:
        gain, column = (
            scale_of(v_scales, rows.sequence, rows.kv_head),
            block % value_parts * block_v,
        )
        finish(running, (out, maxima, sums), rows, column, sinks, gain, rules)

    checkers = checkers_for(most_pages) if checks_cache else 0
    with T.Kernel(entries, 1 + checkers, threads=max(CHUNK, LANES), name="plan") as (entry, job):
        if job == 0:
            place_on_line(line, firsts, entry, lambda other: work_of(sequence_of(other), rules))
        elif checks_cache:
            used = q_length + rules.reach if rules.has_window else cache.capacity
            check_cache(cache, entry, appended, pads, used, job - 1, checkers)

    with T.Kernel(kv_heads * value_parts, lanes, threads=threads) as (block, lane):
        q_tile = T.alloc_shared((block_m, block_k), gemm_dtype)
        k_tile = T.alloc_shared((block_n, block_k), gemm_dtype)
        scores = T.alloc_fragment((block_m, block_n), T.float32)
        total = T.alloc_fragment((block_m, block_v), T.float32)
        row_max, limit, fused, row_sum, factor, gains = (
            T.alloc_fragment((block_m,), T.float32) for _ in range(6)
        )
        running = total, row_max, row_sum
        kv_head, column = block // value_parts, block % value_parts * block_v
        for entry in T.serial(*entries_of(firsts, lane)):
            sequence, stretch = sequence_of(entry), stretch_of(line, entry, lane)
            key_scale = scale_of(k_scales, sequence, kv_head)
            for turn in T.serial(*stretch.turns):
                first_row = stretch.tile_at(turn) * block_m
                rows = Rows(sequence, kv_head, first_row)
                first, end = stretch.share_of(turn, *steps_of(rows, rules))
                load_queries(q, rows, q_tile, gains)
                T.clear(total)
                start_rows(row_sum, row_max, limit, fused)
                for step in T.Pipelined(T.max(first, 0), end, num_stages=stages):
                    where = sequence, pages, kv_head, step * block_n
                    keys, values = (
                        partial(load_keys, k, *where),
                        partial(load_keys, v, *where, column=column),
                    )
                    multiply(q_tile, keys, k_tile, scores, transpose_B=True, clear_accum=True)
                    if T.is_given(k_scales) or gemm_dtype != dtype:
                        for i, j in T.Parallel(block_m, block_n):
                            scores[i, j] *= gains[i] * key_scale
                    adjust_scores(scores, rows, step * block_n, rules)

                    exponentiate(scores, row_max, limit, fused, factor, slack, rules)
                    for i in T.Parallel(block_m):
                        row_sum[i] *= factor[i]
                    T.reduce_sum(scores, row_sum, dim=1, clear=False)
                    add_values(scores, factor, values, total)

                if stretch.comes_in(turn) or stretch.goes_on(turn):
                    store_part(parts, stretch.slot_of(turn), block, running)
                else:
                    store(running, rows, block)

    if cuts_tiles:
        merge_lanes(
            Merger(128, rows=4, depth=8), lanes - 1, (line, firsts), parts, rows_of, store, rules
        )
