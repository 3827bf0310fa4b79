"""Holds an inner operator's results to the accuracy rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from . import accuracy
from .accuracy import Accuracy, in_float64, precision_of
from .library import Call, named

Precision = Callable[[Any], Any]
Results = dict[str, Tensor]


@dataclass(frozen=True)
class Reference:
    """How one operator is judged."""

    formula: Callable[[Call, Precision], Results]
    """The results by name, from inputs that have gone through the precision."""
    observed: Callable[[Call, Sequence[Tensor]], Sequence[Tensor]] = lambda call, results: results
    """The same, from what the operator gave."""
    terms: Callable[[Call], Results] = lambda call: {}
    least_precision: Callable[[Call], float] = lambda call: 0.0
    """The rule's `e` for a result that is wider than the numbers which it came from."""

    @classmethod
    def of(cls, formula: Callable[..., Tensor]) -> "Reference":
        """For an operator with one result, from a function that takes the same arguments."""

        def results(call: Call, precision: Precision) -> Results:
            return {"the result": formula(*map(precision, call.values()))}

        return cls(results)


REFERENCES: dict[Any, Reference] = {}
"""Of every family, by operator."""


def judge_of(
    operator: Any, arguments: Sequence[Any], **unseen: Any
) -> Callable[[Any], list[Accuracy]]:
    """A function that raises an AssertionError unless it is given the call's results.

    An operator that writes to its arguments must have run already.
    """
    call, reference = unseen | named(operator, arguments), REFERENCES[operator]
    plain, exact = (reference.formula(call, each) for each in (lambda x: x, in_float64))
    terms, least_precision = reference.terms(call), reference.least_precision(call)

    def check(name: str, result: Tensor) -> Accuracy:
        # Where the inputs or an overflow leave PyTorch without a number, nothing can be compared.
        known = plain[name].double().isfinite() & exact[name].isfinite()
        return accuracy.check_result(
            result.double().where(known, 0),
            plain[name].double().where(known, 0),
            exact[name].where(known, 0),
            name=name,
            precision=max(least_precision, precision_of(result.dtype)),
            term=terms.get(name),
        )

    def judge(results: Any) -> list[Accuracy]:
        observed = reference.observed(call, [results] if isinstance(results, Tensor) else results)
        return list(map(check, plain, observed))

    return judge
