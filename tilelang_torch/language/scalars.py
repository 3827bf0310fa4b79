"""Scalar functions. Those that shapes are computed with keep plain numbers plain."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

from .codes import CODES, PAIRS, filled
from .errors import not_built
from .expressions import DType, Expr, Scalar, TypeConstant, as_type, call, is_coded


def _is_symbolic(*values: object) -> bool:
    return any(isinstance(value, Expr) for value in values)


def _function(name: str) -> Callable[[Scalar], Expr]:
    return lambda x: call(name, x)


abs = _function("abs")
exp, exp2, log, log2 = map(_function, ("exp", "exp2", "log", "log2"))
sqrt, rsqrt, tanh, sigmoid = map(_function, ("sqrt", "rsqrt", "tanh", "sigmoid"))
erf, sin, cos = map(_function, ("erf", "sin", "cos"))
floor, ceil, trunc = map(_function, ("floor", "ceil", "trunc"))
pow, floordiv, floormod = operator.pow, operator.floordiv, operator.mod
shift_left, shift_right = operator.lshift, operator.rshift


def round(x: Scalar, rounding_mode: str = "ties-to-even") -> Expr:
    if rounding_mode == "ties-away-from-zero":
        return call("select", abs(x - trunc(x)) == 0.5, trunc(x) + (x - trunc(x)) * 2, round(x))
    if rounding_mode != "ties-to-even":
        raise not_built(f"T.round with {rounding_mode!r}", 'Use "ties-to-even".')
    return call("round", x)


def isnan(x: Scalar) -> Any:
    return x != x


def isinf(x: Scalar) -> Any:
    return abs(x) == math.inf


def isfinite(x: Scalar) -> Any:
    return abs(x) < math.inf


def min(a: Any, b: Any, *others: Any) -> Any:
    least = call("min", a, b) if _is_symbolic(a, b) else builtins.min(a, b)
    return min(least, *others) if others else least


def max(a: Any, b: Any, *others: Any) -> Any:
    most = call("max", a, b) if _is_symbolic(a, b) else builtins.max(a, b)
    return max(most, *others) if others else most


def clamp(dst: Scalar, min_val: Scalar, max_val: Scalar) -> Any:
    return min(max(dst, min_val), max_val)


def ceildiv(a: Any, b: Any) -> Any:
    return call("ceildiv", a, b) if _is_symbolic(a, b) else -(-a // b)


def align_up(x: Any, y: Any) -> Any:
    return ceildiv(x, y) * y


def if_then_else(cond: object, a: Scalar, b: Scalar) -> Any:
    if isinstance(cond, Expr):
        return call("select", cond, a, b)
    return a if cond else b


def cast(
    value: Scalar, dtype: object, round: str = "", sat: bool = True, rbits: object = None
) -> Expr:
    """Converts a value. A float rounds to the nearest float, and towards zero to an integer."""
    if round not in ("", "rn") or rbits is not None:
        raise not_built(f"T.cast with round={round!r}", "Leave `round` and `rbits` out.")
    if not sat and "float8" in str(as_type(dtype)):
        raise not_built("T.cast to an 8-bit float with sat=False", "Leave `sat` out, to saturate.")
    return as_type(dtype)(value)


def Cast(dtype: object, value: Scalar) -> Expr:
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Expr:
    """The same bits as another type of the same size. The type may also come first."""
    if isinstance(value, str | TypeConstant):
        value, dtype = dtype, value
    if isinstance(dtype, str) and dtype == "handle":
        return cast(value, "uint64")
    wanted = as_type(dtype)
    if isinstance(value, Expr) and is_coded(value.known_type):
        value = cast(Expr(filled(CODES[str(value.dtype)].encoding, value.text)), "uint8")
    if isinstance(value, Expr) and str(value.known_type) in PAIRS:
        value = Expr(value.text, value.precedence, "uint32")
    if str(wanted) in PAIRS:
        return call("reinterpret", value, "uint32", dtype=wanted)
    if is_coded(wanted):
        byte = reinterpret(value, "uint8") if getattr(value, "known_type", None) else value
        code = cast(byte, "uint8") & 2 ** DType(wanted).bits - 1
        return Expr(filled(CODES[str(wanted)].decoding, code.text), dtype=wanted)
    is_computed = not isinstance(value, Expr) or value.known_type is None
    if is_computed and isinstance(wanted, DType) and wanted.is_float and wanted.bits < 32:
        value = cast(value, f"uint{wanted.bits}")  # Arithmetic has widened the bits to 32.
    elif is_computed and isinstance(wanted, DType) and wanted.bits < 32:
        value = cast(value & 2**wanted.bits - 1, f"uint{wanted.bits}")  # A float has no `&`.
    return call("reinterpret", value, wanted, dtype=wanted)


def infinity(dtype: object) -> Expr:
    return cast(math.inf, dtype)


def min_value(dtype: object) -> Expr:
    """The lowest finite value of a type."""
    if is_coded(as_type(dtype)):
        return cast(CODES[DType(dtype)].lowest, "float32")
    return call("lowest", as_type(dtype))


def max_value(dtype: object) -> Expr:
    """The highest finite value of a type."""
    if is_coded(as_type(dtype)):
        return cast(CODES[DType(dtype)].highest, "float32")
    return call("highest", as_type(dtype))
