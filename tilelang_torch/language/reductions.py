"""Reductions and prefix sums along one dimension of a tile."""

import math
import operator
from collections.abc import Callable
from typing import Any

from .buffers import Region, Tile, alloc_var, allocate, as_region
from .builder import current
from .copies import copy, declared
from .errors import TraceError, not_built
from .expressions import DType, Expr, Integer
from .loops import parallel_nest, serial_nest
from .operations import flag
from .scalars import abs, cast, if_then_else, isnan, max


def _dimension(user: str, dim: object, source: Region) -> int:
    rank = len(source.shape)
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise TraceError(f"{user} got dim={dim} for `{source}`. Use 0 to {rank - 1}.")
    return dim % rank


class Reduction:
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
        accumulate = "" if flag(user, "clear", clear, "clear") else " accumulate"
        with (
            declared(user, buffer, "fragment") as source,
            declared(user, out, "fragment", is_written=True) as result,
        ):
            dimension = _dimension(user, dim, source)
            propagates = nan_propagate and self._kind != "sum"
            nans = _find_nans(user, source, result, dimension, clear) if propagates else None
            operands = (*source.text, " -> ", *result.text, f" along {dimension}{accumulate}")
            current().emit(
                user, (f"reduce {self._kind} ", *operands), result.store if clear else None
            )
            if nans:
                with parallel_nest(result.shape) as at:
                    kept, found = result.element(at), nans.element(at)
                    kept.store(if_then_else(isnan(found), math.nan, kept))


reduce_sum, reduce_max, reduce_min, reduce_absmax = map(Reduction, ("sum", "max", "min", "absmax"))


def reduce(
    buffer: Tile, out: Tile, reduce_type: str, dim: int = -1, clear: bool = True, **options: Any
) -> None:
    if reduce_type not in ("sum", "max", "min", "absmax"):
        raise not_built(f"T.reduce with {reduce_type!r}", 'Use "sum", "max", "min" or "absmax".')
    Reduction(reduce_type)(buffer, out, dim, clear, **options)


def _temporary(user: str, shape: tuple[Integer, ...], dtype: object, hint: str) -> Region:
    return Region(allocate(user, "fragment", shape, dtype, hint))


def _find_nans(user: str, source: Region, result: Region, dimension: int, clear: bool) -> Region:
    """A tile like `result` that is NaN wherever one takes part, which the IR's maximum ignores."""

    def only_nans(region: Region) -> Region:
        nans = _temporary(user, region.shape, "float32", f"{region.buffer}_nans")
        with parallel_nest(region.shape) as at:
            nans.element(at).store(if_then_else(isnan(region.element(at)), math.nan, 0.0))
        return nans

    found = _temporary(user, result.shape, "float32", "nans") if clear else only_nans(result)
    reduce_sum(only_nans(source), found, dimension, clear)
    return found


def reduce_abssum(buffer: Tile, out: Tile, dim: int = -1) -> None:
    source = as_region("T.reduce_abssum", buffer)
    sizes = _temporary("T.reduce_abssum", source.shape, source.buffer.dtype, "magnitudes")
    with parallel_nest(source.shape) as at:
        sizes.element(at).store(abs(source.element(at)))
    reduce_sum(sizes, out, dim)


def cumsum(
    src: Tile,
    dst: Tile | None = None,
    dim: int = 0,
    reverse: bool = False,
    annotations: object = None,
) -> None:
    """Inclusive prefix sums along `dim`, in place unless `dst` is given."""
    _scan("T.cumsum", operator.add, src, dst, dim, reverse)


def cummax(
    src: Tile,
    dst: Tile | None = None,
    dim: int = 0,
    reverse: bool = False,
    annotations: object = None,
) -> None:
    """Running maxima, likewise."""
    _scan("T.cummax", max, src, dst, dim, reverse)


def _scan(
    user: str,
    combine: Callable[[Any, Any], Any],
    src: Tile,
    dst: Tile | None,
    dim: int,
    reverse: bool,
) -> None:
    """Each step takes in what lies twice as far back as the last step's, through shared memory."""
    source = as_region(user, src)
    dimension = _dimension(user, dim, source)
    length, dtype = source.shape[dimension], source.buffer.dtype
    if not isinstance(length, int):
        raise TraceError(f"{user} runs along the symbolic extent `{length}`. Use a number.")
    if isinstance(dtype, DType) and dtype.bits < 32:
        dtype = DType("float32" if dtype.is_float else "int32")
    sums = _temporary(user, source.shape, dtype, "prefix_sums")
    earlier = Region(allocate(user, "shared", source.shape, dtype, "earlier_sums"))
    copy(source, sums)
    for distance in (2**step for step in range((length - 1).bit_length())):
        copy(sums, earlier)
        with parallel_nest(source.shape) as at:
            other = at[dimension] + distance if reverse else at[dimension] - distance
            with current().branch(other < length if reverse else other >= 0):
                addend = earlier.element([*at[:dimension], other, *at[dimension + 1 :]])
                sums.element(at).store(combine(sums.element(at), addend))
    copy(sums, source if dst is None else dst)


def any_of(buffer: Tile) -> Expr:
    """Whether some element is true. Each thread looks at them all."""
    return _finds("T.any_of", buffer, True)


def all_of(buffer: Tile) -> Expr:
    return ~_finds("T.all_of", buffer, False)


def _finds(user: str, tile: Tile, truth: bool) -> Expr:
    region, found = as_region(user, tile), alloc_var("bool")
    with serial_nest(user, region.shape) as at:
        found.store(found | (cast(region.element(at), "bool") == truth))
    return current().let(found)
