"""The matrix products' derivatives, which are products too."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from ..._base.autograd import (
    below_autograd,
    recorder,
    refuse_derivatives,
    register,
    with_packed_rows,
)
from .formulas import ACTIVATIONS, times_slope
from .operators import gemm, gemm_forward, grouped_gemm, scaled_gemm

# The places of the arguments that gemm and gemm_forward share.
A, B, BIAS, ACTIVATION, RESIDUAL, UP, UP_BIAS = range(7)


def _save(ctx: Any, arguments: Any, product: Tensor | None, up_product: Tensor | None) -> None:
    a, b, _, ctx.activation, _, up, _ = arguments
    left = a if _needs(ctx, B) or _needs(ctx, UP) else None
    rights = (b, up) if _needs(ctx, A) else (None, None)
    ctx.save_for_backward(left, *rights, product, up_product)
    ctx.save_for_forward(a, b, up, product, up_product)
    ctx.shapes = [getattr(argument, "shape", None) for argument in arguments]


def _needs(ctx: Any, place: int) -> bool:
    return bool(ctx.needs_input_grad[place])


def _plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first + second


def _gradients(
    ctx: Any, grad_out: Tensor | None, grad_product: Tensor | None, grad_up: Tensor | None
) -> tuple[Tensor | None, ...]:
    a, b, up, product, up_product = ctx.saved_tensors
    if grad_out is not None:
        gated = grad_out
        if up_product is not None:
            grad_up = _plus(grad_up, grad_out * ACTIVATIONS[ctx.activation](product))
            gated = grad_out * up_product
        grad_product = _plus(grad_product, times_slope(gated, ctx.activation, product))

    totals: list[Tensor | None] = [None] * len(ctx.shapes)
    totals[RESIDUAL] = grad_out
    for change, right, weight, bias in ((grad_product, b, B, BIAS), (grad_up, up, UP, UP_BIAS)):
        if change is None or ctx.shapes[weight] is None:
            continue
        totals[bias] = change = with_packed_rows(change)
        if _needs(ctx, A):
            totals[A] = gemm(change, right.mT, totals[A])
        if _needs(ctx, weight) and len(ctx.shapes[weight]) == 2:
            # A weight's gradient is one product over the rows of every batch.
            totals[weight] = gemm(a.flatten(0, -2).mT, change.flatten(0, -2))
        elif _needs(ctx, weight):
            totals[weight] = gemm(a.mT, change)
    return tuple(
        total.sum_to_size(shape) if total is not None and _needs(ctx, place) else None
        for place, (total, shape) in enumerate(zip(totals, ctx.shapes, strict=True))
    )


def _tangents(ctx: Any, tangents: Any) -> tuple[Tensor, Tensor, Tensor]:
    a, b, up, product, up_product = ctx.saved_tensors

    def of_product(right: Tensor, weight: int, bias: int) -> Tensor:
        first, second = (
            torch.zeros_like(primal) if tangents[place] is None else tangents[place]
            for primal, place in ((a, A), (right, weight))
        )
        total: Tensor = gemm(first, right, gemm(a, second, tangents[bias]))
        return total

    tangent_product, tangent_up = of_product(b, B, BIAS), a.new_empty(0)
    tangent = times_slope(tangent_product, ctx.activation, product)
    if up is not None:
        tangent_up = of_product(up, UP, UP_BIAS)
        tangent = tangent * up_product + ACTIVATIONS[ctx.activation](product) * tangent_up
    if tangents[RESIDUAL] is not None:
        tangent = tangent + tangents[RESIDUAL]
    return tangent, tangent_product, tangent_up


class LinearGemm(_SingleLevelFunction):
    """With neither an activation nor a gate, nothing of the result's size is saved."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        out = below_autograd(gemm, *arguments)
        _save(ctx, arguments, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _gradients(ctx, gradients[0], None, None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _tangents(ctx, tangents)[0]


class FusedGemm(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        out, product, up_product = below_autograd(gemm_forward, *arguments)
        _save(ctx, arguments, product, None if arguments[UP] is None else up_product)
        ctx.set_materialize_grads(False)
        return out, product, up_product

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _gradients(ctx, *gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        tangent, tangent_product, tangent_up = _tangents(ctx, tangents)
        own = tangent.clone() if tangent is tangent_product else tangent
        return own, tangent_product, tangent_up


def _is_packed(tensor: Tensor, dimension: int) -> bool:
    """A symbolic stride does not count, since a tracer may be unable to compare it."""
    stride = tensor.stride(dimension)
    return isinstance(stride, int) and stride == 1


class GroupedGemm(_SingleLevelFunction):
    """In every form, the gradients are the grouped products of a plain one's."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        a, b, offs = arguments
        out = below_autograd(grouped_gemm, *arguments)
        ctx.save_for_backward(a if _needs(ctx, B) else None, b if _needs(ctx, A) else None, offs)
        ctx.save_for_forward(a, b, offs)
        ctx.by_columns = [_is_packed(x, -2) and not _is_packed(x, -1) for x in (a, b)]
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        a, b, offs = ctx.saved_tensors
        change = gradients[0]
        if not (_is_packed(change, -1) or _is_packed(change, -2)):  # As that of a sum is.
            change = change.contiguous()

        def product(place: int, left: Tensor, right: Tensor) -> Any:
            """It lies as its primal does, so a weight's needs no copy."""
            if ctx.by_columns[place]:
                return grouped_gemm(right.mT, left.mT, offs).mT
            return grouped_gemm(left, right, offs)

        grad_a = product(A, change, b.mT) if _needs(ctx, A) else None
        return grad_a, product(B, a.mT, change) if _needs(ctx, B) else None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        a, b, offs = ctx.saved_tensors
        pairs = (tangents[A], b), (a, tangents[B])
        return _plus(
            *(None if x is None or y is None else grouped_gemm(x, y, offs) for x, y in pairs)
        )


_record_linear, _record_fused = recorder(LinearGemm, gemm), recorder(FusedGemm, gemm_forward)


def _record_gemm(*arguments: object) -> Any:
    is_linear = all(
        arguments[place] is None for place in (ACTIVATION, UP) if place < len(arguments)
    )
    return _record_linear(*arguments) if is_linear else _record_fused(*arguments)[0]


register(gemm, _record_gemm)
register(gemm_forward, _record_fused)
register(grouped_gemm, recorder(GroupedGemm, grouped_gemm))
refuse_derivatives(
    scaled_gemm,
    "scaled_gemm has no derivative, like torch._scaled_mm. Call it inside an "
    "autograd.Function that quantises the gradients as your recipe needs.",
)
