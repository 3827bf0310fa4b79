"""Batched matrix product: a @ b, and for a gated pair a @ up too, then the epilogue."""

from typing import Any

from epilogue import Epilogue, finish
from float8 import is_relabelled, restore
from splits import MERGED, add_up, is_split, merged_tiles, pieces, splits
from strips import Strip, cleared_strips, multiply_strips

import tilelang_torch.language as T

dtype, bias_dtype, out_dtype = T.const("dtype, bias_dtype, out_dtype", "type")
promotes, stays_inside, has_few_rows = T.const("promotes, stays_inside, has_few_rows", "bool")
block_m, block_n, block_k = (T.knob(f"block_{side}", range(1, 1025)) for side in "mnk")
threads, stages = T.knob("threads", range(1, 1025)), T.knob("stages", range(1, 9))
band = T.knob("band", range(1, 1025))
batch, m, n, k = T.dynamic("batch, m, n, k")

Right = T.StridedTensor((batch, k, n), dtype=dtype)
Result = T.StridedTensor((batch, m, n), dtype=out_dtype)
Bias = T.Optional[T.StridedTensor((batch, m, n), dtype=bias_dtype)]
Scale = T.Optional[T.StridedTensor((batch, m, n), dtype=T.float32)]
Partials = T.StridedTensor((batch, splits, m, n), dtype=T.float32)


def start_of(tile: Any, side: Any, size: Any) -> Any:
    """TMA is slow where a tile overhangs its tensor, so the last one may overlap its neighbour.

    Both then store the same values. Every tile still starts on a multiple of 16 bytes.
    """
    step = T.if_then_else((dtype == T.float16) | (dtype == T.bfloat16), 8, 16)
    last = T.max(T.ceildiv(size - side, step), 0) * step
    return T.if_then_else(stays_inside, T.min(tile * side, last), tile * side)


@T.macro
def add_step(strip: Strip, product: Any) -> None:
    for i, j in T.Parallel(*product.shape):
        strip.total[i, j] += product[i, j]


@T.prim_func
def gemm(
    a: T.StridedTensor((batch, m, k), dtype=dtype),
    b: Right,
    bias: Bias,
    out: Result,
    partials: T.Workspace[Partials, is_split],
    up_partials: T.Workspace[Partials, is_split & T.const("has_up", "bool")],
    residual: T.Optional[Result],
    product: T.Optional[Result],
    up: T.Optional[Right],
    up_bias: Bias,
    up_product: T.Optional[Result],
    scale_a: Scale,
    scale_b: Scale,
    activation: T.Function,
    gate: T.Function,
) -> None:
    """A transposed operand is one with other strides, and a broadcast one has a stride of zero."""
    is_gated = T.is_given(up)
    epilogue = Epilogue(
        scale_a, scale_b, bias, up_bias, residual, product, up_product, out, activation, gate
    )
    tiles = T.ceildiv(n, block_n), T.ceildiv(m, block_m)
    with T.Kernel(*tiles, batch * pieces, threads=threads) as (tile_n, tile_m, item_split):
        a_tile = T.alloc_shared((block_m, block_k), dtype)
        b_tile = T.alloc_shared((block_k, block_n), dtype)
        up_tile = T.alloc_shared((block_k, block_n), dtype)
        up_total = T.alloc_fragment((block_m, block_n), T.float32)
        row = 0 if has_few_rows else start_of(tile_m, block_m, m)
        column = start_of(tile_n, block_n, n)
        item, split = item_split // pieces, item_split % pieces
        steps = T.ceildiv(k, block_k)
        share = T.ceildiv(steps, pieces)
        T.use_swizzle(band)

        strips = cleared_strips(block_m, block_n)
        if is_gated:
            T.clear(up_total)
        for step in T.Pipelined(
            split * share, T.min(steps, (split + 1) * share), num_stages=stages
        ):
            T.copy(a[item, row, step * block_k], a_tile)
            T.copy(b[item, step * block_k, column], b_tile)
            if is_gated:
                T.copy(up[item, step * block_k, column], up_tile)
            if promotes:  # Hopper sums float8 products in only about 14 bits.
                multiply_strips(a_tile, b_tile, slice(0, block_k), strips, add_step)
            else:
                T.gemm(a_tile, b_tile, strips[0].total)
            if is_gated:
                T.gemm(a_tile, up_tile, up_total)

        for strip in strips:
            if strip.exists:
                if is_relabelled:
                    restore(strip.total)
                if is_split:
                    T.copy(strip.total, partials[item, split, row, strip.start(column)])
                    if is_gated:
                        T.copy(up_total, up_partials[item, split, row, column])
                else:
                    finish(strip.total, up_total, epilogue, (item, row, strip.start(column)))

    # With too few tiles to fill the device, several blocks have shared each one's k.
    if is_split:
        tiles = merged_tiles(m, n)
        with T.Kernel(*tiles, batch, threads=256, name="merge") as (tile_n, tile_m, item):
            total = T.alloc_fragment(MERGED, T.float32)
            up_total = T.alloc_fragment(MERGED, T.float32)
            row, column = tile_m * MERGED[0], tile_n * MERGED[1]
            add_up(partials, total, item, row, column)
            if is_gated:
                add_up(up_partials, up_total, item, row, column)
            finish(total, up_total, epilogue, (item, row, column))
