"""Kernels and loops: the statements that declare indices."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from .blocks import Index, KernelBlock, ParallelLoop, SerialLoop
from .builder import current
from .errors import TraceError
from .expressions import (
    Expr,
    Integer,
    all_of,
    as_expr,
    as_integer,
    is_literal,
    is_run_time,
    simplified,
    text_of,
)
from .layouts import Fragment
from .scalars import ceildiv, min
from .text import Name, Text, identifier

_MOST_ITERATIONS = 2**31 - 1

_INDEPENDENT = (" independent",)  # No step of such a loop is meant to see what another stores.


def _indices(user: str, extents: Sequence[object]) -> list[Index]:
    return [Index(Name(), as_integer(extent, f"an extent of {user}")) for extent in extents]


def _one_or_all(values: Sequence[Integer]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


@contextmanager
def Kernel(
    *blocks: Integer,
    threads: "Integer | Sequence[Integer] | None" = None,
    prelude: str | None = None,
    is_cpu: bool = False,
    name: str | None = None,
) -> Iterator[Any]:
    """One launch, on a grid of `blocks`. Yields the block's indices.

    Reports and profilers call it by the program's name, followed by `name` or by a number.
    """
    builder = current()
    if builder.in_kernel:
        raise TraceError("this T.Kernel is inside another. Put one after the other.")
    if len(blocks) > 3:
        raise TraceError(f"T.Kernel got the grid {blocks}. Give one to three extents.")
    if not isinstance(threads, Sequence):
        threads = [128 if threads is None else threads]
    threads = [as_integer(count, "`threads`") for count in threads]

    suffix = name or len(builder.kernels)
    full_name = identifier(f"{builder.name}_{suffix}") if suffix else builder.name
    grid = _indices("T.Kernel", blocks or (1,))
    kernel = KernelBlock(full_name, grid, threads, functools.reduce(operator.mul, threads))
    builder.sources += [prelude] if prelude else []
    kernel.conditions += builder.launch_conditions
    kernel.location = builder.line(kernel.header()).location
    builder.kernels.append(kernel)
    with builder.scope(kernel):
        yield _one_or_all([index.value for index in grid])
        while kernel.afterwards:
            kernel.afterwards.pop(0)()
    for later in kernel.later:
        later.thread = kernel.thread
    builder.kernels += kernel.later


def use_swizzle(panel_size: Integer, order: str = "row", enable: bool = True) -> None:
    """Orders the kernel's blocks in bands of `panel_size` rows or columns, for the L2 cache."""
    direction = {"row": "rows", "column": "columns", "col": "columns"}.get(order)
    if direction is None:
        raise TraceError(f'T.use_swizzle got order={order!r}. Use "row" or "column".')
    builder = current()
    kernel = builder.kernel("T.use_swizzle")
    if builder.blocks[-1] is not kernel:
        raise TraceError("T.use_swizzle is under a symbolic `if` or a loop. Move it out.")
    if enable:
        kernel.band = (" band ", *text_of(as_integer(panel_size, "`panel_size`")), f" {direction}")


def Parallel(
    *extents: Integer,
    coalesced_width: object = None,
    loop_layout: Fragment | None = None,
    prefer_async: object = None,
    annotations: object = None,
) -> Iterator[Any]:
    """A nest of independent iterations, spread over the block's threads."""
    if not extents:
        raise TraceError("T.Parallel got no extents. Give one for each index.")
    with parallel_nest(extents, loop_layout) as indices:
        yield _one_or_all(indices)


@contextmanager
def parallel_nest(
    extents: Sequence[Integer], layout: Fragment | None = None
) -> Iterator[list[Expr]]:
    """The IR's parallel loop has a fixed shape, so a run-time extent is covered in pieces."""
    builder = current()
    indices = [Index(name, simplified(extent)) for name, extent in _indices("T.Parallel", extents)]
    values = [index.value for index in indices]
    is_inner = bool(builder.parallel_loops)
    inside = []
    with ExitStack() as stack:
        for place, (name, extent) in enumerate(indices):
            if is_inner or not is_run_time(extent):
                continue
            extent = _bound("T.Parallel", extent)
            piece = builder.kernel("T.Parallel").thread_count if place == len(indices) - 1 else 4
            step = stack.enter_context(
                serial_loop("T.Parallel", 0, ceildiv(extent, piece), "piece", _INDEPENDENT)
            )
            indices[place] = Index(name, piece)
            values[place] += step * piece
            inside.append(values[place] < extent)
        text = layout.annotation([extent for _, extent in indices], "T.Parallel") if layout else ()
        loop = ParallelLoop(indices, text, is_inner)
        with builder.nested("T.Parallel", loop), builder.branch(all_of(inside)):
            yield values
        loop.is_serial |= loop.is_private(builder.kernel("T.Parallel"))
        while loop.afterwards:
            loop.afterwards.pop(0)()


@contextmanager
def serial_loop(
    user: str, start: Integer, end: Integer, hint: str | None = None, kind: Text = ()
) -> Iterator[Expr]:
    counter = Name(hint)
    with current().nested(user, SerialLoop(counter, start, end, kind)):
        yield Expr((counter,), dtype="int32")


@contextmanager
def serial_nest(user: str, extents: Iterable[Integer]) -> Iterator[list[Expr]]:
    with ExitStack() as loops:
        yield [loops.enter_context(serial_loop(user, 0, extent)) for extent in extents]


def _bound(user: str, value: object) -> Integer:
    """A bound is read once, before the loop."""
    bound = as_integer(value, f"a bound of {user}")
    return (
        current().let(bound, "bound") if isinstance(bound, Expr) and bound.reads_memory else bound
    )


def _loop(user: str, start: object, stop: object, step: object, suffix: Text) -> Iterator[Expr]:
    """Runs the Python body once, against a symbolic index."""
    first, end = (_bound(user, x) for x in ((0, start) if stop is None else (start, stop)))
    stride = 1 if step is None else _bound(user, step)
    if is_literal(stride, 0):
        raise TraceError(f"{user} got step=0. Use a positive or a negative step.")
    if is_literal(stride, 1):
        with serial_loop(user, first, end, kind=suffix) as index:
            yield index
        return
    if isinstance(stride, int) and stride > 0:
        count = ceildiv(end if is_literal(first, 0) else end - first, stride)
    else:
        count = -((first - end) // stride)
    with serial_loop(user, 0, count, "iteration", suffix) as index:
        yield index * stride if is_literal(first, 0) else first + index * stride


def serial(
    start: Integer,
    stop: "Integer | None" = None,
    step: "Integer | None" = None,
    *,
    annotations: object = None,
) -> Iterator[Expr]:
    """A run-time loop, with the arguments of `range`."""
    return _loop("a serial loop", start, stop, step, ())


def unroll(
    start: Integer,
    stop: "Integer | None" = None,
    step: "Integer | None" = None,
    *,
    explicit: bool = False,
    unroll_factor: object = None,
    annotations: object = None,
) -> Iterator[Expr]:
    """A serial loop that is unrolled."""
    return _loop("T.unroll", start, stop, step, (" unrolled",))


def Pipelined(
    start: Integer,
    stop: "Integer | None" = None,
    num_stages: Integer = 0,
    order: object = None,
    stage: object = None,
    sync: object = None,
    group: object = None,
    annotations: object = None,
) -> Iterator[Expr]:
    """A serial loop whose copies may run ahead, into `num_stages` buffers each."""
    stages = as_integer(num_stages, "`num_stages`")
    suffix = () if is_literal(stages, 0) else (" pipelined ", *text_of(stages))
    return _loop("T.Pipelined", start, stop, None, suffix)


def vectorized(
    start: Integer, stop: "Integer | None" = None, *, annotations: object = None
) -> Iterator[Expr]:
    """A short loop of independent iterations in one thread. It is unrolled."""
    return _loop("T.vectorized", start, stop, None, (" unrolled",))


def grid(*extents: Integer) -> Iterator[Any]:
    """A nest of serial loops."""
    with serial_nest("T.grid", (_bound("T.grid", extent) for extent in extents)) as indices:
        yield _one_or_all(indices)


def Persistent(
    domain: Sequence[Integer], wave_size: Integer, index: Integer, group_size: "Integer | None" = 8
) -> Iterator[Any]:
    """The tiles of `domain` that fall to block `index` of `wave_size`.

    Tiles are numbered in bands that are `group_size` wide in the last dimension, for the L2 cache.
    """
    *outer, columns = (_bound("T.Persistent", extent) for extent in domain)
    rows: Any = math.prod(outer)
    group = columns if group_size is None else group_size
    waves = ceildiv(rows * columns - index, wave_size)
    with serial_loop("T.Persistent", 0, waves, "wave", _INDEPENDENT) as wave:
        tile = current().let(wave * wave_size + index, "tile")
        first_column = current().let(tile // (rows * group) * group, "first_column")
        width = min(group, columns - first_column)
        within = tile % (rows * group)
        yield _one_or_all([*unflatten(within // width, outer), first_column + within % width])


def unflatten(flat: Integer, shape: Sequence[Integer]) -> list[Integer]:
    """The row-major indices of element number `flat`. The first is not reduced to its range."""
    indices: list[Integer] = []
    for size in reversed(shape[1:]):
        indices.insert(0, flat % size)
        flat = flat // size
    return [flat, *indices] if shape else []


@contextmanager
def While(condition: object) -> Iterator[None]:
    """Repeats the body of a `with` statement for as long as the condition holds."""
    loop = SerialLoop(Name("iteration"), 0, _MOST_ITERATIONS)
    if condition is not True:
        loop.conditions.append(as_expr(condition))
    with current().nested("`while`", loop):
        yield
