"""Attention's gradients as one writes them in TileLang, with no hint for this compiler.

A block owns a tile of keys, and walks the queries. Its scores are transposed, so that the weights
and their gradient are left operands as they stand. Blocks add up dQ with atomic adds.
"""

import math
from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T

ROWS = 32  # That a block of the element-wise kernels takes.


@tlt.jit(out_idx=[6, 7, 8])
def flash_attention_backward(
    batch: int,
    heads: int,
    length: int,
    head_size: int,
    is_causal: bool = False,
    dtype: str = "float16",
    block_m: int = 32,
    block_n: int = 64,
    stages: int = 2,
    threads: int = 256,
) -> T.PrimFunc:
    """Takes `block_m` queries and `block_n` keys a step. `lse` is each query's log-sum-exp."""
    shape, scale = (batch, heads, length, head_size), head_size**-0.5
    Heads, Rows = T.Tensor(shape, dtype), T.Tensor(shape[:3], T.float32)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def backward(
        q: Heads,
        k: Heads,
        v: Heads,
        out: Heads,
        lse: Rows,
        d_out: Heads,
        dq: Heads,
        dk: Heads,
        dv: Heads,
    ) -> None:
        rows = T.alloc_global((batch, heads, 2, length), T.float32)
        dq_sum = T.alloc_global(shape, T.float32)

        with T.Kernel(T.ceildiv(length, ROWS), heads, batch, name="prepare") as (tile, h, b):
            outputs, products = [T.alloc_fragment((ROWS, head_size), T.float32) for _ in range(2)]
            delta = T.alloc_fragment(ROWS, T.float32)
            T.copy(out[b, h, tile * ROWS, 0], outputs)
            T.copy(d_out[b, h, tile * ROWS, 0], products)
            for i, j in T.Parallel(ROWS, head_size):
                products[i, j] *= outputs[i, j]
            T.reduce_sum(products, delta, dim=1)
            for i in T.Parallel(ROWS):
                rows[b, h, 0, tile * ROWS + i] = lse[b, h, tile * ROWS + i] * math.log2(math.e)
                rows[b, h, 1, tile * ROWS + i] = delta[i]
            zeros = T.alloc_fragment((ROWS, head_size), T.float32)
            T.clear(zeros)
            T.copy(zeros, dq_sum[b, h, tile * ROWS, 0])

        with T.Kernel(T.ceildiv(length, block_n), heads, batch, threads=threads) as (tile, h, b):
            k_tile = T.alloc_shared((block_n, head_size), dtype)
            v_tile = T.alloc_shared((block_n, head_size), dtype)
            q_tile = T.alloc_shared((block_m, head_size), dtype)
            d_out_tile = T.alloc_shared((block_m, head_size), dtype)
            row_tile = T.alloc_shared((2, block_m), T.float32)
            d_scores_tile = T.alloc_shared((block_n, block_m), dtype)
            scores = T.alloc_fragment((block_n, block_m), T.float32)
            d_weights = T.alloc_fragment((block_n, block_m), T.float32)
            weights = T.alloc_fragment((block_n, block_m), dtype)
            d_scores = T.alloc_fragment((block_n, block_m), dtype)
            dq_part = T.alloc_fragment((block_m, head_size), T.float32)
            dk_total = T.alloc_fragment((block_n, head_size), T.float32)
            dv_total = T.alloc_fragment((block_n, head_size), T.float32)
            key = tile * block_n

            T.copy(k[b, h, key, 0], k_tile)
            T.copy(v[b, h, key, 0], v_tile)
            T.clear(dk_total)
            T.clear(dv_total)
            first = key // block_m if is_causal else 0
            for step in T.Pipelined(first, T.ceildiv(length, block_m), num_stages=stages):
                row = step * block_m
                T.copy(q[b, h, row, 0], q_tile)
                T.copy(rows[b, h, 0, row], row_tile)
                T.gemm(k_tile, q_tile, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                for i, j in T.Parallel(block_n, block_m):
                    weight = T.exp2(scores[i, j] * (scale * math.log2(math.e)) - row_tile[0, j])
                    scores[i, j] = weight
                for i, j in T.Parallel(block_n, block_m):
                    visible = key + i <= row + j if is_causal else key + i < length
                    scores[i, j] = T.if_then_else(visible, scores[i, j], 0)
                T.copy(scores, weights)
                T.copy(d_out[b, h, row, 0], d_out_tile)
                T.gemm(weights, d_out_tile, dv_total, policy=by_rows)

                T.clear(d_weights)
                T.gemm(v_tile, d_out_tile, d_weights, transpose_B=True, policy=by_rows)
                for i, j in T.Parallel(block_n, block_m):
                    d_scores[i, j] = scores[i, j] * (d_weights[i, j] - row_tile[1, j])
                T.gemm(d_scores, q_tile, dk_total, policy=by_rows)
                T.copy(d_scores, d_scores_tile)
                T.gemm(d_scores_tile, k_tile, dq_part, transpose_A=True, clear_accum=True)
                T.atomic_add(dq_sum[b, h, row, 0], dq_part)
            for i, j in T.Parallel(block_n, head_size):
                dk_total[i, j] *= scale
            T.copy(dk_total, dk[b, h, key, 0])
            T.copy(dv_total, dv[b, h, key, 0])

        with T.Kernel(T.ceildiv(length, ROWS), heads, batch, name="finish") as (tile, h, b):
            total = T.alloc_fragment((ROWS, head_size), T.float32)
            T.copy(dq_sum[b, h, tile * ROWS, 0], total)
            for i, j in T.Parallel(ROWS, head_size):
                total[i, j] *= scale
            T.copy(total, dq[b, h, tile * ROWS, 0])

    return backward


def main(device: str) -> tlt.JITKernel:
    q, k, v, d_out = torch.randn(4, 1, 2, 152, 64, device=device).half()
    for is_causal in (False, True):
        exact: list[Any] = [each.float().requires_grad_() for each in (q, k, v)]
        scores = exact[0] @ exact[1].mT / 8
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
        out = scores.softmax(-1) @ exact[2]
        expected = torch.autograd.grad(out, exact, d_out.float())
        kernel: tlt.JITKernel = flash_attention_backward(*q.shape, is_causal)
        found = kernel(q, k, v, out.detach().half(), scores.detach().logsumexp(-1), d_out)
        for ours, wanted in zip(found, expected, strict=True):
            torch.testing.assert_close(ours.float(), wanted, atol=4e-3, rtol=4e-3)
    return kernel


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
