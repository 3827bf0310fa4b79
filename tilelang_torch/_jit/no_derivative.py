"""Tells autograd what a kernel wrote, so that asking for a derivative through it raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from .._base.library import define

_REMEDY = "Give it one with tilelang_torch.custom_op(..., backward=...), or detach its inputs."


def sources(read: Sequence[Tensor], written: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that a gradient would have to reach. Call it before the kernel writes."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in (*read, *written)
    ):
        raise NotImplementedError(
            "a tile kernel has no forward-mode derivative. Detach its inputs, or call it from a "
            "torch.autograd.Function with a jvp."
        )
    if not torch.is_grad_enabled():
        return []
    found = [each for each in (*read, *written) if each.requires_grad]
    # A step of an optimiser leaves each parameter a leaf, and so loses no gradient.
    updated = {id(each) for each in map(_parameter_of, written) if each is not None}
    if all(id(_parameter_of(each)) in updated for each in found):
        return []
    if updated:
        raise RuntimeError(
            "a kernel writes to a leaf tensor that requires grad, and reads another tensor "
            "that does. Call it under torch.no_grad()."
        )
    return found


def _parameter_of(tensor: Tensor) -> Tensor | None:
    """The leaf that requires grad, if the tensor is one or a view of one."""
    for each in (tensor._base, tensor):
        if each is not None and each.requires_grad and each.is_leaf:
            return each
    return None


def mark(written: Sequence[Tensor], sources: Sequence[Tensor], name: str) -> None:
    with enable_single_level_autograd_function():
        for tensor in written:  # One at a time, as autograd requires of views.
            if tensor.is_floating_point():
                _Written.apply(tensor, name, *sources)  # type: ignore[attr-defined]


class _Written(torch.autograd.function._SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.name, ctx.inputs = name, [(each.shape, each.dtype) for each in (tensor, *sources)]
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        zero = torch.ops.tilelang._refuse_gradient(gradients[0].detach(), ctx.name)
        own, *others = (zero.to(dtype).expand(shape) for shape, dtype in ctx.inputs)
        return own, None, *others


def _refuse_gradient(gradient: Tensor, name: str) -> Tensor:
    """An operator, since `torch.compile` traces a backward that may never run.

    It also passes zeros for each result that the loss does not use, and those need no derivative.
    """
    if gradient.float().any():
        raise RuntimeError(f"the kernel {name} has no derivative. {_REMEDY}")
    return gradient.new_zeros(())


define(
    "_refuse_gradient(Tensor gradient, str name) -> Tensor",
    _refuse_gradient,
    lambda gradient, _: gradient.new_empty(()),
    torch.Tag.cudagraph_unsafe,
)
