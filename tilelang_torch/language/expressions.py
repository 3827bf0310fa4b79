"""Symbolic scalars and their types. An operator only builds text: C++ infers types and folds."""

import functools
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .codes import CODES, PAIRS, filled
from .errors import TraceError
from .text import TYPES, Name, Symbol, Text, commas, names_in, sketch

_LEVELS = ("||", "&&", "== != < <= > >=", "|", "^", "&", "<< >>", "+ -", "* / // %")
_PRECEDENCE = {operator: rank for rank, level in enumerate(_LEVELS) for operator in level.split()}
_UNARY = len(_LEVELS)
_ATOM = _UNARY + 1

_TYPE_ALIASES = {
    **{"float": "float32", "half": "float16", "int": "int32", "long": "int64", "short": "int16"},
    **{"uint": "uint32", "tfloat32": "float32", "float8_e4m3": "float8_e4m3fn"},
    **{"float4_e2m1fn_x2": "float4_e2m1fn", "ulong": "uint64"},
}

Scalar: TypeAlias = "Expr | float"
Integer: TypeAlias = "Expr | int"
Terms: TypeAlias = dict[Text, int]
"""A sum, as the factor of each term's text. The empty text stands for 1."""


class DType(str):
    """An element type. It equals its name, and calling it casts."""

    _name: str  # A plain string, which every release of Dynamo takes for a constant.

    def __new__(cls, name: object) -> "DType":
        text = name.__name__ if isinstance(name, type) else str(name).removeprefix("torch.")
        text = _TYPE_ALIASES.get(text, text)
        if text not in (*TYPES, *CODES, *PAIRS):
            known = ", ".join([*TYPES, *CODES, *PAIRS])
            raise TraceError(f"{name!r} is not an element type. Use one of {known}.")
        dtype = super().__new__(cls, text)
        dtype._name = text
        return dtype

    def __call__(self, value: Scalar, *second: Scalar) -> "Expr":
        if second or self in PAIRS:
            return self._pair_of(value, *second)
        if self not in CODES:
            return call("cast", value, self, dtype=self)
        given = as_expr(value)
        is_one = isinstance(given.known_type, DType) and given.known_type == self
        return given if is_one else Expr(filled(CODES[self].rounding, text_of(given)), dtype=self)

    def _pair_of(self, *halves: Scalar) -> "Expr":
        if self in PAIRS and len(halves) == 1:
            return as_expr(*halves) if as_expr(*halves).known_type == self else self(*halves * 2)
        if self not in PAIRS or len(halves) != 2:
            raise TraceError(
                f"T.{self} got {len(halves)} values. A cast takes one, and a pair two."
            )
        low, high = (
            call("cast", call("reinterpret", call("cast", each, PAIRS[self]), "uint16"), "uint32")
            for each in halves
        )
        return call("", low | high << 16, dtype=self)

    @property
    def bits(self) -> int:
        if self in PAIRS:
            return 32
        width = re.search(r"\d+", self)
        return int(width[0]) if width else 8

    @property
    def bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return "float" in self

    def as_torch(self) -> Any:
        import torch  # Tracing must work without it.

        return getattr(torch, {"float4_e2m1fn": "float4_e2m1fn_x2", "int4": "int8"}.get(self, self))


class Address(DType):
    """The type of `T.ptr`. A scalar of it also takes a tensor, for that tensor's address."""

    def __call__(self, *_: Any, **__: Any) -> Any:
        """TileLang's `T.ptr(dtype)` is an annotation too."""
        return self


def _forward(operator: str) -> Callable[["Expr", Scalar], "Expr"]:
    return lambda self, other: binary(self, operator, other)


def _reflected(operator: str) -> Callable[["Expr", Scalar], "Expr"]:
    return lambda self, other: binary(other, operator, self)


class Expr:
    """A scalar that Python does not know: it is fixed when the kernel is compiled, or runs."""

    def __init__(self, text: Text, precedence: int = _ATOM, dtype: object = None) -> None:
        self.text = text
        self.precedence = precedence
        self.known_type = None if dtype is None else as_type(dtype)
        self.terms: Terms = {text: 1}  # Only to find the extent of `x[i * 8 : (i + 1) * 8]`.
        self.bounds: list[tuple[Terms, Terms]] = []  # If it is `a < b and c < d ...`, the pairs.

    @property
    def dtype(self) -> "ElementType":
        if self.known_type is None:
            raise TraceError(f"only the compiler knows the type of `{self}`. Use T.cast.")
        return self.known_type

    def named(self, name: Name) -> "Expr":
        """The `let` that holds this value."""
        held = Expr((name,), dtype=self.known_type)
        if not self.reads_memory:
            held.terms, held.bounds = self.terms, self.bounds
        return held

    @property
    def name(self) -> Name | None:
        """The name that is the whole expression, if there is one."""
        return self.text[0] if len(self.text) == 1 and isinstance(self.text[0], Name) else None

    @property
    def reads_memory(self) -> bool:
        """Or another thread's value."""
        return any(piece in self.text for piece in ("[", "$exchange(", "$ballot(", "$foreign "))

    @property
    def is_constant(self) -> bool:
        return all(isinstance(n, Symbol) and n.keyword == "const" for n in names_in(self.text))

    def without_lets(self) -> "Expr":
        """The same value with `let`s written out, so that equal terms can cancel."""
        text: list[str | Name] = []
        for piece in self.text:
            definition = piece.definition if isinstance(piece, Name) else None
            text += ("(", *Expr(definition).without_lets().text, ")") if definition else (piece,)
        expanded = Expr(tuple(text), self.precedence)
        expanded.terms = self.terms
        return expanded

    def astype(self, dtype: object) -> "Expr":
        return as_type(dtype)(self)

    __add__, __radd__ = _forward("+"), _reflected("+")
    __sub__, __rsub__ = _forward("-"), _reflected("-")
    __mul__, __rmul__ = _forward("*"), _reflected("*")
    __truediv__, __rtruediv__ = _forward("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _forward("//"), _reflected("//")
    __mod__, __rmod__ = _forward("%"), _reflected("%")
    __lshift__, __rlshift__ = _forward("<<"), _reflected("<<")
    __rshift__, __rrshift__ = _forward(">>"), _reflected(">>")
    __and__, __rand__ = _forward("&"), _reflected("&")
    __xor__, __rxor__ = _forward("^"), _reflected("^")
    __or__, __ror__ = _forward("|"), _reflected("|")
    __lt__, __le__, __gt__, __ge__ = _forward("<"), _forward("<="), _forward(">"), _forward(">=")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else binary(self, "==", other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else binary(self, "!=", other)

    def __pos__(self) -> "Expr":
        return self

    def __neg__(self) -> "Expr":
        return unary("-", self)

    def __invert__(self) -> "Expr":
        return unary("~", self)

    def __abs__(self) -> "Expr":
        return call("abs", self)

    def __pow__(self, exponent: object) -> "Expr":
        if not isinstance(exponent, int) or not 1 <= exponent <= 8:
            return call("pow", self, exponent)
        return self if exponent == 1 else self ** (exponent - 1) * self

    def __rpow__(self, base: object) -> "Expr":
        return call("pow", base, self)

    def __bool__(self) -> bool:
        raise TraceError(
            f"Python needs the truth of `{self}`, which is symbolic. Use T.min, T.max or "
            "T.if_then_else, or mark the function that tests it with @T.macro."
        )

    def __index__(self) -> int:
        raise TraceError(
            f"Python needs `{self}` as a number, but it is symbolic. Use T.cast and the scalar "
            "functions of T, and index buffers rather than lists."
        )

    def __repr__(self) -> str:
        return sketch(self.text)


class TypeConstant(Expr):
    """A `const` that stands for an element type. Calling it casts."""

    def __call__(self, value: Scalar) -> Expr:
        return call("cast", value, self, dtype=self)


ElementType: TypeAlias = DType | TypeConstant


def is_coded(dtype: object) -> bool:
    """Whether it is one of the types that the IR lacks."""
    return isinstance(dtype, DType) and dtype in CODES


def as_type(dtype: object) -> ElementType:
    return dtype if isinstance(dtype, TypeConstant | Address) else DType(dtype)


def as_expr(value: object) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, str):
        return Expr((str(DType(value)),))
    if isinstance(value, bool):
        return Expr(("true" if value else "false",))
    if isinstance(value, numbers.Integral):
        return _integer_literal(int(value))
    if isinstance(value, numbers.Real):
        return _literal(repr(float(value)))
    raise TraceError(f"`{value!r}` is not a scalar. Use a number, or one element of a buffer.")


def _literal(text: str) -> Expr:
    return Expr((text,), _UNARY if text.startswith("-") else _ATOM)


def _integer_literal(value: int) -> Expr:
    if not -(2**63) <= value < 2**64:
        raise TraceError(f"{value} does not fit in 64 bits. Write it as a float.")
    if value >= 2**63:
        return call("cast", value - 2**64, "uint64")
    return unary("~", 2**63 - 1) if value == -(2**63) else _literal(str(value))


def text_of(value: object, precedence: int = 0) -> Text:
    """The value's text, in parentheses if it binds more loosely than `precedence`."""
    expr = as_expr(value)
    if isinstance(expr.known_type, DType) and expr.known_type in PAIRS:
        raise TraceError(f"`{expr}` is a pair. Use T.add2 and its kin, or T.view its buffer.")
    return expr.text if expr.precedence >= precedence else ("(", *expr.text, ")")


def unary(operator: str, operand: object) -> Expr:
    return Expr((operator, *text_of(operand, _ATOM)), _UNARY)


def binary(left: object, operator: str, right: object) -> Expr:
    rank = _PRECEDENCE[operator]
    left_rank = rank + 1 if rank == _PRECEDENCE["=="] else rank  # Comparisons do not chain.
    result = Expr((*text_of(left, left_rank), f" {operator} ", *text_of(right, rank + 1)), rank)
    result.terms = _combine(terms_of(left), operator, terms_of(right)) or result.terms
    if operator == "<":
        result.bounds = [(terms_of(left), terms_of(right))]
    elif operator == "&&" and as_expr(left).bounds and as_expr(right).bounds:
        result.bounds = as_expr(left).bounds + as_expr(right).bounds
    return result


def terms_of(value: object) -> Terms:
    return {(): int(value)} if isinstance(value, numbers.Integral) else as_expr(value).terms


def _combine(left: Terms, operator: str, right: Terms) -> Terms | None:
    if operator in ("+", "-"):
        sign = 1 if operator == "+" else -1
        return {term: left.get(term, 0) + sign * right.get(term, 0) for term in left | right}
    for factor, terms in ((left, right), (right, left)):
        if operator == "*" and factor.keys() == {()}:
            return {term: factor[()] * weight for term, weight in terms.items()}
    return None


def simplified(value: Integer) -> Integer:
    """An integer as a plain number, if its terms cancel."""
    if isinstance(value, Expr) and not any(weight for term, weight in value.terms.items() if term):
        return value.terms.get((), 0)
    return value


def is_run_time(value: Integer) -> bool:
    """Whether a size is surely unknown to the compiler. With a `const` in it, terms may cancel."""
    names = list(names_in(value.without_lets().text)) if isinstance(value, Expr) else []
    return bool(names) and not any(isinstance(n, Symbol) and n.keyword == "const" for n in names)


def all_of(conditions: Sequence[Any]) -> Any:
    """The conjunction of symbolic conditions, or `True` of none."""
    return functools.reduce(lambda a, b: binary(a, "&&", b), conditions) if conditions else True


def call(function: str, *arguments: object, dtype: object = None) -> Expr:
    return Expr((f"{function}(", *commas(map(text_of, arguments)), ")"), dtype=dtype)


def is_literal(value: object, number: int) -> bool:
    return not isinstance(value, Expr) and value == number


def as_integer(value: object, role: str) -> Integer:
    if isinstance(value, Expr):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    raise TraceError(f"{role} is {value!r}. Use an integer; `//` and T.ceildiv divide to one.")
