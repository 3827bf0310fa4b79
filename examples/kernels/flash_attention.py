"""FlashAttention as one writes it in TileLang, with no hint for this compiler."""

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit(out_idx=[3])
def flash_attention(
    batch: int,
    heads: int,
    length: int,
    head_size: int,
    is_causal: bool = False,
    dtype: str = "float16",
    block_m: int = 128,
    block_n: int = 64,
    stages: int = 2,
    threads: int = 256,
) -> T.PrimFunc:
    shape = (batch, heads, length, head_size)
    scale = head_size**-0.5 * 1.44269504  # With log2(e), so that exp2 can stand for exp.
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attention(
        q: T.Tensor(shape, dtype),
        k: T.Tensor(shape, dtype),
        v: T.Tensor(shape, dtype),
        out: T.Tensor(shape, dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(length, block_m), heads, batch, threads=threads) as (tile, h, b):
            q_tile = T.alloc_shared((block_m, head_size), dtype)
            k_tile = T.alloc_shared((block_n, head_size), dtype)
            v_tile = T.alloc_shared((block_n, head_size), dtype)
            scores = T.alloc_fragment((block_m, block_n), T.float32)
            weights = T.alloc_fragment((block_m, block_n), dtype)
            total = T.alloc_fragment((block_m, head_size), T.float32)
            top = T.alloc_fragment(block_m, T.float32)
            old_top = T.alloc_fragment(block_m, T.float32)
            decay = T.alloc_fragment(block_m, T.float32)
            step_sum = T.alloc_fragment(block_m, T.float32)
            row_sum = T.alloc_fragment(block_m, T.float32)
            row = tile * block_m

            T.copy(q[b, h, row : row + block_m, :], q_tile)
            T.clear(total)
            T.clear(row_sum)
            T.fill(top, -T.infinity(T.float32))
            keys = T.min(row + block_m, length) if is_causal else length
            for step in T.Pipelined(T.ceildiv(keys, block_n), num_stages=stages):
                key = step * block_n
                T.copy(k[b, h, key : key + block_n, :], k_tile)
                for i, j in T.Parallel(block_m, block_n):
                    visible = key + j <= row + i if is_causal else key + j < length
                    scores[i, j] = T.if_then_else(visible, 0, -T.infinity(T.float32))
                T.gemm(q_tile, k_tile, scores, transpose_B=True, policy=by_rows)

                T.copy(top, old_top)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(block_m):
                    decay[i] = T.exp2(old_top[i] * scale - top[i] * scale)
                for i, j in T.Parallel(block_m, block_n):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
                T.reduce_sum(scores, step_sum, dim=1)
                for i in T.Parallel(block_m):
                    row_sum[i] = row_sum[i] * decay[i] + step_sum[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(block_m, head_size):
                    total[i, j] *= decay[i]

                T.copy(v[b, h, key : key + block_n, :], v_tile)
                T.gemm(weights, v_tile, total, policy=by_rows)

            for i, j in T.Parallel(block_m, head_size):
                total[i, j] /= row_sum[i]
            T.copy(total, out[b, h, row : row + block_m, :])

    return attention


def main(device: str) -> tlt.JITKernel:
    q, k, v = torch.randn(3, 1, 2, 150, 64, device=device).half()
    for is_causal in (False, True):
        kernel: tlt.JITKernel = flash_attention(*q.shape, is_causal)
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), is_causal=is_causal
        )
        torch.testing.assert_close(kernel(q, k, v).float(), expected, atol=2e-3, rtol=2e-3)
    return kernel


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
