"""Statements on whole tiles.

Each has TileLang's signature. An argument that only steers TileLang's code generation is accepted
and has no effect; one that would change the result is honoured, or raises.
"""

import enum
from typing import TypeAlias

from .buffers import Buffer, Element, Region, Span
from .builder import current
from .errors import TraceError, not_built
from .expressions import Expr, Integer, Scalar, as_integer, is_literal, text_of
from .text import Text

Tile: TypeAlias = Buffer | Region


class GemmWarpPolicy(enum.IntEnum):
    """How a gemm's result is divided among the warps. `Square` leaves it to the compiler."""

    Square = 0
    FullRow = 1
    FullCol = 2


_SPLITS = {0: "", 1: " split rows", 2: " split columns"}


def _region(user: str, tile: object) -> Region:
    if isinstance(tile, Buffer):
        return Region(tile)
    if isinstance(tile, Region):
        return tile
    raise TraceError(f"{user} got `{tile!r}`. Pass a buffer or a slice of one.")


def _region_from(user: str, start: Element, like: Region) -> Region:
    """The region that begins at `start` and has the shape of `like` in its last dimensions."""
    rank = len(start.indices)
    extents = [span.extent for span in like.spans]
    if len(extents) > rank:
        extents = [extent for extent in like.shape if not is_literal(extent, 1)]
    if len(extents) > rank:
        raise TraceError(
            f"{user}: `{start}` has too few dimensions for `{like}`, of shape {like.shape}. "
            "Slice both to one shape."
        )
    extents = [None] * (rank - len(extents)) + extents
    return Region(start.buffer, list(map(Span, start.indices, extents)))


def _first_rows(region: Region, rows: Integer) -> Region:
    if region.buffer.scope != "tensor":
        return region
    spans = list(region.spans)
    first = next(index for index, span in enumerate(spans) if span.extent is not None)
    spans[first] = spans[first]._replace(end=spans[first].start + as_integer(rows, "`rows`"))
    return Region(region.buffer, spans)


def _copy(
    user: str, source: object, target: object, suffix: str = "", rows: "Integer | None" = None
) -> None:
    if isinstance(source, Element):
        target = _region(user, target)
        source = _region_from(user, source, target)
    elif isinstance(target, Element):
        target = _region_from(user, target, _region(user, source))
    sides = [_region(user, source), _region(user, target)]
    if rows is not None:
        if all(side.buffer.scope != "tensor" for side in sides):
            raise TraceError(f"{user} got `rows`, but neither side is a tensor. Leave it out.")
        sides = [_first_rows(side, rows) for side in sides]
    current().emit(user, ("copy ", *sides[0].text, " -> ", *sides[1].text, suffix))


def _flag(user: str, argument: str, value: object, word: str) -> str:
    if isinstance(value, Expr):
        raise not_built(f"{user} with the symbolic {argument}=`{value}`", "Branch with `if`.")
    return f" {word}" if value else ""


def copy(
    src: Tile | Element,
    dst: Tile | Element,
    *,
    rows: "Integer | None" = None,
    coalesced_width: object = None,
    disable_tma: bool = False,
    eviction_policy: object = None,
    prefer_instruction: object = None,
    annotations: object = None,
    loop_layout: object = None,
) -> None:
    """Copies and converts. A single element stands for a region of the other side's shape.

    A tensor counts as ending after the tile's first `rows`, a run-time number: the rest are loaded
    as zeros, or not stored.
    """
    if isinstance(src, Element) and isinstance(dst, Element) and rows is None:
        dst.store(src)
    else:
        _copy("T.copy", src, dst, rows=rows)


def atomic_add(
    dst: Tile | Element,
    value: "Tile | Scalar",
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: object = None,
) -> None:
    """Adds a scalar to an element of a global tensor, or a tile to a region of one."""
    if return_prev:
        raise not_built("T.atomic_add with return_prev=True", "Read the sum in a later kernel.")
    if memory_order not in (None, "relaxed"):
        raise not_built(f"T.atomic_add with memory_order={memory_order!r}", 'Use "relaxed".')
    if isinstance(dst, Element) and not isinstance(value, Buffer | Region):
        dst.store(value, "+=")
    else:
        _copy("T.atomic_add", value, dst, " atomic")


def fill(buffer: Tile, value: Scalar, annotations: object = None) -> None:
    current().emit("T.fill", ("fill ", *_region("T.fill", buffer).text, ", ", *text_of(value)))


def clear(buffer: Tile, annotations: object = None) -> None:
    current().emit("T.clear", ("fill ", *_region("T.clear", buffer).text, ", 0"))


def gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: bool = False,
    k_pack: int = 1,
    mbar: object = None,
    annotations: object = None,
) -> None:
    """C += A @ B, or C = A @ B with `clear_accum`."""
    if mbar is not None:
        raise not_built("T.gemm with `mbar`", "Leave it out: the compiler derives the waits.")
    if policy not in _SPLITS:
        raise TraceError(f"T.gemm got policy={policy!r}. Use a member of T.GemmWarpPolicy.")
    a, b, c = (_region("T.gemm", tile).text for tile in (A, B, C))
    flags: Text = (
        _flag("T.gemm", "transpose_A", transpose_A, "transpose_a"),
        _flag("T.gemm", "transpose_B", transpose_B, "transpose_b"),
        _flag("T.gemm", "clear_accum", clear_accum, "clear"),
        _SPLITS[policy],
    )
    current().emit("T.gemm", ("gemm ", *a, ", ", *b, " -> ", *c, *flags))


class _Reduction:
    """`out` drops dimension `dim` or keeps it as 1. Without `clear`, its old value takes part."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __call__(
        self,
        buffer: Tile,
        out: Tile,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: object = None,
    ) -> None:
        user = f"T.reduce_{self._kind}"
        if nan_propagate and self._kind != "sum":
            raise not_built(f"{user} with nan_propagate=True", "Find NaNs with T.reduce_sum.")
        source, result = _region(user, buffer), _region(user, out)
        rank = len(source.shape)
        if not isinstance(dim, int) or not -rank <= dim < rank:
            raise TraceError(f"{user} got dim={dim} for `{source}`. Use 0 to {rank - 1}.")
        accumulate = "" if _flag(user, "clear", clear, "clear") else " accumulate"
        operands = (*source.text, " -> ", *result.text, f" along {dim % rank}{accumulate}")
        current().emit(user, (f"reduce {self._kind} ", *operands))


reduce_sum, reduce_max, reduce_min, reduce_absmax = map(_Reduction, ("sum", "max", "min", "absmax"))


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Waits for the block's threads. The compiler derives the barriers that tiles need."""
    if barrier_id is not None or arrive_count is not None:
        raise not_built("T.sync_threads for part of a block", "Call it without arguments.")
    current().emit("T.sync_threads", ("barrier",))
