"""Attention's derivatives."""

from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from .. import _fallbacks
from .._formulas import plain_attention_gradients, widened
from .attention import (
    composite_flash_attn,
    flash_attn,
    flash_attn_backward,
    flash_attn_forward,
    keep_mask,
)
from .autograd import below_autograd, recorder, register, with_packed_rows

within_drop_in = ContextVar("within_drop_in", default=False)
"""Whether the call being recorded may hand its second derivative to PyTorch, or must raise."""


def _refuse(derivative: str) -> NoReturn:
    raise NotImplementedError(
        f"flash_attn has no {derivative}. "
        "Call tilelang_torch.scaled_dot_product_attention, which hands that to PyTorch."
    )


class FlashAttention(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        q, k, v, attn_mask, ctx.dropout_p, seed, *ctx.options = arguments
        out, maxima, sums = below_autograd(flash_attn_forward, *arguments)
        ctx.save_for_backward(q, k, v, out, maxima, sums, attn_mask, seed)
        ctx.mark_non_differentiable(maxima)  # A shift, which `sums` makes up for.
        ctx.set_materialize_grads(False)
        ctx.within_drop_in = within_drop_in.get()
        return out, maxima, sums

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        grad_out, _, grad_sums = gradients
        if grad_out is None and grad_sums is None:
            return (None,) * 9
        *tensors, seed = ctx.saved_tensors
        if grad_out is None:
            grad_out = torch.zeros_like(tensors[3])
        mask_grad = tensors[-1] is not None and ctx.needs_input_grad[3]
        token = within_drop_in.set(ctx.within_drop_in)
        try:
            dq, dk, dv, dmask = flash_attn_backward(
                with_packed_rows(grad_out),
                *tensors,
                ctx.dropout_p,
                seed,
                *ctx.options,
                mask_grad,
                torch.are_deterministic_algorithms_enabled(),
                None if grad_sums is None else with_packed_rows(grad_sums),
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
        grad_out, q, k, v, _, _, _, attn_mask, ctx.dropout_p, seed, *ctx.options, _ = arguments
        ctx.save_for_backward(grad_out, q, k, v, attn_mask, seed)
        ctx.within_drop_in = within_drop_in.get()
        return below_autograd(flash_attn_backward, *arguments)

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
        return *second[:4], None, None, None, second[4] if additive else None, *(None,) * 8

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse("forward-mode derivative")


register(flash_attn, composite_flash_attn)
register(flash_attn_forward, recorder(FlashAttention, flash_attn_forward))
register(flash_attn_backward, recorder(FlashAttentionGradient, flash_attn_backward))
