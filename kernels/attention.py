"""FlashAttention-2 forward: out = softmax(scale * q @ k.T) @ v, one tile of queries a block."""

import math

import tilelang_torch.language as T

LOG2_E = math.log2(math.e)

# A row's running maximum follows the scores only when they pass it by this much, in base 2.
# Weights then reach 2**8 at most, and most steps leave the output unscaled.
SLACK = 8.0

dtype = T.const("dtype", "type")
causal, positive_scale = T.const("causal, positive_scale", "bool")
head_size = T.const("head_size")
block_m, block_n, block_k, threads, stages = T.const("block_m, block_n, block_k, threads, stages")
batch, heads, kv_heads, q_length, kv_length = T.dynamic("batch, heads, kv_heads, q_length, kv_length")


@T.prim_func
def flash_attn(
    q: T.StridedTensor((batch, heads, q_length, head_size), dtype=dtype),
    k: T.StridedTensor((batch, kv_heads, kv_length, head_size), dtype=dtype),
    v: T.StridedTensor((batch, kv_heads, kv_length, head_size), dtype=dtype),
    out: T.StridedTensor((batch, heads, q_length, head_size), dtype=dtype),
    maxima: T.StridedTensor((batch, heads, q_length), dtype=T.float32),
    sums: T.StridedTensor((batch, heads, q_length), dtype=T.float32),
    scale: T.float32,
) -> None:
    """A score's weight is exp2(score * scale * log2(e) - maxima[row]) / sums[row]."""
    with T.Kernel(T.ceildiv(q_length, block_m), heads, batch, threads=threads) as (tile, head, item):
        q_tile = T.alloc_shared((block_m, block_k), dtype)
        k_tile = T.alloc_shared((block_n, block_k), dtype)
        v_tile = T.alloc_shared((block_n, block_k), dtype)
        scores = T.alloc_fragment((block_m, block_n), T.float32)
        weights = T.alloc_fragment((block_m, block_n), dtype)
        total = T.alloc_fragment((block_m, block_k), T.float32)
        tile_max = T.alloc_fragment((block_m,), T.float32)
        row_max = T.alloc_fragment((block_m,), T.float32)
        row_sum = T.alloc_fragment((block_m,), T.float32)
        factor = T.alloc_fragment((block_m,), T.float32)

        first_row = tile * block_m
        kv_head = head // (heads // kv_heads)
        keys = T.min(kv_length, first_row + block_m) if causal else kv_length
        # A positive scale commutes with the maximum, so it can ride along in the exponent.
        late_scale = scale * LOG2_E if positive_scale else 1.0

        T.copy(q[item, head, first_row, 0], q_tile)
        T.clear(total)
        T.clear(row_sum)
        T.fill(row_max, T.min_value(T.float32))
        for step in T.Pipelined(T.ceildiv(keys, block_n), num_stages=stages):
            first_key = step * block_n
            T.copy(k[item, kv_head, first_key, 0], k_tile)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
            if not positive_scale:
                for i, j in T.Parallel(block_m, block_n):
                    scores[i, j] *= scale * LOG2_E
            for i, j in T.Parallel(block_m, block_n):
                end = T.min(kv_length, first_row + i + 1) if causal else kv_length
                if first_key + j >= end:
                    scores[i, j] = -T.infinity(T.float32)

            T.reduce_max(scores, tile_max, dim=1)
            for i in T.Parallel(block_m):
                highest = tile_max[i] * late_scale
                new_max = highest if highest > row_max[i] + SLACK else row_max[i]
                factor[i] = T.exp2(row_max[i] - new_max)
                row_max[i] = new_max
                row_sum[i] *= factor[i]
            for i, j in T.Parallel(block_m, block_n):
                scores[i, j] = T.exp2(scores[i, j] * late_scale - row_max[i])
            T.reduce_sum(scores, row_sum, dim=1, clear=False)

            T.copy(scores, weights)
            for i, j in T.Parallel(block_m, block_k):
                total[i, j] *= factor[i]
            T.copy(v[item, kv_head, first_key, 0], v_tile)
            T.gemm(weights, v_tile, total)

        for i in T.Parallel(block_m):
            factor[i] = 0.0 if row_sum[i] == 0 else 1 / row_sum[i]
        for i, j in T.Parallel(block_m, block_k):
            total[i, j] *= factor[i]
        T.copy(total, out[item, head, first_row, 0])
        T.copy(row_max, maxima[item, head, first_row])
        T.copy(row_sum, sums[item, head, first_row])
