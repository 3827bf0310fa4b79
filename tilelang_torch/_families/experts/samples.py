"""The layers that the commands call."""

import torch

from ..._base.cases import Subject, Tensors
from ..._base.library import Call
from .operators import DIFFERENTIABLE, experts, experts_backward

SIZES = "tokens,size,width,experts,chosen"


def _layer(
    tensor: Tensors,
    tokens: int,
    size: int,
    width: int,
    count: int,
    chosen: int,
    *,
    interleaved: bool = False,
) -> Call:
    """Its matrices lie as Linears' weights do. An interleaved one is gpt-oss's layer instead."""
    x = tensor(tokens, size) / size**0.5
    index = torch.arange(tokens * chosen, device=x.device).view(tokens, chosen) * 7 // 3 % count
    call = {"x": x, "index": index, "weights": tensor(tokens, chosen).float()}
    if not interleaved:
        return call | {
            "up": tensor(count, 2 * width, size).mT,
            "down": tensor(count, size, width).mT,
        }
    return call | {
        "up": tensor(count, size, 2 * width),
        "down": tensor(count, width, size),
        "up_bias": tensor(count, 2 * width),
        "down_bias": tensor(count, size),
        "interleaved": True,
        "alpha": 1.702,
        "limit": 2.0,
        "offset": 1.0,
    }


def _backward(tensor: Tensors, *sizes: int, interleaved: bool = False) -> Call:
    call = _layer(tensor, *sizes, interleaved=interleaved)
    matrices = sum(1 << DIFFERENTIABLE.index(name) for name in ("up", "down"))
    return call | {
        "grad_out": tensor(*call["x"].shape),
        "products": tensor(call["index"].numel(), call["up"].shape[2]),
        "wanted": (1 << len(DIFFERENTIABLE)) - 1,
        "by_columns": 0 if interleaved else matrices,
    }


EXPERTS = Subject("experts", experts, SIZES, _layer, {"interleaved": bool})
BACKWARD = Subject("experts_backward", experts_backward, SIZES, _backward, {"interleaved": bool})
