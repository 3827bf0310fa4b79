"""Puts a matrix's columns in the order in which a weight's were sorted into groups."""

import tilelang_torch.language as T

TILE = 4, 256

dtype = T.const("dtype", "type")
rows, columns = T.dynamic("rows, columns")
Matrix = T.StridedTensor((rows, columns), dtype=dtype)


@T.prim_func
def reorder(
    source: Matrix, order: T.StridedTensor((columns,), dtype=T.int32), target: Matrix
) -> None:
    """An index that is no column gives zeros."""
    with T.Kernel(T.ceildiv(columns, TILE[1]), T.ceildiv(rows, TILE[0]), threads=256) as (x, y):
        for i, j in T.Parallel(*TILE):
            row, column = y * TILE[0] + i, x * TILE[1] + j
            target[row, column] = source[row, order[column]]
