"""Batched matrix product with an optional bias: out = a @ b + bias."""

from typing import Any

import tilelang_torch.language as T

dtype = T.const("dtype", "type")
has_bias, is_split = T.const("has_bias, is_split", "bool")
block_m, block_n, block_k, threads, stages = T.const("block_m, block_n, block_k, threads, stages")
batch, m, n, k, splits = T.dynamic("batch, m, n, k, splits")

# What one block adds up, when k is split, and how many parts it loads at once.
MERGED = 16, 64
PARTS = 4


@T.macro
def finish(total: Any, bias: Any, out: Any, item: Any, row: Any, column: Any) -> None:
    if has_bias:
        for i, j in T.Parallel(*total.shape):
            total[i, j] += bias[item, row + i, column + j]
    T.copy(total, out[item, row, column])


@T.prim_func
def gemm(
    a: T.StridedTensor((batch, m, k), dtype=dtype),
    b: T.StridedTensor((batch, k, n), dtype=dtype),
    bias: T.StridedTensor((batch, m, n), dtype=dtype),
    out: T.StridedTensor((batch, m, n), dtype=dtype),
    partials: T.StridedTensor((batch, splits, m, n), dtype=T.float32),
) -> None:
    """A transposed operand is one with other strides, and a broadcast one has a stride of zero."""
    pieces = splits if is_split else 1
    tiles = T.ceildiv(n, block_n), T.ceildiv(m, block_m)
    with T.Kernel(*tiles, batch * pieces, threads=threads) as (tile_n, tile_m, item_split):
        a_tile = T.alloc_shared((block_m, block_k), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        row, column = tile_m * block_m, tile_n * block_n
        item, split = item_split // pieces, item_split % pieces
        steps = T.ceildiv(k, block_k)
        share = T.ceildiv(steps, pieces)
        T.use_swizzle(16)

        T.clear(total)
        for step in T.Pipelined(
            split * share, T.min(steps, (split + 1) * share), num_stages=stages
        ):
            T.copy(a[item, row, step * block_k], a_tile)
            T.copy(b[item, step * block_k, column], b_tile)
            T.gemm(a_tile, b_tile, total)

        if is_split:
            T.copy(total, partials[item, split, row, column])
        else:
            finish(total, bias, out, item, row, column)

    # With too few tiles to fill the device, several blocks have shared each one's k.
    if is_split:
        tiles = T.ceildiv(n, MERGED[1]), T.ceildiv(m, MERGED[0])
        with T.Kernel(*tiles, batch, threads=256, name="merge") as (tile_n, tile_m, item):
            parts = [T.alloc_fragment(MERGED, T.float32) for _ in range(PARTS)]
            total = T.alloc_fragment(MERGED, T.float32)
            row, column = tile_m * MERGED[0], tile_n * MERGED[1]
            T.clear(total)
            for group in T.serial(T.ceildiv(splits, PARTS)):
                for number, part in enumerate(parts):
                    T.copy(partials[item, group * PARTS + number, row, column], part)
                for i, j in T.Parallel(*MERGED):
                    total[i, j] += sum(part[i, j] for part in parts)
            finish(total, bias, out, item, row, column)
