"""Kernels and loops: the statements that declare indices."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .builder import Block, KernelText, current
from .errors import TraceError, not_built
from .expressions import Expr, Integer, as_integer, binary, is_literal, text_of
from .scalars import ceildiv
from .text import Name, Text, commas, identifier


def _domain(user: str, extents: Sequence[object]) -> tuple[list[Name], Text]:
    """Fresh indices, and `i < m, j < n` over them."""
    names = [Name() for _ in extents]
    return names, commas(
        (name, " < ", *text_of(as_integer(extent, f"an extent of {user}")))
        for name, extent in zip(names, extents, strict=True)
    )


def _indices(names: Sequence[Name]) -> Any:
    indices = tuple(Expr((name,)) for name in names)
    return indices[0] if len(indices) == 1 else indices


@contextmanager
def Kernel(
    *blocks: Integer,
    threads: "Integer | Sequence[Integer] | None" = None,
    prelude: object = None,
    name: str | None = None,
) -> Iterator[Any]:
    """One launch, on a grid of `blocks`. Yields the block's indices.

    Reports and profilers call it by the program's name, followed by `name` or by a number.
    """
    builder = current()
    if prelude is not None:
        raise not_built("T.Kernel with `prelude`", "Write the helper as a @T.macro.")
    if builder.in_kernel:
        raise TraceError("this T.Kernel is inside another. Put one after the other.")
    if not 1 <= len(blocks) <= 3:
        raise TraceError(f"T.Kernel got the grid {blocks}. Give one to three extents.")
    if isinstance(threads, Sequence):
        threads = functools.reduce(operator.mul, threads)
    threads = as_integer(128 if threads is None else threads, "`threads`")

    names, grid = _domain("T.Kernel", blocks)
    suffix = name or len(builder.kernels)
    full_name = identifier(f"{builder.name}_{suffix}") if suffix else builder.name
    header = (f"kernel {full_name} grid [", *grid, "] threads ", *text_of(threads))
    if builder.launch_conditions:
        when = functools.reduce(lambda a, b: binary(a, "&&", b), builder.launch_conditions)
        header += (" when ", *when.text)
    block = Block("kernel", list(names))
    builder.kernels.append(KernelText(block, builder.line(1, header)))
    with builder.scope(block):
        yield _indices(names)


def use_swizzle(panel_size: Integer, order: str = "row", enable: bool = True) -> None:
    """Orders the kernel's blocks in bands of `panel_size` rows or columns, for the L2 cache."""
    direction = {"row": "rows", "column": "columns", "col": "columns"}.get(order)
    if direction is None:
        raise TraceError(f'T.use_swizzle got order={order!r}. Use "row" or "column".')
    builder = current()
    kernel = builder.kernel("T.use_swizzle")
    if builder.blocks[-1] is not kernel.block:
        raise TraceError("T.use_swizzle is under a symbolic `if` or a loop. Move it out.")
    if enable:
        kernel.band = (" band ", *text_of(as_integer(panel_size, "`panel_size`")), f" {direction}")


def Parallel(
    *extents: Integer,
    coalesced_width: object = None,
    loop_layout: object = None,
    prefer_async: object = None,
    annotations: object = None,
) -> Iterator[Any]:
    """A nest of independent iterations, spread over the block's threads."""
    if not extents:
        raise TraceError("T.Parallel got no extents. Give one for each index.")
    names, header = _domain("T.Parallel", extents)
    with current().nested("T.Parallel", Block("parallel", list(names)), header):
        yield _indices(names)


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
    counter = Name()
    index = Expr((counter,))
    if not is_literal(stride, 1):
        counter.hint = "iteration"
        index = index * stride if is_literal(first, 0) else first + index * stride
        if isinstance(stride, int) and stride > 0:
            first, end = 0, ceildiv(end if is_literal(first, 0) else end - first, stride)
        else:
            first, end = 0, -((first - end) // stride)
    header = (counter, " in ", *text_of(first), " .. ", *text_of(end), *suffix)
    with current().nested(user, Block("for", [counter]), header):
        yield index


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
