"""FlexAttention's inner operators, with their fake kernels and their derivative.

csrc/families/attention/ops/flex.cpp says how their lists are laid out.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from ..._base.autograd import apply, below_autograd, refuse_derivatives, register, with_packed_rows
from ..._base.library import Call, in_order, named, register_fake
from ..attention.operators import empty_in_order_of, fake_forward

flex_forward = torch.ops.tilelang._flex_attention_forward.default
flex_backward = torch.ops.tilelang._flex_attention_backward.default

LISTS = "counts", "indices", "full_counts", "full_indices"
_SAVED = "q", "k", "v", "out", "maxima", "sums", *LISTS


def wanted_of(call: Call) -> list[int]:
    """The places in `captured` of the tensors that the backward gives a gradient."""
    return [place for place in range(1, len(call["captured"])) if call["wanted"] >> place - 1 & 1]


def unit_of_maxima(call: Call) -> float:
    """What the maxima lack of their scale. See `late_scale` in kernels/scores.py."""
    scale: float = call["reals"][0]
    return scale if call["score"] == "score" and scale > 0 else 1.0


def _fake_backward(call: Call) -> tuple[Tensor, ...]:
    elements = sum(call["captured"][place].numel() for place in wanted_of(call))
    gradients = (empty_in_order_of(call[name], call[name].shape[3]) for name in "qkv")
    return *gradients, call["q"].new_empty(elements, dtype=torch.float32)


class FlexAttention(_SingleLevelFunction):
    """Autograd sees no tensor inside a list, so the captured ones come one by one."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> Any:
        call = call | dict(zip("qkv", tensors, strict=False)) | {"captured": list(tensors[3:])}
        out, maxima, sums = below_autograd(flex_forward, *in_order(flex_forward, call))
        call |= {"out": out, "maxima": maxima, "sums": sums}
        ctx.save_for_backward(*map(call.pop, _SAVED), *call.pop("captured"))
        ctx.others = call
        ctx.mark_non_differentiable(maxima)
        ctx.set_materialize_grads(False)
        return out, maxima, sums

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        grad_out, _, grad_sums = gradients
        saved = ctx.saved_tensors
        call = ctx.others | dict(zip(_SAVED, saved, strict=False))
        call["captured"] = captured = list(saved[len(_SAVED) :])
        call["wanted"] = sum(needs << bit for bit, needs in enumerate(ctx.needs_input_grad[5:]))
        call["grad_out"] = (
            torch.zeros_like(call["out"]) if grad_out is None else with_packed_rows(grad_out)
        )
        call["grad_sums"] = None if grad_sums is None else with_packed_rows(grad_sums)
        call["deterministic"] = torch.are_deterministic_algorithms_enabled()
        if call["wanted"] and forbids_atomic_adds():
            raise RuntimeError(
                "flex_attention adds up a captured tensor's gradient in no fixed order. Detach "
                "that tensor, or pass warn_only=True to torch.use_deterministic_algorithms."
            )
        dq, dk, dv, packed = flex_backward(*in_order(flex_backward, call))
        d_captured: list[Tensor | None] = [None] * len(captured)
        start = 0
        for place in wanted_of(call):
            tensor = captured[place]
            d_captured[place] = (
                packed.narrow(0, start, tensor.numel()).view(tensor.shape).to(tensor.dtype)
            )
            start += tensor.numel()
        return None, dq, dk, dv, *d_captured

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError("flex_attention has no forward-mode derivative.")


def forbids_atomic_adds() -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


def _record(*arguments: Any) -> Any:
    call = named(flex_forward, arguments)
    tensors = *map(call.pop, "qkv"), *call.pop("captured")
    return apply(FlexAttention, call, *tensors)


register_fake(flex_forward, fake_forward)
register_fake(flex_backward, _fake_backward)
register(flex_forward, _record)
refuse_derivatives(flex_backward, "flex_attention has no second derivative.")
