"""The expert layer's gradients. Beside its inputs it keeps only the first product."""

from typing import Any, NoReturn

from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from ..._base.autograd import (
    below_autograd,
    lies_by_columns,
    recorder,
    refuse_derivatives,
    register,
    with_packed_rows,
)
from ..._base.library import named
from .operators import DIFFERENTIABLE, experts, experts_backward, experts_forward

TENSORS = 7  # They come before the gate's options.
PLACES = [list(named(experts)).index(name) for name in DIFFERENTIABLE]
ONLY_FIRST = (
    "experts has only first derivatives, in reverse mode. For others, write the layer with "
    "grouped_gemm."
)


class Experts(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        out, products = below_autograd(experts_forward, *arguments)
        ctx.save_for_backward(products, *arguments[:TENSORS])
        ctx.options = arguments[TENSORS:]
        ctx.mark_non_differentiable(products)
        ctx.set_materialize_grads(False)
        return out, products

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if gradients[0] is None:
            return tuple(results)
        products, *tensors = ctx.saved_tensors
        needed = {bit: place for bit, place in enumerate(PLACES) if ctx.needs_input_grad[place]}
        # A matrix's gradient lies as it does, so that adding it to a parameter's needs no copy.
        turned = [
            bit
            for bit, at in needed.items()
            if tensors[at].dim() == 3 and lies_by_columns(tensors[at])
        ]
        masks = (sum(1 << bit for bit in bits) for bits in (needed, turned))
        change = with_packed_rows(gradients[0])
        found = experts_backward(change, products, *masks, *tensors, *ctx.options)
        for bit, place in needed.items():
            results[place] = found[bit]
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(ONLY_FIRST)


_record = recorder(Experts, experts_forward)
register(experts, lambda *arguments: _record(*arguments)[0])
register(experts_forward, _record)
refuse_derivatives(experts_backward, ONLY_FIRST)
