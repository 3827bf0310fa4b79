"""Multi-head latent attention over a cache (latent_cache.py), whose rows are each loaded once.

A run of queries shares its keys: all heads of a sequence's tokens, or of one token, as with
`indices`. Lanes of blocks take equal shares of the keys (lanes.py). A lane's blocks walk them
`abreast`, each with its own rows of the run, so that all but one find them in the L2 cache.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from cache_checks import LANES, check_pages, checkers_for
from lanes import (
    CHUNK,
    Firsts,
    Line,
    cuts_tiles,
    entries,
    entries_of,
    lane_of_cut,
    lanes,
    place_on_line,
    stretch_of,
)
from latent_cache import (
    MOST_SCALES,
    SCALED_COLUMNS,
    Latents,
    Rotaries,
    Scales,
    cache_dtype,
    is_slot,
    place_of,
    rotary_size,
)
from merge_lanes import Merger, merge_lanes, parts_types, store_part
from running_softmax import exponentiate, gain_of, start_rows
from scores import (
    Rules,
    block_k,
    block_m,
    block_n,
    block_v,
    causal,
    dtype,
    late_scale,
    stages,
    threads,
    value_size,
)
from sequences import (
    Pages,
    Sequence,
    Span,
    batch,
    cache_items,
    load_keys,
    most_pages,
    one_each,
    page_size,
    q_length,
)

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

WIDENED_ROWS = 16  # Of an 8-bit tile in shared memory, those that pass through registers at once.
MOST_PIECES = 4
# Few tiles have many parts each. Where the tiles are many, most have two.
DEEP, WIDE = Merger(256, rows=4, depth=8), Merger(256, rows=8, depth=2, turns=4)

query_heads, abreast = T.const("query_heads, abreast")
is_sparse, checks_indices = T.const("has_indices, checks_indices", "bool")
# Whether each part of the queries stays in registers, and not in shared memory.
holds_latent, holds_rotary = T.const("holds_latent, holds_rotary", "bool")
lands_narrow = T.const("lands_narrow", "bool")  # Whether 8-bit rows pass through shared memory.
# A tile of latents comes in so many pieces of its columns. Where only one tile fits, the first
# piece is then loaded again while the others are still multiplied.
pieces = T.const("pieces")
runs, run_rows, chosen = T.dynamic("runs, run_rows, chosen")

piece_size = block_v // pieces
tiles_in_run = T.ceildiv(run_rows, abreast * block_m)
checkers = checkers_for(T.if_then_else(checks_indices, q_length * chosen, most_pages))
PartTotals, PartRows = parts_types(abreast, block_v)
RowValues = T.StridedTensor((batch, q_length, query_heads), dtype=T.float32)


@dataclass
class Rows:
    """Those of a block, from `first` on in their run."""

    entry: Any
    run: Any
    first: Any
    keys: Any  # Of the run.

    @property
    def count(self) -> Any:
        return run_rows - self.first

    def token(self, i: Any) -> Any:
        return (self.run * run_rows + self.first + i) // query_heads

    def corner(self, column: Any = 0) -> tuple[Any, Any, Any, Any]:
        """In the queries and the result."""
        return self.entry, self.run, self.first, column

    def indices(self, i: Any) -> tuple[Any, Any, Any]:
        """Into RowValues. A row past the last lies outside them."""
        token = T.if_then_else(i < self.count, self.token(i), -1)
        return self.entry, token, (self.first + i) % query_heads

    def keys_of(self, i: Any) -> Any:
        seen = T.clamp(self.keys - q_length + self.token(i) + 1, 0, self.keys)
        return T.if_then_else(causal, seen, self.keys)


@T.macro
def for_pieces(tiles: Any, work: Any) -> None:
    """Calls it with each tile that is in use, and that piece's first column."""
    for number, tile in enumerate(tiles):
        if number < pieces:
            work(tile, number * piece_size)


@T.macro
def rescale(total: Any, factor: Any) -> None:
    for i, j in T.Parallel(*total.shape):
        total[i, j] *= factor[i]


def add_product(weights: Any, product: Any, _: Any) -> None:
    values, total = product
    T.gemm(weights, values, total, policy=T.GemmWarpPolicy.FullCol)


@T.macro
def queries_of(q: Any, rows: Rows, columns: Any, is_held: Any) -> Any:
    """Loads them, and gives the function that multiplies them by a tile of keys."""
    held = T.alloc_fragment((block_m, columns), dtype)
    q_tile = T.alloc_shared((block_m, columns), dtype)
    if columns > 0 and is_held:
        T.copy(q[rows.corner()], held)
    elif columns > 0:
        T.copy(q[rows.corner()], q_tile)

    @T.macro
    def multiply(scores: Any, is_first: Any, keys: Any, column: Any = 0) -> None:
        clears = is_first and column == 0
        if is_held:
            T.gemm(held, keys, scores, transpose_B=True, clear_accum=clears)
        else:
            T.gemm(
                q_tile[:, column : column + keys.shape[1]],
                keys,
                scores,
                transpose_B=True,
                clear_accum=clears,
            )

    return multiply


@T.macro
def rows_at(entry: Any, tile: Any, block: Any, row: Any, keys: Any) -> Any:
    run, first = tile // tiles_in_run, (tile % tiles_in_run * abreast + block) * block_m + row
    return Rows(entry, run, first, keys)


@T.macro
def check_sequence(lengths: Any, pages: Any, entry: Any, part: Any) -> None:
    length, capacity = lengths[entry], most_pages * page_size
    abort_unless(
        0 <= length <= capacity,
        "cache_seqlens is negative or exceeds the cache's capacity. Pass the slots in use.",
        "cache_seqlens[{}] is {}, and the capacity is {}.",
        *(entry, length, capacity),
    )
    end = T.ceildiv(T.clamp(length, 0, capacity), page_size)
    check_pages(pages, entry, 0, end, cache_items, part, checkers)


@T.macro
def check_indices(indices: Any, entry: Any, part: Any) -> None:
    for step in T.serial(T.ceildiv(q_length * chosen, checkers * LANES)):
        for i in T.Parallel(LANES):
            place = (step * checkers + part) * LANES + i
            token, choice = place // T.max(chosen, 1), place % T.max(chosen, 1)
            slot = indices[entry, token, choice]
            abort_unless(
                token >= q_length or slot == -1 or is_slot(slot),
                "indices names a slot that does not exist. Give one of the cache, or -1 for none.",
                "indices[{}, {}, {}] is {}.",
                *(entry, token, choice, slot),
            )


@T.macro
def load_rows(part: Any, where: Any, tile: Any, column: Any = 0) -> None:
    rows, pages, indices, key = where
    if is_sparse:
        for i, j in T.Parallel(*tile.shape):
            slot = indices[rows.entry, rows.run, key + i] if key + i < chosen else -1
            tile[i, j] = part[(*place_of(slot), column + j)]
    else:
        keys = Span(0, 0, rows.keys, True)
        load_keys(part, Sequence(rows.entry, keys, keys, 0), pages, 0, key, tile, column)


@T.macro
def widen(numbers: Any, row_scales: Any, tile: Any, top: Any) -> None:
    exact, scaled = (T.alloc_fragment(numbers.shape, each) for each in (T.float16, T.float32))
    T.copy(numbers, exact)  # NVIDIA widens two at a time to float16.
    for i, j in T.Parallel(*numbers.shape):
        scaled[i, j] = exact[i, j] * row_scales[top + i, j // SCALED_COLUMNS]
    T.copy(scaled, tile[top, 0])


@T.macro
def load_scaled(tile: Any, latents: Any, scales: Any, where: Any) -> None:
    row_scales = T.alloc_shared((block_n, MOST_SCALES), T.float32)
    load_rows(scales, where, row_scales)
    if lands_narrow:
        narrow = T.alloc_shared(tile.shape, cache_dtype)
        piece = T.alloc_fragment((WIDENED_ROWS, block_v), cache_dtype)
        load_rows(latents, where, narrow)
        for number in T.serial(block_n // WIDENED_ROWS):
            T.copy(narrow[number * WIDENED_ROWS, 0], piece)
            widen(piece, row_scales, tile, number * WIDENED_ROWS)
    else:
        numbers = T.alloc_fragment(tile.shape, cache_dtype)
        load_rows(latents, where, numbers)
        widen(numbers, row_scales, tile, 0)


@T.macro
def hide_keys(scores: Any, rows: Rows, indices: Any, key: Any) -> None:
    if is_sparse:
        slots = T.alloc_fragment((block_n,), T.int32)
        T.copy(indices[rows.entry, rows.run, key], slots)
        for i, j in T.Parallel(block_m, block_n):
            scores[i, j] = scores[i, j] if is_slot(slots[j]) else -T.infinity(T.float32)
    for i, j in T.Parallel(block_m, block_n):
        if key + j >= rows.keys_of(i):
            scores[i, j] = -T.infinity(T.float32)


@T.macro
def finish(
    results: Any, rules: Rules, rows: Rows, sums: Any, column: Any = 0, via: Any = None
) -> None:
    """As in FlashMLA, a row that sees no key has a log-sum-exp of +inf.

    Pieces leave TMA no shared memory, so the result's rows become whole in the idle tile `via`.
    """
    (total, row_max, row_sum), (out, lse, maxima) = sums, results
    gain = T.alloc_fragment(row_max.shape, T.float32)
    for i in T.Parallel(*row_max.shape):
        gain[i] = gain_of(row_sum[i], 1.0)
    rescale(total, gain)
    if via is not None and pieces > 1 and piece_size == block_n:
        T.copy(total, via)
        T.copy(via, out[rows.corner(column)])
    else:
        T.copy(total, out[rows.corner(column)])
    if column == 0:
        for i in T.Parallel(*row_max.shape):
            top, never = row_max[i] * (rules.scale if late_scale else 1.0), T.infinity(T.float32)
            lse[rows.indices(i)] = never if row_sum[i] == 0 else top + T.log(row_sum[i])
            if T.is_given(maxima):
                maxima[rows.indices(i)] = -never if row_sum[i] == 0 else top


@T.prim_func
def mla(
    q_latent: T.StridedTensor((batch, runs, run_rows, value_size), dtype=dtype),
    q_rotary: T.StridedTensor((batch, runs, run_rows, rotary_size), dtype=dtype),
    latents: Latents,
    rotaries: Rotaries,
    scales: Scales,
    pages: Pages,
    lengths: one_each("lengths"),
    indices: T.Optional[T.StridedTensor((batch, runs, chosen), dtype=T.int32)],
    out: T.StridedTensor((batch, runs, run_rows, value_size), dtype=dtype),
    lse: RowValues,
    maxima: T.Optional[RowValues],
    line: Line,
    firsts: Firsts,
    part_totals: PartTotals,
    part_sums: PartRows,
    scale: T.float32,
    slack: T.float32,
) -> None:
    rules = Rules(None, None, scale, 0, 1, None, None, None, None, None)
    parts, results = (part_totals, part_sums), (out, lse, maxima)

    def keys_of(entry: Any) -> Any:
        return T.if_then_else(is_sparse, chosen, T.clamp(lengths[entry], 0, most_pages * page_size))

    def work_of(entry: Any) -> Any:
        return runs * tiles_in_run, T.float32(T.ceildiv(keys_of(entry), block_n))

    with T.Kernel(entries, 1 + checkers, threads=max(CHUNK, LANES), name="plan") as (entry, job):
        if job == 0:
            place_on_line(line, firsts, entry, work_of)
        elif not is_sparse:
            check_sequence(lengths, pages, entry, job - 1)
        elif checks_indices:
            check_indices(indices, entry, job - 1)

    # `block_v` and `block_k` are the latent and the rotary size, rounded up.
    with T.Kernel(abreast, lanes, threads=threads) as (block, lane):
        latent = [T.alloc_shared((block_n, piece_size), dtype) for _ in range(MOST_PIECES)]
        totals = [T.alloc_fragment((block_m, piece_size), T.float32) for _ in range(MOST_PIECES)]
        rotary = T.alloc_shared((block_n, block_k), dtype)
        weights = T.alloc_shared((block_m, block_n), dtype)
        scores = T.alloc_fragment((block_m, block_n), T.float32)
        row_max, limit, fused, row_sum, factor = (
            T.alloc_fragment((block_m,), T.float32) for _ in range(5)
        )
        running = [(total, row_max, row_sum) for total in totals]
        products = list(zip(latent, totals, strict=True))
        for entry in T.serial(*entries_of(firsts, lane)):
            keys, stretch = keys_of(entry), stretch_of(line, entry, lane)
            for turn in T.serial(*stretch.turns):
                rows = rows_at(entry, stretch.tile_at(turn), block, 0, keys)
                seen = rows.keys_of(block_m - 1) if rows.count > 0 else 0
                first, end = stretch.share_of(turn, 0, T.ceildiv(seen, block_n))
                score_latent = queries_of(q_latent, rows, block_v, holds_latent)
                score_rotary = queries_of(q_rotary, rows, block_k, holds_rotary)
                start_rows(row_sum, row_max, limit, fused)
                for_pieces(totals, lambda total, _: T.clear(total))
                for step in T.Pipelined(T.max(first, 0), end, num_stages=stages):
                    where = rows, pages, indices, step * block_n
                    if block_k > 0:
                        load_rows(rotaries, where, rotary)
                    if T.is_given(scales):
                        load_scaled(latent[0], latents, scales, where)
                    else:
                        for_pieces(latent, partial(load_rows, latents, where))
                    if block_k > 0:
                        score_rotary(scores, True, rotary)
                    for_pieces(latent, partial(score_latent, scores, block_k == 0))
                    if not late_scale:
                        for i, j in T.Parallel(block_m, block_n):
                            scores[i, j] *= scale
                    hide_keys(scores, rows, indices, step * block_n)

                    exponentiate(scores, row_max, limit, fused, factor, slack, rules)
                    for i in T.Parallel(block_m):
                        row_sum[i] *= factor[i]
                    T.reduce_sum(scores, row_sum, dim=1, clear=False)
                    T.copy(scores, weights)
                    for_pieces(totals, lambda total, _: rescale(total, factor))
                    for_pieces(products, partial(add_product, weights))

                if stretch.comes_in(turn) or stretch.goes_on(turn):
                    for_pieces(running, partial(store_part, parts, stretch.slot_of(turn), block))
                else:
                    for_pieces(running, partial(finish, results, rules, rows, via=weights))

    def rows_of(entry: Any, tile: Any, block: Any, row: Any) -> Any:
        return rows_at(entry, tile, block, row, 0)

    def store(merged: Any, rows: Rows, _: Any) -> None:
        finish(results, rules, rows, merged)

    if cuts_tiles:
        tiles = entries * runs * tiles_in_run
        are_few = T.clamp(lanes // 3 - tiles + 1, 0, 1)
        work = (line, firsts), parts, rows_of, store, rules
        merge_lanes(DEEP, tiles * are_few, *work, partial(lane_of_cut, line, runs * tiles_in_run))
        merge_lanes(WIDE, (lanes - 1) * (1 - are_few), *work)
