"""The programs for the tensors that FlexAttention's functions index: a check, and their gradients.

Every program that takes such functions also takes `captures`. That one is never called: it only
declares the tensors and the numbers, which the others then name.
"""

from typing import Any

from routes import MASKED, UNTOUCHED, route_type, steps_over, visit
from score_gradients import Statistics, differentiate
from scores import (
    Keys,
    Kinds,
    Mask,
    Outputs,
    Queries,
    Rules,
    Seed,
    Tile,
    Values,
    block_k,
    block_m,
    block_v,
    corner_distance,
    dtype,
    indices_of,
    score_arguments,
    threads,
)
from sequences import batch, dense_sequence, heads, kv_heads, kv_length, q_length

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

CHECKED = 64  # The side of the check's tiles.

# Whether the element's place depends on the query, and on the key.
by_query, by_key = T.const("by_query, by_key", "bool")


@T.macro
def check_index(strays: Any, name: str, at: Any) -> None:
    abort_unless(
        not strays,
        f"{name} indexes a captured tensor out of range. Make that longer, or clamp the index.",
        "It does so for b={}, h={}, q_idx={} and kv_idx={}.",
        *at,
    )


@T.prim_func
def check_captured(
    sums: T.StridedTensor((batch, heads, q_length), dtype=T.float32),
    route: route_type("route"),
    kinds: Kinds,
    keys: T.int32,
    kind_rows: T.int32,
    kind_columns: T.int32,
    captures: T.Function,
    keeps: T.Function,
    score_strays: T.Function,
    mask_strays: T.Function,
) -> None:
    """Refuses an index out of range where it matters. Attention itself would read a zero there.

    `sums` only gives the sizes.
    """
    with T.Kernel(T.ceildiv(q_length, CHECKED), heads, batch, threads=256) as (block, head, item):
        for step in T.serial(*steps_over(0, T.ceildiv(keys, CHECKED), route, item, head, block)):
            number, _ = visit(route, item, head, block, step)
            for i, j in T.Parallel(CHECKED, CHECKED):
                query, key = block * CHECKED + i, number * CHECKED + j
                at = item, head, query, key
                strays = score_strays(False, *at), mask_strays(False, *at)
                if query < q_length and key < keys and (strays[0] or strays[1]):
                    listed = kinds[item, head, query // kind_rows, key // kind_columns]
                    kind = listed if T.is_given(kinds) else UNTOUCHED
                    check_index(kind == MASKED and strays[1], "mask_mod", at)
                    is_visible = kind == UNTOUCHED or (kind == MASKED and keeps(True, *at))
                    check_index(is_visible and strays[0], "score_mod", at)


@T.macro
def add_share(gradient: Any, place: Any, value: Any) -> None:
    if place >= 0 and value != 0:
        T.atomic_add(gradient[place], value)


@T.prim_func
def captured_gradient(
    q: Queries,
    k: Keys,
    v: Values,
    d_out: Outputs,
    statistics: Statistics,
    gradient: T.Tensor((T.dynamic("elements"),), T.float32),
    route: route_type("route"),
    kinds: Kinds,
    mask: Mask,
    seed: Seed,
    scale: T.float32,
    which: T.int32,
    captures: T.Function,
    window: T.Function,
    change_score: T.Function,
    keeps: T.Function,
    slope: T.Function,
    place: T.Function,
) -> None:
    """Adds to the gradient of a score function's load `which`. A block owns a tile of queries.

    `slope` is the function's with respect to the loaded value. `place` is that element's in
    `gradient`, or negative if it is out of range. Scores with one place are first summed here.
    """
    rules = Rules(mask, seed, scale, 0, 1.0, window, window, change_score, keeps, kinds)
    with T.Kernel(T.ceildiv(q_length, block_m), heads, batch, threads=threads) as (x, head, item):
        shape = block_m, block_m
        q_tile = T.alloc_shared((block_m, block_k), dtype)
        k_tile = T.alloc_shared((block_m, block_k), dtype)
        v_tile = T.alloc_shared((block_m, block_v), dtype)
        d_out_tile = T.alloc_shared((block_m, block_v), dtype)
        scores = T.alloc_fragment(shape, T.float32)
        slopes = T.alloc_fragment(shape, T.float32)
        shares = T.alloc_fragment(shape, T.float32)
        of_rows = T.alloc_fragment((block_m,), T.float32)
        of_columns = T.alloc_fragment((block_m,), T.float32)
        of_all = T.alloc_fragment((1,), T.float32)
        sequence, first_row = dense_sequence(item, 0), x * block_m
        kv_head = head // (heads // kv_heads)

        def statistic(which: int, query: Any) -> Any:
            return statistics[item, head, which, first_row + query]

        def add(value: Any, *query_and_key: Any) -> None:
            add_share(gradient, place(which, item, head, *query_and_key), value)

        T.copy(q[item, head, first_row, 0], q_tile)
        T.copy(d_out[item, head, first_row, 0], d_out_tile)
        T.clear(of_rows)
        for step in T.serial(*steps_over(0, T.ceildiv(kv_length, block_m), route, item, head, x)):
            number, is_masked = visit(route, item, head, x, step)
            tile = Tile(sequence, head, first_row, number * block_m, shape)
            T.copy(k[item, kv_head, tile.first_key, 0], k_tile)
            T.copy(v[item, kv_head, tile.first_key, 0], v_tile)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
            T.gemm(d_out_tile, v_tile, slopes, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(*shape):
                shares[i, j] = slope(
                    *score_arguments(scores, tile, corner_distance(tile), i, j, rules), which
                )
            differentiate(scores, slopes, tile, is_masked, statistic, rules, is_for_mask=True)
            for i, j in T.Parallel(*shape):
                counts = first_row + i < q_length and scores[i, j] != 0
                shares[i, j] = shares[i, j] * slopes[i, j] if counts else 0.0
            if not by_key:
                T.reduce_sum(shares, of_rows, dim=1, clear=False)
            elif by_query:
                for i, j in T.Parallel(*shape):
                    add(shares[i, j], *indices_of(tile, i, j)[2:])
            else:
                T.reduce_sum(shares, of_columns, dim=0)
                for j in T.Parallel(block_m):
                    add(of_columns[j], 0, tile.first_key + j)
        if by_query and not by_key:
            for i in T.Parallel(block_m):
                add(of_rows[i], first_row + i, 0)
        if not (by_query or by_key):
            T.reduce_sum(of_rows, of_all, dim=0)
            for i in T.Parallel(1):
                add(of_all[i], 0, 0)
