"""Holds an inner operator's results to the accuracy rule, in bounded memory at any length."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from . import _accuracy
from ._formulas import plain_attention, plain_attention_gradients, plain_scores, widened
from ._gemm_formulas import plain_fused_gemm
from ._operators.attention import (
    flash_attn_backward,
    flash_attn_forward,
    keep_mask,
    log_sum_exp,
    named,
    unit_of_maxima,
)
from ._operators.gemm import gemm
from ._shapes import with_rank

SCORES_AT_ONCE = 2**24
ROUNDING_OF_SUMS = 2e-6

_BY_QUERY = "q", "out", "grad_out", "maxima", "sums", "grad_sums"

Call = dict[str, Any]
Precision = Callable[[Any], Any]


def judge_of(operator: Any, arguments: Sequence[Any]) -> Callable[[Any], list[_accuracy.Accuracy]]:
    """A function that raises an AssertionError unless it is given the call's results."""
    call = named(operator, arguments)
    if "seed" in call:
        seed = call["seed"] if call["cu_seqlens_q"] is None else None
        call["keep"] = keep_mask(call["q"], call["k"], call["dropout_p"], seed)
    plain = FORMULAS[operator](call, lambda tensor: tensor)
    exact = FORMULAS[operator](call, _accuracy.in_float64)

    # Where the inputs or an overflow leave PyTorch without a number, there is nothing to compare.
    finite = [one.isfinite() & other.isfinite() for one, other in zip(plain, exact, strict=True)]

    def comparable(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.where(known, 0) for tensor, known in zip(tensors, finite, strict=False)]

    plain, exact = comparable(plain), comparable(exact)

    def judge(results: Any) -> list[_accuracy.Accuracy]:
        ours = comparable([results] if isinstance(results, Tensor) else results)
        if operator is flash_attn_backward:
            return _accuracy.check_gradients(ours, plain, exact)
        return [_accuracy.check_result(ours[0], plain[0], exact[0])]

    return judge


def _sequences(call: Call) -> Iterator[tuple[Any, Any, Call]]:
    """The whole call, or each packed sequence as one: its queries' index, its keys', and it."""
    if call["cu_seqlens_q"] is None:
        yield ..., ..., call
        return
    bounds = [call[f"cu_seqlens_{side}"].clamp(min=0).cummax(0)[0].tolist() for side in "qk"]
    for number, pairs in enumerate(zip(*map(pairwise, bounds), strict=True)):
        rows, keys = ((slice(None), slice(None), slice(*pair)) for pair in pairs)
        part = call | {name: call[name][rows] for name in _BY_QUERY if call.get(name) is not None}
        for name in "kv":
            part[name] = call[name][keys]
            if call.get("block_table") is not None:
                part[name] = _from_pages(call[name], call["block_table"][number], *pairs[1])
        if call["alibi_slopes"] is not None:
            part["alibi_slopes"] = call["alibi_slopes"].expand(len(bounds[0]) - 1, -1)[number]
        if call["seed"] is not None:  # What is kept depends on the sequence's number.
            q = part["q"].expand(number + 1, -1, -1, -1)
            part["keep"] = keep_mask(q, part["k"], call["dropout_p"], call["seed"])
            part["keep"] = None if part["keep"] is None else part["keep"][number:]
        yield rows, keys, part


def _from_pages(pool: Tensor, pages: Tensor, start: int, end: int) -> Tensor:
    """A page that is not there holds zeros."""
    exists = (pages >= 0) & (pages < len(pool))
    gathered = pool[pages.where(exists, 0)].where(exists[:, None, None, None], 0)
    return gathered.transpose(0, 1).flatten(1, 2)[None, :, : end - start]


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
        names = "dropout_p", "is_causal", "scale", "window_size", "softcap"
        options = {name: call[name] for name in names}
        options["alibi_slopes"] = precision(call["alibi_slopes"])
        options["diagonal"] = first + (kv_length - q_length if call.get("lower_right") else 0)
        options["keep"] = None if keep is None else keep[:, :, rows]
        yield rows, [precision(q[:, :, rows]), k, v, precision(mask_rows)], options


def _forward(call: Call, precision: Precision) -> Sequence[Tensor]:
    out = precision(call["q"].new_zeros(*call["q"].shape[:3], call["v"].shape[3]))
    for queries, _, part in _sequences(call):
        for rows, inputs, options in _row_blocks(part, precision):
            out[queries][:, :, rows] = plain_attention(
                *inputs, sinks=precision(call["sinks"]), **options
            )
    return [out]


def _backward(call: Call, precision: Precision) -> Sequence[Tensor]:
    names = ["q", "k", "v", *["attn_mask"] * call["mask_grad"]]
    zeros = [precision(torch.zeros_like(call[name])) for name in names]
    totals = [widened(tensor) for tensor in zeros]
    for queries, keys, part in _sequences(call):
        for rows, inputs, options in _row_blocks(part, precision):
            grad_out, out = (precision(part[name][:, :, rows]) for name in ("grad_out", "out"))
            share = _share_of_weight(part, rows, inputs, options)
            if part["grad_sums"] is not None:
                sums = part["sums"][:, :, rows]
                options["grad_lse"] = (part["grad_sums"][:, :, rows] * sums).where(sums != 0, 0)
            dq, dk, dv, grad_scores = plain_attention_gradients(
                grad_out, *inputs, share=share, out=out, **options
            )
            totals[0][queries][:, :, rows] = dq
            totals[1][keys] += dk
            totals[2][keys] += dv
            if call["mask_grad"]:
                dmask = with_rank(totals[3], 4)
                dmask = dmask if dmask.shape[2] == 1 else dmask[:, :, rows]
                dmask += grad_scores.sum_to_size(dmask.shape)
    return [total.to(zero.dtype) for total, zero in zip(totals, zeros, strict=True)]


def _share_of_weight(call: Call, rows: slice, inputs: list[Any], options: Call) -> Tensor:
    """Less than 1 where the sums that the backward is given also hold sinks, or other keys."""
    q, k, _, mask = map(_accuracy.in_float64, inputs)
    rules = {name: rule for name, rule in options.items() if name not in ("keep", "dropout_p")}
    own = plain_scores(q, k, mask, **rules).logsumexp(-1)
    unit = unit_of_maxima(q, mask, call["scale"], call["softcap"], call["alibi_slopes"])
    maxima, sums = (call[name][:, :, rows].double() for name in ("maxima", "sums"))
    given = log_sum_exp(maxima, sums, unit)
    return (own - given).exp().where(given - own > ROUNDING_OF_SUMS * (1 + given.abs()), 1)


def _gemm(call: Call, precision: Precision) -> Sequence[Tensor]:
    tensors = {name: precision(x) for name, x in call.items() if name != "activation"}
    return [plain_fused_gemm(**tensors, activation=call["activation"])]


FORMULAS = {flash_attn_forward: _forward, flash_attn_backward: _backward, gemm: _gemm}
