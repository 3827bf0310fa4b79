"""Copies matrices whose rows a GEMM could not load in whole vectors to where it can."""

import tilelang_torch.language as T

TILE = 16, 256

dtype = T.const("dtype", "type")
batch, rows, columns = T.dynamic("batch, rows, columns")
Matrices = T.StridedTensor((batch, rows, columns), dtype=dtype)


@T.prim_func
def realign(source: Matrices, target: Matrices) -> None:
    grid = T.ceildiv(columns, TILE[1]), T.ceildiv(rows, TILE[0]), batch
    with T.Kernel(*grid, threads=256) as (x, y, item):
        tile = T.alloc_fragment(TILE, dtype)
        T.copy(source[item, y * TILE[0], x * TILE[1]], tile)
        T.copy(tile, target[item, y * TILE[0], x * TILE[1]])
