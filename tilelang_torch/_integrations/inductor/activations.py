"""Recognises an activation that has been taken apart into elementary operators.

Each release of PyTorch spells GELU and SiLU in its own way, and models spell them by hand. So we do
not match spellings: we run the operators on a few hundred numbers, and compare the results. Only
analytic operators take part, and two short analytic formulas that agree there agree everywhere.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ..._families.gemm.formulas import ACTIVATIONS
from .nodes import (
    CAST,
    RESHAPES,
    aten,
    before_reshapes,
    is_contiguous,
    is_tensor,
    same_shape,
    value,
)

_ANALYTIC = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar),
    *(aten.neg.default, aten.reciprocal.default, aten.exp.default, aten.erf.default),
    *(aten.tanh.default, aten.sigmoid.default, aten.silu.default, aten.gelu.default),
}
_TOLERANCE = 1e-7  # Of the input: less than float32 rounds, and enough for a constant's ten digits.


@dataclass(frozen=True)
class Activation:
    name: str
    result: Node
    input_is_kept: bool
    """Whether something else reads the input, as the backward does."""


def activation_of(source: Node) -> Activation | None:
    """The activation that is applied to `source`, if nothing else reads the steps within it."""
    with _disable_current_modes():
        points, expected = _samples()
        results = {source: points}
        waiting = set(source.users)
        while waiting:
            node = min(waiting)
            waiting.remove(node)
            if (result := _evaluated(node, results, source)) is None:
                continue
            results[node] = result
            waiting.update(node.users)
            if value(node).dtype == value(source).dtype and is_contiguous(node):
                for name, wanted in expected.items():
                    if ((result - wanted).abs() <= _TOLERANCE * points.abs()).all():
                        return _isolated(name, node, source)
    return None


@cache
def _samples() -> tuple[Tensor, dict[str, Tensor]]:
    sizes = torch.logspace(-20, 16, 200, base=2, dtype=torch.float64, device="cpu")
    x = torch.cat([-sizes, sizes])
    return x, {name: function(x) for name, function in ACTIVATIONS.items() if name}


def _evaluated(node: Node, results: dict[Node, Tensor], source: Node) -> Tensor | None:
    """None unless the node is an elementwise function of `source` alone."""
    inputs = node.all_input_nodes
    if not (is_tensor(node) and inputs[0] in results):
        return None
    if value(node).dtype not in (value(source).dtype, torch.float32):
        return None
    first = results[inputs[0]]
    if node.target is CAST or node.target in RESHAPES:
        return first
    if node.target is aten.relu.default and first is results[source]:  # Then it bends only at 0.
        return first.relu()
    if node.target in _ANALYTIC and all(x in results and same_shape(x, node) for x in inputs):
        result: Tensor = node.target(*map_arg(node.args, results.get), **node.kwargs)
        return result
    return None


def _isolated(name: str, result: Node, source: Node) -> Activation | None:
    steps, waiting = {source}, [result]
    while waiting:
        if (node := waiting.pop()) not in steps:
            steps.add(node)
            waiting.extend(filter(is_tensor, node.all_input_nodes))
    shared = [step for step in steps - {result} if not steps.issuperset(step.users)]
    if any(before_reshapes(step) is not source for step in shared):
        return None
    return Activation(name, result, input_is_kept=bool(shared))
