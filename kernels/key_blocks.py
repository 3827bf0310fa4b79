"""The backward's blocks that own a tile of keys, and walk the queries of the heads that share it.

Several blocks may divide one tile's walk: first by runs of heads, and then by taking a head's steps
in turn. Under `adds_parts` they add their sums to one float32 tensor, in no fixed order. Otherwise
each has a part of its own.

Under `orders_dq`, blocks add to a tile of dQ in the order of their keys. So that none waits long,
all walk alike: from the last queries back, and through all of their heads at each tile.
"""

from dataclasses import dataclass, replace
from typing import Any

from routes import in_order, visit
from score_gradients import ROWS
from scores import (
    Rules,
    Tile,
    block_k,
    block_n,
    block_v,
    head_size,
    place_of,
    query_steps,
    value_size,
)
from sequences import Sequence, batch, find_tile, grid_of, heads, kv_heads, kv_length, store
from splits import is_split, merge, merged_tiles, splits

import tilelang_torch.language as T

# Where it is known that no heads share their keys, the loop over a group goes.
is_ungrouped = T.const("is_ungrouped", "bool")
adds_parts, orders_dq = T.const("adds_parts, orders_dq", "bool")

kv_planes = batch * kv_heads
KeyParts = T.StridedTensor((kv_planes, splits, kv_length, head_size), dtype=T.float32)
ValueParts = T.StridedTensor((kv_planes, splits, kv_length, value_size), dtype=T.float32)


@dataclass
class KeyBlock:
    sequence: Sequence
    item: Any
    kv_head: Any
    number: Any
    split: Any
    runs: Any  # Of heads, among which the walk is divided,
    turns: Any  # and the blocks that take a run's steps in turn.

    @property
    def first_key(self) -> Any:
        return self.number * block_n

    @property
    def heads(self) -> tuple[Any, Any]:
        group, run = T.if_then_else(is_ungrouped, 1, heads // kv_heads), self.split % self.runs
        first, end = (self.kv_head * group + (run + i) * group // self.runs for i in (0, 1))
        return first, end

    @property
    def heads_in_lap(self) -> Any:
        first, end = self.heads
        return T.if_then_else(orders_dq, T.max(end - first, 1), 1)

    @property
    def laps(self) -> tuple[Any, Any]:
        """Each is named by its first head."""
        first, end = self.heads
        return first, T.if_then_else(orders_dq, first + 1, end)

    @property
    def turn(self) -> Any:
        return self.split // self.runs

    def stop_at(self, step: Any) -> Any:
        """The place on the tile's whole route."""
        return step * self.turns + self.turn


def sharers(head_splits: Any, step_splits: Any) -> tuple[Any, Any]:
    """A `KeyBlock`'s runs and turns."""
    runs, turns = (T.max(each, 1) for each in (head_splits, step_splits))
    return T.if_then_else(is_split, runs, 1), T.if_then_else(is_split, turns, 1)


def key_grid(shares: Any, plan: Any) -> tuple[Any, Any, Any]:
    x, y, items = grid_of(kv_length, block_n, kv_heads, plan, orders_dq)
    return x, y, items * shares[0] * shares[1]


@T.macro
def find_key_block(indices: Any, shares: Any, plan: Any, order: Any, diagonal: Any) -> Any:
    (x, y, item_split), (runs, turns) = indices, shares
    item, split = item_split // (runs * turns), item_split % (runs * turns)
    sequence, kv_head, number = find_tile((x, y, item), kv_heads, plan, diagonal, orders_dq)
    number = in_order(order, item, kv_head * (heads // kv_heads), number)
    return KeyBlock(sequence, item, kv_head, number, split, runs, turns)


@T.macro
def steps_of(block: KeyBlock, head: Any, rows: Any, route: Any, order: Any, rules: Rules) -> Any:
    stops = query_steps(route, block.sequence, head, block.number, (block_n, rows), rules)
    stops = 0 if T.is_given(order) else stops[0], stops[1]
    first, end = ((stop + T.max(block.turns - 1 - block.turn, 0)) // block.turns for stop in stops)
    return first, end


def visit_in_lap(block: KeyBlock, lap: Any, count: Any, steps: Any) -> Any:
    """The head and the step that come at a lap's `count`, which starts from `heads_in_lap` times
    the first of its `steps`."""
    (first, end), heads_in_lap = steps, block.heads_in_lap
    backwards = T.max(first + end - 1 - count // heads_in_lap, 0)
    return lap + count % heads_in_lap, T.if_then_else(orders_dq, backwards, count)


def ticket_of(block: KeyBlock, tile: Tile, rules: Rules) -> Any:
    """The number of blocks that add to these queries' dQ before this one."""
    first_key = tile.first_query + rules.first_key(place_of(0, block.sequence))
    return block.number - T.if_then_else(rules.has_window, T.max(first_key, 0) // block_n, 0)


@T.macro
def tile_at(block: KeyBlock, head: Any, step: Any, rows: Any, route: Any) -> Any:
    """A step's tile of scores, and whether the mask changes any of them."""
    number, is_masked = visit(route, block.item, head, block.number, block.stop_at(step))
    corner = number * rows, block.first_key
    return Tile(block.sequence, head, *corner, (block_n, rows), transposed=True), is_masked


@T.macro
def store_sum(total: Any, result: Any, parts: Any, block: KeyBlock) -> None:
    keys, plane = block.sequence.keys, block.item * kv_heads + block.kv_head
    if not is_split:
        store(total, result, keys, block.kv_head, block.first_key, 0)
    elif adds_parts:
        T.atomic_add(parts[plane, 0, block.first_key, 0], total)
    else:
        store(total, parts, replace(keys, item=plane), block.split, block.first_key, 0)


@T.macro
def clear_parts(*both: Any) -> None:
    with T.Kernel(T.ceildiv(kv_length, ROWS), kv_planes, threads=128, name="clear") as (x, plane):
        for parts, columns in zip(both, (block_k, block_v), strict=True):
            zeros = T.alloc_fragment((ROWS, columns), T.float32)
            T.clear(zeros)
            T.copy(zeros, parts[plane, 0, x * ROWS, 0])


@T.macro
def join_parts(dk_parts: Any, dk: Any, dv_parts: Any, dv: Any) -> None:
    if adds_parts:
        grid = T.ceildiv(kv_length, ROWS), kv_heads, batch
        with T.Kernel(*grid, threads=128, name="round_parts") as (x, head, item):
            dk_total = T.alloc_fragment((ROWS, block_k), T.float32)
            dv_total = T.alloc_fragment((ROWS, block_v), T.float32)
            T.copy(dk_parts[item * kv_heads + head, 0, x * ROWS, 0], dk_total)
            T.copy(dv_parts[item * kv_heads + head, 0, x * ROWS, 0], dv_total)
            T.copy(dk_total, dk[item, head, x * ROWS, 0])
            T.copy(dv_total, dv[item, head, x * ROWS, 0])
    else:
        across, down = merged_tiles(kv_length, T.max(head_size, value_size))
        with T.Kernel(across, down, kv_planes, threads=256, name="merge") as (x, y, plane):
            merge(dk_parts, dk, plane, x, y)
            merge(dv_parts, dv, plane, x, y)
