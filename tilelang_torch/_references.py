"""Holds an inner operator's results to the accuracy rule, in bounded memory at any length."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _accuracy
from ._formulas import plain_attention, plain_attention_gradients, plain_gemm, widened
from ._operators.attention import flash_attn_backward, flash_attn_forward, keep_mask
from ._operators.gemm import gemm
from ._shapes import with_rank

SCORES_AT_ONCE = 2**24

Call = dict[str, Any]
Precision = Callable[[Any], Any]


def named(operator: Any, arguments: Sequence[Any]) -> Call:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, arguments, strict=False))


def judge_of(operator: Any, arguments: Sequence[Any]) -> Callable[[Any], None]:
    """A function that raises an AssertionError unless it is given the call's results."""
    call = named(operator, arguments)
    if "seed" in call:
        call["keep"] = keep_mask(call["q"], call["k"], call["dropout_p"], call["seed"])
    plain = FORMULAS[operator](call, lambda tensor: tensor)
    exact = FORMULAS[operator](call, _accuracy.in_float64)

    # Where the inputs or an overflow leave PyTorch without a number, there is nothing to compare.
    finite = [one.isfinite() & other.isfinite() for one, other in zip(plain, exact, strict=True)]

    def comparable(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.where(known, 0) for tensor, known in zip(tensors, finite, strict=False)]

    plain, exact = comparable(plain), comparable(exact)

    def judge(results: Any) -> None:
        ours = comparable([results] if isinstance(results, Tensor) else results)
        if operator is flash_attn_backward:
            _accuracy.check_gradients(ours, plain, exact)
        else:
            _accuracy.check_result(ours[0], plain[0], exact[0])

    return judge


def _row_blocks(call: Call, precision: Precision) -> Iterator[tuple[slice, list[Any], Call]]:
    """For each block of queries: its rows, and the plain formula's inputs and options."""
    q, k, v, mask, keep = (call[name] for name in ("q", "k", "v", "attn_mask", "keep"))
    (batch, heads, q_length), kv_length = q.shape[:3], k.shape[2]
    k, v = precision(k), precision(v)
    if mask is not None:
        mask = with_rank(mask, 4)
    step = max(1, SCORES_AT_ONCE // max(1, batch * heads * kv_length))
    for first in range(0, max(q_length, 1), step):
        rows = slice(first, first + step)
        mask_rows = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
        options = {name: call[name] for name in ("dropout_p", "is_causal", "scale")}
        options["diagonal"] = first + (kv_length - q_length if call.get("lower_right") else 0)
        options["keep"] = None if keep is None else keep[:, :, rows]
        yield rows, [precision(q[:, :, rows]), k, v, precision(mask_rows)], options


def _forward(call: Call, precision: Precision) -> Sequence[Tensor]:
    blocks = _row_blocks(call, precision)
    return [torch.cat([plain_attention(*inputs, **options) for _, inputs, options in blocks], 2)]


def _backward(call: Call, precision: Precision) -> Sequence[Tensor]:
    names = ["q", "k", "v", *["attn_mask"] * call["mask_grad"]]
    zeros = [precision(torch.zeros_like(call[name])) for name in names]
    totals = [widened(tensor) for tensor in zeros]
    for rows, inputs, options in _row_blocks(call, precision):
        grad_out = precision(call["grad_out"][:, :, rows])
        dq, dk, dv, grad_scores = plain_attention_gradients(grad_out, *inputs, **options)
        totals[0][:, :, rows] = dq
        totals[1] += dk
        totals[2] += dv
        if call["mask_grad"]:
            dmask = with_rank(totals[3], 4)
            dmask = dmask if dmask.shape[2] == 1 else dmask[:, :, rows]
            dmask += grad_scores.sum_to_size(dmask.shape)
    return [total.to(zero.dtype) for total, zero in zip(totals, zeros, strict=True)]


def _gemm(call: Call, precision: Precision) -> Sequence[Tensor]:
    return [plain_gemm(*map(precision, call.values()))]


FORMULAS = {flash_attn_forward: _forward, flash_attn_backward: _backward, gemm: _gemm}
