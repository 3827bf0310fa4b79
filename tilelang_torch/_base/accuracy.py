"""The accuracy rule, which every result is held to. docs/api.md states it for users.

A row is a result's last dimension. Against float64, the norm of a row's error is at most

    3 x (the plain formula's error in that row) + e x (the row's norm + the mean norm of a row)

where the plain formula runs in the same dtype, and `e` is that dtype's epsilon, at least 1e-5.
Attention's gradients have one more term beside the norms: see its `rounding_terms`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLAIN_ERRORS = 3
LEAST_PRECISION = 1e-5


class Accuracy(NamedTuple):
    """Of the row that uses the most of its allowance."""

    error: float
    allowed: float

    @property
    def share(self) -> float:
        return self.error / self.allowed if self.error else 0.0


def check(result: Tensor, formula: Callable[..., Tensor], *inputs: Any, **options: Any) -> Accuracy:
    """Raises an AssertionError unless `result` is `formula(*inputs, **options)`, by the rule.

    Each input is a tensor or None.
    """
    exact = formula(*map(in_float64, inputs), **options)
    return check_result(result, formula(*inputs, **options), exact)


def check_result(
    result: Tensor,
    plain: Tensor,
    exact: Tensor,
    *,
    name: str = "the result",
    precision: float | None = None,
    term: Tensor | None = None,
) -> Accuracy:
    """`precision` is the rule's `e`, if not that of the result's dtype.

    `term` has a number for each row, which counts beside the norms.
    """
    if (result.shape, result.dtype) != (plain.shape, plain.dtype):
        raise AssertionError(
            f"{name} is {result.dtype} {tuple(result.shape)}, "
            f"and should be {plain.dtype} {tuple(plain.shape)}"
        )
    precision = precision_of(result.dtype) if precision is None else precision
    norms = _finite_norms(exact)
    sizes = norms + norms.mean() + (0 if term is None else term.nan_to_num(0, 0))
    allowed = PLAIN_ERRORS * _finite_norms(_difference(plain, exact)) + precision * sizes
    return _compare(name, _difference(result, exact), allowed)


def check_gradients(
    results: Sequence[Tensor],
    plain: Sequence[Tensor],
    exact: Sequence[Tensor],
    terms: Sequence[Tensor | None] | None = None,
) -> list[Accuracy]:
    """The gradients of one call, whose dtype is that of the first.

    `terms` are the `rounding_terms`, if the call is attention.
    """
    precision, terms = precision_of(results[0].dtype), terms or [None] * len(results)
    return [
        check_result(*tensors, name=f"gradient {index}", precision=precision, term=term)
        for index, (term, *tensors) in enumerate(zip(terms, results, plain, exact, strict=True))
    ]


def check_against(
    result: Tensor, reference: Tensor, *, name: str = "the result", precision: float | None = None
) -> Accuracy:
    """The rule where there is only one reference, in any dtype.

    The reference stands for float64, and the plain formula is taken to err by `e` times a row's
    norm. Unless `precision` gives it, `e` is that of the coarser dtype, so integers must be equal.
    An infinity or a NaN passes only where the reference has the same.
    """
    if result.shape != reference.shape:
        raise AssertionError(
            f"{name} has shape {tuple(result.shape)}, and should have {tuple(reference.shape)}"
        )
    precision = precision_of(result.dtype, reference.dtype) if precision is None else precision
    norms = _finite_norms(reference)
    errors = _difference(result, reference).masked_fill(result.isnan() & reference.isnan(), 0)
    return _compare(name, errors, precision * ((PLAIN_ERRORS + 1) * norms + norms.mean()))


def precision_of(*dtypes: torch.dtype) -> float:
    """The rule's `e`, for the coarsest of the floats among `dtypes`. Without one it is zero."""
    floats = (dtype for dtype in dtypes if dtype.is_floating_point)
    return max((max(torch.finfo(dtype).eps, LEAST_PRECISION) for dtype in floats), default=0.0)


def in_float64(tensor: Any) -> Any:
    """Leaves all but a tensor of floats as it is."""
    return tensor.double() if isinstance(tensor, Tensor) and tensor.is_floating_point() else tensor


def _difference(tensor: Tensor, exact: Tensor) -> Tensor:
    """Zero between equal infinities."""
    tensor, exact = tensor.detach(), exact.detach()
    if not (tensor.is_floating_point() or exact.is_floating_point()):
        return (tensor.long() - exact.long()).double()  # float64 would round a large integer.
    tensor, exact = tensor.double(), exact.double()
    return (tensor - exact).masked_fill_(tensor == exact, 0)


def _finite_norms(tensor: Tensor) -> Tensor:
    """An overflow in a reference earns a row no allowance."""
    norms: Tensor = torch.linalg.vector_norm(tensor.detach().double().nan_to_num(0, 0, 0), dim=-1)
    return norms


def _compare(name: str, differences: Tensor, allowed: Tensor) -> Accuracy:
    if not differences.numel():
        return Accuracy(0.0, 0.0)
    errors = torch.linalg.vector_norm(differences, dim=-1)
    worst = (errors / allowed).masked_fill(errors == 0, 0).argmax()  # A NaN counts as the largest.
    accuracy = Accuracy(*(each.flatten()[worst].item() for each in (errors, allowed)))
    if not accuracy.error <= accuracy.allowed:
        row = [int(index) for index in torch.unravel_index(worst, errors.shape)]
        raise AssertionError(
            f"the error of {name} is {accuracy.error:.3g} in row {row}; the rule allows "
            f"{accuracy.allowed:.3g}, and {int((~(errors <= allowed)).sum())} of "
            f"{errors.numel()} rows exceed it"
        )
    return accuracy
