"""Tells `FlopCounterMode` of our operators."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .imports import after_import
from .library import Call, named

Count = Any
"""An int, or a SymInt under a tracer."""

_formulas: dict[Any, Callable[[Call], Count]] = {}


def register(formulas: Mapping[Any, Callable[[Call], Count]]) -> None:
    def add_to(counter: Any) -> None:
        for operator in formulas:
            add = counter.register_flop_formula(operator.overloadpacket, get_raw=True)
            add(partial(count, operator))

    _formulas.update(formulas)
    after_import("torch.utils.flop_counter", add_to)


def count(operator: Any, *arguments: Any, **options: Any) -> Count:
    return _formulas[operator](named(operator, arguments) | options)
