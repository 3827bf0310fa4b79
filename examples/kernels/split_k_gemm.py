"""A product with few output tiles and a long K. Several blocks add their parts of each."""

from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit
def split_k_gemm(a: Any, b: Any, out: Any, splits: int, block: int = 64, block_k: int = 32) -> None:
    """Adds `a @ b` to `out`."""
    m, n, k = T.const("m, n, k")
    a: T.Tensor((m, k), T.float16)
    b: T.Tensor((k, n), T.float16)
    out: T.Tensor((m, n), T.float32)
    steps = T.ceildiv(k, block_k * splits)

    with T.Kernel(T.ceildiv(n, block), T.ceildiv(m, block), splits) as (tile_n, tile_m, part):
        a_tile = T.alloc_shared((block, block_k), T.float16)
        b_tile = T.alloc_shared((block_k, block), T.float16)
        total = T.alloc_fragment((block, block), T.float32)

        T.clear(total)
        for step in T.Pipelined(part * steps, (part + 1) * steps, num_stages=2):
            T.copy(a[tile_m * block, step * block_k], a_tile)
            T.copy(b[step * block_k, tile_n * block], b_tile)
            T.gemm(a_tile, b_tile, total)
        T.atomic_add(out[tile_m * block, tile_n * block], total)


def main(device: str) -> tlt.JITKernel:
    a, b = torch.randn(70, 328, device=device).half(), torch.randn(328, 56, device=device).half()
    out = torch.zeros(70, 56, device=device)
    split_k_gemm(a, b, out, splits=3)
    torch.testing.assert_close(out, a.float() @ b.float(), atol=1e-3, rtol=1e-4)
    return split_k_gemm.compile(a, b, out, splits=3)


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
