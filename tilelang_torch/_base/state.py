"""The process's counters, and each thread's switches for running CPU tensors' calls elsewhere."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from .. import _compiler
from . import fallbacks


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


@contextmanager
def simulate(target: str) -> Iterator[None]:
    """Runs this thread's calls on CPU tensors as a GPU's kernels, in the simulator.

    `target` is a GPU's, such as "gfx942" or "sm_90a". The simulator runs the very source that
    the GPU's compiler would get, and raises on a race, a deadlock or an access out of bounds.
    """
    previous = _compiler.exchange_simulated_target(target)
    try:
        yield
    finally:
        _compiler.exchange_simulated_target(previous)


def offload(runtime: str) -> AbstractContextManager[None]:
    """Runs this thread's calls on CPU tensors on device 0 of `runtime`, "hip" or "cuda".

    Each launch copies its tensors to the GPU, waits, and copies the results back. PyTorch takes no
    part, so any build of it will do. Raises if the runtime has no GPU that we support.
    """
    return offloading(_compiler.Offload(runtime))


@contextmanager
def offloading(setting: _compiler.Offload) -> Iterator[None]:
    previous = _compiler.exchange_offload(setting)
    simulated = _compiler.exchange_simulated_target(None)  # The innermost block decides.
    try:
        yield
    finally:
        _compiler.exchange_simulated_target(simulated)
        _compiler.exchange_offload(previous)
