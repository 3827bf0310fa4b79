"""PyTorch's attention interface over `torch.ops.tilelang.flash_attn`."""

import math
import numbers
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _any_requires_grad

from ..._base import autocast, fallbacks, switch
from ..._base.autograd import is_eager
from ..._base.library import TORCH_RELEASE
from ..._families.attention import shapes
from ..._families.attention.autograd import drop_in_caller, recorded_flash_attn
from ..._families.attention.formulas import causal_mask, plain_attention
from ..._families.attention.operators import draw_seed, flash_attn, keep_mask
from ..._families.gemm.formulas import widened
from .. import reasons
from . import jagged

aten_attention = torch.ops.aten.scaled_dot_product_attention.default
_dispatch: Callable[..., Tensor] = flash_attn._op  # One Python frame fewer, but not for Dynamo.

# Until 2.14 PyTorch's fused kernels, which take four dimensions, apply both.
_MASK_MAY_JOIN_CAUSAL = TORCH_RELEASE < (2, 14)


def scaled_dot_product_attention(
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
    """`torch.nn.functional.scaled_dot_product_attention`, on our kernels.

    `query` is (..., L, E), `key` is (..., S, E) and `value` is (..., S, Ev). A call that our
    kernels do not run, such as one in float64, goes to PyTorch and counts in `stats().fallbacks`.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        _reject_types("a tensor", Tensor, query=query, key=key, value=value)
    if not (isinstance(is_causal, bool) and isinstance(enable_gqa, bool)):
        _reject_types("a bool", bool, is_causal=is_causal, enable_gqa=enable_gqa)
    if not isinstance(dropout_p, float):
        dropout_p = _number("dropout_p", dropout_p)
    if scale is not None and not isinstance(scale, float):
        scale = _number("scale", scale)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(
            f"scaled_dot_product_attention: dropout_p is {dropout_p}. Give one from 0 to 1."
        )

    lower_right = False
    if attn_mask is not None:
        _reject_types("a tensor or None", Tensor, attn_mask=attn_mask)
        is_bias = type(attn_mask) is not Tensor and hasattr(attn_mask, "seq_len_kv")
        if is_causal and (is_bias or query.dim() != 4 or not _MASK_MAY_JOIN_CAUSAL):
            raise (ValueError if is_bias else RuntimeError)(
                "scaled_dot_product_attention: attn_mask is given with is_causal=True. "
                "Pass only one of them."
            )
        if is_bias:
            attn_mask, is_causal, lower_right = _read_causal_bias(attn_mask, query, key)
    return attend(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, lower_right
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    lower_right: bool = False,
) -> Tensor:
    """The same, for options of the right types. A mask may join `is_causal`."""
    if torch._C._is_any_autocast_enabled():
        q, k, v, mask = map(autocast.cast, (q, k, v, mask))
    reason = reasons.reason_for(q, k, v, mask)
    if reason is not None:
        if reason == reasons.NESTED and jagged.suit_our_kernels(q, k, v, mask):
            if q._ragged_idx == q.dim() - 2:  # type: ignore[attr-defined]
                return jagged.attend(q, k, v, dropout_p, is_causal, scale, enable_gqa)
            values = q.values(), k.values(), v.values()  # Only the batch is ragged.
            return jagged.like(q, attend(*values, None, dropout_p, is_causal, scale, enable_gqa))
        if is_causal and (lower_right or mask is not None) and reason != reasons.NESTED:
            mask, is_causal = _with_causal(mask, q, k, lower_right), False
        return _hand_over(reason, (q, k, v, mask, dropout_p, is_causal), scale, enable_gqa)

    if shapes.suit_the_operator(q.shape, k.shape, v.shape, enable_gqa):
        # The dispatcher takes a keyword far more slowly than it fills in a default.
        options: dict[str, Any] = {} if scale is None else {"scale": scale}
        if lower_right:
            options["lower_right"] = True
        return _call_operator((q, k, v, mask, dropout_p, is_causal), options)

    def operator(*tensors: Tensor | None) -> Tensor:
        options = {"scale": scale, "lower_right": lower_right}
        return _call_operator((*tensors, dropout_p, is_causal), options)

    return shapes.in_four_dimensions(operator, q, k, v, mask, enable_gqa)


def _call_operator(arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        out: Tensor = flash_attn(*arguments, **options)
        return out
    if torch.is_inference_mode_enabled():
        return _dispatch(*arguments, **options)
    if not torch.is_grad_enabled():
        # Autograd's kernel, which is Python, would take microseconds to find nothing to record.
        with torch._C._AutoDispatchBelowAutograd():
            return _dispatch(*arguments, **options)
    tensors = arguments[:4]
    is_direct = options.keys() <= {"scale"} and is_eager(*tensors) and _any_requires_grad(*tensors)
    token = drop_in_caller.set(get_ident())
    try:
        return (recorded_flash_attn if is_direct else _dispatch)(*arguments, **options)
    finally:
        drop_in_caller.reset(token)


def attend_with_rules(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    lower_right: bool,
    rules: dict[str, Any],
) -> Tensor:
    """With a window, a cap or sinks, in four dimensions. PyTorch has only the formula for these."""
    reason = reasons.reason_for(q, k, v, mask)
    if reason is None:
        options = {"scale": scale, "lower_right": lower_right, **rules}
        return _call_operator((q, k, v, mask, dropout_p, is_causal), options)
    keep = None
    if 0 < dropout_p < 1:
        keep = torch.rand(*q.shape[:3], k.shape[2], device=q.device) >= dropout_p
    diagonal = k.shape[2] - q.shape[2] if lower_right else 0
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, **rules}
    out = _by_formula(q, k, v, mask, keep=keep, diagonal=diagonal, **options)
    return fallbacks.recorded(out, reason)


def _by_formula(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return plain_attention(widened(q), widened(k), widened(v), mask, **options).to(q.dtype)


def by_pytorch(*arguments: Any, **options: Any) -> Any:
    """PyTorch's own kernel, whatever `enable()` has put in front of it."""
    return aten_attention._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *arguments, **options)


def _hand_over(reason: str, call: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> Tensor:
    q, k, v, mask, dropout_p, is_causal = call

    def with_our_dropout(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        keep = keep_mask(q, k, dropout_p, draw_seed(q, dropout_p))
        rules = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
        return _by_formula(q, k, v, mask, keep=keep, **rules)

    if mask is not None and (q.dtype, mask.dtype) == (torch.float64, torch.float32):
        mask = mask.double()  # PyTorch's fused CPU kernel misreads it otherwise.
    arguments = q, k, v, mask, dropout_p, is_causal
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}

    if reason == reasons.WIDE_GRADIENT and 0 < dropout_p < 1:
        # A checkpoint may have run this call without gradients, and so on our kernels, before.
        out = shapes.in_four_dimensions(with_our_dropout, q, k, v, mask, enable_gqa)
    elif reason == reasons.FORWARD_MODE:  # Only the math backend has one.
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
        out = torch._scaled_dot_product_attention_math(q, k, v, mask, *arguments[4:], **options)[0]
    elif torch.compiler.is_dynamo_compiling() or torch.jagged in (q.layout, k.layout, v.layout):
        out = F.scaled_dot_product_attention(*arguments, **options)
        if switch.is_routed:
            return out  # The call came back to us, and was recorded then.
    else:
        out = by_pytorch(*arguments, **options)
    return fallbacks.recorded(out, reason)


def _with_causal(mask: Tensor | None, q: Tensor, k: Tensor, lower_right: bool) -> Tensor:
    visible = causal_mask(q, k, k.shape[-2] - q.shape[-2] if lower_right else 0)
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)


def _read_causal_bias(bias: Any, q: Tensor, k: Tensor) -> tuple[Tensor | None, bool, bool]:
    """The mask, `is_causal` and `lower_right` that a CausalBias stands for."""
    lengths = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or lengths[0] == lengths[1]:
        return None, True, False
    if not q.is_nested and lengths == (*q.shape[-2:-1], *k.shape[-2:-1]):
        return None, True, True
    return bias._materialize(q.device), False, False


def _number(name: str, value: Any) -> Any:
    if isinstance(value, torch.SymFloat):
        return value
    if not (isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad):
        _reject_types("a number", (numbers.Real, torch.SymInt), **{name: value})
    return float(value)


def _reject_types(expected: str, types: Any, **arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, types):
            raise TypeError(
                f"scaled_dot_product_attention: {name} has type {type(argument).__name__}. "
                f"Pass {expected}."
            )
