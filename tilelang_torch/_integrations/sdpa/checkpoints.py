"""A checkpoint's recomputation gets the attention that its forward had, whatever the switch says.

Ours and PyTorch's save different tensors and drop different weights, so one cannot replay the
other. The hooks are there from the import on, since a forward may come before any `enable()`.
"""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

from torch._compile import _disable_dynamo
from torch.autograd.function import BackwardCFunction

from ..._base import switch
from ..._base.imports import after_import
from ..hooks import is_tracing
from . import enable

Region = Callable[[], AbstractContextManager[None]]


def _region_from_here() -> Region:
    """Each call of the result holds its thread to the attention that this one has now."""
    if is_tracing():  # The recomputation is then part of the same trace.
        return nullcontext
    options = switch.options_of(threading.get_ident())
    return lambda: enable.inside(switch.Block(options, is_region=True))


@_disable_dynamo
def _run_in(region: Region, function: Callable[..., Any], *arguments: Any) -> Any:
    with region():
        return function(*arguments)


def _hook_pytorchs(checkpoint: Any) -> None:
    reentrant_forward = checkpoint.CheckpointFunction.forward

    @wraps(reentrant_forward)
    def forward(ctx: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        return reentrant_forward(ctx, partial(_run_in, _region_from_here(), function), *arguments)

    class ForwardHooks(checkpoint._checkpoint_hook):  # type: ignore[misc]
        """The context of a forward that is not reentrant."""

        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            region = _region_from_here()
            frame.recompute_fn = partial(_run_in, region, frame.recompute_fn)
            self.region = region()

        def __enter__(self) -> None:
            super().__enter__()
            self.region.__enter__()

        def __exit__(self, *error: Any) -> None:
            self.region.__exit__(None, None, None)
            super().__exit__(*error)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)
    checkpoint._checkpoint_hook = ForwardHooks


def _hook_a_librarys(node_class: Any) -> None:
    """Libraries such as DeepSpeed write a checkpoint of their own, as an `autograd.Function`."""
    function = getattr(node_class, "_forward_cls", None)
    if function is None or not _recomputes(function):
        return

    def note_the_region(node: Any) -> None:
        node.tilelang_region = _region_from_here()

    def apply(node: Any, *gradients: Any) -> Any:
        with vars(node).get("tilelang_region", nullcontext)():  # A node may precede our import.
            return BackwardCFunction.apply(node, *gradients)

    node_class.__init__, node_class.apply = note_the_region, apply


def _recomputes(function: Any) -> bool:
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    records_again = code is not None and "enable_grad" in code.co_names
    return records_again or "checkpoint" in function.__name__.lower()


after_import("torch.utils.checkpoint", _hook_pytorchs)
for _node_class in BackwardCFunction.__subclasses__():
    _hook_a_librarys(_node_class)
BackwardCFunction.__init_subclass__ = classmethod(_hook_a_librarys)  # type: ignore[assignment,method-assign]
