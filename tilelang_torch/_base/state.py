"""The process's counters and its setting, and each thread's switches for where calls run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import _compiler
from . import fallbacks

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Stats:
    """Totals since the process started."""

    compiles: int
    """Programs compiled."""
    disk_hits: int
    """Programs read from the disk cache instead."""
    launches: int
    """Kernels launched."""
    fallbacks: int
    """Calls handed to PyTorch."""


def stats() -> Stats:
    """A snapshot of the counters."""
    return Stats(**_compiler.counters(), fallbacks=fallbacks.count())


def set_batch_invariant(mode: bool) -> bool:
    """Whether a sequence's attention, and a row's product, have the same bits in any batch.

    It holds for every thread, and costs speed where a batch is small. Gives the earlier mode.
    """
    return _compiler.exchange_batch_invariant(mode)


@contextmanager
def exchanged(exchange: Callable[[Any], Any], setting: Setting) -> Iterator[Setting]:
    """Holds one of the compiler's settings for this thread. `exchange` gives the one before."""
    previous = exchange(setting)
    try:
        yield setting
    finally:
        exchange(previous)


@contextmanager
def simulate(target: str) -> Iterator[None]:
    """Runs this thread's calls on CPU tensors as a GPU's kernels, in the simulator.

    `target` is a GPU's, such as "gfx942" or "sm_90a". The simulator runs the very source that
    the GPU's compiler would get, and raises on a race, a deadlock or an access out of bounds.
    """
    with exchanged(_compiler.exchange_simulated_target, target):
        yield


def offload(runtime: str) -> AbstractContextManager[None]:
    """Runs this thread's calls on CPU tensors on device 0 of `runtime`, "hip" or "cuda".

    Each launch copies its tensors to the GPU, waits, and copies the results back. PyTorch takes no
    part, so any build of it will do. Raises if the runtime has no GPU that we support.
    """
    return offloading(_compiler.Device(runtime))


@contextmanager
def offloading(setting: _compiler.Device) -> Iterator[None]:
    unsimulated = exchanged(_compiler.exchange_simulated_target, None)  # The innermost decides.
    with exchanged(_compiler.exchange_offload, setting), unsimulated:
        yield
