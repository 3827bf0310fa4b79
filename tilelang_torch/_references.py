"""Holds an inner operator's results to the accuracy rule, in bounded memory at any length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from . import _accuracy
from ._accuracy import Accuracy, in_float64, precision_of, rounding_terms
from ._formulas import (
    plain_attention,
    plain_attention_gradients,
    plain_gemm,
    plain_log_sum_exp,
    plain_rotation,
    widened,
)
from ._gemm_formulas import plain_fused_gemm, plain_scaled_gemm
from ._operators.attention import (
    flash_attn_backward,
    flash_attn_forward,
    flash_attn_sinks_backward,
    keep_mask,
    log_sum_exp,
    named,
    unit_of_maxima,
)
from ._operators.attention_cache import flash_attn_with_kvcache
from ._operators.gemm import gemm, gemm_forward, scaled_gemm
from ._shapes import with_rank

SCORES_AT_ONCE = 2**24
ROUNDING_OF_SUMS = 5e-7  # Of a float32 log-sum-exp, relative to its size.
# Hopper's matrix cores keep about 14 bits of a sum of 8-bit products. A step has this many.
NARROW_SUM_LENGTH, NARROW_SUM_PRECISION = 512, 2**-9

_BY_QUERY = "q", "out", "grad_out", "maxima", "sums", "grad_sums"

Call = dict[str, Any]
Precision = Callable[[Any], Any]
Results = dict[str, Tensor]


def _as_given(tensor: Any) -> Any:
    return tensor


@dataclass(frozen=True)
class Reference:
    """How one operator is judged."""

    formula: Callable[[Call, Precision], Results]
    """The results by name, from inputs that have gone through the precision."""
    observed: Callable[[Call, Sequence[Tensor]], Sequence[Tensor]] = lambda call, results: results
    """The same, from what the operator gave."""
    terms: Callable[[Call], Results] = lambda call: {}
    least_precision: Callable[[Call], float] = lambda call: precision_of(call["q"].dtype)
    """The rule's `e` for a result that is wider than the numbers which it came from."""


def judge_of(
    operator: Any, arguments: Sequence[Any], sinks: Tensor | None = None
) -> Callable[[Any], list[Accuracy]]:
    """A function that raises an AssertionError unless it is given the call's results.

    A step of decoding must have run already, since its keys are read from the caches.
    Attention's backward has no argument for its forward's `sinks`, so give them here.
    """
    call, reference = {"sinks": sinks} | named(operator, arguments), REFERENCES[operator]
    plain, exact = (reference.formula(call, each) for each in (_as_given, in_float64))
    terms, least_precision = reference.terms(call), reference.least_precision(call)

    def check(name: str, result: Tensor) -> Accuracy:
        # Where the inputs or an overflow leave PyTorch without a number, nothing can be compared.
        known = plain[name].double().isfinite() & exact[name].isfinite()
        return _accuracy.check_result(
            result.double().where(known, 0),
            plain[name].double().where(known, 0),
            exact[name].where(known, 0),
            name=name,
            precision=max(least_precision, precision_of(result.dtype)),
            term=terms.get(name),
        )

    def judge(results: Any) -> list[Accuracy]:
        observed = reference.observed(call, [results] if isinstance(results, Tensor) else results)
        return list(map(check, plain, observed))

    return judge


# ---- Attention ----


def _sequences(call: Call, with_dropout: bool = True) -> Iterator[tuple[Any, Any, Call]]:
    """The whole call, or each packed sequence as one: its queries' index, its keys', and it."""
    seed = call["seed"] if with_dropout else None
    if call["cu_seqlens_q"] is None:
        yield ..., ..., call | {"keep": keep_mask(call["q"], call["k"], call["dropout_p"], seed)}
        return
    bounds = [call[f"cu_seqlens_{side}"].clamp(min=0).cummax(0)[0].tolist() for side in "qk"]
    for number, pairs in enumerate(zip(*map(pairwise, bounds), strict=True)):
        rows, keys = ((slice(None), slice(None), slice(*pair)) for pair in pairs)
        part = call | {name: call[name][rows] for name in _BY_QUERY if call.get(name) is not None}
        for name in "kv":
            part[name] = call[name][keys]
            if call.get("block_table") is not None:
                length = pairs[1][1] - pairs[1][0]
                part[name] = _from_pages(call[name], call["block_table"][number], length)
        if call["alibi_slopes"] is not None:
            part["alibi_slopes"] = call["alibi_slopes"].expand(len(bounds[0]) - 1, -1)[number]
        # What is kept depends on the sequence's number.
        keep = keep_mask(
            part["q"].expand(number + 1, -1, -1, -1), part["k"], call["dropout_p"], seed
        )
        yield rows, keys, part | {"keep": None if keep is None else keep[number:]}


def _from_pages(pool: Tensor, pages: Tensor, length: int) -> Tensor:
    """A page that a window leaves behind need not be there. It then holds zeros."""
    pages = pages[: -(-length // pool.shape[2])]
    exists = (pages >= 0) & (pages < len(pool))
    gathered = pool[pages.where(exists, 0)].where(exists[:, None, None, None], 0)
    return gathered.transpose(0, 1).flatten(1, 2)[None, :, :length]


def _row_blocks(call: Call, precision: Precision) -> Iterator[tuple[slice, list[Any], Call]]:
    """For each block of queries: its rows, then q, k, v and the mask, and the scores' options."""
    q, k, v, mask = (call[name] for name in ("q", "k", "v", "attn_mask"))
    (batch, heads, q_length), kv_length = q.shape[:3], k.shape[2]
    k, v = precision(k), precision(v)
    if mask is not None:
        mask = with_rank(mask, 4)
    step = max(1, SCORES_AT_ONCE // max(1, batch * heads * kv_length))
    for first in range(0, max(q_length, 1), step):
        rows = slice(first, first + step)
        mask_rows = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
        options = {name: call[name] for name in ("is_causal", "scale", "window_size", "softcap")}
        options["alibi_slopes"] = precision(call["alibi_slopes"])
        options["diagonal"] = first + (kv_length - q_length if call["lower_right"] else 0)
        yield rows, [precision(q[:, :, rows]), k, v, precision(mask_rows)], options


def _dropout(call: Call, rows: slice) -> Call:
    keep = None if call["keep"] is None else call["keep"][:, :, rows]
    return {"keep": keep, "dropout_p": call["dropout_p"]}


def _log_sum_exp(call: Call, maxima: Tensor, sums: Tensor) -> Tensor:
    options = call.get("attn_mask"), call["scale"], call["softcap"], call["alibi_slopes"]
    return log_sum_exp(maxima.double(), sums.double(), unit_of_maxima(call["q"], *options))


def _forward(call: Call, precision: Precision) -> Results:
    out = precision(call["q"].new_zeros(*call["q"].shape[:3], call["v"].shape[3]))
    lse, sinks = out.new_full(out.shape[:3], -torch.inf).double(), precision(call["sinks"])
    for queries, _, part in _sequences(call):
        for rows, (q, k, v, mask), options in _row_blocks(part, precision):
            options["sinks"] = sinks
            out[queries][:, :, rows] = plain_attention(
                q, k, v, mask, **_dropout(part, rows), **options
            )
            lse[queries][:, :, rows] = plain_log_sum_exp(q, k, mask, **options)
    return {"out": out, "the log-sum-exp": lse}


def _observed_forward(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    return results[0], _log_sum_exp(call, *results[1:])


def _gradients_of(call: Call) -> dict[str, str]:
    names = {"dq": "q", "dk": "k", "dv": "v"}
    return names | {"dmask": "attn_mask"} if call["mask_grad"] else names


def _rows_of_mask(tensor: Tensor, rank: int, rows: slice) -> Tensor:
    """The part of a mask's gradient, or of its terms, that a block of queries adds to."""
    tensor = with_rank(tensor, rank)
    return tensor if tensor.shape[2] == 1 else tensor[:, :, rows]


def _backward(call: Call, precision: Precision) -> Results:
    zeros = {to: precision(torch.zeros_like(call[of])) for to, of in _gradients_of(call).items()}
    totals = {name: widened(tensor) for name, tensor in zeros.items()}
    for queries, keys, part in _sequences(call):
        for rows, inputs, options in _row_blocks(part, precision):
            grad_out, out = (precision(part[name][:, :, rows]) for name in ("grad_out", "out"))
            share = _share_of_weight(part, rows, inputs, options)
            if part["grad_sums"] is not None:
                sums = part["sums"][:, :, rows]
                options["grad_lse"] = (part["grad_sums"][:, :, rows] * sums).where(sums != 0, 0)
            # Sinks have no values, so beside them these keys still give the whole of `out`.
            options["out"] = out if call["sinks"] is None else None
            options |= {"share": share, **_dropout(part, rows)}
            dq, dk, dv, grad_scores = plain_attention_gradients(grad_out, *inputs, **options)
            totals["dq"][queries][:, :, rows] = dq
            totals["dk"][keys] += dk
            totals["dv"][keys] += dv
            if call["mask_grad"]:
                dmask = _rows_of_mask(totals["dmask"], 4, rows)
                dmask += grad_scores.sum_to_size(dmask.shape)
    return {name: totals[name].to(zero.dtype) for name, zero in zeros.items()}


def _backward_terms(call: Call) -> Results:
    squares = {
        to: call[of].new_zeros(call[of].shape[:-1], dtype=torch.float64)
        for to, of in _gradients_of(call).items()
    }
    for queries, keys, part in _sequences(call, with_dropout=False):
        for rows, inputs, options in _row_blocks(part, in_float64):
            grad_out, out = (part[name][:, :, rows].double() for name in ("grad_out", "out"))
            share, (q, k, _, mask) = _share_of_weight(part, rows, inputs, options), inputs
            terms = rounding_terms(grad_out, out, q, k, mask, share=share, **options)
            squares["dq"][queries][:, :, rows] = terms[0].square()
            squares["dk"][keys] += terms[1].square()
            if call["mask_grad"]:
                _rows_of_mask(squares["dmask"], 3, rows).add_(terms[3].square())
    return {name: total.sqrt() for name, total in squares.items()}


def _share_of_weight(call: Call, rows: slice, inputs: list[Any], options: Call) -> Tensor:
    """Less than 1 beside sinks, or where the sums that the backward is given hold other keys."""
    q, k, _, mask = map(in_float64, inputs)
    own = plain_log_sum_exp(q, k, mask, **options)
    if call["sinks"] is not None:
        share: Tensor = (own - call["sinks"][:, None]).sigmoid()
        return share
    given = _log_sum_exp(call, call["maxima"][:, :, rows], call["sums"][:, :, rows])
    return (own - given).exp().where(given - own > ROUNDING_OF_SUMS * (1 + given.abs()), 1)


def _weights_of_sinks(call: Call, precision: Precision) -> Tensor:
    maxima, sums = precision(call["maxima"]), precision(call["sums"])
    weights: Tensor = (precision(call["sinks"])[:, None] - maxima * call["unit"]).exp() / sums
    return weights.where(sums != 0, 0)


def _sinks_backward(call: Call, precision: Precision) -> Results:
    grad_lse = -(precision(call["grad_out"]) * precision(call["out"])).sum(-1)
    if call["grad_sums"] is not None:
        grad_lse = grad_lse + precision(call["grad_sums"]) * precision(call["sums"])
    total = (_weights_of_sinks(call, precision) * grad_lse).sum((0, 2))
    return {"dsinks": total.to(precision(call["sinks"]).dtype)}


def _sinks_terms(call: Call) -> Results:
    sizes = (call["grad_out"].double() * call["out"]).norm(dim=-1)
    return {"dsinks": (_weights_of_sinks(call, in_float64) * sizes).norm()}


# ---- Decoding. Its tensors are (batch, length, heads, head size). ----


def _cached_sequences(call: Call) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each: the position of its first new token, and its keys and values after the step."""
    batch, caches = len(call["q"]), (call["k_cache"], call["v_cache"])
    table, tokens = call["block_table"], 0 if call["k"] is None else call["k"].shape[1]
    capacity = caches[0].shape[1] * (1 if table is None else table.shape[1])
    defaults = {
        "cache_seqlens": [capacity] * batch,
        "cache_batch_idx": range(batch),
        "cache_leftpad": [0] * batch,
    }
    columns = (
        each if call[name] is None else call[name].tolist() for name, each in defaults.items()
    )
    for length, item, pad in zip(*columns, strict=True):
        k, v = (
            cache[item, pad : length + tokens]
            if table is None
            else _from_pages(cache.transpose(1, 2), table[item], length + tokens)[0].transpose(0, 1)
            for cache in caches
        )
        yield length, k, v


def _turned(call: Call, x: Tensor, position: int, advances: bool) -> Tensor:
    if call["rotary_cos"] is None:
        return x
    positions = position + torch.arange(len(x), device=x.device) * advances
    cos, sin = (call[name][positions, None] for name in ("rotary_cos", "rotary_sin"))
    return plain_rotation(x, cos, sin, call["rotary_interleaved"])


def _step(call: Call, precision: Precision) -> Results:
    q, slopes = precision(call["q"]), call["alibi_slopes"]
    out = q.new_empty(*q.shape[:3], call["v_cache"].shape[3])
    lse = q.new_empty(q.shape[:3], dtype=torch.float64).mT
    new = {name: precision(call[name]).clone() for name in "kv" if call[name] is not None}
    advances = call["causal"] or max(call["window_size"] or [-1]) >= 0
    fixed = dict.fromkeys(("attn_mask", "seed", "cu_seqlens_q"))
    fixed |= {"dropout_p": 0.0, "is_causal": call["causal"], "lower_right": True}
    for number, (position, k, v) in enumerate(_cached_sequences(call)):
        if new:
            new["k"][number] = _turned(call, new["k"][number], position, True)
        tensors = {"q": _turned(call, q[number], position, advances), "k": k, "v": v}
        dense = call | fixed | {name: x.transpose(0, 1)[None] for name, x in tensors.items()}
        dense["alibi_slopes"] = None if slopes is None else slopes.expand(len(q), -1)[number]
        own_out, own_lse = _forward(dense, precision).values()
        out[number], lse[number] = own_out[0].transpose(0, 1), own_lse[0]
    appended = {f"the appended {name}": tensor for name, tensor in new.items()}
    return {"out": out, "the log-sum-exp": lse, **appended}


def _observed_step(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    new = [torch.empty_like(call[name]) for name in "kv" if call[name] is not None]
    for number, (_, *held) in enumerate(_cached_sequences(call)):
        for tokens, slots in zip(new, held, strict=False):
            tokens[number] = slots[len(slots) - tokens.shape[1] :]
    return *_observed_forward(call, results), *new


# ---- Products ----


def _gemm(call: Call, precision: Precision) -> Results:
    inputs = (precision(call[name]) for name in ("a", "b", "bias", "residual", "up", "up_bias"))
    return {"the result": plain_fused_gemm(*inputs, activation=call["activation"])}


def _gemm_forward(call: Call, precision: Precision) -> Results:
    """With what the backward needs."""
    products = {
        name: plain_gemm(*(precision(call[each]) for each in ("a", right, bias)))
        for name, right, bias in (("product", "b", "bias"), ("up_product", "up", "up_bias"))
        if call[right] is not None
    }
    return _gemm(call, precision) | products


def _scaled_gemm(call: Call, precision: Precision) -> Results:
    inputs = (precision(call[name]) for name in ("a", "b", "scale_a", "scale_b", "bias"))
    return {
        "the result": plain_scaled_gemm(*inputs, out_dtype=call["out_dtype"] or call["a"].dtype)
    }


def _precision_of_narrow_sums(call: Call) -> float:
    if not call["a"].is_cuda or torch.version.hip is not None:
        return 0.0
    steps: float = call["a"].shape[-1] / NARROW_SUM_LENGTH if call["use_fast_accum"] else 1
    return NARROW_SUM_PRECISION * max(steps, 1)


REFERENCES = {
    flash_attn_forward: Reference(_forward, _observed_forward),
    flash_attn_backward: Reference(_backward, terms=_backward_terms),
    flash_attn_sinks_backward: Reference(
        _sinks_backward,
        terms=_sinks_terms,
        least_precision=lambda call: precision_of(call["out"].dtype),
    ),
    flash_attn_with_kvcache: Reference(_step, _observed_step),
    gemm: Reference(_gemm, least_precision=lambda call: 0.0),
    gemm_forward: Reference(_gemm_forward, least_precision=lambda call: 0.0),
    scaled_gemm: Reference(_scaled_gemm, least_precision=_precision_of_narrow_sums),
}
