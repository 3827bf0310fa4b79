"""ATen's operators on single elements, as expressions of the IR.

Every float is a float32. The text is also Python's syntax, which `evaluation` relies on.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .naming import follows_scores, is_launch_number, shortened
from .tape import Untranslatable

Term = Callable[..., str]


def type_of(dtype: torch.dtype) -> str:
    return "float32" if dtype.is_floating_point else str(dtype).removeprefix("torch.")


def cast(text: str, have: torch.dtype, want: torch.dtype) -> str:
    return text if type_of(have) == type_of(want) else f"cast({text}, {type_of(want)})"


def literal(value: Any, dtype: torch.dtype) -> str:
    if dtype is torch.bool:
        return "true" if value else "false"
    if dtype.is_floating_point:
        return f"({torch.tensor(value, dtype=torch.float32).item()!r})"
    if value == -(2**63):  # Its magnitude is no literal.
        return f"({value + 1} - 1)"
    return f"cast({int(value)}, {type_of(dtype)})"


def _infix(sign: str) -> Term:
    return lambda a, b: f"({a} {sign} {b})"


def _function(name: str) -> Term:
    return lambda *operands: f"{name}({', '.join(operands)})"


def _nonzero(divisor: str) -> str:
    """Lanes beyond a tensor's end compute too, with zeros for what they load."""
    is_positive = re.fullmatch(r"max\(integer_\d+, 1\)", divisor)
    return divisor if is_positive else f"({divisor} + ({divisor} == 0))"


def _divide(a: str, b: str) -> str:
    """A score may be off by a last bit, but a quotient that picks a bucket may not."""
    return f"({a} * (1.0 / {b}))" if follows_scores(a) and is_launch_number(b) else f"({a} / {b})"


def _larger(a: str, b: str) -> str:
    return f"select(({a} < {b}), {b}, {a})"  # The IR's `max` would drop a NaN.


def _smaller(a: str, b: str) -> str:
    return f"select(({b} < {a}), {b}, {a})"


def _sharing_ties(choose: Term, a: str, b: str) -> str:
    """Each side then gets half of the gradient, as a parameter that starts at zero will show."""
    return f"select({a} == {b}, {a} * 0.5 + {b} * 0.5, {choose(a, b)})"


def _left_over(a: str, b: str, rounding: str) -> str:
    """`a` less `b` times their rounded quotient, exactly for quotients up to 4096.

    A quotient just below an integer may round up to it, as 1 / 0.1 does. This then has the wrong
    sign. `b` goes in two halves of 12 bits, so that neither product rounds.
    """
    times, unit = f"{rounding}({a} / {b})", f"exp2(floor(log2(abs({b}))) - 11.0)"
    high = f"(trunc({b} / {unit}) * {unit})"
    return f"(({a} - {times} * {high}) - {times} * ({b} - {high}))"


def _overshoots(a: str, b: str) -> str:
    return f"cast({_left_over(a, b, 'floor')} * {b} < 0.0, float32)"


def _fmod(a: str, b: str) -> str:
    rest = _left_over(a, b, "trunc")
    return f"({rest} + select({rest} * {a} < 0.0, select({a} * {b} < 0.0, -{b}, {b}), 0.0))"


def _near_zero(a: str, terms: tuple[float, float, float], elsewhere: str) -> str:
    """A series keeps the digits of a tiny number, which a sum with 1 would lose."""
    series = "{a} * (1.0 + {a} * ({} + {a} * ({} + {a} * {})))".format(*terms, a=a)
    return f"select(abs({a}) < 0.03125, {series}, {elsewhere})"


def _angle(y: str, x: str) -> str:
    """As `atan2`. The ratio shrinks to at most tan(pi / 8), where Cephes' polynomial holds."""
    y, x = shortened(y), shortened(x)
    is_steep = f"(abs({x}) < abs({y}))"
    below = shortened(f"select({is_steep}, {y}, {x})")
    ratio = shortened(f"(select({is_steep}, {x}, {y}) / select({below} == 0.0, 1.0, {below}))")
    turns = shortened(f"select(abs({ratio}) < 0.41421356, 0.0, select({ratio} < 0.0, -1.0, 1.0))")
    rest = shortened(f"(({ratio} - {turns}) / (1.0 + {turns} * {ratio}))")
    series = "0.0805374449538"
    for factor in (-0.138776856032, 0.199777106478, -0.333329491539, 1.0):
        series = shortened(f"({series} * ({rest} * {rest}) + ({factor}))")
    flat = shortened(f"({series} * {rest} + {turns} * {math.pi / 4})")
    half = f"select({_has_sign(y)}, {-math.pi}, {math.pi})"
    return (
        f"select({is_steep}, {half} * 0.5 - {flat}, {flat} + select({_has_sign(x)}, {half}, 0.0))"
    )


def _has_sign(a: str) -> str:
    return f"(({a} < 0.0) | (1.0 / {a} < 0.0))"  # As -0.0 has.


def _other_leg(a: str) -> str:
    return f"sqrt((1.0 - {a}) * (1.0 + {a}))"


def _asinh(a: str) -> str:
    size = f"log(abs({a}) + sqrt({a} * {a} + 1.0))"
    return _near_zero(a, (0, -1 / 6, 0), f"{size} * select({a} < 0.0, -1.0, 1.0)")


_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_NAMES = "abs exp exp2 log log2 sqrt rsqrt tanh sigmoid erf sin cos floor ceil round trunc pow"

OF_FLOATS: dict[str, Term] = {
    **{name: _infix(sign) for name, sign in _SIGNS.items()},
    **{name: _function(name) for name in _NAMES.split()},
    "div": _divide,
    "neg": lambda a: f"(-{a})",
    "reciprocal": lambda a: f"(1.0 / {a})",
    "floor_divide": lambda a, b: f"(floor({a} / {b}) - {_overshoots(a, b)})",
    "trunc_divide": lambda a, b: f"trunc({a} / {b})",
    "remainder": lambda a, b: f"({_left_over(a, b, 'floor')} + {_overshoots(a, b)} * {b})",
    "fmod": _fmod,
    "clamp_min": _larger,
    "clamp_max": _smaller,
    "maximum": partial(_sharing_ties, _larger),
    "minimum": partial(_sharing_ties, _smaller),
    "relu": lambda a: f"select(({a} <= 0.0), 0.0, {a})",
    "sign": lambda a: f"(cast(0.0 < {a}, float32) - cast({a} < 0.0, float32))",
    "log1p": lambda a: _near_zero(a, (-1 / 2, 1 / 3, -1 / 4), f"log(1.0 + {a})"),
    "expm1": lambda a: _near_zero(a, (1 / 2, 1 / 6, 1 / 24), f"exp({a}) - 1.0"),
    "log10": lambda a: f"(log2({a}) * {math.log10(2)})",
    "tan": lambda a: f"(sin({a}) / cos({a}))",
    "atan2": _angle,
    "atan": lambda a: _angle(a, "1.0"),
    "asin": lambda a: _angle(a, _other_leg(a)),
    "acos": lambda a: _angle(_other_leg(a), a),
    "sinh": lambda a: _near_zero(a, (0, 1 / 6, 0), f"(exp({a}) - exp(-{a})) * 0.5"),
    "cosh": lambda a: f"((exp({a}) + exp(-{a})) * 0.5)",
    "asinh": _asinh,
    "acosh": lambda a: f"log({a} + sqrt(({a} - 1.0) * ({a} + 1.0)))",
    "atanh": lambda a: _near_zero(a, (0, 1 / 3, 0), f"log((1.0 + {a}) / (1.0 - {a})) * 0.5"),
    "hypot": lambda a, b: f"sqrt({a} * {a} + {b} * {b})",
    "copysign": lambda a, b: f"select({_has_sign(b)}, -abs({a}), abs({a}))",
    "fmax": lambda a, b: f"select({a} != {a}, {b}, {_larger(a, b)})",
    "fmin": lambda a, b: f"select({a} != {a}, {b}, {_smaller(a, b)})",
}


def _truncated_quotient(a: str, b: str) -> str:
    return f"(abs({a}) // abs({_nonzero(b)}) * select(({a} < 0) == ({b} < 0), 1, -1))"


def of_integers(dtype: torch.dtype) -> dict[str, Term]:
    """Products and shifts wrap around, as hashes expect. The IR's signed ones must not."""
    name = type_of(dtype)
    unsigned, bits = ("uint64", 63) if dtype is torch.int64 else ("uint32", 31)

    def wrapping(sign: str) -> Term:
        return lambda a, b: f"cast(cast({a}, {unsigned}) {sign} cast({b}, {unsigned}), {name})"

    terms: dict[str, Term] = {
        "add": _infix("+"),
        "sub": _infix("-"),
        "mul": wrapping("*"),
        "neg": lambda a: f"(-{a})",
        "abs": _function("abs"),
        "floor_divide": lambda a, b: f"({a} // {_nonzero(b)})",
        "trunc_divide": _truncated_quotient,
        "remainder": lambda a, b: f"({a} % {_nonzero(b)})",
        "fmod": lambda a, b: f"({a} - {_truncated_quotient(a, b)} * {b})",
        **dict.fromkeys(("maximum", "fmax", "clamp_min"), _function("max")),
        **dict.fromkeys(("minimum", "fmin", "clamp_max"), _function("min")),
        "relu": lambda a: f"max({a}, 0)",
        "sign": lambda a: f"min(max({a}, -1), 1)",
        "bitwise_and": _infix("&"),
        "bitwise_or": _infix("|"),
        "bitwise_xor": _infix("^"),
        "bitwise_not": lambda a: f"({a} ^ true)" if dtype is torch.bool else f"(~{a})",
        "bitwise_left_shift": lambda a, b: wrapping("<<")(a, f"({b} & {bits})"),
        "bitwise_right_shift": lambda a, b: f"({a} >> ({b} & {bits}))",
        **dict.fromkeys(("floor", "ceil", "round", "trunc"), lambda a: a),
    }
    if dtype in (torch.int32, torch.int64):
        return terms

    def narrowed(term: Term) -> Term:
        return lambda *operands: f"cast({term(*operands)}, {name})"

    return {
        key: term if "bitwise" in key and dtype is torch.bool else narrowed(term)
        for key, term in terms.items()
    }


COMPARISONS: dict[str, Term] = {
    "eq": _infix("=="),
    "ne": _infix("!="),
    "lt": _infix("<"),
    "le": _infix("<="),
    "gt": _infix(">"),
    "ge": _infix(">="),
}


def power(base: Any, exponent: Any, dtype: torch.dtype) -> Term | None:
    """A term for the cases in which `pow` would be inexact, if this is one."""
    times = OF_FLOATS["mul"] if dtype.is_floating_point else of_integers(dtype)["mul"]
    if isinstance(exponent, int | float) and exponent in range(5):

        def product(a: str, _: str) -> str:
            result = a if exponent else literal(1, dtype)
            for _factor in range(int(exponent) - 1):
                result = times(result, a)
            return result

        return product
    if isinstance(base, int | float) and base == 2:
        if dtype.is_floating_point:
            return lambda _, b: f"exp2({b})"
        shift = of_integers(dtype)["bitwise_left_shift"]
        return lambda _, b: f"select({b} < 0, 0, {shift(literal(1, dtype), b)})"
    if not dtype.is_floating_point:
        raise Untranslatable("pow on integers, beyond the fourth power and powers of two")
    return None
