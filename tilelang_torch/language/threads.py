"""The escape hatch from tiles to single threads."""

import math
from typing import Any

from .builder import current
from .errors import TraceError, not_built
from .expressions import Expr, Integer
from .text import Name


def get_thread_binding(dim: int = 0) -> Any:
    """This thread's index along one dimension of the kernel's `threads`."""
    kernel = current().kernel("T.get_thread_binding")
    _check_dimension("T.get_thread_binding", dim)
    if dim >= len(kernel.threads):
        return 0
    if kernel.thread is None:
        kernel.thread = Name()
        kernel.names.append(kernel.thread)
    index = Expr((kernel.thread,), dtype="int32")
    if dim > 0:
        index //= math.prod(kernel.threads[:dim])
    return index if dim == len(kernel.threads) - 1 else index % kernel.threads[dim]


def get_thread_bindings() -> list[Integer]:
    return [get_thread_binding(dim) for dim in range(3)]


def get_block_binding(dim: int = 0) -> Any:
    """This block's index along one dimension of the grid."""
    grid = current().kernel("T.get_block_binding").grid
    _check_dimension("T.get_block_binding", dim)
    return grid[dim].value if dim < len(grid) else 0


def _check_dimension(user: str, dim: object) -> None:
    if dim not in range(3):
        raise TraceError(f"{user} got dim={dim}. Use 0, 1 or 2.")


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Waits for the block's threads. The compiler derives the barriers that tiles need."""
    count = current().kernel("T.sync_threads").thread_count
    if arrive_count is not None and repr(arrive_count) != repr(count):
        raise not_built(
            f"T.sync_threads for {arrive_count} of {count} threads", "Let all of them reach it."
        )
    current().emit("T.sync_threads", ("barrier",))
