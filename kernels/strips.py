"""A tile that is multiplied in strips of columns, where threads add up each step's product.

Such a product needs an accumulator of its own. Two strips share that, so the tile can be a third
larger.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilelang_torch.language as T

MOST_STRIPS = 2

strip_count = T.const("strip_count")


class Strip(NamedTuple):
    number: int
    exists: Any
    first: Any  # Of the tile's columns.
    total: Any

    def start(self, column: Any) -> Any:
        """From the tile's. The first takes no new variable, which would split AMD's epilogue."""
        return column + self.first if self.number else column


@T.macro
def cleared_strips(rows: Any, columns: Any) -> list[Strip]:
    width, strips = columns // strip_count, []
    for number in tuple(range(MOST_STRIPS)):
        total = T.alloc_fragment((rows, width), T.float32)
        strips.append(Strip(number, number == 0 or number < strip_count, number * width, total))
        if strips[-1].exists:
            T.clear(total)
    return strips


@T.macro
def multiply_strips(
    a_tile: Any,
    b_tile: Any,
    inside: slice,
    strips: list[Strip],
    add: Callable[[Strip, Any], None],
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Gives `add` each strip's product over that part of k. `meanwhile` overlaps the first."""
    product = T.alloc_fragment(strips[0].total.shape, T.float32)
    for strip in strips:
        if strip.exists:
            right = b_tile[inside, strip.first : strip.first + product.shape[1]]
            T.gemm(a_tile[:, inside], right, product, clear_accum=True)
            if strip.number == 0:
                meanwhile()
            add(strip, product)
