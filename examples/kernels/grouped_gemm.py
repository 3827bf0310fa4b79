"""A mixture of experts' product: each group of consecutive rows has a weight of its own.

The groups' ends stay on the device, so one kernel serves any routing, and a graph can capture it.
"""

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit(out_idx=-1)
def grouped_gemm(groups: int, n: int, k: int, block: int = 64, block_k: int = 32) -> T.PrimFunc:
    rows = T.dynamic("rows")

    @T.prim_func
    def grouped(
        x: T.Tensor((rows, k), T.bfloat16),
        weights: T.Tensor((groups, n, k), T.bfloat16),
        ends: T.Tensor((groups,), T.int32),
        out: T.Tensor((rows, n), T.bfloat16),
    ) -> None:
        # Each group may end in a tile that is not full, so this many tiles are always enough.
        with T.Kernel(T.ceildiv(n, block), rows // block + groups) as (tile_n, tile_m):
            x_tile = T.alloc_shared((block, block_k), T.bfloat16)
            weight_tile = T.alloc_shared((block, block_k), T.bfloat16)
            total = T.alloc_fragment((block, block), T.float32)

            # Skip whole groups, until this block's tile lies in one.
            group = T.alloc_var(T.int32)
            first = T.alloc_var(T.int32)
            skipped = T.alloc_var(T.int32)
            while group < groups and first + (tile_m - skipped) * block >= ends[group]:
                skipped += T.ceildiv(ends[group] - first, block)
                first = ends[group]
                group += 1

            if group < groups:
                expert, row, column = group, first + (tile_m - skipped) * block, tile_n * block
                T.clear(total)
                for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=2):
                    T.copy(x[row, step * block_k], x_tile)
                    T.copy(weights[expert, column, step * block_k], weight_tile)
                    T.gemm(x_tile, weight_tile, total, transpose_B=True)
                T.copy(total, out[row : ends[expert], column : column + block])

    return grouped


def main(device: str) -> tlt.JITKernel:
    counts = [70, 0, 5, 64]
    x = torch.randn(sum(counts), 96, device=device).bfloat16()
    weights = torch.randn(len(counts), 80, 96, device=device).bfloat16()
    ends = torch.tensor(counts, device=device).cumsum(0).int()
    kernel: tlt.JITKernel = grouped_gemm(*weights.shape)
    parts = [part.float() @ w.float().T for part, w in zip(x.split(counts), weights, strict=True)]
    torch.testing.assert_close(kernel(x, weights, ends), torch.cat(parts).bfloat16())
    return kernel


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
