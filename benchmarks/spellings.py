"""One attention forward, in many spellings. All give the same result, and should be as fast."""

from typing import Any

import tilelang_torch as tlt
import tilelang_torch.language as T

SPELLINGS = {
    "plain": "As in examples/kernels/flash_attention.py",
    "finite_mask": "The mask is -1e30, not -inf",
    "mask_added": "The mask is added after the gemm",
    "mask_chosen": "A select after the gemm applies the mask",
    "mask_branch": "An `if` with an `else` writes the mask",
    "mask_cleared": "The scores are cleared, and an `if` then writes the mask",
    "mask_arithmetic": "The mask is a comparison times -1e30",
    "mask_fragment": "The mask has a fragment of its own",
    "late_sum": "The row sum is taken after the second gemm",
    "sum_from_one": "The row sum starts at 1",
    "sum_in_place": "The reduction adds to the row sum itself",
    "split_head": "A third gemm takes half of the head",
    "split_values": "A third gemm takes half of the values",
    "early_values": "V is copied beside K",
    "fresh_maximum": "The step's maximum has a fragment of its own",
    "refilled_maximum": "The maximum is refilled and joined with the old one, as in TileLang's",
    "scaled_maximum": "The running maximum includes the scale",
    "early_rescale": "The output is rescaled before the exponentials",
    "inline_rescale": "The rescale computes its own factor",
    "separate_product": "The second gemm has a fragment of its own, which is then added",
    "fused_cast": "One loop computes the weights and rounds them",
    "reciprocal": "The output is multiplied by the sum's reciprocal",
}


@tlt.jit(out_idx=[3])
def attention(
    batch: int,
    heads: int,
    length: int,
    size: int,
    is_causal: bool,
    spelling: str,
    dtype: str = "bfloat16",
    block_m: int = 128,
    block_n: int = 128,
    threads: int = 256,
) -> T.PrimFunc:
    """`spelling` is one of SPELLINGS, or several with `+` between them."""
    way = {name: name in spelling.split("+") for name in SPELLINGS}
    shape, scale = (batch, heads, length, size), size**-0.5 * 1.44269504
    k_size = size // 2 if way["split_head"] else size
    v_size = size // 2 if way["split_values"] else size
    k_parts, v_parts = tuple(range(size // k_size)), tuple(range(size // v_size))
    hidden = -1e30 if way["finite_mask"] else -T.infinity(T.float32)
    after = ("mask_added", "mask_chosen", "mask_arithmetic", "mask_fragment")
    masks_after = any(way[name] for name in after)
    unit = 1.0 if way["scaled_maximum"] else scale  # Of the running maximum.
    by_rows = T.GemmWarpPolicy.FullRow

    @T.macro
    def write_mask(scores: Any, is_seen: Any) -> None:
        if way["mask_cleared"]:
            T.clear(scores)
        for i, j in T.Parallel(block_m, block_n):
            if way["mask_cleared"]:
                if not is_seen(i, j):
                    scores[i, j] = hidden
            elif not way["mask_branch"]:
                scores[i, j] = T.if_then_else(is_seen(i, j), 0, hidden)
            elif is_seen(i, j):
                scores[i, j] = 0
            else:
                scores[i, j] = hidden

    @T.macro
    def apply_mask(scores: Any, is_seen: Any) -> None:
        if way["mask_fragment"]:
            mask = T.alloc_fragment((block_m, block_n), T.float32)
            write_mask(mask, is_seen)
        for i, j in T.Parallel(block_m, block_n):
            if way["mask_fragment"]:
                scores[i, j] += mask[i, j]
            elif way["mask_added"]:
                scores[i, j] += T.if_then_else(is_seen(i, j), 0, hidden)
            elif way["mask_chosen"]:
                scores[i, j] = T.if_then_else(is_seen(i, j), scores[i, j], hidden)
            else:
                scores[i, j] += (1 - T.float32(is_seen(i, j))) * -1e30

    @T.macro
    def update_maximum(scores: Any, top: Any, old_top: Any) -> None:
        T.copy(top, old_top)
        if way["fresh_maximum"] or way["scaled_maximum"]:
            step_top = T.alloc_fragment(block_m, T.float32)
            T.reduce_max(scores, step_top, dim=1)
            for i in T.Parallel(block_m):
                top[i] = T.max(old_top[i], step_top[i] * (scale / unit))
        elif way["refilled_maximum"]:
            T.fill(top, -T.infinity(T.float32))
            T.reduce_max(scores, top, dim=1, clear=False)
            for i in T.Parallel(block_m):
                top[i] = T.max(top[i], old_top[i])
        else:
            T.reduce_max(scores, top, dim=1, clear=False)

    @T.macro
    def add_weights(scores: Any, row_sum: Any, decay: Any) -> None:
        if way["sum_in_place"]:
            for i in T.Parallel(block_m):
                row_sum[i] *= decay[i]
            T.reduce_sum(scores, row_sum, dim=1, clear=False)
        else:
            step_sum = T.alloc_fragment(block_m, T.float32)
            T.reduce_sum(scores, step_sum, dim=1)
            for i in T.Parallel(block_m):
                row_sum[i] = row_sum[i] * decay[i] + step_sum[i]

    @T.macro
    def rescale(totals: Any, factor: Any) -> None:
        for total in totals:
            for i, j in T.Parallel(block_m, v_size):
                total[i, j] *= factor(i)

    @T.macro
    def load(tensor: Any, at: Any, tiles: Any) -> None:
        for part, tile in enumerate(tiles):
            T.copy(tensor[(*at, part * tile.shape[1])], tile)

    @T.prim_func
    def forward(
        q: T.Tensor(shape, dtype),
        k: T.Tensor(shape, dtype),
        v: T.Tensor(shape, dtype),
        out: T.Tensor(shape, dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(length, block_m), heads, batch, threads=threads) as (tile, h, b):
            q_tiles = [T.alloc_shared((block_m, k_size), dtype) for _ in k_parts]
            k_tiles = [T.alloc_shared((block_n, k_size), dtype) for _ in k_parts]
            v_tiles = [T.alloc_shared((block_n, v_size), dtype) for _ in v_parts]
            totals = [T.alloc_fragment((block_m, v_size), T.float32) for _ in v_parts]
            scores = T.alloc_fragment((block_m, block_n), T.float32)
            weights = T.alloc_fragment((block_m, block_n), dtype)
            top, old_top, decay, row_sum = [T.alloc_fragment(block_m, T.float32) for _ in range(4)]
            row = tile * block_m

            def decay_of(i: Any) -> Any:
                return T.exp2(old_top[i] * unit - top[i] * unit)

            load(q, (b, h, row), q_tiles)
            for total in totals:
                T.clear(total)
            T.fill(row_sum, 1.0 if way["sum_from_one"] else 0.0)
            T.fill(top, -T.infinity(T.float32))
            keys = T.min(row + block_m, length) if is_causal else length
            for step in T.Pipelined(T.ceildiv(keys, block_n), num_stages=2):
                key = step * block_n

                def is_seen(i: Any, j: Any, key: Any = key) -> Any:
                    return key + j <= row + i if is_causal else key + j < length

                load(k, (b, h, key), k_tiles)
                if way["early_values"]:
                    load(v, (b, h, key), v_tiles)
                if not masks_after:
                    write_mask(scores, is_seen)
                for part in k_parts:
                    clears = masks_after and part == 0
                    T.gemm(q_tiles[part], k_tiles[part], scores, False, True, by_rows, clears)
                if masks_after:
                    apply_mask(scores, is_seen)

                update_maximum(scores, top, old_top)
                for i in T.Parallel(block_m):
                    decay[i] = decay_of(i)
                if way["early_rescale"] and not way["separate_product"]:
                    rescale(totals, lambda i: decay[i])
                for i, j in T.Parallel(block_m, block_n):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * unit)
                    if way["fused_cast"]:
                        weights[i, j] = scores[i, j]
                if not way["late_sum"]:
                    add_weights(scores, row_sum, decay)
                if not way["fused_cast"]:
                    T.copy(scores, weights)
                if not (way["early_rescale"] or way["separate_product"]):
                    rescale(totals, decay_of if way["inline_rescale"] else lambda i: decay[i])

                if not way["early_values"]:
                    load(v, (b, h, key), v_tiles)
                for v_tile, total in zip(v_tiles, totals, strict=True):
                    if way["separate_product"]:
                        product = T.alloc_fragment((block_m, v_size), T.float32)
                        T.gemm(weights, v_tile, product, policy=by_rows, clear_accum=True)
                        for i, j in T.Parallel(block_m, v_size):
                            total[i, j] = total[i, j] * decay[i] + product[i, j]
                    else:
                        T.gemm(weights, v_tile, total, policy=by_rows)
                if way["late_sum"]:
                    add_weights(scores, row_sum, decay)

            for part, total in enumerate(totals):
                for i, j in T.Parallel(block_m, v_size):
                    if way["reciprocal"]:
                        total[i, j] *= 1 / row_sum[i]
                    else:
                        total[i, j] /= row_sum[i]
                T.copy(total, out[b, h, row, part * v_size])

    return forward
