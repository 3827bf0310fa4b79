"""The expert layer in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from ..gemm.formulas import ACTIVATIONS, plain_gemm


def plain_gate(
    products: Tensor,
    width: int,
    activation: str = "silu",
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    step = 2 if interleaved else 1
    gate, up = (
        products[..., : step * width : step],
        products[..., 1 if interleaved else width :: step],
    )
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    opened = ACTIVATIONS[activation](gate) if alpha == 1 else gate * (alpha * gate).sigmoid()
    return opened if products.shape[-1] == width else opened * (up + offset)


def plain_products(x: Tensor, index: Tensor, up: Tensor, up_bias: Tensor | None) -> Tensor:
    """The first product's rows, sorted by expert. Those of other ranks' experts are zero."""
    runs = [
        plain_gemm(x[torch.where(index == expert)[0]], matrix, _row(up_bias, expert))
        for expert, matrix in enumerate(up)
    ]
    return torch.cat([*runs, x.new_zeros(index.numel() - sum(map(len, runs)), up.shape[2])])


def plain_sum(
    products: Tensor,
    index: Tensor,
    weights: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    **gate: Any,
) -> Tensor:
    """The rest of the layer."""
    hidden = plain_gate(products, down.shape[1], **gate)
    dtype = torch.promote_types(products.dtype, weights.dtype)
    out, first = products.new_zeros(len(index), down.shape[2], dtype=dtype), 0
    for expert, matrix in enumerate(down):
        token, choice = torch.where(index == expert)
        results = plain_gemm(hidden[first : first + len(token)], matrix, _row(down_bias, expert))
        out = out.index_add(0, token, results * weights[token, choice, None])
        first += len(token)
    return out.to(products.dtype)


def plain_experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    **gate: Any,
) -> Tensor:
    return plain_sum(plain_products(x, index, up, up_bias), index, weights, down, down_bias, **gate)


def _row(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert]
