"""The score options as arguments of the operators, and as formulas on PyTorch's tensors.

score_options.py is a link to the file in kernels/, so both follow from the kernels' own functions.
"""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ...language import Function
from . import score_options

OPTIONS = {name: each for name, each in vars(score_options).items() if isinstance(each, Function)}
PER_HEAD = tuple(name for name, each in OPTIONS.items() if each.define()[0].parameters[0].shape)


def options_in(call: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a call's arguments turn on."""
    given = {name: call[name] for name in OPTIONS if call.get(name) is not None}
    return {name: value for name, value in given.items() if name in PER_HEAD or value}


def with_options(schema: str) -> str:
    """Adds those that it does not name at its end, as the operators in C++ do."""
    declared = (f"Tensor? {x}=None" if x in PER_HEAD else f"float {x}=0.0" for x in OPTIONS)
    missing = "".join(f", {each}" for each in declared if each not in schema)
    return schema.replace(") -> ", f"{missing}) -> ")


def changed_scores(scores: Tensor, distance: Tensor, options: Mapping[str, Any]) -> Tensor:
    for name, value in options_in(options).items():
        python = OPTIONS[name].python
        passed = scores, distance, None, None, None
        on_tensors = FunctionType(python.__code__, python.__globals__ | {"T": _Scalars()})
        count = len(inspect.signature(python).parameters) - 1
        scores = on_tensors(*passed[:count], _PerHead(value) if name in PER_HEAD else value)
    return scores


class _Scalars:
    """The language's scalar functions, under PyTorch's names."""

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        renamed = {"if_then_else": "where", "min": "minimum", "max": "maximum"}
        function = getattr(torch, renamed.get(name, name))
        return lambda *values: function(*map(torch.as_tensor, values))


class _PerHead:
    """Indexing gives every head's value at once, lined up with the scores."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def __getitem__(self, _: object) -> Tensor:
        return self.values[..., None, None]
