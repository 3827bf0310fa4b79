"""The expert layer's operators, and their fake kernels for tracing."""

import torch
from torch import Tensor

from ..._base import autocast
from ..._base.library import Call, register_fake

experts = torch.ops.tilelang.experts.default
experts_forward = torch.ops.tilelang.experts_forward.default
experts_backward = torch.ops.tilelang.experts_backward.default

DIFFERENTIABLE = ("x", "weights", "up", "down", "up_bias", "down_bias")
"""In the order of the backward's results, and of the bits of its `wanted` and `by_columns`."""


def _fake_forward(call: Call) -> tuple[Tensor, Tensor]:
    x, index, up, down = (call[name] for name in ("x", "index", "up", "down"))
    if (x.dim(), index.dim(), up.dim(), down.dim()) != (2, 2, 3, 3):
        shapes = ", ".join(
            f"{name} {tuple(call[name].shape)}" for name in ("x", "index", "up", "down")
        )
        raise RuntimeError(
            f"experts: the shapes are {shapes}. Give (tokens, size), (tokens, choices), "
            "(experts, size, 2 * width) and (experts, width, size)."
        )
    return x.new_empty(x.shape), x.new_empty(index.numel(), up.shape[2])


def _fake_backward(call: Call) -> tuple[Tensor, ...]:
    def gradient(bit: int, primal: Tensor | None) -> Tensor:
        if primal is None or not call["wanted"] >> bit & 1:
            nothing: Tensor = call["x"].new_empty(0)
            return nothing
        if call["by_columns"] >> bit & 1:
            return primal.new_empty(primal.mT.shape).mT
        return primal.new_empty(primal.shape)

    return tuple(gradient(bit, call[name]) for bit, name in enumerate(DIFFERENTIABLE))


register_fake(experts, lambda call: _fake_forward(call)[0])
register_fake(experts_forward, _fake_forward)
register_fake(experts_backward, _fake_backward)
autocast.register(experts, keeps="weights")
