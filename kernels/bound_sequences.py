"""Checks a packed batch's offsets and pages, and turns the offsets into bounds.

Zero goes in front of them and the tensor's length behind, so the rows that no sequence has make
two more, and the bounds partition the tensor:

    offsets     2  5  5  7        for 8 rows
    bounds   0  2  5  5  7  8
"""

from typing import Any

from cache_checks import LANES, check_pages
from sequences import Pages, most_pages

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

count = T.dynamic("count")
Offsets = T.StridedTensor((count,), dtype=T.int32)


@T.macro
def checked_span(name: str, offsets: Any, place: Any, rows: Any) -> Any:
    """The offset at `place`, and how far it is from the one before."""
    offset, previous = offsets[place], T.max(offsets[place - 1], 0)
    abort_unless(
        0 <= offset <= rows,
        f"{name} has an offset outside the tensor. Give offsets from 0 to the number of tokens.",
        name + "[{}] is {}, and the limit is {}.",
        *(place, offset, rows),
    )
    abort_unless(
        previous <= offset,
        f"{name} decreases. Give the running sum of the lengths, and repeat its last to pad it.",
        name + "[{}] is {}, after {}.",
        *(place, offset, previous),
    )
    return offset, T.max(offset, previous) - previous


@T.prim_func
def bound_sequences(
    query_offsets: Offsets,
    key_offsets: Offsets,
    bounds: T.Tensor((2, count + 2), T.int32),
    pages: Pages,
    query_rows: T.int32,
    key_rows: T.int32,
    page_size: T.int32,
    pool: T.int32,
    reach: T.int32,
) -> None:
    """Without pages their size is 0. A query sees at most `reach` keys before its own place."""
    with T.Kernel(count, threads=LANES) as place:
        query_end, queries = checked_span("cu_seqlens_q", query_offsets, place, query_rows)
        key_end, keys = checked_span("cu_seqlens_k", key_offsets, place, key_rows)
        bounds[0, place + 1], bounds[1, place + 1] = query_end, key_end
        if place == 0:
            bounds[0, 0], bounds[1, 0] = 0, 0
            bounds[0, count + 1], bounds[1, count + 1] = query_rows, key_rows
        elif page_size > 0 and queries > 0:
            capacity = most_pages * page_size
            abort_unless(
                keys <= capacity,
                "cu_seqlens_k gives a sequence more keys than its pages hold. Widen block_table.",
                "Sequence {} has {} keys, and the capacity is {}.",
                *(place - 1, keys, capacity),
            )
            end = T.min(keys, capacity)
            first = T.max(end - T.min(queries, end) - reach, 0) // page_size
            check_pages(pages, place - 1, first, T.ceildiv(end, page_size), pool)
