"""The accuracy rule that tests, benchmarks, the demo and `verify=True` hold every result to.

Against float64, no element's error may exceed twice (for gradients, three times) the worst error
of the plain formula in the same dtype, plus max(eps, 1e-5) of the largest reference value (for
gradients, the largest in any of them), plus 1e-5.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._formulas import plain_attention as plain_attention
from ._formulas import plain_gemm as plain_gemm


class Accuracy(NamedTuple):
    error: float
    """The worst element's."""
    allowed: float


def check(result: Tensor, formula: Callable[..., Tensor], *inputs: Any, **options: Any) -> Accuracy:
    """Raises an AssertionError unless `result` is `formula(*inputs, **options)`, by the rule.

    Each input is a tensor or None.
    """
    exact = formula(*map(in_float64, inputs), **options)
    return check_result(result, formula(*inputs, **options), exact)


def check_result(result: Tensor, plain: Tensor, exact: Tensor) -> Accuracy:
    return _compare("the result", result, plain, exact, 2, _largest(exact), result.dtype)


def check_gradients(
    results: Sequence[Tensor], plain: Sequence[Tensor], exact: Sequence[Tensor]
) -> list[Accuracy]:
    """The gradients of one call, whose dtype is that of the first."""
    largest = max(map(_largest, exact))
    return [
        _compare(f"gradient {index}", *tensors, 3, largest, results[0].dtype)
        for index, tensors in enumerate(zip(results, plain, exact, strict=True))
    ]


def in_float64(tensor: Any) -> Any:
    """Leaves a bool mask and None as they are."""
    return tensor.double() if tensor is not None and tensor.is_floating_point() else tensor


def _compare(
    name: str,
    result: Tensor,
    plain: Tensor,
    exact: Tensor,
    factor: int,
    largest: float,
    dtype: torch.dtype,
) -> Accuracy:
    if (result.shape, result.dtype) != (plain.shape, plain.dtype):
        raise AssertionError(
            f"{name} is {result.dtype} {tuple(result.shape)}, "
            f"and should be {plain.dtype} {tuple(plain.shape)}"
        )
    precision = max(torch.finfo(dtype).eps, 1e-5)
    allowed = factor * _largest(plain - exact) + precision * largest + 1e-5
    error = _largest(result - exact)
    if not error <= allowed:  # A NaN fails too.
        raise AssertionError(f"the error of {name} is {error:.3g}; the rule allows {allowed:.3g}")
    return Accuracy(error, allowed)


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0
