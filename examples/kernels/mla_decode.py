"""One decoding step of multi-head latent attention.

All heads share one cache, whose rows serve as both keys and values, so the heads are the rows of a
tile. A key also has a rotary part. Blocks split the cache, and a second kernel merges their parts.
"""

from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit
def mla_decode(
    q: Any,
    q_rotary: Any,
    cache: Any,
    k_rotary: Any,
    splits: int,
    block_h: int = 16,
    block: int = 32,
    stages: int = 1,
) -> Any:
    batch, length = T.dynamic("batch, length")
    heads, latent, rotary = T.const("heads, latent, rotary")
    q: T.Tensor((batch, heads, latent), T.float16)
    q_rotary: T.Tensor((batch, heads, rotary), T.float16)
    cache: T.Tensor((batch, length, latent), T.float16)
    k_rotary: T.Tensor((batch, length, rotary), T.float16)
    out = T.empty((batch, heads, latent), T.float16)
    parts = T.alloc_global((batch, splits, heads, latent), T.float32)
    tops = T.alloc_global((batch, splits, heads), T.float32)
    sums = T.alloc_global((batch, splits, heads), T.float32)
    scale = (latent + rotary) ** -0.5

    with T.Kernel(T.ceildiv(heads, block_h), splits, batch, threads=256) as (group, split, b):
        q_tile = T.alloc_shared((block_h, latent), T.float16)
        q_rotary_tile = T.alloc_shared((block_h, rotary), T.float16)
        cache_tile = T.alloc_shared((block, latent), T.float16)
        k_rotary_tile = T.alloc_shared((block, rotary), T.float16)
        weights = T.alloc_shared((block_h, block), T.float16)
        scores = T.alloc_fragment((block_h, block), T.float32)
        total = T.alloc_fragment((block_h, latent), T.float32)
        top, decay, row_sum = [T.alloc_fragment(block_h, T.float32) for _ in range(3)]
        head, steps = group * block_h, T.ceildiv(length, block * splits)

        T.copy(q[b, head, 0], q_tile)
        T.copy(q_rotary[b, head, 0], q_rotary_tile)
        T.clear(total)
        T.clear(row_sum)
        T.fill(top, -1e30)  # Finite, since a split may have no keys.
        for step in T.Pipelined(split * steps, (split + 1) * steps, num_stages=stages):
            T.copy(cache[b, step * block, 0], cache_tile)
            T.copy(k_rotary[b, step * block, 0], k_rotary_tile)
            T.gemm(q_tile, cache_tile, scores, transpose_B=True, clear_accum=True)
            T.gemm(q_rotary_tile, k_rotary_tile, scores, transpose_B=True)
            for i, j in T.Parallel(block_h, block):
                is_key = step * block + j < length
                scores[i, j] = scores[i, j] * scale if is_key else -T.infinity(T.float32)
            T.copy(top, decay)
            T.reduce_max(scores, top, dim=1, clear=False)
            for i in T.Parallel(block_h):
                decay[i] = T.exp(decay[i] - top[i])
                row_sum[i] *= decay[i]
            for i, j in T.Parallel(block_h, block):
                scores[i, j] = T.exp(scores[i, j] - top[i])
            T.reduce_sum(scores, row_sum, dim=1, clear=False)
            for i, j in T.Parallel(block_h, latent):
                total[i, j] *= decay[i]
            T.copy(scores, weights)
            T.gemm(weights, cache_tile, total)
        T.copy(total, parts[b, split, head, 0])
        T.copy(top, tops[b, split, head])
        T.copy(row_sum, sums[b, split, head])

    with T.Kernel(heads, batch, name="merge") as (head, b):
        merged = T.alloc_fragment(latent, T.float32)
        highest = T.alloc_var(T.float32, init=-1e30)
        denominator = T.alloc_var(T.float32)
        T.clear(merged)
        for split in range(splits):
            highest = T.max(highest, tops[b, split, head])
        for split in range(splits):
            share = T.exp(tops[b, split, head] - highest)
            denominator += share * sums[b, split, head]
            for j in T.Parallel(latent):
                merged[j] += share * parts[b, split, head, j]
        for j in T.Parallel(latent):
            out[b, head, j] = merged[j] / denominator
    return out


def main(device: str) -> tlt.JITKernel:
    q, cache = (torch.randn(2, rows, 128, device=device).half() for rows in (20, 100))
    q_rotary, k_rotary = (torch.randn(2, rows, 32, device=device).half() for rows in (20, 100))
    expected = torch.nn.functional.scaled_dot_product_attention(
        torch.cat([q, q_rotary], -1).float(),
        torch.cat([cache, k_rotary], -1).float(),
        cache.float(),
    )
    out = mla_decode(q, q_rotary, cache, k_rotary, splits=3)
    torch.testing.assert_close(out.float(), expected, atol=2e-3, rtol=2e-3)
    return mla_decode.compile(q, q_rotary, cache, k_rotary, splits=3)


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
