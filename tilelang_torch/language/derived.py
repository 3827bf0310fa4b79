"""Scalar functions that are written in terms of the IR's own."""

import functools
import math
import operator
from typing import Any

from .errors import TraceError, not_built
from .expressions import DType, Expr, Scalar, as_expr, binary, unary
from .scalars import abs, cast, cos, exp, exp2, if_then_else, log, log2, reinterpret, sin, tanh

bitwise_and, bitwise_or = operator.and_, operator.or_
bitwise_xor, bitwise_not = operator.xor, operator.invert


def _joined(word: str, conditions: tuple[object, ...]) -> Any:
    return functools.reduce(lambda a, b: binary(a, word, b), conditions)


def And(*conditions: object) -> Any:
    return _joined("&&", conditions)


def Or(*conditions: object) -> Any:
    return _joined("||", conditions)


def Not(condition: object) -> Expr:
    return unary("!", condition)


def truncdiv(a: Any, b: Any) -> Any:
    """Rounds towards zero."""
    return a // b + if_then_else(And(a % b != 0, (a < 0) != (b < 0)), 1, 0)


def truncmod(a: Any, b: Any) -> Any:
    """Has the sign of `a`."""
    return a - truncdiv(a, b) * b


def copysign(size: Scalar, sign: Scalar) -> Any:
    is_negative = reinterpret(cast(sign, "float32"), "int32") < 0
    return if_then_else(is_negative, -abs(size), abs(size))


def log1p(x: Scalar) -> Any:
    """Near zero it is 2 atanh(x / (2 + x)), as a series."""
    s = as_expr(x) / (2 + x)
    q = s * s
    series = 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * (1 / 11))))))
    return if_then_else(abs(x) < 0.4, series, log(1 + x))


def expm1(x: Scalar) -> Any:
    half = tanh(x * 0.5)
    return if_then_else(abs(x) < 0.5, 2 * half / (1 - half), exp(x) - 1)


def log10(x: Scalar) -> Expr:
    return log2(x) * math.log10(2)


def exp10(x: Scalar) -> Expr:
    return exp2(x * math.log2(10))


def tan(x: Scalar) -> Expr:
    return sin(x) / cos(x)


def _unsigned(user: str, x: Scalar) -> tuple[Expr, int]:
    """Arithmetic may have either width, and 64 bits hold both unless the value is negative."""
    known = as_expr(x).known_type
    if isinstance(known, DType) and known.is_float:
        raise TraceError(f"{user} got a {known}. Pass an integer.")
    if isinstance(known, DType):
        return cast(cast(x, f"uint{known.bits}"), f"uint{max(known.bits, 32)}"), max(known.bits, 32)
    ones_of_width = cast(x, "uint64") & cast(cast(-1, "uint32") | x, "uint64")
    return ones_of_width, 64


def popcount(x: Scalar) -> Expr:
    """The number of bits that are set."""
    bits, width = _unsigned("T.popcount", x)

    def repeated(byte: int) -> Expr:
        return cast(int.from_bytes(bytes([byte]) * (width // 8), "little"), f"uint{width}")

    bits = bits - (bits >> 1 & repeated(0x55))
    bits = (bits & repeated(0x33)) + (bits >> 2 & repeated(0x33))
    bits = (bits + (bits >> 4)) & repeated(0x0F)
    return cast(bits * repeated(1) >> (width - 8), "int32")


def _rounded(user: str, x: Scalar, rounding_mode: str) -> Any:
    """No compiler fuses a product into a sum across this choice."""
    if rounding_mode != "rn":
        raise not_built(f"{user} with rounding_mode={rounding_mode!r}", 'Use "rn".')
    return if_then_else(as_expr(x) == x, x, math.nan)


def ieee_mul(x: Scalar, y: Scalar, rounding_mode: str = "rn") -> Any:
    return _rounded("T.ieee_mul", x * y, rounding_mode)


def ieee_add(x: Scalar, y: Scalar, rounding_mode: str = "rn") -> Any:
    return _rounded("T.ieee_add", x, rounding_mode) + _rounded("T.ieee_add", y, rounding_mode)


def ieee_sub(x: Scalar, y: Scalar, rounding_mode: str = "rn") -> Any:
    return _rounded("T.ieee_sub", x, rounding_mode) - _rounded("T.ieee_sub", y, rounding_mode)
