"""How FlexAttention's results are judged: by its functions' text, evaluated on whole tensors."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..._base.accuracy import in_float64, precision_of
from ..._base.library import Call
from ..._base.references import Precision, Reference, Results
from ..attention.references import SCORES_AT_ONCE
from ..gemm.formulas import widened
from .evaluation import evaluate
from .operators import flex_backward, flex_forward, unit_of_maxima, wanted_of
from .tape import INDICES

SIGN_DRAWS = 8  # For the accuracy rule's term.


def _listed(call: Call, query: Tensor, key: Tensor, prefix: str) -> Tensor:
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


def _names(call: Call, score: Tensor, rows: slice, captured: Sequence[Tensor]) -> dict[str, Tensor]:
    """All that the two expressions can mention."""
    sizes = *call["q"].shape[:3], call["k"].shape[2]
    indices = [torch.arange(size, dtype=torch.int32, device=score.device) for size in sizes]
    indices[2] = indices[2][rows]
    names = {"score": score}
    for axis, name in enumerate(INDICES):
        names[name] = indices[axis].view(-1, 1, 1, 1).movedim(0, axis)
    for i, tensor in enumerate(captured):
        names[f"captured_{i}"] = tensor.to(score.dtype) if tensor.is_floating_point() else tensor
    for i, integer in enumerate(call["integers"][2:]):
        names[f"integer_{i}"] = indices[0].new_tensor(integer)
    return names | {f"real_{i}": score.new_tensor(real) for i, real in enumerate(call["reals"][1:])}


def _attend(call: Call, inputs: Sequence[Tensor], rows: slice) -> tuple[Tensor, Tensor]:
    """For some of the queries: the result, and the log-sum-exp."""
    q, k, v, *captured = inputs
    k, v = (x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    score = widened(q[:, :, rows] @ k.mT) * call["reals"][0]
    names = _names(call, score, rows, captured)
    is_visible = torch.ones_like(score, dtype=torch.bool)
    if call["counts"] is not None:
        listed = partial(_listed, call, names["query"], names["key"])
        is_visible = listed("full_") | (listed("") & evaluate(call["mask"], names))
    names["score"] = score.where(is_visible, score.detach())  # A hidden slope may be NaN.
    changed = evaluate(call["score"], names).expand(score.shape).where(is_visible, -math.inf)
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
    generator, no_gradient = torch.Generator().manual_seed(0), torch.zeros_like(call["out"])
    squares: dict[str, Tensor] = {}
    for _ in range(SIGN_DRAWS):
        signs = torch.randint(2, sizes.shape, generator=generator).to(sizes) * 2 - 1
        for name, x in _gradients(call, in_float64, no_gradient, sizes * signs).items():
            squares[name] = squares.get(name, 0) + x.square().sum(-1)
    return {name: (total / SIGN_DRAWS).sqrt() for name, total in squares.items()}


def _least_precision(call: Call) -> float:
    return precision_of(call["q"].dtype)


REFERENCES = {
    flex_forward: Reference(_forward, _observed_forward, least_precision=_least_precision),
    flex_backward: Reference(_backward, _observed_backward, _backward_terms, _least_precision),
}
