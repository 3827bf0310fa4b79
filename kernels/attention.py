"""FlashAttention-2 forward: out = softmax(scale * q @ k.T + mask) @ v."""

from scores import (
    Keys,
    Mask,
    Outputs,
    Queries,
    RowValues,
    Rules,
    Seed,
    Tile,
    Values,
    apply_rules,
    as_shift,
    batch,
    block_k,
    block_m,
    block_n,
    block_v,
    count_key_steps,
    dtype,
    exponent,
    has_dropout,
    heads,
    in_base_two,
    is_kept,
    kv_heads,
    q_length,
    route_type,
    stages,
    threads,
    value_size,
    visit,
)

import tilelang_torch.language as T

# A row's shift follows its largest score only when that passes it by this much, in base 2.
# Weights then reach 2**8 at most, and most steps leave the output unscaled.
SLACK = 8.0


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
    scale: T.float32,
    diagonal: T.int32,
    drop_below: T.int32,
    kept_gain: T.float32,
) -> None:
    """A block owns a tile of queries, and up to `block_v` columns of their output."""
    rules = Rules(mask, seed, scale, diagonal, drop_below)
    parts = T.max(T.ceildiv(value_size, block_v), 1)
    grid = T.ceildiv(q_length, block_m), heads * parts, batch
    with T.Kernel(*grid, threads=threads) as (block, head_part, item):
        q_tile = T.alloc_shared((block_m, block_k), dtype)
        k_tile = T.alloc_shared((block_n, block_k), dtype)
        v_tile = T.alloc_shared((block_n, block_v), dtype)
        scores = T.alloc_fragment((block_m, block_n), T.float32)
        weights = T.alloc_fragment((block_m, block_n), dtype)
        total = T.alloc_fragment((block_m, block_v), T.float32)
        tile_max = T.alloc_fragment((block_m,), T.float32)
        row_max = T.alloc_fragment((block_m,), T.float32)
        row_sum = T.alloc_fragment((block_m,), T.float32)
        factor = T.alloc_fragment((block_m,), T.float32)

        head, first_column = head_part // parts, head_part % parts * block_v
        kv_head = head // (heads // kv_heads)
        first_row = block * block_m
        steps = count_key_steps(route, item, head, block, (block_m, block_n), rules)
        key = seed[0]

        T.copy(q[item, head, first_row, 0], q_tile)
        T.clear(total)
        T.clear(row_sum)
        T.fill(row_max, T.min_value(T.float32))
        for step in T.Pipelined(steps, num_stages=stages):
            number, is_masked = visit(route, item, head, block, step)
            tile = Tile(item, head, first_row, number * block_n, (block_m, block_n))
            T.copy(k[item, kv_head, tile.first_key, 0], k_tile)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
            apply_rules(scores, tile, is_masked, rules)

            T.reduce_max(scores, tile_max, dim=1)
            for i in T.Parallel(block_m):
                largest = as_shift(tile_max[i], rules)
                shift = largest if in_base_two(largest - row_max[i]) > SLACK else row_max[i]
                factor[i] = T.exp2(in_base_two(row_max[i] - shift))
                row_max[i] = shift
                row_sum[i] *= factor[i]
            for i, j in T.Parallel(block_m, block_n):
                scores[i, j] = T.exp2(exponent(scores[i, j], row_max[i], rules))
            T.reduce_sum(scores, row_sum, dim=1, clear=False)
            if has_dropout:
                for i, j in T.Parallel(block_m, block_n):
                    scores[i, j] = scores[i, j] if is_kept(tile, i, j, key, rules) else 0.0

            T.copy(scores, weights)
            for i, j in T.Parallel(block_m, block_v):
                total[i, j] *= factor[i]
            T.copy(v[item, kv_head, tile.first_key, first_column], v_tile)
            T.gemm(weights, v_tile, total)

        for i in T.Parallel(block_m):
            factor[i] = 0.0 if row_sum[i] == 0 else kept_gain / row_sum[i]
        for i, j in T.Parallel(block_m, block_v):
            total[i, j] *= factor[i]
        T.copy(total, out[item, head, first_row, first_column])
        if first_column == 0:
            T.copy(row_max, maxima[item, head, first_row])
            T.copy(row_sum, sums[item, head, first_row])
