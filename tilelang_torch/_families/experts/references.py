"""How the expert layer's results are judged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._base.accuracy import precision_of
from ..._base.library import Call
from ..._base.references import Precision, Reference, Results
from .formulas import plain_products, plain_sum
from .operators import DIFFERENTIABLE, experts, experts_backward, experts_forward

GATE = ("activation", "interleaved", "alpha", "limit", "offset")


def _first_product(call: Call) -> Tensor:
    return plain_products(*(call[name] for name in ("x", "index", "up", "up_bias")))


def _rest(call: Call, products: Tensor) -> Tensor:
    tensors = (call[name] for name in ("index", "weights", "down", "down_bias"))
    return plain_sum(products, *tensors, **{name: call[name] for name in GATE})


def _forward(call: Call, precision: Precision) -> Results:
    call = {name: precision(value) for name, value in call.items()}
    products = _first_product(call)
    return {"the result": _rest(call, products), "products": products}


def _wanted(call: Call) -> dict[str, int]:
    given = {name: bit for bit, name in enumerate(DIFFERENTIABLE) if call[name] is not None}
    return {name: bit for name, bit in given.items() if call["wanted"] >> bit & 1}


@torch.enable_grad()
def _backward(call: Call, precision: Precision) -> Results:
    """At the products that the forward kept, since a limit's slope jumps as they round."""
    call = {name: precision(value) for name, value in call.items()}
    leaves = {name: call[name].detach().requires_grad_() for name in _wanted(call)}
    products = _first_product(call | leaves)
    out = _rest(call | leaves, products - products.detach() + call["products"])
    found = torch.autograd.grad(out, [*leaves.values()], call["grad_out"], materialize_grads=True)
    return {f"the gradient of {name}": each for name, each in zip(leaves, found, strict=True)}


def _observed_backward(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    return [results[bit] for bit in _wanted(call).values()]


REFERENCES = {
    experts: Reference(lambda *given: {"the result": _forward(*given)["the result"]}),
    experts_forward: Reference(_forward),
    experts_backward: Reference(
        _backward, _observed_backward, least_precision=lambda call: precision_of(call["x"].dtype)
    ),
}
