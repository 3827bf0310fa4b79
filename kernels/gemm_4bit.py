"""x @ weight.T + bias for weights of 4 bits, which each thread widens in its own registers.

Four words hold 32 weights of a row. Word `w` has the pairs `w`, `w + 4`, `w + 8` and `w + 12`,
which is what one lane gives NVIDIA's matrix instructions. A pair's two weights lie alike in the
word's halves, so that one instruction can work on both. A half holds the codes a, b, c and d:

    bit        15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
    integers    d  d  d  d  c  c  c  c  b  b  b  b  a  a  a  a
    MXFP4       C  D  A  B  d  d  d  c  c  c  b  b  b  a  a  a      Capitals are the signs.

So c lies as in a bfloat16, and b three places lower.
"""

from typing import Any

from weight_tiles import (
    Bias,
    Ends,
    Partials,
    Plan,
    Result,
    batch,
    grid_of,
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

IN_WORD = 8
RUN = 32  # The weights that share four words, and the fewest that share a scale.
MOST_PARTS = 4
HALF = 0x3F000000  # The bits of 0.5 in float32.
HEADROOM = 48  # MXFP4 weights that stay narrow are 2 to this power too small.
MIDDLE = 8  # The zero point of integers that have none of their own.

dtype, scale_dtype, narrow_dtype = T.const("dtype, scale_dtype, narrow_dtype", "type")
is_float = scale_dtype == T.uint8  # MXFP4's scales are exponents.
stays_narrow = T.const(
    "stays_narrow", "bool"
)  # Weights are made in `narrow_dtype`, which is `dtype`.
group_size = T.const("group_size")
parts = T.const("parts")  # Of a step. One is widened while the one before is multiplied.
block_m = T.knob("block_m", range(8, 1025))
block_n, block_k = T.knob("block_n", range(1, 1025)), T.knob("block_k", range(RUN, 1025))
threads, stages = T.knob("threads", range(1, 1025)), T.knob("stages", range(1, 9))
band = T.knob("band", range(1, 1025))
words, scale_rows = T.dynamic("words, scale_rows")


def narrow_from(bits: Any) -> Any:
    return T.reinterpret(T.cast(bits, T.uint16), narrow_dtype)


def integer_weight(half: Any, place: Any, zero: Any, scale: Any) -> Any:
    """Where a float's last place is worth 1, a code can become its last bits."""
    code = half >> place * 4 & 15
    base = T.if_then_else(dtype == T.bfloat16, 0x4300, 0x6400)
    narrow = T.cast(narrow_from(code | base) - narrow_from(zero | base), dtype)
    return T.if_then_else(stays_narrow, narrow * scale, (code - zero) * scale)


def narrow_float_weight(half: Any, place: Any, exponent: Any) -> Any:
    """E2M1's bits, put at the end of a bfloat16's exponent, give a number 2^126 too small.

    The scale makes up for as much of that as leaves it finite.
    """
    size = half << T.max(6 - 3 * place, 0) >> T.max(3 * place - 6, 0)
    bits = size & 0x01C0 | half << 3 - (place ^ 1) & 0x8000
    return narrow_from(bits) * narrow_from(T.min(exponent + 126 - HEADROOM, 255) << 7)


def float_weight(half: Any, place: Any, exponent: Any) -> Any:
    """Without subnormal numbers, over which a CPU is slow."""
    size, sign = half >> 3 * place & 7, half >> 12 + (place ^ 1) & 1
    bits = T.if_then_else(size < 2, -size & HALF, (size << 22) + HALF) | sign * -(2**31)
    wide = T.reinterpret(bits, T.float32) * T.reinterpret(exponent << 23, T.float32)
    return T.if_then_else(stays_narrow, narrow_float_weight(half, place, exponent), wide)


def weight_at(codes: Any, row: Any, column: Any, zero: Any, scale: Any) -> Any:
    half = codes[row, column // RUN * 4 + column // 2 % 4] >> column % 2 * 16
    place = column // 8 % 4
    of_floats = float_weight(half, place, T.cast(scale, T.int32))
    return T.if_then_else(is_float, of_floats, integer_weight(half, place, zero, scale))


@T.prim_func
def gemm_4bit(
    x: T.StridedTensor((batch, m, k), dtype=dtype),
    codes: T.StridedTensor((matrices, n, words), dtype=T.int32),
    scales: T.StridedTensor((matrices, scale_rows, n), dtype=scale_dtype),
    zeros: T.Optional[T.StridedTensor((matrices, scale_rows, n), dtype=T.int16)],
    bias: Bias,
    offs: Ends,
    out: Result,
    partials: Partials,
    plan: Plan,
) -> None:
    depth, scales_in_step = block_k // parts, T.ceildiv(block_k, group_size)
    plan_if_grouped(offs, plan, block_m)
    with T.Kernel(*grid_of(block_m, block_n), threads=threads) as (tile_n, tile_m, item_split):
        x_tile = T.alloc_shared((block_m, block_k), dtype)
        code_tile = T.alloc_shared((block_n, block_k // IN_WORD), T.int32)
        scale_tile = T.alloc_shared((scales_in_step, block_n), scale_dtype)
        zero_tile = T.alloc_shared((scales_in_step, block_n), T.int16)
        weights = T.alloc_fragment((block_n, depth), dtype)
        next_weights = T.alloc_fragment((block_n, depth), dtype)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        share = share_at(plan, tile_m, item_split, block_m, block_k)
        column = tile_n * block_n
        T.use_swizzle(band)

        T.clear(total)
        for step in T.Pipelined(share.first_step, share.end_step, num_stages=stages):
            scale_corner = share.matrix, step * block_k // group_size, column
            T.copy(codes[share.matrix, column, step * (block_k // IN_WORD)], code_tile)
            T.copy(scales[scale_corner], scale_tile)
            if T.is_given(zeros):
                T.copy(zeros[scale_corner], zero_tile)
            T.copy(x[share.item, share.row, step * block_k], x_tile)
            for part in tuple(range(MOST_PARTS)):
                if part < parts:
                    first, widened = part * depth, (weights, next_weights)[part % 2]
                    for j, i in T.Parallel(block_n, depth):
                        group = (first + i) // group_size
                        zero = zero_tile[group, j] & 15 if T.is_given(zeros) else MIDDLE
                        widened[j, i] = weight_at(
                            code_tile, j, first + i, zero, scale_tile[group, j]
                        )
                    left = x_tile[:, first : first + depth]
                    T.gemm(left, widened, total, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
        if is_float and stays_narrow:
            for i, j in T.Parallel(block_m, block_n):
                total[i, j] *= 2.0**HEADROOM
        store(total, bias, out, partials, share, column)
    merge_if_split(bias, out, partials)
