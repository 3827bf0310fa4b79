"""Number types that the IR lacks, as formulas in its text. Each `{}` takes the operand.

A tensor holds their codes in bytes. On chip their values are held in a type that has them all.
"""

from typing import NamedTuple

from .text import Text


class Code(NamedTuple):
    holder: str
    lowest: float
    highest: float
    rounding: str
    """From any number to one of the type's."""
    encoding: str
    decoding: str


def _nearest(highest: float, least_exponent: int, mantissa_bits: int) -> str:
    """Saturates. Adding a large power of two drops the extra bits, with ties to even."""
    size = f"min(abs({_REAL}), {highest})"
    exponent = f"max(reinterpret({size}, int32) & {255 << 23}, {127 + least_exponent << 23})"
    large = f"reinterpret({exponent} + {23 - mantissa_bits << 23}, float32)"
    sign = f"(reinterpret({_REAL}, uint32) >> 31 << 31)"
    return f"reinterpret(reinterpret({size} + {large} - {large}, uint32) | {sign}, float32)"


_REAL = "cast({}, float32)"
_BITS = f"reinterpret({_REAL}, int32)"
_SMALL_HALF = f"reinterpret(cast({_REAL} * {2.0**-14}, float16), uint16)"

CODES = {
    "float8_e5m2": Code(
        "float16",
        -57344.0,
        57344.0,
        f"select({_REAL} != {_REAL}, nan, {_nearest(57344.0, -14, 2)})",
        "(reinterpret(cast({}, float16), uint16) >> 8)",
        "reinterpret(cast({} << 8, uint16), float16)",
    ),
    "float8_e8m0fnu": Code(
        "float32",
        2.0**-127,
        2.0**127,
        f"select({_REAL} != {_REAL}, nan, reinterpret(select({_BITS} & {2**31 - 1} <= {1 << 22}, "
        f"{1 << 22}, min({_BITS} & {2**31 - 1}, {254 << 23}) + {2**23 - 1} >> 23 << 23), float32))",
        f"({_BITS} >> 23 & 255)",
        f"select({{}} == 255, nan, reinterpret(max({{}} << 23, {1 << 22}), float32))",
    ),
    "float4_e2m1fn": Code(
        "float8_e4m3fn",
        -6.0,
        6.0,
        _nearest(6.0, 0, 1),
        f"({_SMALL_HALF} >> 9 & 7 | {_SMALL_HALF} >> 12)",
        "(reinterpret(cast(({} & 7) << 9 | ({} & 8) << 12, uint16), float16) * 16384.0)",
    ),
    "int4": Code("int8", -8, 7, "((cast({}, int32) & 15 ^ 8) - 8)", "({} & 15)", "(({} ^ 8) - 8)"),
}


PAIRS = {"float16x2": "float16", "bfloat16x2": "bfloat16"}
"""The type of each half. The IR sees a uint32."""


def filled(formula: str, operand: Text) -> Text:
    first, *others = formula.replace("{}", "({})").split("{}")
    return (first, *(piece for other in others for piece in (*operand, other)))
