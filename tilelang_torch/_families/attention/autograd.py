"""Attention's derivatives."""

from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from ..._base import fallbacks
from ..._base.autograd import below_autograd, recorder, register, with_packed_rows
from ..gemm.formulas import widened
from .formulas import plain_attention_gradients
from .operators import (
    composite_flash_attn,
    flash_attn,
    flash_attn_backward,
    flash_attn_forward,
    flash_attn_sinks_backward,
    keep_mask,
    unit_of_maxima,
)

drop_in_caller: ContextVar[int | None] = ContextVar("drop_in_caller", default=None)
"""The thread, if the call being recorded may hand its second derivative to PyTorch."""

_NAMES = {
    operator: [argument.name for argument in operator._schema.arguments]
    for operator in (flash_attn_forward, flash_attn_backward)
}


def _refuse(derivative: str) -> NoReturn:
    raise NotImplementedError(
        f"flash_attn has no {derivative}. "
        "For plain attention, tilelang_torch.scaled_dot_product_attention hands that to PyTorch."
    )


def _gradients_by_name(operator: Any, **gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(map(gradients.get, _NAMES[operator]))


class FlashAttention(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        q, k, v, attn_mask, ctx.dropout_p, seed, *ctx.options = arguments[:9]
        # A checkpoint that keeps the results would still draw a saved seed again, perhaps another.
        ctx.seed = seed
        ctx.window_size, ctx.softcap, slopes, *offsets, ctx.max_seqlen_q = arguments[9:15]
        block_table, sinks, ctx.deterministic = arguments[15:]
        out, maxima, sums = below_autograd(flash_attn_forward, *arguments)
        ctx.save_for_backward(q, k, v, out, maxima, sums, attn_mask, sinks, slopes, *offsets)
        ctx.mark_non_differentiable(maxima)  # A shift, which `sums` makes up for.
        ctx.set_materialize_grads(False)
        ctx.drop_in_caller = drop_in_caller.get()
        ctx.is_paged = block_table is not None
        return out, maxima, sums

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        grad_out, _, grad_sums = gradients
        if grad_out is None and grad_sums is None:
            return _gradients_by_name(flash_attn_forward)
        q, k, v, out, maxima, sums, attn_mask, sinks, slopes, *offsets = ctx.saved_tensors
        needs = dict(zip(_NAMES[flash_attn_forward], ctx.needs_input_grad, strict=True))
        if ctx.is_paged:
            raise NotImplementedError(
                "flash_attn has no gradient with a block_table. Call it under torch.no_grad()."
            )
        if needs["alibi_slopes"]:
            raise NotImplementedError("flash_attn has no gradient for alibi_slopes. Detach them.")
        grad_out = torch.zeros_like(out) if grad_out is None else with_packed_rows(grad_out)
        grad_sums = None if grad_sums is None else with_packed_rows(grad_sums)
        deterministic = ctx.deterministic or torch.are_deterministic_algorithms_enabled()

        # A second derivative by the formula would miss the sinks, which this call is not given.
        token = drop_in_caller.set(ctx.drop_in_caller if sinks is None else None)
        try:
            dq, dk, dv, dmask = flash_attn_backward(
                *(grad_out, q, k, v, out, maxima, sums, attn_mask, ctx.dropout_p, ctx.seed),
                *(*ctx.options, needs["attn_mask"], deterministic, grad_sums),
                *(ctx.window_size, ctx.softcap, slopes, *offsets, ctx.max_seqlen_q),
            )
        finally:
            drop_in_caller.reset(token)
        dsinks = None
        if needs["sinks"]:
            unit = unit_of_maxima(q, attn_mask, ctx.options[1], ctx.softcap, slopes)
            dsinks = flash_attn_sinks_backward(grad_out, out, maxima, sums, grad_sums, sinks, unit)
        dmask = dmask if needs["attn_mask"] else None
        return _gradients_by_name(
            flash_attn_forward, q=dq, k=dk, v=dv, attn_mask=dmask, sinks=dsinks
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse("forward-mode derivative")


class FlashAttentionGradient(_SingleLevelFunction):
    """Recorded under `create_graph=True`, which `torch.func.grad` always passes.

    So the first derivative runs on our kernels, and PyTorch is needed only if a second is taken.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        grad_out, q, k, v, _, _, _, attn_mask, ctx.dropout_p, seed, *ctx.options = arguments[:15]
        _, ctx.window_size, ctx.softcap, _, query_offsets, *_ = arguments[15:]
        ctx.save_for_backward(grad_out, q, k, v, attn_mask, seed)
        ctx.drop_in_caller = drop_in_caller.get() if query_offsets is None else None
        return below_autograd(flash_attn_backward, *arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.drop_in_caller is None:
            _refuse("second derivative")
        fallbacks.record("a second derivative is taken", ctx.drop_in_caller)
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
                window_size=ctx.window_size,
                softcap=ctx.softcap,
            )
            return *results, *([grad_scores.sum_to_size(attn_mask.shape)] if mask_grad else [])

        inputs = grad_out, q, k, v, *([attn_mask] if additive else [])
        with torch.autocast(q.device.type, enabled=False):
            results, pull_back, *_ = torch.func.vjp(first_derivative, *inputs)
            second = pull_back(tuple(map(widened, gradients[: len(results)])))
        # The formula recomputes out, maxima and sums, so their share is already in the others'.
        names = "grad_out", "q", "k", "v", "attn_mask"
        return _gradients_by_name(flash_attn_backward, **dict(zip(names, second, strict=False)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse("forward-mode derivative")


class SinksGradient(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return below_autograd(flash_attn_sinks_backward, *arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        _refuse("second derivative")


register(flash_attn_sinks_backward, recorder(SinksGradient, flash_attn_sinks_backward))
register(flash_attn, composite_flash_attn)
register(flash_attn_forward, recorder(FlashAttention, flash_attn_forward))
register(flash_attn_backward, recorder(FlashAttentionGradient, flash_attn_backward))
