"""Quantising, and the product with 4-bit weights, in PyTorch's elementary operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gemm.formulas import BLOCK, bias_of_runs, plain_gemm, plain_grouped_gemm, widened
from .packing import MIDDLE, group_size_of, unpacked

E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6
LEAST_SCALE = 2.0**-126


def block_scales_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A NaN has no say in its block's."""
    sizes = F.pad(widened(x), (0, -x.shape[-1] % BLOCK)).abs().nan_to_num(0, torch.inf)
    largest: Tensor = sizes.unflatten(-1, (-1, BLOCK)).amax(-1)
    return (largest / largest.new_tensor(torch.finfo(dtype).max)).clamp(min=LEAST_SCALE)


def plain_quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values in float64 are left unrounded."""
    scales, largest = block_scales_of(x, dtype), torch.finfo(dtype).max
    values = (x / scales.repeat_interleave(BLOCK, -1)[..., : x.shape[-1]]).clamp(-largest, largest)
    return values if x.dtype == torch.float64 else values.to(dtype), scales


def dequantized(k: int, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """(..., K, N), in float32 or wider."""
    is_float = scales.dtype == torch.uint8
    numbers = unpacked(codes, is_float)[..., :k].mT
    groups = torch.arange(k, device=codes.device) // group_size_of(k, scales.shape[-2])
    if is_float:
        powers = (scales.int() << 23).view(torch.float32)
        return powers.new_tensor(E2M1)[numbers] * powers[..., groups, :]
    points = MIDDLE if zeros is None else zeros[..., groups, :] & 15
    return (numbers - points) * widened(scales)[..., groups, :]


def plain_gemm_4bit(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    order: Tensor | None = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
) -> Tensor:
    """The weights are rounded to the dtype of `x`."""
    weights = dequantized(x.shape[-1], codes, scales, zeros).to(x.dtype)
    x = x if order is None else x[..., order]
    if offs is None:
        out = plain_gemm(x, weights)
    else:
        out, bias = plain_grouped_gemm(x, weights, offs), bias_of_runs(bias, offs, len(x))
    return out if bias is None else (out + bias).to(x.dtype)
