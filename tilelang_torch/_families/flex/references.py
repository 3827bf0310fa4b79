"""How FlexAttention's results are judged: by its functions' text, evaluated on whole tensors."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.accuracy import in_float64, precision_of
from ..._base.library import Call
from ..._base.references import Precision, Reference, Results
from ..attention.references import SCORES_AT_ONCE
from ..gemm.formulas import widened
from .operators import flex_backward, flex_forward, unit_of_maxima, wanted_of
from .tape import INDICES

SIGN_DRAWS = 8  # For the accuracy rule's term.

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
            dtype = (
                names["score"].dtype
                if name == "float32"
                else getattr(torch, name.replace("uint32", "int32").replace("uint64", "int64"))
            )
            result = value(operand).to(dtype)
        case ast.Call(ast.Name(name), operands):
            result = getattr(torch, _FUNCTIONS.get(name, name))(*map(value, operands))
        case _:
            raise ValueError(f"flex_attention: `{ast.unparse(node)}` has no reference.")
    return result


def _listed(call: Call, prefix: str, query: Tensor, key: Tensor) -> Tensor:
    """Whether a list has each score's block."""
    counts, indices = call[f"{prefix}counts"], call[f"{prefix}indices"]
    if counts is None:
        return query.new_zeros((), dtype=torch.bool)
    (rows, columns), (batch, heads) = call["integers"][:2], call["q"].shape[:2]
    blocks = -(-call["k"].shape[2] // columns)
    is_used = torch.arange(indices.shape[3], device=key.device) < counts[..., None]
    table = is_used.new_zeros(*counts.shape, blocks + 1)
    table.scatter_(3, indices.long().where(is_used, blocks), True)
    listed: Tensor = table[:batch, :heads, query[0, 0] // rows, key[0, 0] // columns]
    return listed


def _attend(call: Call, inputs: Sequence[Tensor], rows: slice) -> tuple[Tensor, Tensor]:
    """For some of the queries: the result, and the log-sum-exp."""
    q, k, v, *captured = inputs
    k, v = (x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    score = widened(q[:, :, rows] @ k.mT) * call["reals"][0]
    names = {"score": score}
    for place, (name, size) in enumerate(zip(INDICES, (*q.shape[:3], k.shape[2]), strict=True)):
        index = torch.arange(size, dtype=torch.int32, device=q.device)
        names[name] = (index[rows] if name == "query" else index).view(
            *[1] * place, -1, *[1] * (3 - place)
        )
    names |= {
        f"captured_{i}": x.to(score.dtype) if x.is_floating_point() else x
        for i, x in enumerate(captured)
    }
    for kind, numbers, dtype in (
        ("integer", call["integers"][2:], torch.int32),
        ("real", call["reals"][1:], score.dtype),
    ):
        names |= {f"{kind}_{i}": score.new_tensor(x, dtype=dtype) for i, x in enumerate(numbers)}

    if call["counts"] is not None:
        kept = _evaluate(ast.parse(call["mask"], mode="eval").body, names)
        partial, full = (
            _listed(call, each, names["query"], names["key"]) for each in ("", "full_")
        )
        is_visible = full | (partial & kept)
        names["score"] = score.where(is_visible, score.detach())  # A hidden slope may be NaN.
    changed = _evaluate(ast.parse(call["score"], mode="eval").body, names).expand(score.shape)
    if call["counts"] is not None:
        changed = changed.where(is_visible, -math.inf)
    sees = (changed != -math.inf).any(-1)
    lse = changed.where(sees[..., None], 0).logsumexp(-1).where(sees, -math.inf)
    return torch._safe_softmax(changed, -1).to(q.dtype) @ v, lse


def _row_blocks(call: Call) -> Iterator[slice]:
    step = max(1, SCORES_AT_ONCE // max(1, call["q"].shape[:2].numel() * call["k"].shape[2]))
    return (slice(first, first + step) for first in range(0, max(call["q"].shape[2], 1), step))


def _inputs(call: Call, precision: Precision) -> list[Tensor]:
    return [precision(x).detach() for x in (call["q"], call["k"], call["v"], *call["captured"][1:])]


def _forward(call: Call, precision: Precision) -> Results:
    inputs = _inputs(call, precision)
    outs, lses = zip(*(_attend(call, inputs, rows) for rows in _row_blocks(call)), strict=True)
    return {"out": torch.cat(outs, 2), "the log-sum-exp": torch.cat(lses, 2).double()}


def _observed_forward(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    out, maxima, sums = results
    return out, sums.double().log() + maxima.double() * unit_of_maxima(call)


def _gradients(call: Call, precision: Precision, grad_out: Tensor, grad_lse: Tensor) -> Results:
    inputs = _inputs(call, precision)
    places = {"dq": 0, "dk": 1, "dv": 2}
    places |= {f"the gradient of captured tensor {i}": 2 + i for i in wanted_of(call)}
    leaves = [inputs[place].requires_grad_() for place in places.values()]
    totals = [widened(torch.zeros_like(leaf)) for leaf in leaves]
    for rows in _row_blocks(call):
        # An operator's kernel runs with autograd's keys turned off.
        with (
            torch.enable_grad(),
            torch._C._ForceDispatchKeyGuard(
                torch._C._dispatch_tls_local_include_set(),
                torch.DispatchKeySet(torch.DispatchKey.Undefined),
            ),
            torch._C._DisableAutocast(),
        ):
            out, lse = _attend(call, inputs, rows)
            total = (out * precision(grad_out[:, :, rows])).sum()
            total = total + (lse.where(lse != -math.inf, 0) * grad_lse[:, :, rows]).sum()
            parts = torch.autograd.grad(total, leaves, materialize_grads=True)
        totals = [total + part for total, part in zip(totals, parts, strict=True)]
    return {name: x.to(leaf.dtype) for name, x, leaf in zip(places, totals, leaves, strict=True)}


def _backward(call: Call, precision: Precision) -> Results:
    sums, grad_sums = call["sums"], call["grad_sums"]
    grad_lse = (
        torch.zeros_like(sums) if grad_sums is None else (grad_sums * sums).where(sums != 0, 0)
    )
    return _gradients(call, precision, call["grad_out"], grad_lse)


def _observed_backward(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    wanted = [call["captured"][place] for place in wanted_of(call)]
    parts = results[3].split([each.numel() for each in wanted]) if wanted else ()
    return *results[:3], *(x.view(each.shape) for x, each in zip(parts, wanted, strict=True))


def _backward_terms(call: Call) -> Results:
    """See `rounding_terms` in attention's formulas. Here the signs are really drawn."""
    sizes = (call["out"].double() * call["grad_out"]).norm(dim=-1)
    generator, squares = torch.Generator().manual_seed(0), {}  # type: ignore[var-annotated]
    for _ in range(SIGN_DRAWS):
        signs = torch.randint(2, sizes.shape, generator=generator).to(sizes) * 2 - 1
        for name, x in _gradients(
            call, in_float64, torch.zeros_like(call["out"]), sizes * signs
        ).items():
            squares[name] = squares.get(name, 0) + x.square().sum(-1)
    return {name: (total / SIGN_DRAWS).sqrt() for name, total in squares.items()}


def _least_precision(call: Call) -> float:
    return precision_of(call["q"].dtype)


REFERENCES = {
    flex_forward: Reference(_forward, _observed_forward, least_precision=_least_precision),
    flex_backward: Reference(_backward, _observed_backward, _backward_terms, _least_precision),
}
