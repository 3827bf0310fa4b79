"""Each thread's switch for running calls on CPU tensors on a GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .. import _compiler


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
