"""The matrix products' derivatives, which are products too."""

from typing import Any

from torch.autograd.function import _SingleLevelFunction

from .autograd import below_autograd, recorder, register, with_packed_rows
from .gemm import gemm


class Gemm(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        a, b, bias = arguments
        for_a, for_b = ctx.needs_input_grad[:2]
        out = below_autograd(gemm, a, b, bias)
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
        ctx.save_for_forward(a, b)
        ctx.shapes = a.shape, b.shape, None if bias is None else bias.shape
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (a, b), (a_shape, b_shape, bias_shape) = ctx.saved_tensors, ctx.shapes
        grad_out = with_packed_rows(gradients[0])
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


register(gemm, recorder(Gemm, gemm))
