"""The operators' derivatives.

Each is recorded as PyTorch's own operators record theirs: by a kernel on the Autograd key, for
one level of `torch.func` at a time. An ordinary `autograd.Function` cannot be applied there under
a transform, and costs more for each call.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from . import _fallbacks
from ._formulas import plain_attention_gradients, widened
from ._operators import (
    composite_flash_attn,
    flash_attn,
    flash_attn_backward,
    flash_attn_forward,
    gemm,
    keep_mask,
    library,
)

within_drop_in = ContextVar("within_drop_in", default=False)
"""Whether the call being recorded may hand its second derivative to PyTorch, or must raise."""


def _below_autograd(operator: Any, *arguments: object) -> Any:
    if not torch._C._are_functorch_transforms_active():
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)
    # A Function turns both modes off, but the transforms further out have yet to record the call.
    with (
        torch.enable_grad(),
        forward_ad._set_fwd_grad_enabled(True),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        return operator(*arguments)


def _with_packed_rows(gradient: Tensor) -> Tensor:
    """That of a sum has no stride at all, and would get a slow kernel of its own."""
    return gradient if gradient.stride(-1) == 1 else gradient.contiguous()


def _refuse(derivative: str) -> NoReturn:
    raise NotImplementedError(
        f"flash_attn has no {derivative}. "
        "Call tilelang_torch.scaled_dot_product_attention, which hands that to PyTorch."
    )


class FlashAttention(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        q, k, v, attn_mask, ctx.dropout_p, seed, *ctx.options = arguments
        out, maxima, sums = _below_autograd(flash_attn_forward, *arguments)
        ctx.save_for_backward(q, k, v, out, maxima, sums, attn_mask, seed)
        ctx.mark_non_differentiable(maxima, sums)
        ctx.set_materialize_grads(False)
        ctx.within_drop_in = within_drop_in.get()
        return out, maxima, sums

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if gradients[0] is None:
            return (None,) * 9
        *tensors, seed = ctx.saved_tensors
        mask_grad = tensors[-1] is not None and ctx.needs_input_grad[3]
        token = within_drop_in.set(ctx.within_drop_in)
        try:
            dq, dk, dv, dmask = flash_attn_backward(
                _with_packed_rows(gradients[0]),
                *tensors,
                ctx.dropout_p,
                seed,
                *ctx.options,
                mask_grad,
                torch.are_deterministic_algorithms_enabled(),
            )
        finally:
            within_drop_in.reset(token)
        return dq, dk, dv, dmask if mask_grad else None, *(None,) * 5

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse("forward-mode derivative")


class FlashAttentionGradient(_SingleLevelFunction):
    """Recorded under `create_graph=True`, which `torch.func.grad` always passes.

    So the first derivative runs on our kernels, and PyTorch is needed only if a second is taken.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        grad_out, q, k, v, _, _, _, attn_mask, ctx.dropout_p, seed, *ctx.options = arguments
        ctx.save_for_backward(grad_out, q, k, v, attn_mask, seed)
        ctx.within_drop_in = within_drop_in.get()
        return _below_autograd(flash_attn_backward, *arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if not ctx.within_drop_in:
            _refuse("second derivative")
        _fallbacks.record("a second derivative is taken")
        grad_out, q, k, v, attn_mask, seed = ctx.saved_tensors
        is_causal, scale, lower_right, mask_grad, _ = ctx.options
        keep = keep_mask(q, k, ctx.dropout_p, seed)
        additive = attn_mask is not None and attn_mask.is_floating_point()

        def first_derivative(*inputs: Tensor) -> tuple[Tensor, ...]:
            *results, grad_scores = plain_attention_gradients(
                *(*map(widened, inputs), attn_mask)[:5],
                keep=keep,
                dropout_p=ctx.dropout_p,
                is_causal=is_causal,
                diagonal=k.shape[2] - q.shape[2] if lower_right else 0,
                scale=scale,
            )
            return *results, *([grad_scores.sum_to_size(attn_mask.shape)] if mask_grad else [])

        inputs = grad_out, q, k, v, *([attn_mask] if additive else [])
        with torch.autocast(q.device.type, enabled=False):
            results, pull_back, *_ = torch.func.vjp(first_derivative, *inputs)
            second = pull_back(tuple(map(widened, gradients[: len(results)])))
        # The formula recomputes out, maxima and sums, so their share is already in the others'.
        return *second[:4], None, None, None, second[4] if additive else None, *(None,) * 7

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse("forward-mode derivative")


class Gemm(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        a, b, bias = arguments
        for_a, for_b = ctx.needs_input_grad[:2]
        out = _below_autograd(gemm, a, b, bias)
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
        ctx.save_for_forward(a, b)
        ctx.shapes = a.shape, b.shape, None if bias is None else bias.shape
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (a, b), (a_shape, b_shape, bias_shape) = ctx.saved_tensors, ctx.shapes
        grad_out = _with_packed_rows(gradients[0])
        grad_a = grad_b = grad_bias = None
        if b is not None:
            grad_a = gemm(grad_out, b.mT).sum_to_size(a_shape)
        if a is not None and len(b_shape) == 2:
            # A weight's gradient is one product over the rows of every batch.
            grad_b = gemm(a.flatten(0, -2).mT, grad_out.flatten(0, -2))
        elif a is not None:
            grad_b = gemm(a.mT, grad_out).sum_to_size(b_shape)
        if bias_shape is not None and ctx.needs_input_grad[2]:
            grad_bias = grad_out.sum_to_size(bias_shape)
        return grad_a, grad_b, grad_bias

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (a, b), (tangent_a, tangent_b, tangent_bias) = ctx.saved_tensors, tangents
        return gemm(tangent_a, b, gemm(a, tangent_b, tangent_bias))


def _recorder(function: Any, operator: Any) -> Callable[..., Any]:
    # The dispatcher leaves out trailing arguments that have their defaults.
    defaults = [argument.default_value for argument in operator._schema.arguments]

    def record(*arguments: object) -> Any:
        arguments = *arguments, *defaults[len(arguments) :]
        if not torch._C._are_functorch_transforms_active():
            return function.apply(*arguments)
        with enable_single_level_autograd_function():
            return function.apply(*arguments)

    return record


def _register(operator: Any, recorded: Callable[..., Any]) -> None:
    """Sends calls that need a derivative to `recorded`, and the others straight on."""
    below_autograd = torch._C._after_autograd_keyset
    redispatch = operator._handle.redispatch_boxed
    remaining_keys: dict[int, Any] = {}  # Making a key set costs more than finding one.

    def kernel(keys: Any, *arguments: object, **options: object) -> Any:
        backward = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if backward or forward_ad._current_level >= 0:
            return recorded(*arguments, **options)
        bits = keys.raw_repr()
        if bits not in remaining_keys:
            remaining_keys[bits] = keys & below_autograd
        return redispatch(remaining_keys[bits], *arguments, **options)

    library.impl(operator, kernel, "Autograd", with_keyset=True)


_register(flash_attn, composite_flash_attn)
_register(flash_attn_forward, _recorder(FlashAttention, flash_attn_forward))
_register(flash_attn_backward, _recorder(FlashAttentionGradient, flash_attn_backward))
_register(gemm, _recorder(Gemm, gemm))
