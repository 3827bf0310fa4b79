"""`x @ weight.T` for 4-bit weights, two to a byte, with a scale for each group of 64 columns.

A weight is `(nibble - 8) * scale`. It exists in float16 only on chip, one tile at a time.
"""

from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T

GROUP = 64


@tlt.jit
def int4_gemm(x: Any, packed: Any, scales: Any, block: int = 64) -> Any:
    m, (n, k) = T.dynamic("m"), T.const("n, k")
    x: T.Tensor((m, k), T.float16)
    packed: T.Tensor((n, k // 2), T.uint8)
    scales: T.Tensor((n, k // GROUP), T.float16)
    out = T.empty((m, n), T.float16)
    assert k % GROUP == 0

    with T.Kernel(T.ceildiv(n, block), T.ceildiv(m, block)) as (tile_n, tile_m):
        x_tile = T.alloc_shared((block, GROUP), T.float16)
        packed_tile = T.alloc_shared((block, GROUP // 2), T.uint8)
        weight_tile = T.alloc_shared((block, GROUP), T.float16)
        total = T.alloc_fragment((block, block), T.float32)
        row, column = tile_m * block, tile_n * block

        T.clear(total)
        for group in T.Pipelined(k // GROUP, num_stages=2):
            T.copy(x[row, group * GROUP], x_tile)
            T.copy(packed[column, group * (GROUP // 2)], packed_tile)
            for i, j in T.Parallel(block, GROUP):
                nibble = packed_tile[i, j // 2] >> (j % 2 * 4) & 15
                weight_tile[i, j] = (nibble - 8) * scales[column + i, group]
            T.gemm(x_tile, weight_tile, total, transpose_B=True)
        T.copy(total, out[row, column])
    return out


def main(device: str) -> tlt.JITKernel:
    x = torch.randn(20, 192, device=device).half()
    nibbles = torch.randint(16, (72, 192), dtype=torch.uint8, device=device)
    packed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    scales = torch.rand(72, 192 // GROUP, device=device).half()
    weight = (nibbles.half() - 8) * scales.repeat_interleave(GROUP, dim=1)
    expected = (x.float() @ weight.float().T).half()
    torch.testing.assert_close(int4_gemm(x, packed, scales), expected, atol=1e-3, rtol=2e-3)
    return int4_gemm.compile(x, packed, scales)


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
