"""The escape hatch from tiles to single threads."""

import math
from collections.abc import Iterator
from typing import Any

from .buffers import Element, allocate
from .builder import current
from .errors import TraceError, not_built
from .expressions import Expr, Integer, as_expr, as_integer, call, is_literal
from .text import Name

_NAMED_BARRIERS = 16


def thread_index(user: str) -> Expr:
    """This thread's number in its block."""
    kernel = current().kernel(user)
    if kernel.thread is None:
        kernel.thread = Name()
        kernel.names.append(kernel.thread)
    return Expr((kernel.thread,), dtype="int32")


def get_thread_binding(dim: int = 0) -> Any:
    """This thread's index along one dimension of the kernel's `threads`."""
    kernel = current().kernel("T.get_thread_binding")
    _check_dimension("T.get_thread_binding", dim)
    if dim >= len(kernel.threads):
        return 0
    index = thread_index("T.get_thread_binding")
    if dim > 0:
        index //= math.prod(kernel.threads[:dim])
    return index if dim == len(kernel.threads) - 1 else index % kernel.threads[dim]


def get_thread_bindings() -> list[Integer]:
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> Integer:
    threads = current().kernel("T.get_thread_extent").threads
    _check_dimension("T.get_thread_extent", dim)
    return threads[dim] if dim < len(threads) else 1


class ThreadBinding(Expr):
    """A thread's index, which a program may also loop over, or enter with `with`."""

    def __enter__(self) -> Expr:
        return Expr(self.text, self.precedence, "int32")

    def __exit__(self, *error: object) -> None:
        """The index holds for the whole kernel."""

    def __iter__(self) -> Iterator[Expr]:
        yield self.__enter__()


def thread_binding(
    start: Integer, stop: "Integer | None" = None, thread: str = "", *, annotations: object = None
) -> Any:
    """TVM's spelling of `get_thread_binding`, for a range that is all of that dimension."""
    if isinstance(stop, str):
        stop, thread = None, stop
    first, extent = (0, start) if stop is None else (start, stop)
    dim = {"threadIdx.x": 0, "threadIdx.y": 1, "threadIdx.z": 2}.get(thread)
    if dim is None or not is_literal(first, 0) or repr(extent) != repr(get_thread_extent(dim)):
        raise not_built(
            f"T.thread_binding of {thread!r} from {first} to {extent}",
            "Give T.Kernel those `threads`, and use T.get_thread_binding.",
        )
    index = as_expr(get_thread_binding(dim))
    return ThreadBinding(index.text, index.precedence, "int32")


def get_block_extent(dim: int = 0) -> Integer:
    grid = current().kernel("T.get_block_extent").grid
    _check_dimension("T.get_block_extent", dim)
    return grid[dim].extent if dim < len(grid) else 1


def get_block_bindings() -> list[Integer]:
    return [get_block_binding(dim) for dim in range(3)]


def get_block_binding(dim: int = 0) -> Any:
    """This block's index along one dimension of the grid."""
    grid = current().kernel("T.get_block_binding").grid
    _check_dimension("T.get_block_binding", dim)
    return grid[dim].value if dim < len(grid) else 0


def _check_dimension(user: str, dim: object) -> None:
    if dim not in range(3):
        raise TraceError(f"{user} got dim={dim}. Use 0, 1 or 2.")


def named_barrier(user: str, barrier_id: object, count: object) -> Element:
    """The number of threads that have arrived at it so far."""
    kernel = current().kernel(user)
    if not isinstance(count, int) or not 0 < count <= kernel.thread_count:
        raise TraceError(f"{user} got {count} threads. Give a number up to {kernel.thread_count}.")
    if count not in kernel.named_barriers:
        arrivals = allocate(user, "local", _NAMED_BARRIERS, "int32", "arrivals")
        kernel.named_barriers[count] = arrivals
    number = as_integer(0 if barrier_id is None else barrier_id, "`barrier_id`")
    element: Element = kernel.named_barriers[count][number]
    return element


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Waits for the block's threads, or for `arrive_count` of them to reach that barrier.

    The compiler derives the barriers that tiles need.
    """
    kernel = current().kernel("T.sync_threads")
    if arrive_count is None or (
        repr(arrive_count) == repr(kernel.thread_count) and not kernel.thread
    ):
        current().emit("T.sync_threads", ("barrier",))
    else:
        arrivals = named_barrier("T.sync_threads", barrier_id, arrive_count)
        current().emit("T.sync_threads", ("call ", *call("$meet", arrivals, arrive_count).text))
