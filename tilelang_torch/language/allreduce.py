"""TVM's reduction across one dimension of a block's threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .buffers import Element, allocate
from .builder import current
from .errors import TraceError, not_built
from .expressions import Expr, Scalar, as_expr
from .loops import serial_loop
from .scalars import if_then_else
from .threads import get_thread_binding, sync_threads, thread_index
from .warps import reduce_lanes

_USER = "T.tvm_thread_allreduce"


class comm_reducer(NamedTuple):
    combine: Callable[[Any, Any], Any]
    identity: Sequence[Scalar]


_reducer: ContextVar[comm_reducer | None] = ContextVar("reducer", default=None)


@contextmanager
def attr(node: object, key: str, value: object) -> Iterator[None]:
    """Names the reducer of the reductions in its body. An "async_scope" changes nothing."""
    if key != "async_scope" and not (key == "reduce_scope" and isinstance(node, comm_reducer)):
        raise not_built(f"T.attr with {key!r}", "It steers TVM's passes. Leave it out.")
    token = _reducer.set(node if isinstance(node, comm_reducer) else _reducer.get())
    try:
        yield
    finally:
        _reducer.reset(token)


def tvm_thread_allreduce(
    count: object,
    value: Scalar,
    condition: object,
    result: Element,
    *axes: Expr,
    dtype: object = None,
) -> None:
    reducer, threads = _reducer.get(), current().kernel(_USER).threads
    if reducer is None or len(reducer.identity) != 1 or len(axes) != 1:
        raise not_built(
            f"{_USER} of several values or dimensions, or outside T.attr,", "Use T.reduce_sum."
        )
    spellings = [get_thread_binding(dim).without_lets().text for dim in range(len(threads))]
    wanted = as_expr(axes[0]).without_lets().text
    dims = [dim for dim, text in enumerate(spellings) if wanted in (text, ("(", *text, ")"))]
    if not dims or not all(isinstance(each, int) for each in threads):
        raise TraceError(f"{_USER} got `{axes[0]}`. Pass the result of T.get_thread_binding.")
    own = result.dtype(if_then_else(condition, value, reducer.identity[0]))
    extent: Any = threads[dims[0]]
    if dims[0] == 0 and extent in (1, 2, 4, 8, 16, 32):
        result.store(reduce_lanes(own, reducer.combine, extent))
        return
    thread, step = thread_index(_USER), 1
    for each in threads[: dims[0]]:
        step *= each  # type: ignore[assignment]
    parts = allocate(_USER, "shared", current().kernel(_USER).thread_count, result.dtype, "parts")
    parts[thread] = own
    sync_threads()  # None is derived in a loop whose bounds depend on the thread.
    first = thread - axes[0] * step
    result.store(parts[first])
    with serial_loop(_USER, 1, extent, "other") as other:
        result.store(reducer.combine(result, parts[first + other * step]))
    sync_threads()
