"""The tiles that each block of attention visits under a mask.

A block's route is a count, and then twice each visible tile's number, plus 1 if the mask changes
any of its scores. An order lists the blocks of a head from the shortest route to the longest.
"""

from typing import Any

from sequences import batch, heads

import tilelang_torch.language as T

HIDDEN, MASKED, UNTOUCHED = -1, 0, 1  # The kinds of a tile.
WORD, MOST_WORDS = 32, 4  # The bits of a word, and the words in a tile's row.


def bits_type(name: str, rows: Any) -> Any:
    """What a costly `mask_mod` keeps of the tiles that it changes, computed once for all heads."""
    shape = batch, T.dynamic(f"{name}_words"), rows
    return T.Optional[T.StridedTensor(shape, dtype=T.int32)]


def route_type(name: str) -> Any:
    shape = batch, heads, *T.dynamic(f"{name}_blocks, {name}_stops")
    return T.Optional[T.StridedTensor(shape, dtype=T.int32)]


def order_type(name: str) -> Any:
    return T.Optional[T.StridedTensor((batch, heads, T.dynamic(f"{name}_blocks")), dtype=T.int32)]


@T.macro
def in_order(order: Any, item: Any, head: Any, block: Any) -> Any:
    """The compiler takes later blocks for longer ones, and starts them first."""
    return T.max(order[item, head, block], 0) if T.is_given(order) else block


@T.macro
def visit(route: Any, item: Any, head: Any, block: Any, step: Any) -> Any:
    """The tile of a block's step, and whether the mask changes any of its scores."""
    stop = T.max(route[item, head, block, 1 + step], 0) if T.is_given(route) else 2 * step
    return stop // 2, stop % 2 == 1


@T.macro
def steps_over(first: Any, end: Any, route: Any, item: Any, head: Any, block: Any) -> Any:
    """A range of steps that visits every visible tile from `first` up to `end`."""
    stops = route[item, head, block, 0]
    left_out = route.shape[3] - 1 - stops
    first_step = T.max(first - left_out, 0) if T.is_given(route) else first
    return first_step, T.min(end, stops) if T.is_given(route) else end
