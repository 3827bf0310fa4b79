"""Two 16-bit floats in one word, the first in its low half."""

import operator
from collections.abc import Callable
from typing import Any

from . import scalars
from .codes import PAIRS
from .errors import TraceError
from .expressions import DType, Expr
from .scalars import reinterpret


def _halves(pair: Expr, half: str) -> list[Expr]:
    word = Expr(pair.text, pair.precedence)
    return [reinterpret(word >> shift, half) for shift in (0, 16)]


def _in_pairs(function: Callable[..., Any]) -> Callable[..., Expr]:
    def apply(*pairs: Expr) -> Expr:
        types = {str(getattr(each, "known_type", None)) for each in pairs}
        if len(types) != 1 or not types <= PAIRS.keys():
            raise TraceError(f"{pairs} are not pairs of one type. Use T.bfloat16x2 or T.float16x2.")
        dtype = DType(*types)
        return dtype(*map(function, *(_halves(each, PAIRS[dtype]) for each in pairs)))

    return apply


add2, sub2, mul2 = map(_in_pairs, (operator.add, operator.sub, operator.mul))
abs2, max2, min2 = _in_pairs(scalars.abs), _in_pairs(scalars.max), _in_pairs(scalars.min)
fma2 = _in_pairs(lambda a, b, c: a * b + c)
