"""Runs a `score_mod` or a `mask_mod` on stand-ins, and records what it does with them.

Recording takes a few microseconds a step, so every call records anew and needs no guards. The
tensors and the numbers that the functions meet are set apart, so that new values make the same
tape. `translation` turns each distinct tape into the kernel's expressions, once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

# As in csrc/families/attention/user_functions.h.
MOST_TENSORS = 20
MOST_NUMBERS = 40  # Any more are compiled in.
LONGEST_ROW = 128  # Of a captured tensor, where a function takes one whole.

INDICES = "item", "head", "query", "key"
KEPT_TYPES = (
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
)

_ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
_DIVISIONS = {"floordiv", "floor_divide", "mod", "remainder", "div"}
# These take a tensor wherever they take a number, which can thus become an argument of the kernel.
_LIFTING = {
    *(*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_COMPARISONS, *_DIVISIONS),
    *("where", "clamp", "clip", "clamp_min", "clamp_max", "masked_fill", "true_divide"),
}


class Untranslatable(NotImplementedError):
    """Its text completes "the function uses ..."."""


class Step(NamedTuple):
    """A call of a function, or of a method by its name. It is hashable."""

    function: Any
    arguments: Any
    options: Any


class Result(NamedTuple):
    step: int


class Input(NamedTuple):
    """An expression of the IR, as it stands."""

    text: str
    dtype: torch.dtype
    is_number: bool = False
    """A Python number, which leaves the choice of the result's type to the tensors."""


class Load(NamedTuple):
    """Each of `indices` is an operand, or the size of a dimension that is taken whole."""

    tensor: int
    dtype: torch.dtype
    indices: tuple[Any, ...]


class Constant(NamedTuple):
    kind: type  # Or 1, 1.0 and True would make one tape.
    value: Any


class Tape:
    def __init__(self, device: torch.device, sample_of: Callable[..., Tensor]) -> None:
        """`sample_of` plays some steps, and gives a tensor like one of their results."""
        self.device, self.sample_of = device, sample_of
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.reals: list[float] = []
        self._slots: dict[int, tuple[int, Tensor]] = {}
        self._differentiates = torch.is_grad_enabled()

    def run(self, function: Callable[..., Any], takes_score: bool) -> Any:
        """Its result, as an operand."""
        inputs = [Input("score", torch.float32)] * takes_score
        inputs += (Input(name, torch.int32) for name in INDICES)
        with torch.set_grad_enabled(
            self._differentiates
        ):  # A graph that fails does not restore it.
            return self.operand(function(*(Value(self, each) for each in inputs)))

    def record(self, function: Any, *arguments: Any, **options: Any) -> "Value":
        name = function if isinstance(function, str) else getattr(function, "__name__", "")
        if self._differentiates and not torch.is_grad_enabled():
            raise Untranslatable("torch.no_grad, or an autograd.Function")
        if name == "__getitem__" and (rows := self._rows_of(arguments[0])) is not None:
            return rows.narrowed(self, arguments[1])
        name = name.strip("_").partition(".")[0]
        lifts = name in _LIFTING
        if name in (
            "clamp",
            "clip",
        ):  # Its bounds are two numbers or two tensors, never one of each.
            bounds = *arguments[1:], *options.values()
            is_wide = any(type(each) is int and not -(2**31) <= each < 2**31 for each in bounds)
            lifts = not is_wide and self._has_room(2)
        frozen = tuple(
            self.operand(each, lifts, place == 1 and name in _DIVISIONS)
            for place, each in enumerate(arguments)
        )
        named = tuple(
            (key, self.operand(each, lifts and key != "alpha")) for key, each in options.items()
        )
        self.steps.append(Step(function, frozen, named))
        return Value(self, Result(len(self.steps) - 1))

    def operand(self, value: Any, lifts: bool = False, divides: bool = False) -> Any:
        if (rows := self._rows_of(value)) is not None:
            return rows.whole(self)
        if isinstance(value, Value):
            return value.operand
        if isinstance(value, tuple | list):
            return Constant(tuple, tuple(map(self.operand, value)))
        if isinstance(value, slice):
            return Constant(slice, tuple(map(self.operand, (value.start, value.stop, value.step))))
        has_room = self._has_room(1)
        if isinstance(value, float | torch.SymFloat):
            if lifts and has_room:
                self.reals.append(float(value))
                return Input(f"real_{len(self.reals) - 1}", torch.float32, True)
            return Constant(float, float(value))
        if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            if lifts and has_room and (1 if divides else -(2**31)) <= value < 2**31:
                self.integers.append(value)
                name = f"integer_{len(self.integers) - 1}"
                return Input(f"max({name}, 1)" if divides else name, torch.int32, True)
            return Constant(int, int(value))
        if isinstance(value, torch.device):
            return Constant(str, "cpu")  # Where the tape is played.
        return Constant(type(value), value)

    def _has_room(self, numbers: int) -> bool:
        return len(self.integers) + len(self.reals) + numbers <= MOST_NUMBERS

    def _rows_of(self, value: Any) -> "Rows | None":
        if isinstance(value, Tensor):
            return Rows(value, (None,) * value.dim())
        return value.operand if isinstance(value, Value) and type(value.operand) is Rows else None

    def capture(self, tensor: Tensor) -> int:
        if id(tensor) not in self._slots:
            if len(self.tensors) == MOST_TENSORS:
                raise Untranslatable(f"more than {MOST_TENSORS} tensors")
            if tensor.is_complex():
                raise Untranslatable("a complex tensor")
            self._slots[id(tensor)] = len(self.tensors), tensor  # Which keeps the id its own.
            wide = torch.float32 if tensor.is_floating_point() else torch.int64
            kept = tensor if tensor.dtype in KEPT_TYPES else tensor.to(wide)
            # PyTorch lets a number on the CPU meet tensors anywhere.
            self.tensors.append(kept if kept.dim() else kept.to(self.device).reshape(1))
        return self._slots[id(tensor)][0]


class Rows(NamedTuple):
    """A captured tensor with some of its indices, as in `bias[h]`. The others are None."""

    tensor: Tensor
    indices: tuple[Any, ...]

    def narrowed(self, tape: Tape, index: Any) -> "Value":
        given = list(index) if isinstance(index, tuple | list) else [index]
        places = [place for place, each in enumerate(self.indices) if each is None]
        for place, each in enumerate(given):
            if each is ...:
                given[place : place + 1] = [slice(None)] * (len(places) - len(given) + 1)
                break
        if any(each is None for each in given):
            raise Untranslatable("an index of None")
        if len(given) > len(places):
            raise IndexError(f"too many indices for a tensor of {len(places)} dimensions")
        tensor, indices = self.tensor, list(self.indices)
        for place, each in zip(places, given, strict=False):
            if not isinstance(each, slice):
                indices[place] = tape.operand(each, lifts=True)
            elif each != slice(None):
                tensor = tensor[(*[slice(None)] * place, each)]
        return Value(tape, Rows(tensor, tuple(indices)))

    def whole(self, tape: Tape) -> Load:
        sizes = self.tensor.shape
        indices = [
            int(size) if at is None else at for size, at in zip(sizes, self.indices, strict=True)
        ]
        if torch.Size(each for each in indices if type(each) is int).numel() > LONGEST_ROW:
            raise Untranslatable(f"more than {LONGEST_ROW} elements of a tensor at once")
        slot = tape.capture(self.tensor)
        return Load(slot, tape.tensors[slot].dtype, tuple(indices) or (Constant(int, 0),))


class Value:
    """Stands for a tensor, usually of one element."""

    __slots__ = "operand", "tape"
    __hash__ = object.__hash__

    def __init__(self, tape: Tape, operand: Any) -> None:
        self.tape, self.operand = tape, operand

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> "Value":
        options = options or {}
        own = _first_value((*arguments, *options.values()))
        assert own is not None
        return own.tape.record(function, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "device":
            return self.tape.device
        if name in ("dtype", "shape", "ndim", "dim", "size", "is_floating_point"):
            return getattr(
                self.tape.sample_of(tuple(self.tape.steps), self.tape.operand(self)), name
            )
        if name.startswith("__") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a score or an index has no attribute {name}")
        return partial(self.tape.record, name, self)

    def __bool__(self) -> NoReturn:
        raise Untranslatable("a Python branch on a score or an index, where torch.where would do")

    def __iter__(self) -> NoReturn:
        raise Untranslatable("a Python loop over a tensor")

    def item(self) -> NoReturn:
        raise Untranslatable("item, or a function of Python's math")

    __int__ = __float__ = tolist = item


def _first_value(arguments: Any) -> Value | None:
    for each in arguments:
        found = _first_value(each) if isinstance(each, tuple | list) else each
        if isinstance(found, Value):
            return found
    return None


def _add_operator(name: str) -> None:
    setattr(Value, name, lambda self, *others: self.tape.record(name, self, *others))


for _name in (*_ARITHMETIC, "pow", "matmul"):
    _add_operator(f"__{_name}__")
    _add_operator(f"__r{_name}__")
for _name in (*_COMPARISONS, "neg", "pos", "abs", "invert", "getitem"):
    _add_operator(f"__{_name}__")
