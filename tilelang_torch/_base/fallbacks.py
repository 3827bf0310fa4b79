"""The record of the calls that are handed to PyTorch."""

import logging
import threading
from collections import Counter

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from . import switch
from .library import define

_logger = logging.getLogger("tilelang_torch")
_lock = threading.Lock()
_counts: Counter[str] = Counter()


def record(reason: str, thread: int | None = None) -> None:
    """Counts one call, and logs the first with each reason. Under `strict`, raises instead.

    A backward, which may run on a thread of autograd's, names the `thread` of its forward.
    """
    options = switch.options_of(thread or threading.get_ident())
    if options is not None and options.strict:
        raise RuntimeError(
            f"tilelang_torch does not run this call: {reason}. "
            "Leave out strict=True to hand such calls to PyTorch."
        )
    with _lock:
        _counts[reason] += 1
        first = _counts[reason] == 1
    if first:
        _logger.warning(
            "tilelang_torch hands calls to PyTorch where %s. See stats().fallbacks.",
            reason,
        )


def recorded(result: Tensor, reason: str) -> Tensor:
    """Records the call that gave `result`: now or, if it is being compiled, on each run."""
    compiled = torch.compiler.is_dynamo_compiling() or (
        is_fake(result) and not torch.compiler.is_exporting()
    )
    # A subclass may refuse an operator that it does not know.
    if not compiled or hasattr(result, "__tensor_flatten__"):
        record(reason)
        return result
    # A compiler drops an operator whose result is unused.
    one: Tensor = torch.ops.tilelang._record_fallback(result.detach(), reason)
    return result * one


def count() -> int:
    with _lock:
        return _counts.total()


def _record_fallback(result: Tensor, reason: str) -> Tensor:
    record(reason)
    return result.new_ones(())


define(
    "_record_fallback(Tensor result, str reason) -> Tensor",
    _record_fallback,
    lambda result, _: result.new_empty(()),
    torch.Tag.cudagraph_unsafe,
)
