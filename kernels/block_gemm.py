"""a @ b + bias for 8-bit floats, with a scale for each block of 128 along k.

A block of a is one row high, and one of b is `b_span` columns wide. Each block's product starts
from zero, and is scaled as it is added to the total.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from float8 import BLOCK, is_relabelled, restore
from strips import MOST_STRIPS, Strip, cleared_strips, multiply_strips
from weight_tiles import (
    Bias,
    Ends,
    Partials,
    Plan,
    Result,
    batch,
    grid_of,
    is_grouped,
    k,
    m,
    matrices,
    merge_if_split,
    n,
    plan_if_grouped,
    share_at,
    store,
)

import tilelang_torch.language as T

MOST_BLOCKS = 2  # In one step.
ALIGNED = 4  # A tile of scales starts on a multiple of so many.
LINE = 32  # Its size is a multiple of so many.
BLOCKS_IN_TILE = LINE // MOST_STRIPS  # Of the scales of b, which has a span for each strip.

dtype = T.const("dtype", "type")
b_span = T.const("b_span")
by_column = b_span == 1
# Scales come in tiles, as the operands do. Those of a then lie along m. Those of b lie along n if
# each column has its own, and otherwise along k.
streams_scales = T.const("streams_scales", "bool")
block_m, block_n, block_k = (T.knob(f"block_{side}", range(1, 257)) for side in "mnk")
threads, stages = T.knob("threads", range(1, 1025)), T.knob("stages", range(1, 9))
band = T.knob("band", range(1, 1025))
blocks, spans = T.dynamic("blocks, spans")


@dataclass
class Scales:
    """Those of one block, for one strip. Only columns with scales of their own have any here."""

    rows: Any
    columns: Any


@T.macro
def add_scaled(scales: list[Scales], strip: Strip, product: Any) -> None:
    own = scales[strip.number]
    for i, j in T.Parallel(*product.shape):
        strip.total[i, j] += product[i, j] * (
            own.rows[i] * own.columns[j] if by_column else own.rows[i]
        )


def run_from(start: Any, count: Any) -> slice:
    return slice(start, start + count)


@T.prim_func
def block_gemm(
    a: T.StridedTensor((batch, m, k), dtype=dtype),
    b: T.StridedTensor((matrices, k, n), dtype=dtype),
    scale_a: T.StridedTensor((batch, m, blocks), dtype=T.float32),
    scale_b: T.StridedTensor((matrices, blocks, spans), dtype=T.float32),
    bias: Bias,
    offs: Ends,
    out: Result,
    partials: Partials,
    plan: Plan,
) -> None:
    depth = T.min(block_k, BLOCK)
    parts = block_k // depth
    # A run of rows starts anywhere, so its tile of scales starts a little earlier.
    scaled_rows = T.ceildiv(block_m + T.if_then_else(is_grouped, ALIGNED, 0), LINE) * LINE
    plan_if_grouped(offs, plan, block_m)
    with T.Kernel(*grid_of(block_m, block_n), threads=threads) as (tile_n, tile_m, item_split):
        a_tile = T.alloc_shared((block_m, block_k), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        a_scale_tile = T.alloc_shared((scaled_rows, parts), T.float32)
        column_scale_tile = T.alloc_shared((parts, block_n), T.float32)
        b_scale_tile = T.alloc_shared((BLOCKS_IN_TILE, MOST_STRIPS), T.float32)
        share = share_at(plan, tile_m, item_split, block_m, block_k)
        item, matrix, row, column = share.item, share.matrix, share.row, tile_n * block_n
        strips = cleared_strips(block_m, block_n)
        width = strips[0].total.shape[1]
        T.use_swizzle(band)

        @T.macro
        def read_scales(scales: list[Scales], first_block: Any, part: int) -> None:
            place = (first_block + part) % BLOCKS_IN_TILE
            for strip, own in zip(strips, scales, strict=True):
                if strip.exists:
                    for i in T.Parallel(block_m):
                        of_b = 1.0 if by_column else b_scale_tile[place, strip.number]
                        own.rows[i] = a_scale_tile[row % ALIGNED + i, part] * of_b
                    if by_column:
                        T.copy(column_scale_tile[part, run_from(strip.first, width)], own.columns)

        @T.macro
        def fetch_scales(scales: list[Scales], block: Any) -> None:
            """By way of fragments that are then free, so the next step's can be under way."""
            of_a = T.alloc_fragment((block_m,), T.float32)
            T.copy(scale_a[item, run_from(row, block_m), block], of_a)
            for strip, own in zip(strips, scales, strict=True):
                if strip.exists:
                    of_b = T.alloc_fragment((T.ceildiv(width, b_span),), T.float32)
                    own_spans = run_from(strip.start(column) // b_span, of_b.shape[0])
                    T.copy(scale_b[matrix, block, own_spans], of_b)
                    for i in T.Parallel(block_m):
                        own.rows[i] = of_a[i] if by_column else of_a[i] * of_b[0]
                    if by_column:
                        T.copy(of_b, own.columns)

        @T.macro
        def load_scales(scales: list[Scales], first_block: Any, part: int) -> None:
            if streams_scales:
                read_scales(scales, first_block, part)
            else:
                fetch_scales(scales, first_block + part)

        for step in T.Pipelined(share.first_step, share.end_step, num_stages=stages):
            first_block = step * block_k // BLOCK
            T.copy(a[item, row, step * block_k], a_tile)
            T.copy(b[matrix, step * block_k, column], b_tile)
            if streams_scales:
                T.copy(scale_a[item, row // ALIGNED * ALIGNED, first_block], a_scale_tile)
                if by_column:
                    T.copy(scale_b[matrix, first_block, column], column_scale_tile)
                else:
                    aligned_block = first_block // BLOCKS_IN_TILE * BLOCKS_IN_TILE
                    T.copy(scale_b[matrix, aligned_block, column // BLOCK], b_scale_tile)
            for part in tuple(range(MOST_BLOCKS)):
                if part < parts:
                    scales = [
                        Scales(*(T.alloc_fragment((side,), T.float32) for side in (block_m, width)))
                        for _ in strips
                    ]
                    add, load = (
                        partial(add_scaled, scales),
                        partial(load_scales, scales, first_block, part),
                    )
                    multiply_strips(
                        a_tile, b_tile, run_from(part * depth, depth), strips, add, load
                    )

        for strip in strips:
            if strip.exists:
                if is_relabelled:
                    restore(strip.total)
                store(strip.total, bias, out, partials, share, strip.start(column))
    merge_if_split(bias, out, partials)
