"""Attention's derivatives."""

from contextvars import ContextVar
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from ..._base import fallbacks
from ..._base.autograd import (
    apply,
    below_autograd,
    in_backward,
    recorder,
    refuse_derivatives,
    register,
    with_packed_rows,
)
from ..._base.library import Call, in_order, named, names_of
from ..gemm.formulas import widened
from .formulas import plain_attention_gradients
from .operators import (
    composite_flash_attn,
    draw_seed,
    flash_attn,
    flash_attn_backward,
    flash_attn_forward,
    flash_attn_sinks_backward,
    keep_mask,
    unit_of_maxima,
)
from .options import PER_HEAD, options_in

drop_in_caller: ContextVar[int | None] = ContextVar("drop_in_caller", default=None)
"""The thread, if the call being recorded may hand its second derivative to PyTorch."""

_REFUSAL = (
    "flash_attn has no {} derivative. "
    "For plain attention, tilelang_torch.scaled_dot_product_attention hands that to PyTorch."
)
_FORWARD, _BACKWARD = names_of(flash_attn_forward), names_of(flash_attn_backward)
_DEFAULTS = named(flash_attn_forward)


def _gradients_by_name(names: list[str], **gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(map(gradients.get, names))


def _save(ctx: Any, call: Call) -> None:
    """Keeps arguments by name. A checkpoint may recompute the tensors, but not the seed: if it kept
    the results, it would draw another."""
    ctx.names = [name for name, x in call.items() if isinstance(x, Tensor) and name != "seed"]
    ctx.save_for_backward(*map(call.pop, ctx.names))
    ctx.others = call


def _saved(ctx: Any) -> Call:
    return dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.others)


class FlashAttention(_SingleLevelFunction):
    """Takes `flash_attn_forward`'s arguments. Each costs time, so the last may be left out."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        out, maxima, sums = below_autograd(flash_attn_forward, *arguments)
        _save(ctx, dict(zip(_FORWARD, arguments, strict=False), out=out, maxima=maxima, sums=sums))
        ctx.mark_non_differentiable(maxima)  # A shift, which `sums` makes up for.
        ctx.set_materialize_grads(False)
        ctx.drop_in_caller = drop_in_caller.get()
        return out, maxima, sums

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        grad_out, _, grad_sums = gradients
        if grad_out is None and grad_sums is None:
            return _gradients_by_name(_FORWARD)
        call = _DEFAULTS | _saved(ctx)
        needs = set(compress(_FORWARD, ctx.needs_input_grad))
        if call["block_table"] is not None:
            raise NotImplementedError(
                "flash_attn has no gradient with a block_table. Call it under torch.no_grad()."
            )
        for name in needs.intersection(PER_HEAD):
            raise NotImplementedError(f"flash_attn has no gradient for {name}. Detach them.")
        grad_out = torch.zeros_like(call["out"]) if grad_out is None else with_packed_rows(grad_out)
        call["grad_out"], call["mask_grad"] = grad_out, "attn_mask" in needs
        call["grad_sums"] = None if grad_sums is None else with_packed_rows(grad_sums)
        call["deterministic"] |= torch.are_deterministic_algorithms_enabled()

        # A second derivative by the formula would miss the sinks, which this call is not given.
        token = drop_in_caller.set(ctx.drop_in_caller if call["sinks"] is None else None)
        try:
            arguments = in_order(flash_attn_backward, call)
            dq, dk, dv, dmask = in_backward(flash_attn_backward, *arguments)
        finally:
            drop_in_caller.reset(token)
        dsinks = None
        if "sinks" in needs:
            call["unit"] = unit_of_maxima(call)
            dsinks = flash_attn_sinks_backward(*in_order(flash_attn_sinks_backward, call))
        dmask = dmask if call["mask_grad"] else None
        return _gradients_by_name(_FORWARD, q=dq, k=dk, v=dv, attn_mask=dmask, sinks=dsinks)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(_REFUSAL.format("forward-mode"))


class FlashAttentionGradient(_SingleLevelFunction):
    """Recorded under `create_graph=True`, which `torch.func.grad` always passes.

    So the first derivative runs on our kernels, and PyTorch is needed only if a second is taken.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        call = named(flash_attn_backward, arguments)
        _save(ctx, call | dict.fromkeys(("out", "maxima", "sums", "grad_sums")))
        ctx.drop_in_caller = drop_in_caller.get() if call["cu_seqlens_q"] is None else None
        return below_autograd(flash_attn_backward, *arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.drop_in_caller is None:
            raise NotImplementedError(_REFUSAL.format("second"))
        fallbacks.record("a second derivative is taken", ctx.drop_in_caller)
        call = _saved(ctx)
        names = "grad_out", "q", "k", "v", "attn_mask"
        grad_out, q, k, v, attn_mask = (call[name] for name in names)
        keep = keep_mask(q, k, call["dropout_p"], call["seed"])
        options = {name: call[name] for name in ("dropout_p", "is_causal", "scale", "window_size")}
        additive = attn_mask is not None and attn_mask.is_floating_point()

        def first_derivative(*inputs: Tensor) -> tuple[Tensor, ...]:
            *results, grad_scores = plain_attention_gradients(
                *(*map(widened, inputs), attn_mask)[:5],
                keep=keep,
                diagonal=k.shape[2] - q.shape[2] if call["lower_right"] else 0,
                **options | options_in(call),
            )
            if call["mask_grad"]:
                results.append(grad_scores.sum_to_size(attn_mask.shape))
            return tuple(results)

        inputs = grad_out, q, k, v, *([attn_mask] if additive else [])
        with torch.autocast(q.device.type, enabled=False):
            results, pull_back, *_ = torch.func.vjp(first_derivative, *inputs)
            second = pull_back(tuple(map(widened, gradients[: len(results)])))
        # The formula recomputes out, maxima and sums, so their share is already in the others'.
        return _gradients_by_name(_BACKWARD, **dict(zip(names, second, strict=False)))

    jvp = staticmethod(FlashAttention.jvp)


def recorded_flash_attn(*arguments: Any, scale: float | None = None) -> Any:
    """What autograd would make of `flash_attn`, without the two trips through the dispatcher."""
    q, k, v, attn_mask, dropout_p, is_causal = arguments
    seed = draw_seed(q, dropout_p)
    return apply(FlashAttention, q, k, v, attn_mask, dropout_p, seed, is_causal, scale)[0]


refuse_derivatives(flash_attn_sinks_backward, _REFUSAL.format("second"))
register(flash_attn, composite_flash_attn)
register(flash_attn_forward, partial(apply, FlashAttention))
register(flash_attn_backward, recorder(FlashAttentionGradient, flash_attn_backward))
