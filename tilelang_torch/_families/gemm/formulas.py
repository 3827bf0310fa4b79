"""The product and its epilogues in PyTorch's elementary operators, and their slopes."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, starmap

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128  # The values along K that share a scale.
ALIGNED = 4  # The scales in 16 bytes.

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def plain_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Accumulates in float32 or wider, as PyTorch does, without its slow 16-bit CPU kernels."""
    product = (widened(a) @ widened(b)).to(a.dtype)
    return product if bias is None else product + bias


def plain_grouped_gemm(a: Tensor, b: Tensor, offs: Tensor | None = None) -> Tensor:
    """Reads the offsets on the host."""
    if offs is None:
        return plain_gemm(a, b)
    if a.dim() == 3:
        return plain_grouped_gemm(b.mT, a.mT, offs).mT
    ends = [0, *offs.tolist()]
    runs = list(starmap(slice, pairwise(ends)))
    if b.dim() == 2:
        none = a.new_empty(0, a.shape[0], b.shape[1])
        return torch.cat([none, *(plain_gemm(a[:, run], b[run])[None] for run in runs)])
    rest = a.new_zeros(a.shape[0] - ends[-1], b.shape[2])
    return torch.cat([*(plain_gemm(a[run], each) for run, each in zip(runs, b, strict=True)), rest])


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def times_slope(change: Tensor, activation: str | None, product: Tensor) -> Tensor:
    """`change` times the activation's derivative at `product`."""
    result: Tensor = change
    if activation == "relu":
        result = torch.ops.aten.threshold_backward(change, product, 0)
    elif activation in ("gelu", "gelu_tanh"):
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        result = torch.ops.aten.gelu_backward(change, product, approximate=approximate)
    elif activation == "silu" and not torch.is_grad_enabled():
        result = torch.ops.aten.silu_backward(change, product)  # It has no derivative itself.
    elif activation == "silu":
        gate = widened(product).sigmoid()
        result = (change * gate * (1 + product * (1 - gate))).to(change.dtype)
    return result


def plain_fused_gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """Each step rounds to the inputs' dtype."""
    out = ACTIVATIONS[activation](plain_gemm(a, b, bias))
    if up is not None:
        out = out * plain_gemm(a, up, up_bias)
    return out if residual is None else out + residual


def bias_of_runs(bias: Tensor | None, offs: Tensor, rows: int) -> Tensor | None:
    """That of each row's group, and zero after the last."""
    groups = torch.searchsorted(
        offs.contiguous(), torch.arange(rows, device=offs.device), right=True
    )
    return None if bias is None else F.pad(bias, (0, 0, 0, 1))[groups]


def _times_scales(operand: Tensor, scales: Tensor) -> Tensor:
    """A dimension of the scales that does not broadcast has one for each block."""
    for dimension in range(-min(scales.dim(), 2), 0):
        size = operand.shape[dimension]
        if scales.shape[dimension] not in (1, size):
            scales = scales.repeat_interleave(BLOCK, dimension).narrow(dimension, 0, size)
    return operand.to(scales.dtype) * scales


def plain_scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    *,
    out_dtype: torch.dtype,
) -> Tensor:
    """Works in the dtype of the scales, and rounds to `out_dtype` unless that is float64."""
    wide = scale_a.dtype
    left, right = _times_scales(a, scale_a), _times_scales(b, scale_b)
    out = plain_grouped_gemm(left, right, offs)
    bias = bias if offs is None else bias_of_runs(bias, offs, len(a))
    out = out if bias is None else out + bias
    if out_dtype.itemsize == 1:
        out = out.clamp(torch.finfo(out_dtype).min, torch.finfo(out_dtype).max)
    return out if wide == torch.float64 else out.to(out_dtype)
