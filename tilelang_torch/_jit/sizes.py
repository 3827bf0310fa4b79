"""Evaluates a program's sizes in Python, where PyTorch's tracing can follow the arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..language.builder import Parameter
from ..language.expressions import Expr, Integer, terms_of, text_of
from ..language.parameters import Tensor as TensorType
from ..language.text import TYPES, Name, Symbol, names_in

Sizes = Mapping[str, Any]
"""The values of a program's dynamic sizes and scalars."""

_OPERATORS = {" && ": " and ", " || ": " or ", "!": "not ", "true": "True", "false": "False"}
_FUNCTIONS = {
    "ceildiv": lambda a, b: (a + b - 1) // b,
    "select": lambda condition, a, b: a if condition else b,
    "cast": lambda value, _: value,
    **dict.fromkeys(TYPES),
}


def key_of(name: Name) -> str:
    return str(name.hint) if isinstance(name, Symbol) else f"scalar {name.hint}"


def keys_in(values: Sequence[Integer]) -> set[str]:
    return {key_of(name) for value in values for name in names_in(text_of(value))}


def evaluator(values: Sequence[Integer]) -> Callable[[Sizes], tuple[Any, ...]]:
    """The IR's integer expressions are Python's, but for a few words."""
    pieces = (piece for value in values for piece in (*text_of(value), ", "))
    source = "".join(
        _OPERATORS.get(piece, piece) if isinstance(piece, str) else f"sizes[{key_of(piece)!r}]"
        for piece in pieces
    )
    function: Callable[[Sizes], tuple[Any, ...]] = eval(f"lambda sizes: ({source})", _FUNCTIONS)
    return function


class Reading(NamedTuple):
    """Where a call's arguments hold one value."""

    key: str
    position: int
    dimension: int = -1  # None of a scalar's.
    is_stride: bool = False
    excess: int = 0  # Of the size over the value.
    packing: int = 1  # The elements in a byte of the argument.

    def read(self, arguments: Sequence[Any]) -> Any:
        argument = arguments[self.position]
        if self.dimension < 0:
            return argument
        found = (argument.stride() if self.is_stride else argument.shape)[self.dimension]
        return found * self.packing - self.excess if self.excess or self.packing > 1 else found


def readings_of(inputs: Sequence[Parameter]) -> dict[str, Reading]:
    """Of the scalars and the dynamic sizes."""

    def key_in(size: Integer) -> str | None:
        return key_of(size.name) if isinstance(size, Expr) and size.name is not None else None

    scalars = (Reading(key_of(x.handle), place) for place, x in enumerate(inputs) if not x.shape)
    shifted = {}
    for position, tensor in reversed(list(enumerate(inputs))):
        for dimension, size in enumerate(tensor.shape):
            terms = dict(terms_of(size))
            excess = terms.pop((), 0)
            match list(terms.items()):
                case [((Symbol() as symbol,), 1)]:
                    key = key_of(symbol)
                    shifted[key] = Reading(key, position, dimension, excess=excess)
    return shifted | sizes_in(inputs, key_in) | {each.key: each for each in scalars}


def sizes_in(
    inputs: Sequence[Parameter], key_in: Callable[[Integer], str | None]
) -> dict[str, Reading]:
    """The first size, or failing that the first stride, that has each key."""
    found: dict[str, Reading] = {}
    for is_stride in (False, True):
        for position, tensor in enumerate(inputs):
            for dimension, value in enumerate(tensor.strides if is_stride else tensor.shape):
                in_bytes = is_stride != (dimension == len(tensor.shape) - 1)
                is_packed = tensor.coded and tensor.coded.bits < 8 and isinstance(value, int)
                packing = 2 if is_packed and in_bytes else 1
                if key := key_in(value * 2 if packing > 1 else value):
                    found.setdefault(key, Reading(key, position, dimension, is_stride, 0, packing))
    return found


class Allocation:
    """Makes a tensor as a parameter declares it. Strides that are not `known` are packed.

    It holds zeros, unless it `is_overwritten` and has no gaps.
    """

    def __init__(self, parameter: Parameter, known: set[str], is_overwritten: bool = False) -> None:
        self.dtype: torch.dtype = getattr(torch, str(parameter.dtype))
        strides = parameter.strides if keys_in(parameter.strides) <= known else ()
        packed = TensorType(parameter.shape).strides
        if list(map(text_of, strides)) == list(map(text_of, packed)):
            strides = ()
        self.is_unset = is_overwritten and not strides
        self.keys = keys_in([*parameter.shape, *strides])
        self._rank = len(parameter.shape)
        self._geometry = evaluator([*parameter.shape, *strides])
        self._is_strided = bool(strides)

    def __call__(self, sizes: Sizes, device: torch.device) -> Tensor:
        numbers, rank = self._geometry(sizes), self._rank
        if self.is_unset:
            return torch.empty(numbers, dtype=self.dtype, device=device)
        if not self._is_strided:
            return torch.zeros(numbers, dtype=self.dtype, device=device)
        shape, strides = numbers[:rank], numbers[rank:]
        last = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
        memory = torch.zeros(max(last + 1, 0), dtype=self.dtype, device=device)
        return memory.as_strided(shape, strides)
