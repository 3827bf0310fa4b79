"""Attention in which each block of queries sees only the blocks of keys that a mask keeps."""

from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T

BLOCK = 64


@tlt.jit
def block_sparse_attention(q: Any, k: Any, v: Any, keep: Any) -> Any:
    """`length` is a multiple of BLOCK. Queries that see nothing give zero."""
    heads, length, head_size = T.const("heads, length, head_size")
    blocks = length // BLOCK
    q: T.Tensor((heads, length, head_size), T.float16)
    k: T.Tensor((heads, length, head_size), T.float16)
    v: T.Tensor((heads, length, head_size), T.float16)
    keep: T.Tensor((heads, blocks, blocks), T.bool)
    out = T.empty((heads, length, head_size), T.float16)
    assert length % BLOCK == 0
    scale = head_size**-0.5

    with T.Kernel(blocks, heads) as (tile, head):
        q_tile, k_tile, v_tile = [T.alloc_shared((BLOCK, head_size), T.float16) for _ in "qkv"]
        scores = T.alloc_fragment((BLOCK, BLOCK), T.float32)
        weights = T.alloc_fragment((BLOCK, BLOCK), T.float16)
        total = T.alloc_fragment((BLOCK, head_size), T.float32)
        top, decay, row_sum = [T.alloc_fragment(BLOCK, T.float32) for _ in range(3)]

        T.copy(q[head, tile * BLOCK, 0], q_tile)
        T.clear(total)
        T.clear(row_sum)
        T.fill(top, -T.infinity(T.float32))
        for step in T.Pipelined(blocks, num_stages=2):
            if keep[head, tile, step]:
                T.copy(k[head, step * BLOCK, 0], k_tile)
                T.copy(v[head, step * BLOCK, 0], v_tile)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
                T.copy(top, decay)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(BLOCK):
                    decay[i] = T.exp((decay[i] - top[i]) * scale)
                    row_sum[i] *= decay[i]
                for i, j in T.Parallel(BLOCK, BLOCK):
                    scores[i, j] = T.exp((scores[i, j] - top[i]) * scale)
                T.reduce_sum(scores, row_sum, dim=1, clear=False)
                for i, j in T.Parallel(BLOCK, head_size):
                    total[i, j] *= decay[i]
                T.copy(scores, weights)
                T.gemm(weights, v_tile, total)

        for i, j in T.Parallel(BLOCK, head_size):
            total[i, j] = total[i, j] / row_sum[i] if row_sum[i] > 0 else 0
        T.copy(total, out[head, tile * BLOCK, 0])
    return out


def main(device: str) -> tlt.JITKernel:
    q, k, v = torch.randn(3, 1, 3 * BLOCK, 32, device=device).half()
    keep = torch.tensor([[[1, 0, 1], [0, 0, 0], [0, 1, 1]]], dtype=torch.bool, device=device)
    mask = keep.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), mask
    ).nan_to_num()
    out = block_sparse_attention(q, k, v, keep)
    torch.testing.assert_close(out.float(), expected, atol=2e-3, rtol=2e-3)
    return block_sparse_attention.compile(q, k, v, keep)


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
