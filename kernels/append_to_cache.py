"""Writes a step's keys and values into a cache, and gives keys and queries rotary embedding."""

from typing import Any

from cache_checks import LANES, check_cache
from sequences import (
    Cache,
    Pages,
    batch,
    cache_items,
    heads,
    is_paged,
    kv_heads,
    one_each,
    page_size,
    q_length,
    scales_type,
)
from sequences import kv_length as slots

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

HEADS = 4  # That a block takes, of one token.

dtype, cache_dtype, angle_dtype = T.const("dtype, cache_dtype, angle_dtype", "type")
interleaved = T.const("interleaved", "bool")
head_size, value_size, pairs = T.const("head_size, value_size, pairs")
tokens, positions = T.dynamic("tokens, positions")

Queries = T.StridedTensor((batch, heads, q_length, head_size), dtype=dtype)
Angles = T.Optional[T.StridedTensor((positions, pairs), dtype=angle_dtype)]


@T.macro
def turned(x: Any, row: Any, column: Any, cosines: Any, sines: Any, position: Any) -> Any:
    """An element after rotary embedding, which turns the first `pairs` pairs of a row."""
    gap = 1 if interleaved else T.max(pairs, 1)
    angle = position, column // 2 if interleaved else column % gap
    own = T.float32(x[(*row, column)])
    partner = -x[(*row, column + gap)] if column // gap % 2 == 0 else x[(*row, column - gap)]
    return own * cosines[angle] + partner * sines[angle] if column < 2 * pairs else own


def stored(value: Any, scales: Any, number: Any, head: Any) -> Any:
    """The store to an 8-bit cache then rounds it, and saturates."""
    return T.if_then_else(T.is_given(scales), value / scales[number, head], value)


@T.macro
def run_of(cache: Cache, number: Any, run: Any) -> Any:
    """A run is the new tokens that one page or item takes. Gives that, and their range of slots."""
    length = cache.length_of(number)
    entry = length // page_size + run
    base = entry * page_size if is_paged else 0
    end = T.min(length + tokens, cache.capacity)
    item = cache.pages[number, entry] if is_paged else cache.item_of(number)
    return item, T.max(length - base, 0), T.min(end - base, slots)


@T.macro
def check_run(cache: Cache, new: Any, number: Any, run: Any, runs: Any, first_head: Any) -> None:
    """Runs may share slots only if they write the same, as do the rows that pad a batch."""
    met = T.alloc_fragment((LANES,), T.int32)
    earliest = T.alloc_fragment((1,), T.int32)
    own = number * runs + run
    item, start, end = run_of(cache, number, run)
    T.fill(met, own)
    for chunk in T.serial(T.ceildiv(own, LANES)):
        for i in T.Parallel(LANES):
            other = chunk * LANES + i
            other_item, other_start, other_end = run_of(cache, other // runs, other % runs)
            if other_item == item and T.max(start, other_start) < T.min(end, other_end):
                met[i] = T.min(met[i], other)
    T.reduce_min(met, earliest, dim=0)

    twin, length = earliest[0] // runs, cache.length_of(number)
    refusal = (
        "two different new tokens go to one slot of the cache. Give each sequence its own "
        "cache_batch_idx, or its own pages to append to.",
        "They are of sequences {} and {}.",
        *(twin, number),
    )
    if earliest[0] < own and 0 <= item < cache_items:
        abort_unless(earliest[0] % runs == run and cache.length_of(twin) == length, *refusal)
        first = T.max(run * page_size - length % page_size, 0)
        for token in T.serial(first, first + end - start):
            for x, scales in new:
                for i, j in T.Parallel(HEADS, x.shape[3]):
                    head = first_head + i
                    ours = stored(T.float32(x[number, head, token, j]), scales, number, head)
                    theirs = stored(T.float32(x[twin, head, token, j]), scales, twin, head)
                    abort_unless(ours == theirs or (T.isnan(ours) and T.isnan(theirs)), *refusal)


@T.macro
def check_positions(number: Any, length: Any, count: Any) -> None:
    abort_unless(
        count == 0 or length <= positions - count,
        "a position lies beyond rotary_cos and rotary_sin. Give them more rows.",
        "Sequence {} needs {} rows, and they have {}.",
        *(number, length + count, positions),
    )


@T.prim_func
def append_to_cache(
    k: T.StridedTensor((batch, kv_heads, tokens, head_size), dtype=dtype),
    v: T.StridedTensor((batch, kv_heads, tokens, value_size), dtype=dtype),
    k_cache: T.StridedTensor((cache_items, kv_heads, slots, head_size), dtype=cache_dtype),
    v_cache: T.StridedTensor((cache_items, kv_heads, slots, value_size), dtype=cache_dtype),
    lengths: one_each("lengths"),
    items: one_each("items"),
    pages: Pages,
    q: Queries,
    turned_q: T.Optional[Queries],
    cosines: Angles,
    sines: Angles,
    pads: one_each("pads"),
    k_scales: scales_type("k_scales"),
    v_scales: scales_type("v_scales"),
    query_step: T.int32,
    appended: T.int32,
    reach: T.int32,
    checks: T.int32,
    writes: T.int32,
) -> None:
    """Query i has the position of new key `i * query_step`, and sees `reach` keys before its own.

    Under `checks`, a sequence's first row of blocks checks the whole step, attention included, and
    one more checks each run. Under `writes`, a row follows for each token. Both are 0 or 1.
    """
    cache = Cache(lengths, items, pages)
    groups = T.ceildiv(heads if pairs > 0 else kv_heads, HEADS)
    runs = T.ceildiv(tokens - 1, page_size) + 1 if is_paged else T.min(items.shape[0], 1)
    check_rows = checks * (1 + runs)
    rows = check_rows + writes * (T.max(tokens, q_length) if pairs > 0 else tokens)
    with T.Kernel(groups, rows, batch, threads=LANES) as (group, row, number):
        length, first_head = cache.length_of(number), group * HEADS
        if row >= check_rows:
            token = T.max(row - check_rows, 0)
            position = length + token
            if token < tokens and position < cache.capacity and first_head < kv_heads:
                item = pages[number, position // page_size] if is_paged else cache.item_of(number)
                slot = position % page_size if is_paged else position
                for i, j in T.Parallel(HEADS, head_size):
                    key = turned(k, (number, first_head + i, token), j, cosines, sines, position)
                    k_cache[item, first_head + i, slot, j] = stored(
                        key, k_scales, number, first_head + i
                    )
                for i, j in T.Parallel(HEADS, value_size):
                    value = v[number, first_head + i, token, j]
                    v_cache[item, first_head + i, slot, j] = stored(
                        value, v_scales, number, first_head + i
                    )
            if pairs > 0:
                for i, j in T.Parallel(HEADS, head_size):
                    query, turn = (number, first_head + i, token), length + token * query_step
                    turned_q[(*query, j)] = turned(q, query, j, cosines, sines, turn)
        elif row == 0:
            used = T.max(q_length + reach, tokens)
            check_cache(cache, number, appended, pads, used, group, groups)
            if pairs > 0:
                turned_queries = T.min(q_length, 1 + (q_length - 1) * query_step)
                check_positions(number, length, T.max(tokens, turned_queries))
        elif first_head < kv_heads:
            new = (k, k_scales), (v, v_scales)
            check_run(cache, new, number, row - 1, T.max(runs, 1), first_head)
