"""Sharing one tile's sum among several blocks, where there are too few tiles to fill the device.

Each block stores its part in float32, and a later kernel adds them up in a fixed order.
"""

from typing import Any

import tilelang_torch.language as T

is_split, splits = T.const("is_split", "bool"), T.dynamic("splits")
pieces = T.if_then_else(is_split, splits, 1)

# What one block adds up, and how many parts it loads at once.
MERGED = 16, 64
PARTS = 4


def share_of(first: Any, end: Any, split: Any, count: Any) -> tuple[Any, Any]:
    """The run of steps that one of `count` blocks takes."""
    most = T.ceildiv(end - first, count)
    return first + split * most, T.min(end, first + (split + 1) * most)


@T.macro
def add_up(parts: Any, total: Any, plane: Any, row: Any, column: Any, at_once: int = PARTS) -> None:
    """`parts` is (planes, splits, rows, columns)."""
    loaded = [T.alloc_fragment(MERGED, T.float32) for _ in range(at_once)]
    T.clear(total)
    for group in T.serial(T.ceildiv(parts.shape[1], at_once)):
        for number, part in enumerate(loaded):
            T.copy(parts[plane, group * at_once + number, row, column], part)
        for i, j in T.Parallel(*MERGED):
            total[i, j] += sum(part[i, j] for part in loaded)


def merged_tiles(rows: Any, columns: Any) -> tuple[Any, Any]:
    return T.ceildiv(columns, MERGED[1]), T.ceildiv(rows, MERGED[0])


@T.macro
def merge(parts: Any, result: Any, plane: Any, x: Any, y: Any, at_once: int = PARTS) -> None:
    """One of the `merged_tiles` of a result whose first two dimensions number the planes."""
    total = T.alloc_fragment(MERGED, T.float32)
    row, column, heads = y * MERGED[0], x * MERGED[1], result.shape[1]
    add_up(parts, total, plane, row, column, at_once)
    T.copy(total, result[plane // heads, plane % heads, row, column])
