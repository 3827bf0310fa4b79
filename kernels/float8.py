"""Making 8-bit floats: from wider ones, and from the other format."""

from typing import Any

import tilelang_torch.language as T

BLOCK = 128  # The values along k that share a scale.
ROWS = 16  # Of a tile.
RELABELLED_COLUMNS = 256
LEAST_SCALE = 2.0**-126  # That of a block of zeros.

dtype, out_dtype = T.const("dtype, out_dtype", "type")
is_relabelled = T.const("is_relabelled", "bool")
batch, rows, columns, blocks = T.dynamic("batch, rows, columns, blocks")


@T.prim_func
def quantize(
    x: T.StridedTensor((rows, columns), dtype=dtype),
    out: T.StridedTensor((rows, columns), dtype=out_dtype),
    scales: T.StridedTensor((rows, blocks), dtype=T.float32),
) -> None:
    """Each block's largest value becomes the format's."""
    with T.Kernel(blocks, T.ceildiv(rows, ROWS), threads=128) as (block, tile):
        loaded = T.alloc_fragment((ROWS, BLOCK), dtype)
        values = T.alloc_fragment((ROWS, BLOCK), T.float32)
        scale = T.alloc_fragment((ROWS,), T.float32)
        row, column = tile * ROWS, block * BLOCK
        T.copy(x[row, column], loaded)
        T.copy(loaded, values)
        T.reduce_absmax(values, scale, dim=1)
        for i in T.Parallel(ROWS):
            scale[i] = T.max(scale[i] / T.max_value(out_dtype), LEAST_SCALE)
        for i, j in T.Parallel(ROWS, BLOCK):
            values[i, j] /= scale[i]
        T.copy(values, out[row, column])
        T.copy(scale, scales[row : row + ROWS, block])


@T.prim_func
def relabel(
    source: T.StridedTensor((batch, rows, columns), dtype=T.uint8),
    target: T.StridedTensor((batch, rows, columns), dtype=T.uint8),
) -> None:
    """A byte of E4M3 has half its value in FNUZ, whose one NaN is E4M3's negative zero."""
    grid = T.ceildiv(columns, RELABELLED_COLUMNS), T.ceildiv(rows, ROWS), batch
    with T.Kernel(*grid, threads=256) as (x, y, item):
        tile = T.alloc_fragment((ROWS, RELABELLED_COLUMNS), T.uint8)
        corner = item, y * ROWS, x * RELABELLED_COLUMNS
        T.copy(source[corner], tile)
        for i, j in T.Parallel(*tile.shape):
            size = tile[i, j] & 0x7F
            tile[i, j] = 0 if size == 0 else 0x80 if size == 0x7F else tile[i, j]
        T.copy(tile, target[corner])


@T.macro
def restore(total: Any) -> None:
    """For the product of two operands that `relabel` has halved."""
    for i, j in T.Parallel(*total.shape):
        total[i, j] *= 4
