"""Evaluates the expressions that `terms` writes, on whole tensors."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS = {"min": "minimum", "max": "maximum", "select": "where"}
_LITERALS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}
_SIGNED = {
    "uint32": "int32",
    "uint64": "int64",
}  # These wrap alike, and PyTorch has their operators.


def evaluate(text: str, names: dict[str, Tensor]) -> Tensor:
    """Floats take the dtype of `names["score"]`."""
    *definitions, result = text.split("; ")
    for definition in definitions:
        name, _, value = definition.partition(" = ")
        names = names | {name: evaluate(value, names)}
    return _evaluate(ast.parse(result, mode="eval").body, names)


def _evaluate(node: ast.expr, names: dict[str, Tensor]) -> Tensor:
    def value(part: ast.expr) -> Tensor:
        return _evaluate(part, names)

    def number(literal: Any) -> Tensor:
        dtype = names["score"].dtype if isinstance(literal, float) else None
        return torch.tensor(literal, dtype=dtype, device=names["score"].device)

    match node:
        case ast.Constant(literal):
            return number(literal)
        case ast.Name(name):
            return names[name] if name in names else number(_LITERALS[name])
        case ast.UnaryOp(sign, operand):
            result: Tensor = _OPERATORS[type(sign)](value(operand))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            result = _OPERATORS[type(sign)](value(left), value(right))
        case ast.Subscript(tensor, index):
            parts = index.elts if isinstance(index, ast.Tuple) else [index]
            source = value(tensor)  # Only a hidden score can be out of range.
            pairs = zip(map(value, parts), source.shape, strict=True)
            result = source[tuple(at.long().clamp(-size, size - 1) for at, size in pairs)]
        case ast.Call(ast.Name("cast"), [operand, ast.Name(name)]):
            dtype = getattr(torch, _SIGNED.get(name, name))
            result = value(operand).to(names["score"].dtype if name == "float32" else dtype)
        case ast.Call(ast.Name(name), operands):
            result = getattr(torch, _FUNCTIONS.get(name, name))(*map(value, operands))
        case _:
            raise ValueError(f"flex_attention: `{ast.unparse(node)}` has no reference.")
    return result
