"""The routes by which PyTorch's own calls reach our kernels."""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._base import fallbacks, switch
from .. import grouped, reasons, varlen
from ..flex import operator as flex
from ..hooks import BEFORE_THE_BACKEND, cache_tag, is_off_in_this_thread, replace
from . import fast_paths, jagged
from .function import aten_attention, attend, by_pytorch, scaled_dot_product_attention

# Autograd's keys alone would miss inference mode. The last key comes before `torch.func`'s
# transforms, of which vmap would call PyTorch's kernel directly.
_DISPATCH_KEYS = (
    *("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA"),
    *("AutogradCPU", "AutogradCUDA", "AutogradNestedTensor"),
    "FuncTorchDynamicLayerFrontMode",
)

# A call that waits for the GIL inside a kernel holds no reference to it. So that another thread may
# remove the kernel meanwhile, those of the last few hundred switches stay alive.
_recent_kernels: deque[object] = deque(maxlen=4096)


def install() -> ExitStack:
    """Closing the result restores everything. A failure leaves nothing half installed."""
    with ExitStack() as undo:
        _route_compiled_code(undo)
        _route_eager_code(undo)
        varlen.install(undo, register)
        flex.install(undo)
        grouped.install(undo, register)
        return undo.pop_all()


def register(
    library: torch.library.Library, operator: Any, kernel: Any, key: str, with_keyset: bool = False
) -> None:
    """For a kernel that may be removed while another thread is in it."""
    library.impl(operator, kernel, key, with_keyset=with_keyset)
    _recent_kernels.append(torch.library.get_kernel(operator, key))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The kernel of PyTorch's operator, whose schema has checked the types."""
    is_plain = attn_mask is None or (type(attn_mask) is Tensor and not is_causal)
    if switch.is_unanimous and is_plain and 0 <= dropout_p <= 1:
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    call = query, key, value, attn_mask, dropout_p, is_causal
    attention = by_pytorch if is_off_in_this_thread() else scaled_dot_product_attention
    return attention(*call, scale=scale, enable_gqa=enable_gqa)


def _fused_module(operator: Any, keys: Any, *arguments: Any) -> Any:
    """PyTorch's modules still choose when to fuse, and so what their results hold at padding."""
    call = fast_paths.Call(operator, arguments, {})
    is_ours = call.is_self_attention and not call.needs_weights
    if is_ours and not (call.x.is_meta or is_off_in_this_thread()):
        if not call.x.is_nested:
            return call.results(fast_paths.in_steps(call, _attention), weights=None)
        head = call.x.values().new_empty(0, call.x.size(2) // call.heads)
        if (reason := reasons.reason_for(head, head, head, None)) is None:
            return call.results(fast_paths.packed_in_steps(call), weights=None)
        fallbacks.record(reason)
    return operator.redispatch(keys.remove(BEFORE_THE_BACKEND), *arguments)


def _route_eager_code(undo: ExitStack) -> None:
    # These take a second or two to import, which `import tilelang_torch` should not.
    from torch.nested._internal import ops as jagged_operators
    from torch.nn.attention.bias import CausalBias

    # Replacing the operator's kernel, not the function, also catches names that are already bound.
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)

    for key in _DISPATCH_KEYS:
        register(library, aten_attention, _attention, key)

    # In evaluation, MultiheadAttention and TransformerEncoderLayer call fused operators.
    for operator in fast_paths.OPERATORS:
        kernel = partial(_fused_module, operator)
        register(library, operator, kernel, BEFORE_THE_BACKEND.name, with_keyset=True)

    # Two subclasses take the call before the dispatcher sees it.
    biased_attention = CausalBias._dispatch
    jagged_attention = vars(jagged_operators)["jagged_scaled_dot_product_attention"]

    def routed_biased_attention(*arguments: Any, **options: Any) -> Tensor:
        if not torch.compiler.is_dynamo_compiling() and is_off_in_this_thread():
            return biased_attention(*arguments, **options)
        return scaled_dot_product_attention(*arguments, **options)

    def routed_jagged_attention(*arguments: Any, **options: Any) -> Any:
        if is_off_in_this_thread():
            return jagged_attention(*arguments, **options)
        names = "query", "key", "value", "attn_mask"
        call = dict(zip(names, arguments, strict=False)) | options
        if jagged.suit_our_kernels(*map(call.get, names)):
            return scaled_dot_product_attention(*arguments, **options)
        return fallbacks.recorded(jagged_attention(*arguments, **options), reasons.NESTED)

    replace(undo, CausalBias, "_dispatch", staticmethod(routed_biased_attention))
    replace(undo, jagged_operators, jagged_attention.__name__, routed_jagged_attention)

    # In inference mode, so does DTensor.
    if torch.distributed.is_available():
        from ...distributed._sharding import decompose_on_dtensors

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
    aten_attention.py_impl(composite)(_attention)
    undo.callback(aten_attention.py_kernels.pop, composite)

    # Assigning to the setting would reach only this thread.
    config: Any = torch.compiler.config
    tag = config.cache_key_tag + cache_tag()
    replace(undo, config._config["cache_key_tag"], "env_value_force", tag)
