"""The switch that brings PyTorch's own attention calls to our kernels."""

import hashlib
import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _fallbacks, _jagged, _verify
from ._attention import aten_attention, scaled_dot_product_attention
from ._fallbacks import Options

# Autograd's keys alone would miss inference mode. The last key comes before `torch.func`'s
# transforms, of which vmap would call PyTorch's kernel directly.
_DISPATCH_KEYS = (
    *("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA"),
    *("AutogradCPU", "AutogradCUDA", "AutogradNestedTensor"),
    "FuncTorchDynamicLayerFrontMode",
)

_lock = threading.RLock()
_routes = ExitStack()
_verification = ExitStack()


def enable(*, strict: bool = False, verify: bool = False) -> None:
    """Sends every `scaled_dot_product_attention` of this process to our kernels.

    With `strict`, a call that would be handed to PyTorch raises. With `verify`, each new kernel's
    first result is checked against PyTorch's. Calling it again only changes these options.
    """
    _switch_to(Options(strict, verify))


def disable() -> None:
    """Restores everything that `enable()` changed. Does nothing if it was not called."""
    _switch_to(None)


@contextmanager
def enabled(*, strict: bool = False, verify: bool = False) -> Iterator[None]:
    """`enable()` for a block, after which the earlier state returns. It affects every thread."""
    previous = _switch_to(Options(strict, verify))
    try:
        yield
    finally:
        _switch_to(previous)


def _switch_to(options: Options | None) -> Options | None:
    with _lock:
        previous = _fallbacks.enabled_with
        if options is None:
            _routes.close()
        elif previous is None:
            with ExitStack() as undo:  # A failure leaves nothing half installed.
                _route_compiled_code(undo)
                _route_eager_code(undo)
                _routes.push(undo.pop_all())
        _verification.close()
        if options is not None and options.verify:
            _verification.enter_context(_verify.new_kernels())
        _fallbacks.enabled_with = options
        return previous


def _route_eager_code(undo: ExitStack) -> None:
    # These take a second or two to import, which `import tilelang_torch` should not.
    from torch.nested._internal import ops as jagged_operators
    from torch.nn.attention.bias import CausalBias

    # Replacing the operator's kernel, not the function, also catches names that are already bound.
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    for key in _DISPATCH_KEYS:
        library.impl(aten_attention, scaled_dot_product_attention, key)

    # In evaluation, MultiheadAttention and TransformerEncoderLayer would call fused operators.
    undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)

    # Two subclasses take the call before the dispatcher sees it.
    _replace(undo, CausalBias, "_dispatch", staticmethod(scaled_dot_product_attention))
    jagged_attention = vars(jagged_operators)["jagged_scaled_dot_product_attention"]

    def routed_jagged_attention(*arguments: Any, **options: Any) -> Tensor:
        call = dict(zip(("query", "key", "value", "attn_mask"), arguments, strict=False)) | options
        if _jagged.suit_our_kernels(
            call["query"], call["key"], call["value"], call.get("attn_mask")
        ):
            return scaled_dot_product_attention(*arguments, **options)
        return _fallbacks.recorded(jagged_attention(*arguments, **options), _fallbacks.NESTED)

    _replace(undo, jagged_operators, jagged_attention.__name__, routed_jagged_attention)

    # In inference mode, so does DTensor.
    if torch.distributed.is_available():
        from .distributed._sharding import decompose_on_dtensors

        undo.callback(decompose_on_dtensors(aten_attention))


def _route_compiled_code(undo: ExitStack) -> None:
    """A compiler traces through the operator, so what it has cached holds the earlier choice."""
    import torch._dynamo

    def forget_traces() -> None:
        aten_attention._dispatch_cache.clear()
        torch._subclasses.FakeTensorMode.cache_clear()
        torch._dynamo.reset_code_caches()

    forget_traces()
    undo.callback(forget_traces)

    # Where autograd is off, tracers decompose the operator by this table and not by the dispatcher.
    composite = torch.DispatchKey.CompositeImplicitAutograd
    aten_attention.py_impl(composite)(scaled_dot_product_attention)
    undo.callback(aten_attention.py_kernels.pop, composite)

    # Assigning to the setting would reach only this thread.
    config: Any = torch.compiler.config
    _replace(
        undo,
        config._config["cache_key_tag"],
        "env_value_force",
        config.cache_key_tag + cache_tag(),
    )


@cache
def cache_tag() -> str:
    """Keeps the disk caches' graphs apart from PyTorch's own, and from other versions' of ours."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return f"+tilelang_torch-{hashlib.sha256(sources).hexdigest()[:16]}"


def _replace(undo: ExitStack, owner: object, name: str, replacement: object) -> None:
    undo.callback(setattr, owner, name, inspect.getattr_static(owner, name))
    setattr(owner, name, replacement)
