"""Writes a step's keys and values into a cache, and gives keys and queries rotary embedding."""

from typing import Any

from sequences import Cache, Pages, batch, heads, is_paged, kv_heads, one_each, page_size, q_length
from sequences import kv_length as slots

import tilelang_torch.language as T

HEADS = 4  # That a block takes, of one token.

dtype, angle_dtype = T.const("dtype, angle_dtype", "type")
interleaved = T.const("interleaved", "bool")
head_size, value_size, pairs = T.const("head_size, value_size, pairs")
tokens, cache_items, positions = T.dynamic("tokens, cache_items, positions")

Queries = T.StridedTensor((batch, heads, q_length, head_size), dtype=dtype)
Angles = T.StridedTensor((positions, pairs), dtype=angle_dtype)


@T.macro
def turned(x: Any, row: Any, column: Any, cosines: Any, sines: Any, position: Any) -> Any:
    """An element after rotary embedding, which turns the first `pairs` pairs of a row."""
    gap = 1 if interleaved else T.max(pairs, 1)
    angle = T.min(position, positions - 1), column // 2 if interleaved else column % gap
    own = T.float32(x[(*row, column)])
    partner = -x[(*row, column + gap)] if column // gap % 2 == 0 else x[(*row, column - gap)]
    return own * cosines[angle] + partner * sines[angle] if column < 2 * pairs else own


@T.prim_func
def append_to_cache(
    k: T.StridedTensor((batch, kv_heads, tokens, head_size), dtype=dtype),
    v: T.StridedTensor((batch, kv_heads, tokens, value_size), dtype=dtype),
    k_cache: T.StridedTensor((cache_items, kv_heads, slots, head_size), dtype=dtype),
    v_cache: T.StridedTensor((cache_items, kv_heads, slots, value_size), dtype=dtype),
    lengths: one_each("lengths"),
    items: one_each("items"),
    pages: Pages,
    q: Queries,
    turned_q: Queries,
    cosines: Angles,
    sines: Angles,
    query_step: T.int32,
) -> None:
    """Query i has the position of new key `i * query_step`."""
    cache = Cache(lengths, items, pages)
    groups = T.ceildiv(heads if pairs > 0 else kv_heads, HEADS)
    rows = T.max(tokens, q_length) if pairs > 0 else tokens
    with T.Kernel(groups, rows, batch, threads=128) as (group, token, number):
        length, first_head = cache.length_of(number), group * HEADS
        position = length + token
        if token < tokens and position < cache.capacity and first_head < kv_heads:
            item = pages[number, position // page_size] if is_paged else cache.item_of(number)
            slot = position % page_size if is_paged else position
            for i, j in T.Parallel(HEADS, head_size):
                key = turned(k, (number, first_head + i, token), j, cosines, sines, position)
                k_cache[item, first_head + i, slot, j] = key
            for i, j in T.Parallel(HEADS, value_size):
                v_cache[item, first_head + i, slot, j] = v[number, first_head + i, token, j]
        if pairs > 0:
            for i, j in T.Parallel(HEADS, head_size):
                row = number, first_head + i, token
                turned_q[(*row, j)] = turned(q, row, j, cosines, sines, length + token * query_step)
