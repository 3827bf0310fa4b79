"""Decides whether a user's kernel is right: by the accuracy rule, or by the user's tolerances."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from .._base import accuracy
from ..language import PrimFunc
from ..language.builder import Parameter
from .reference import copies, results_of, run_in_float64, run_reference
from .tolerances import Tolerances

_MOST_PLAIN_ERROR = 0.1  # Beyond it, a reference means something else in float64.
_ATOMIC_ROUNDINGS = 4
_LEAST_ATOMIC_PRECISION = 2**-12
_MOST_ROUNDED_OTHERWISE = 0.01


class Kernel(Protocol):
    """What checking and timing need of a `JITKernel`."""

    prim_func: PrimFunc
    inputs: list[Parameter]
    out_idx: list[int]
    mutated_positions: list[int]

    def __call__(self, *arguments: Any) -> Any: ...


def outcome(kernel: Kernel, inputs: Sequence[Any]) -> dict[str, Tensor]:
    """Its results, and its copies of the inputs that it writes to, by name."""
    own = copies(inputs, kernel.mutated_positions)
    with torch.no_grad():
        results = results_of(kernel(*own))
    named = {f"result {number}": result for number, result in enumerate(results)}
    return named | {kernel.inputs[n].name: own[n] for n in kernel.mutated_positions}


class Reference:
    """Runs once, for all kernels that take these inputs and write to those at `mutated`."""

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Any], mutated: Sequence[int]
    ) -> None:
        self._call = function, inputs, mutated
        self._inputs = inputs
        self._plain = run_reference(*self._call)

    @functools.cached_property
    def _exact(self) -> tuple[list[Any], list[Any]] | None:
        with suppress(Exception):  # It may have no kernel for float64, or not the memory.
            return run_in_float64(*self._call)
        return None

    def beside(self, kernel: Kernel) -> tuple[list[Any], list[Any]]:
        """What each returns, or failing that, its copies of what the kernel writes to."""
        found = list(outcome(kernel, self._inputs).values())
        return found[: len(kernel.out_idx)] or found, self._plain[0] or self._plain[1]

    def check(self, kernel: Kernel, tolerances: Tolerances) -> None:
        found = outcome(kernel, self._inputs)
        plain = _in_order(kernel, *self._plain)
        exact: list[Any] = [None] * len(plain)
        if not tolerances.are_given and self._exact:
            with suppress(AssertionError):
                exact = _in_order(kernel, *self._exact)
        for (name, ours), theirs, best in zip(found.items(), plain, exact, strict=True):
            if theirs is None:
                continue
            if tolerances.are_given:
                tolerances.check(ours, theirs, name)
            else:
                _check_by_rule(kernel, ours, theirs, best, name)


def _in_order(kernel: Kernel, returned: list[Any], written: list[Any]) -> list[Any]:
    """A reference's values, as `outcome` orders a kernel's. It may return what that writes."""
    results = len(kernel.out_idx)
    if len(returned) == results:
        return returned + written
    if len(returned) == results + len(written):
        return returned
    raise AssertionError(
        f"the kernel has {results or len(written)} results, but the reference has {len(returned)}"
    )


def check_agreement(
    kernel: Kernel, found: Tensor, other: Tensor, tolerances: Tolerances, name: str
) -> None:
    """Of two kernels that should compute the same."""
    if " returning " in kernel.prim_func.ir:  # Atomic tickets fall to other elements in each run.
        found, other = (each.flatten().double().sort().values for each in (found, other))
    if tolerances.are_given:
        tolerances.check(found, other, name, "the other's")
    else:
        _check_by_rule(kernel, found, other, None, name)


def _check_by_rule(kernel: Kernel, found: Tensor, plain: Tensor, exact: object, name: str) -> None:
    plain = plain.detach().to(found.device)
    if found.shape != plain.shape or not found.is_floating_point():
        accuracy.check_against(_as_if_rounded_alike(kernel, found, plain), plain, name=name)
        return
    precision = _precision(kernel, found.dtype)
    coarser = max(precision, accuracy.precision_of(plain.dtype))
    found, plain = found.double(), plain.double()
    if not isinstance(exact, Tensor) or exact.shape != plain.shape:
        accuracy.check_against(found, plain, name=name, precision=coarser)
        return
    exact = exact.detach().to(found.device, torch.float64)
    # Where the reference overflows or has no value, the kernel may do the same.
    agreed = (found.isinf() & (found == plain)) | (found.isnan() & (plain.isnan() | exact.isnan()))
    found, plain, exact = (each.masked_fill(agreed, 0) for each in (found, plain, exact))
    distance, size = (each.nan_to_num(0, 0, 0).norm() for each in (plain - exact, exact))
    if distance <= _MOST_PLAIN_ERROR * size:
        accuracy.check_result(found, plain, exact, name=name, precision=precision)
        return
    with suppress(AssertionError):
        accuracy.check_against(found, exact, name=name, precision=precision)
        return
    accuracy.check_against(found, plain, name=name, precision=coarser)


def _as_if_rounded_alike(kernel: Kernel, found: Tensor, plain: Tensor) -> Tensor:
    """Integers must be equal, but a float that is quantised near a tie may round either way."""
    takes_floats = any("float" in str(each.dtype) for each in kernel.inputs if each.shape)
    is_quantised = takes_floats and found.dtype in (torch.int8, torch.uint8)
    if found.shape != plain.shape or not is_quantised:
        return found
    is_next = (found.double() - plain.double()).abs() == 1
    are_few = is_next.sum() <= _MOST_ROUNDED_OTHERWISE * is_next.numel()
    return torch.where(is_next, plain.to(found.dtype), found) if are_few else found


def _precision(kernel: Kernel, result: torch.dtype) -> float:
    """The rule's `e`: that of the result, or of the coarsest float that the program holds.

    Products of 8-bit floats count as bfloat16, and those of TF32 as float16. Each atomic addition
    rounds the sum once more.
    """
    ir = kernel.prim_func.ir
    held = set(re.findall(r"(?:: |, )(b?float16|float8)", ir))
    dtypes = [torch.float16 if name == "float16" else torch.bfloat16 for name in held]
    dtypes += [torch.float16] if re.search(r"^ *gemm .* tf32\b", ir, re.MULTILINE) else []
    precision = accuracy.precision_of(result, *dtypes)
    if re.search(r" \+= | atomic @", ir):
        return max(_ATOMIC_ROUNDINGS * precision, _LEAST_ATOMIC_PRECISION)
    return precision
