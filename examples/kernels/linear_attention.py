"""Causal linear attention, `tril(q @ k.T) @ v`, in time linear in the length.

Within a chunk it is that formula. All earlier chunks act through the state, the sum of `k.T @ v`.
"""

from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit
def linear_attention(
    q: Any, k: Any, v: Any, chunk: int = 64, block_v: int = 64, stages: int = 2
) -> Any:
    """Returns the output, and the state after the last token."""
    heads, length = T.dynamic("heads, length")
    key_size, value_size = T.const("key_size, value_size")
    q: T.Tensor((heads, length, key_size), T.float16)
    k: T.Tensor((heads, length, key_size), T.float16)
    v: T.Tensor((heads, length, value_size), T.float16)
    out = T.empty((heads, length, value_size), T.float16)
    last_state = T.empty((heads, key_size, value_size), T.float32)

    with T.Kernel(T.ceildiv(value_size, block_v), heads) as (part, head):
        q_tile = T.alloc_shared((chunk, key_size), T.float16)
        k_tile = T.alloc_shared((chunk, key_size), T.float16)
        v_tile = T.alloc_shared((chunk, block_v), T.float16)
        rounded_state = T.alloc_shared((key_size, block_v), T.float16)
        state = T.alloc_fragment((key_size, block_v), T.float32)
        scores = T.alloc_fragment((chunk, chunk), T.float32)
        weights = T.alloc_fragment((chunk, chunk), T.float16)
        total = T.alloc_fragment((chunk, block_v), T.float32)

        T.clear(state)
        for step in T.Pipelined(T.ceildiv(length, chunk), num_stages=stages):
            T.copy(q[head, step * chunk, 0], q_tile)
            T.copy(k[head, step * chunk, 0], k_tile)
            T.copy(v[head, step * chunk, part * block_v], v_tile)
            T.copy(state, rounded_state)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(chunk, chunk):
                weights[i, j] = scores[i, j] if j <= i else 0
            T.gemm(weights, v_tile, total, clear_accum=True)
            T.gemm(q_tile, rounded_state, total)
            T.gemm(k_tile, v_tile, state, transpose_A=True)
            T.copy(total, out[head, step * chunk, part * block_v])
        T.copy(state, last_state[head, 0, part * block_v])
    return out, last_state


def main(device: str) -> tlt.JITKernel:
    q, k, v = (torch.randn(3, 2, 150, 64, device=device) / 4).half()
    out, state = linear_attention(q, k, v)
    expected = (q.float() @ k.float().mT).tril() @ v.float()
    torch.testing.assert_close(out.float(), expected, atol=5e-3, rtol=2e-3)
    torch.testing.assert_close(state, k.float().mT @ v.float(), atol=1e-4, rtol=1e-4)
    return linear_attention.compile(q, k, v)


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
