"""From FlexAttention's lists of blocks to the routes that attention's blocks follow.

A `BlockMask` lists, for each row of blocks, those that `mask_mod` decides and those that are full.
Its blocks need not be our tiles, so the lists first become a table of each block's kind.
"""

from typing import Any

from routes import HIDDEN, MASKED, MOST_WORDS, UNTOUCHED, WORD

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

CHUNK = 128  # The entries that a block takes in a step.

batch, heads, rows, columns, blocks, stops = T.dynamic("batch, heads, rows, columns, blocks, stops")

Kinds = T.StridedTensor((batch, heads, rows, columns), dtype=T.int32)
Counts = T.StridedTensor((batch, heads, rows), dtype=T.int32)


def indices_type(name: str) -> Any:
    return T.StridedTensor((batch, heads, rows, T.dynamic(f"{name}_width")), dtype=T.int32)


@T.macro
def mark(kinds: Any, row: Any, counts: Any, indices: Any, kind: int, prefix: str) -> None:
    count = counts[row]
    abort_unless(
        0 <= count <= indices.shape[3],
        f"The BlockMask's {prefix}kv_num_blocks is negative, or longer than {prefix}kv_indices.",
        "It is {} at [{}, {}, {}].",
        *(count, *row),
    )
    for chunk in T.serial(T.ceildiv(count, CHUNK)):
        for i in T.Parallel(CHUNK):
            if chunk * CHUNK + i < count:
                column = indices[(*row, chunk * CHUNK + i)]
                abort_unless(
                    0 <= column < columns,
                    f"The BlockMask's {prefix}kv_indices names a block that the keys do not have.",
                    "It has {} in [{}, {}, {}], and there are {} blocks.",
                    *(column, *row, columns),
                )
                kinds[(*row, column)] = kind


@T.prim_func
def find_kinds(
    kinds: Kinds,
    counts: Counts,
    indices: indices_type("partial"),
    full_counts: T.Optional[Counts],
    full_indices: T.Optional[indices_type("full")],
) -> None:
    with T.Kernel(rows, heads, batch, threads=CHUNK) as (row, head, item):
        for chunk in T.serial(T.ceildiv(columns, CHUNK)):
            for i in T.Parallel(CHUNK):
                kinds[item, head, row, chunk * CHUNK + i] = HIDDEN
        mark(kinds, (item, head, row), counts, indices, MASKED, "")
        if T.is_given(full_counts):
            mark(kinds, (item, head, row), full_counts, full_indices, UNTOUCHED, "full_")


@T.prim_func
def plan_blocks(
    kinds: Kinds,
    route: T.Tensor((batch, heads, blocks, stops), T.int32),
    order: T.Optional[T.Tensor((batch, heads, blocks), T.int32)],
    kind_rows: T.int32,
    kind_columns: T.int32,
    tile_rows: T.int32,
    tile_columns: T.int32,
) -> None:
    """A tile takes the kind of the blocks that it meets, if they agree. See routes.py."""

    def first_met(tile: Any, side: Any, kind_side: Any) -> Any:
        return tile * side // kind_side

    def last_met(tile: Any, side: Any, kind_side: Any, count: Any) -> Any:
        return T.min(((tile + 1) * side - 1) // kind_side, count - 1)

    with T.Kernel(blocks, heads, batch, threads=CHUNK, name="routes") as (block, head, item):
        lowest = T.alloc_fragment((CHUNK,), T.int32)
        highest = T.alloc_fragment((CHUNK,), T.int32)
        places = T.alloc_shared((CHUNK,), T.int32)
        count = T.alloc_var(T.int32)
        first_row = first_met(block, tile_rows, kind_rows)
        last_row = last_met(block, tile_rows, kind_rows, rows)
        for chunk in T.serial(T.ceildiv(stops - 1, CHUNK)):
            T.fill(lowest, UNTOUCHED)
            T.fill(highest, HIDDEN)
            for row in T.serial(first_row, last_row + 1):
                for across in T.serial((tile_columns - 1) // kind_columns + 2):
                    for i in T.Parallel(CHUNK):
                        tile = chunk * CHUNK + i
                        column = first_met(tile, tile_columns, kind_columns) + across
                        last = last_met(tile, tile_columns, kind_columns, columns)
                        if tile < stops - 1 and column <= last:
                            lowest[i] = T.min(lowest[i], kinds[item, head, row, column])
                            highest[i] = T.max(highest[i], kinds[item, head, row, column])
            for i in T.Parallel(CHUNK):
                places[i] = highest[i] != HIDDEN
            T.cumsum(places)
            for i in T.Parallel(CHUNK):
                if highest[i] != HIDDEN:
                    stop = 2 * (chunk * CHUNK + i) + (lowest[i] != UNTOUCHED)
                    route[item, head, block, count + places[i]] = stop
            count += places[CHUNK - 1]
        route[item, head, block, 0] = count

    if T.is_given(order):
        grid = T.ceildiv(blocks, CHUNK), heads, batch
        with T.Kernel(*grid, threads=CHUNK, name="order") as (chunk, head, item):
            rank = T.alloc_fragment((CHUNK,), T.int32)
            own = T.alloc_fragment((CHUNK,), T.int32)
            T.clear(rank)
            for i in T.Parallel(CHUNK):
                own[i] = route[item, head, chunk * CHUNK + i, 0]
            for other in T.serial(blocks):
                length = route[item, head, other, 0]
                for i in T.Parallel(CHUNK):
                    rank[i] += length < own[i] or (length == own[i] and other < chunk * CHUNK + i)
            for i in T.Parallel(CHUNK):
                if chunk * CHUNK + i < blocks:
                    order[item, head, rank[i]] = chunk * CHUNK + i


owned, is_transposed = T.const("owned"), T.const("is_transposed", "bool")
words, length = T.dynamic("words, length")


@T.prim_func
def find_bits(
    kinds: Kinds,
    bits: T.StridedTensor((batch, words, length), dtype=T.int32),
    kind_rows: T.int32,
    kind_columns: T.int32,
    captures: T.Function,
    keeps: T.Function,
) -> None:
    """Fills routes.py's bits wherever any head has a block that `keeps` decides."""
    grid = T.ceildiv(words, MOST_WORDS), T.ceildiv(length, owned), batch
    with T.Kernel(*grid, threads=256) as (run, block, item):
        is_needed = T.alloc_fragment((CHUNK,), T.int32)
        uses = T.alloc_fragment((1,), T.int32)
        shares = T.alloc_fragment((owned, WORD), T.int32)
        sums = T.alloc_fragment((owned,), T.int32)
        first_row = block * owned
        T.clear(is_needed)
        for chunk in T.serial(T.ceildiv(heads * MOST_WORDS, CHUNK)):
            for i in T.Parallel(CHUNK):
                head, word = (chunk * CHUNK + i) // MOST_WORDS, run * MOST_WORDS + i % MOST_WORDS
                kind = kinds[item, head, first_row // kind_rows, word * WORD // kind_columns]
                is_needed[i] += head < heads and kind == MASKED
        T.reduce_sum(is_needed, uses, dim=0)
        for word in T.serial(run * MOST_WORDS, (run + T.min(uses[0], 1)) * MOST_WORDS):
            for i, j in T.Parallel(owned, WORD):
                row, column = first_row + i, word * WORD + j
                query, key = column if is_transposed else row, row if is_transposed else column
                shares[i, j] = 1 << j if keeps(True, item, 0, query, key) else 0
            T.reduce_sum(shares, sums, dim=1)
            T.copy(sums, bits[item, word, first_row])
