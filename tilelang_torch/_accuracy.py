"""The accuracy rule that tests, benchmarks and the demo hold every result to.

Against float64, no element's error may exceed twice the worst error of the plain formula in the
same dtype, plus max(eps, 1e-5) of the largest reference value, plus 1e-5.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """The formula, with each step rounded to the inputs' dtype. KV heads may be grouped."""
    group = q.shape[-3] // k.shape[-3]
    k, v = (tensor.repeat_interleave(group, -3) for tensor in (k, v))
    scores = plain_gemm(q, k.mT) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(hidden, -math.inf)
    return plain_gemm(scores.softmax(-1), v)


def plain_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Accumulates in float32 or wider, as PyTorch does, without its slow 16-bit CPU kernels."""
    wide = torch.promote_types(a.dtype, torch.float32)
    product = (a.to(wide) @ b.to(wide)).to(a.dtype)
    return product if bias is None else product + bias


class Accuracy(NamedTuple):
    error: float
    """The worst element's."""
    allowed: float


def check(result: Tensor, formula: Callable[..., Tensor], *inputs: Any, **options: Any) -> Accuracy:
    """Raises an AssertionError unless `result` is `formula(*inputs, **options)`, by the rule.

    Each input is a tensor or None.
    """
    exact = formula(*(None if tensor is None else tensor.double() for tensor in inputs), **options)
    plain = formula(*inputs, **options)
    if (result.shape, result.dtype) != (plain.shape, plain.dtype):
        raise AssertionError(
            f"the result is {result.dtype} {tuple(result.shape)}, "
            f"and should be {plain.dtype} {tuple(plain.shape)}"
        )

    def largest(tensor: Tensor) -> float:
        return tensor.abs().max().item() if tensor.numel() else 0.0

    precision = max(torch.finfo(result.dtype).eps, 1e-5)
    allowed = 2 * largest(plain - exact) + precision * largest(exact) + 1e-5
    error = largest(result - exact)
    if not error <= allowed:  # A NaN fails too.
        raise AssertionError(f"the error is {error:.3g}, and the rule allows {allowed:.3g}")
    return Accuracy(error, allowed)
