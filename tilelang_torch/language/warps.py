"""Shuffles and votes. A warp is 32 threads on every target."""

import operator
from collections.abc import Callable
from typing import Any

from . import scalars
from .buffers import alloc_var, allocate
from .builder import current
from .derived import popcount
from .errors import TraceError, not_built
from .expressions import Expr, Integer, Scalar, as_expr, call, unary
from .loops import serial_loop
from .scalars import cast, if_then_else
from .threads import sync_threads, thread_index

_WARP = 32
_ALL = 2**_WARP - 1


def get_lane_idx(warp_size: int | None = None) -> Expr:
    return thread_index("T.get_lane_idx") % (warp_size or _WARP)


def get_warp_idx(warp_size: int | None = None) -> Expr:
    return thread_index("T.get_warp_idx") // (warp_size or _WARP)


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Expr:
    return get_warp_idx(warp_size) // (warps_per_group or 4)


def shuffle_elect(thread_extent: int) -> Any:
    """True in the first of every `thread_extent` threads, or with 0 in the block's first."""
    thread = thread_index("T.shuffle_elect")
    return (thread % thread_extent if thread_extent else thread) == 0


def sync_warp(mask: object = None) -> None:
    """Orders a warp's accesses. A barrier does, and the compiler brings every thread to it."""
    sync_threads()


def _exchange(user: str, value: Scalar, distance: Integer, width: object, mask: Integer) -> Expr:
    """What the lane `lane ^ distance` passes as `value`."""
    if width not in (1, 2, 4, 8, 16, _WARP):
        raise not_built(f"{user} with width={width}", f"Use a power of two up to {_WARP}.")
    dtype = as_expr(value).known_type
    return current().let(call("$exchange", value, distance, thread_index(user), mask, dtype=dtype))


def shfl_xor(value: Scalar, delta: Integer, width: int = _WARP, mask: Integer = _ALL) -> Expr:
    """The value of lane `lane ^ delta`, unless that lies in a later group of `width` lanes."""
    if not (isinstance(delta, int) and delta < width):
        lane = get_lane_idx()
        delta = if_then_else((lane ^ delta % _WARP) // width <= lane // width, delta, 0)
    return _exchange("T.shfl_xor", value, delta, width, mask)


def shfl_sync(value: Scalar, srcLane: Integer, width: int = _WARP, mask: Integer = _ALL) -> Expr:
    """The value of lane `srcLane` in this group of `width` lanes."""
    return _exchange("T.shfl_sync", value, get_lane_idx(width) ^ srcLane % width, width, mask)


def _shifted(user: str, value: Scalar, delta: Integer, width: int, mask: Integer) -> Expr:
    lane = get_lane_idx(width)
    source = lane + delta
    distance = if_then_else((source >= 0) & (source < width), lane ^ source, 0)
    return _exchange(user, value, distance, width, mask)


def shfl_down(value: Scalar, delta: Integer, width: int = _WARP, mask: Integer = _ALL) -> Expr:
    """The value of lane `lane + delta`, or this lane's if the group has none such."""
    return _shifted("T.shfl_down", value, delta, width, mask)


def shfl_up(value: Scalar, delta: Integer, width: int = _WARP, mask: Integer = _ALL) -> Expr:
    return _shifted("T.shfl_up", value, -delta, width, mask)


def mask_first(shuffle: Callable[..., Expr]) -> Callable[..., Expr]:
    """CUDA's order of arguments, and TVM's."""
    return lambda mask, value, lane, width=_WARP, warp_size=_WARP: shuffle(value, lane, width, mask)


tvm_warp_shuffle, tvm_warp_shuffle_xor = mask_first(shfl_sync), mask_first(shfl_xor)
tvm_warp_shuffle_up, tvm_warp_shuffle_down = mask_first(shfl_up), mask_first(shfl_down)


def _votes(user: str, predicate: object, mask: Integer) -> Expr:
    ballot = call("$ballot", predicate, thread_index(user), mask)
    return cast(current().let(Expr((*ballot.text, ": uint32")), "votes"), "uint32")


def ballot_sync(predicate: object, mask: Integer = _ALL) -> Expr:
    """A bit for each lane of `mask` whose predicate holds."""
    return cast(_votes("T.ballot_sync", predicate, mask), "uint64")


def any_sync(predicate: object, mask: Integer = _ALL) -> Expr:
    return cast(_votes("T.any_sync", predicate, mask) != 0, "int32")


def all_sync(predicate: object, mask: Integer = _ALL) -> Expr:
    return cast(_votes("T.all_sync", unary("!", predicate), mask) == 0, "int32")


def match_any_sync(value: Scalar, mask: Integer = _ALL) -> Expr:
    """A bit for each lane of `mask` that passes the same value."""
    own, same = current().let(as_expr(value), "own"), alloc_var("uint32")
    with serial_loop("T.match_any_sync", 0, _WARP, "lane", (" unrolled",)) as lane:
        same.store(same | cast(shfl_sync(own, lane, mask=mask) == own, "uint32") << lane)
    return current().let(cast(same & _votes("T.match_any_sync", True, mask), "uint32"))


def match_all_sync(value: Scalar, mask: Integer = _ALL) -> Expr:
    """`mask` if all of its lanes pass the same value, and otherwise zero."""
    lanes = _votes("T.match_all_sync", True, mask)
    return cast(if_then_else(match_any_sync(value, mask) == lanes, mask, 0), "uint32")


def syncthreads_count(predicate: object) -> Expr:
    """A barrier that gives the number of the block's threads whose predicate holds."""
    user = "T.syncthreads_count"
    warps = scalars.ceildiv(current().kernel(user).thread_count, _WARP)
    counts, total = allocate(user, "shared", warps, "int32", "counts"), alloc_var("int32")
    votes = _votes(user, predicate, _ALL)
    with current().branch(get_lane_idx() == 0):
        counts[get_warp_idx()] = popcount(votes)
    sync_threads()
    with serial_loop(user, 0, warps, "warp") as warp:
        total.store(total + counts[warp])
    sync_threads()
    return current().let(total)


def syncthreads_or(predicate: object) -> Expr:
    return cast(syncthreads_count(predicate) != 0, "int32")


def syncthreads_and(predicate: object) -> Expr:
    return cast(syncthreads_count(unary("!", predicate)) == 0, "int32")


def reduce_lanes(value: Scalar, combine: Callable[[Any, Any], Any], width: int = _WARP) -> Expr:
    """Every lane of a group gets the result, which is rounded to the value's type at each step."""
    if current().parallel_loops:
        raise TraceError("a warp's reduction is in a T.Parallel loop. Use T.reduce_sum or its kin.")
    total = current().let(as_expr(value), "total")
    for step in reversed(range(width.bit_length() - 1)):
        combined = combine(total, shfl_xor(total, 1 << step))
        total = current().let(total.dtype(combined) if total.known_type else combined, "total")
    return total


def _reduction(combine: Callable[[Any, Any], Any]) -> Callable[[Scalar], Expr]:
    return lambda value: reduce_lanes(value, combine)


warp_reduce_sum, warp_reduce_max, warp_reduce_min, warp_reduce_bitand, warp_reduce_bitor = map(
    _reduction, (operator.add, scalars.max, scalars.min, operator.and_, operator.or_)
)
