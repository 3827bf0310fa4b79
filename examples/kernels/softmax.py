"""Softmax over rows of any length, in two passes: a running maximum and sum, then the result."""

from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit
def softmax(x: Any, block_rows: int = 8, block_columns: int = 256) -> Any:
    rows, columns = T.dynamic("rows, columns")
    x: T.Tensor((rows, columns), T.float16)
    out = T.empty((rows, columns), T.float16)

    with T.Kernel(T.ceildiv(rows, block_rows)) as block:
        tile = T.alloc_fragment((block_rows, block_columns), T.float32)
        top = T.alloc_fragment(block_rows, T.float32)
        old_top = T.alloc_fragment(block_rows, T.float32)
        total = T.alloc_fragment(block_rows, T.float32)
        row = block * block_rows

        T.fill(top, T.min_value(T.float32))
        T.clear(total)
        for start in range(0, columns, block_columns):
            T.copy(x[row, start], tile)
            for i, j in T.Parallel(block_rows, block_columns):
                if start + j >= columns:  # The load gave zero here, which must not count.
                    tile[i, j] = -T.infinity(T.float32)
            T.copy(top, old_top)
            T.reduce_max(tile, top, dim=1, clear=False)
            for i in T.Parallel(block_rows):
                total[i] *= T.exp(old_top[i] - top[i])
            for i, j in T.Parallel(block_rows, block_columns):
                tile[i, j] = T.exp(tile[i, j] - top[i])
            T.reduce_sum(tile, total, dim=1, clear=False)

        for start in range(0, columns, block_columns):
            T.copy(x[row, start], tile)
            for i, j in T.Parallel(block_rows, block_columns):
                tile[i, j] = T.exp(tile[i, j] - top[i]) / total[i]
            T.copy(tile, out[row, start])
    return out


def main(device: str) -> tlt.JITKernel:
    x = (3 * torch.randn(21, 600, device=device) - 9).half()
    torch.testing.assert_close(softmax(x), x.float().softmax(-1).half())
    return softmax.compile(x)


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
