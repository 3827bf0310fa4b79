"""Batched matrix product with an optional bias: out = a @ b + bias."""

import tilelang_torch.language as T

dtype = T.const("dtype", "type")
has_bias = T.const("has_bias", "bool")
block_m, block_n, block_k, threads, stages = T.const("block_m, block_n, block_k, threads, stages")
batch, m, n, k = T.dynamic("batch, m, n, k")


@T.prim_func
def gemm(
    a: T.StridedTensor((batch, m, k), dtype=dtype),
    b: T.StridedTensor((batch, k, n), dtype=dtype),
    bias: T.StridedTensor((batch, m, n), dtype=dtype),
    out: T.StridedTensor((batch, m, n), dtype=dtype),
) -> None:
    """A transposed operand is one with other strides, and a broadcast one has a stride of zero."""
    tiles = T.ceildiv(n, block_n), T.ceildiv(m, block_m)
    with T.Kernel(*tiles, batch, threads=threads) as (tile_n, tile_m, item):
        a_tile = T.alloc_shared((block_m, block_k), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        row, column = tile_m * block_m, tile_n * block_n
        T.use_swizzle(16)

        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
            T.copy(a[item, row, step * block_k], a_tile)
            T.copy(b[item, step * block_k, column], b_tile)
            T.gemm(a_tile, b_tile, total)

        if has_bias:
            for i, j in T.Parallel(block_m, block_n):
                total[i, j] += bias[item, row + i, column + j]
        T.copy(total, out[item, row, column])
