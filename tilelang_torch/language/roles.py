"""Hand-written warp roles, mbarriers and asynchronous operations.

Each operation here completes where it stands, which is one of the timings that its author had to
allow for. The compiler gives every role's tiles to the whole block: see `merge_roles`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from .buffers import Buffer, Element, Tile, allocate
from .builder import current
from .copies import copy
from .derived import Or
from .errors import TraceError, not_built
from .expressions import Integer, as_integer, call
from .scalars import if_then_else
from .threads import named_barrier, thread_index

_WARPGROUP = 128


def ws(*warp_group_idx: int) -> AbstractContextManager[None]:
    """The body of this `with` is for those groups of 128 threads."""
    if not warp_group_idx:
        raise TraceError("T.ws got no warpgroup. Give their numbers.")
    group = thread_index("T.ws") // _WARPGROUP
    return current().branch(Or(*(group == each for each in warp_group_idx)))


class Barriers(Buffer):
    """Each element is the number of threads that have arrived so far."""

    counts: Sequence[int]


def alloc_barrier(arrive_count: int | Sequence[int]) -> Any:
    """An mbarrier, or one for each count. A phase ends when that many threads have arrived."""
    counts = list(arrive_count) if isinstance(arrive_count, Sequence) else [arrive_count]
    if not counts or not all(isinstance(each, int) and each > 0 for each in counts):
        raise TraceError(f"T.alloc_barrier got {arrive_count}. Give positive integers.")
    held = allocate("T.alloc_barrier", "local", len(counts), "int32")
    barriers = Barriers(held.name, held.scope, held.shape, held.dtype)
    barriers.counts = counts
    return barriers


def _barrier(user: str, mbarrier: object) -> tuple[Element, Integer]:
    """Its arrivals, and how many end a phase."""
    element = mbarrier[0] if isinstance(mbarrier, Barriers) else mbarrier
    if not isinstance(element, Element) or not isinstance(element.buffer, Barriers):
        raise TraceError(f"{user} got `{mbarrier}`. Allocate it with T.alloc_barrier.")
    first, *others = element.buffer.counts
    count: Integer = first
    for place, other in enumerate(others, 1):
        if other != first:
            count = if_then_else(element.indices[0] == place, other, count)
    return element, count


def mbarrier_arrive(mbarrier: object, cta_id: object = None) -> None:
    if cta_id is not None:
        raise not_built("T.mbarrier_arrive with `cta_id`", "Blocks meet only between kernels.")
    arrivals, _ = _barrier("T.mbarrier_arrive", mbarrier)
    current().emit("T.mbarrier_arrive", ("call ", *call("$arrive", arrivals).text))


def mbarrier_wait_parity(mbarrier: object, parity: Integer) -> None:
    """Waits until the phase of that parity has ended."""
    user = "T.mbarrier_wait_parity"
    wait = call("$wait", *_barrier(user, mbarrier), as_integer(parity, "`parity`"))
    current().emit(user, ("call ", *wait.text))


def named_barrier_arrive(barrier_id: Integer, thread_count: int) -> None:
    """Counts towards `T.sync_threads(barrier_id, thread_count)`, and does not wait."""
    arrivals = named_barrier("T.named_barrier_arrive", barrier_id, thread_count)
    current().emit("T.named_barrier_arrive", ("call ", *call("$arrive", arrivals).text))


def tma_copy(
    src: Tile | Element,
    dst: Tile | Element,
    *,
    barrier: object = None,
    cluster_mask: object = None,
    leader_scope_threads: object = None,
    eviction_policy: object = None,
    annotations: object = None,
) -> None:
    """A copy. The program still arrives at `barrier` itself."""
    if cluster_mask is not None or "emit_arrive" in str(annotations):
        raise not_built("T.tma_copy for a cluster, or with `emit_arrive`,", "Use T.copy.")
    copy(src, dst)
