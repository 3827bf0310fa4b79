"""RMS normalisation, with a block's rows held in registers."""

from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit
def rms_norm(x: Any, weight: Any, eps: T.float32 = 1e-6, block_rows: int = 4) -> Any:
    rows, width = T.dynamic("rows"), T.const("width")  # One kernel for each width.
    x: T.Tensor((rows, width), T.bfloat16)
    weight: T.Tensor((width,), T.bfloat16)
    out = T.empty((rows, width), T.bfloat16)

    with T.Kernel(T.ceildiv(rows, block_rows)) as block:
        tile = T.alloc_fragment((block_rows, width), T.float32)
        squares = T.alloc_fragment((block_rows, width), T.float32)
        sums = T.alloc_fragment(block_rows, T.float32)

        T.copy(x[block * block_rows, 0], tile)
        for i, j in T.Parallel(block_rows, width):
            squares[i, j] = tile[i, j] * tile[i, j]
        T.reduce_sum(squares, sums, dim=1)
        for i, j in T.Parallel(block_rows, width):
            tile[i, j] *= T.rsqrt(sums[i] / width + eps) * weight[j]
        T.copy(tile, out[block * block_rows, 0])
    return out


def main(device: str) -> tlt.JITKernel:
    x = torch.randn(10, 768, dtype=torch.bfloat16, device=device)
    weight = torch.randn(768, dtype=torch.bfloat16, device=device)
    expected = torch.rms_norm(x.float(), [768], weight.float(), eps=0.25)
    torch.testing.assert_close(rms_norm(x, weight, eps=0.25), expected.bfloat16())
    return rms_norm.compile(x, weight)


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
