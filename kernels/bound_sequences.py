"""Turns a packed batch's offsets, whatever they hold, into bounds that partition its tensors.

Each offset is raised to the largest before it, and cut to the tensor. Zero goes in front of them
and the tensor's length behind, so the rows that no sequence has make two more:

    offsets  2  5  4  99        for 8 rows
    bounds   0  2  5  5  8  8
"""

from typing import Any

import tilelang_torch.language as T

CHUNK = 128  # The offsets that a block takes in a step.

count = T.dynamic("count")
Offsets = T.StridedTensor((count,), dtype=T.int32)


@T.macro
def bound_of(entry: Any, offsets: Any, rows: Any) -> Any:
    largest = T.alloc_fragment((CHUNK,), T.int32)
    top = T.alloc_fragment((1,), T.int32)
    T.clear(largest)
    for chunk in T.serial(T.ceildiv(entry, CHUNK)):
        for i in T.Parallel(CHUNK):
            if chunk * CHUNK + i < entry:
                largest[i] = T.max(largest[i], offsets[chunk * CHUNK + i])
    T.reduce_max(largest, top, dim=0)
    return rows if entry > count else T.min(top[0], rows)


@T.prim_func
def bound_sequences(
    query_offsets: Offsets,
    key_offsets: Offsets,
    bounds: T.Tensor((2, count + 2), T.int32),
    query_rows: T.int32,
    key_rows: T.int32,
) -> None:
    with T.Kernel(count + 2, threads=CHUNK) as entry:
        bounds[0, entry] = bound_of(entry, query_offsets, query_rows)
        bounds[1, entry] = bound_of(entry, key_offsets, key_rows)
