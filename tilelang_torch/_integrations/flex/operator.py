"""Takes the calls of PyTorch's FlexAttention operator, which gets its functions as graphs."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from ..._base import fallbacks, switch
from ..._families.flex.calls import Blocks, attend, bind
from ..._families.flex.operators import forbids_atomic_adds
from ..._families.flex.tape import Untranslatable, Value
from .. import reasons
from ..hooks import cache_tag, is_off_in_this_thread, replace

# A kernel option that says whether a call is ours, whatever the switch. PyTorch ignores it.
OWNER = "TILELANG_TORCH"

_lock = threading.Lock()
_undo = ExitStack()
_holders = 0


def _refusal(cause: Untranslatable) -> str:
    return f"a FlexAttention function uses {cause}"


def refuse(cause: Untranslatable) -> NotImplementedError:
    return NotImplementedError(
        f"tilelang_torch cannot run this call: {_refusal(cause)}. Write it without that, or call "
        "PyTorch's flex_attention."
    )


class _GraphRunner(Interpreter):
    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        # Dynamo puts a float that changes into a tensor, which a kernel can read as it is.
        if target == "item" and isinstance(args[0], Tensor):
            return args[0]
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name == "mod_index":
            return args[0][tuple(args[1])]
        if name == "_enter_autocast":  # It would stay on after a refusal.
            raise Untranslatable("autocast")
        return super().call_function(target, args, kwargs)


def _with_buffers(function: Any, buffers: Any, *arguments: Value) -> Any:
    if not isinstance(function, GraphModule):
        return function(*arguments, *buffers)
    runner = _GraphRunner(function)
    runner.extra_traceback = False
    try:
        return runner.run(*arguments, *buffers)
    except Untranslatable:
        raise
    except Exception as error:  # It has run on tensors, so the fault is with our stand-ins.
        cause = str(error).partition("\n")[0]
        raise Untranslatable(f"a value in a way that only a tensor allows ({cause})") from error


def _reason_against(q: Tensor, k: Tensor, v: Tensor, options: Any, buffers: Any) -> str | None:
    if (reason := reasons.reason_for(q, k, v, None)) is not None:
        return reason
    if any(type(x).__name__ == "DTensor" for x in (q, k, v)):
        return "an input of FlexAttention is a DTensor"
    if k.dtype != q.dtype or v.dtype != q.dtype or q.element_size() == 1:
        return "FlexAttention has inputs of 8 bits, or of two dtypes"
    if options.get("BACKEND") == "FLASH":
        return "FlexAttention's kernel_options ask for FLASH"
    is_learned = any(isinstance(each, Tensor) and each.requires_grad for each in buffers)
    if is_learned and torch.is_grad_enabled() and forbids_atomic_adds():
        return "a captured tensor's gradient must be deterministic"
    return None


def _routed(
    operator: Any,
    pytorchs: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: Any = (),
    mask_mod_other_buffers: Any = (),
) -> Any:
    def by_pytorch(options: dict[str, Any]) -> Any:
        buffers = score_mod_other_buffers, mask_mod_other_buffers
        return pytorchs(
            operator, query, key, value, score_mod, block_mask, scale, options, *buffers
        )

    owner = kernel_options.get(OWNER)
    if owner is False or not (owner or (switch.is_routed and not is_off_in_this_thread())):
        return by_pytorch(kernel_options)
    reason = (
        None
        if owner
        else _reason_against(query, key, value, kernel_options, score_mod_other_buffers)
    )
    if reason is None:
        # Releases differ in what stands between the lists and the block's size.
        mask_mod = partial(_with_buffers, block_mask[-1], mask_mod_other_buffers)
        blocks = Blocks(block_mask[2:6], block_mask[-3:-1], mask_mod)
        function = partial(_with_buffers, score_mod, score_mod_other_buffers)
        try:
            call = bind(
                query, key, value, function, blocks, scale, bool(kernel_options.get("OUTPUT_MAX"))
            )
        except Untranslatable as cause:
            if owner:
                raise refuse(cause) from cause
            reason = _refusal(cause)
    if reason is not None:
        out, *rows = by_pytorch(kernel_options | {OWNER: False})
        return fallbacks.recorded(out, reason), *rows

    out, *rows = attend(call, kernel_options.get("OUTPUT_LOGSUMEXP", True))
    unread = partial(out.new_empty, out.shape[:3], dtype=torch.float32)
    return out, *(unread() if each is None else each / math.log(2) for each in rows)


def install(undo: ExitStack) -> None:
    from torch.nn.attention import flex_attention as pytorch

    _hold(1)
    undo.callback(_hold, -1)
    validate = pytorch._validate_device

    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        """PyTorch refuses to train on a CPU before its operator sees the call."""
        if query.device.type != "cpu":
            validate(query, key, value)

    replace(undo, pytorch, "_validate_device", validate_device)


def claim() -> str:
    """The value of `OWNER` for a call that must be ours. It also keeps compile caches apart."""
    _hold_for_good()
    return cache_tag()


# What `torch.compiler.assume_constant_result` does, without the seconds that its import takes.
vars(claim)["_dynamo_marked_constant"] = True


@cache
def _hold_for_good() -> None:
    """Compiled code may call the operator at any time."""
    _hold(1)


def _hold(change: int) -> None:
    """The call is taken ahead of the dispatcher, since no one key sees them all: inference mode
    skips autograd's, and tracers the backend's."""
    from torch._higher_order_ops.flex_attention import FlexAttentionHOP

    global _holders
    with _lock:
        _holders += change
        if _holders == 0:
            _undo.close()
        elif _holders == change:
            replace(
                _undo,
                FlexAttentionHOP,
                "__call__",
                partialmethod(_routed, FlexAttentionHOP.__call__),
            )
