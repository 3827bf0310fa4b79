"""How attention's results are judged, in bounded memory at any length."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._base.accuracy import in_float64, precision_of
from ..._base.library import Call
from ..._base.references import Precision, Reference, Results
from ..._base.vmap import with_rank
from ..gemm.formulas import widened
from .cache import flash_attn_with_kvcache
from .formulas import (
    plain_attention,
    plain_attention_gradients,
    plain_log_sum_exp,
    plain_rotation,
    rounding_terms,
)
from .operators import (
    flash_attn_backward,
    flash_attn_forward,
    flash_attn_sinks_backward,
    keep_mask,
    log_sum_exp,
)
from .options import OPTIONS, PER_HEAD

SCORES_AT_ONCE = 2**24
ROUNDING_OF_SUMS = 5e-7  # Of a float32 log-sum-exp, relative to its size.

_BY_QUERY = "q", "out", "grad_out", "maxima", "sums", "grad_sums"
_SCALES = "k_descale", "v_descale"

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
        part |= _options_of(call, number)
        # What is kept depends on the sequence's number.
        keep = keep_mask(
            part["q"].expand(number + 1, -1, -1, -1), part["k"], call["dropout_p"], seed
        )
        yield rows, keys, part | {"keep": None if keep is None else keep[number:]}


def _options_of(call: Call, sequence: int) -> Call:
    given = {name: call[name] for name in (*PER_HEAD, *_SCALES) if call.get(name) is not None}
    return {name: x[sequence % len(x)] if x.dim() == 2 else x for name, x in given.items()}


def _scale_of(call: Call, name: str) -> Any:
    """Of one sequence's 8-bit keys or values, as (KV heads, 1)."""
    scale = call.get(f"{name}_descale")
    return 1.0 if scale is None else scale.double().view(-1, 1)


def _dequantised(call: Call, name: str, dtype: torch.dtype) -> Tensor:
    """From (1, KV heads, keys, size)."""
    values: Tensor = call[name]
    if values.element_size() == 1:
        values = (values.double().transpose(1, 2) * _scale_of(call, name)).transpose(1, 2)
    return values.to(dtype)


def _from_pages(pool: Tensor, pages: Tensor, length: int) -> Tensor:
    """A page that a window leaves behind need not be there. It then holds zeros."""
    pages = pages[: -(-length // pool.shape[2])]
    exists = (pages >= 0) & (pages < len(pool))
    gathered = (
        pool[pages.where(exists, 0)].float().where(exists[:, None, None, None], 0).to(pool.dtype)
    )
    return gathered.transpose(0, 1).flatten(1, 2)[None, :, :length]


def _row_blocks(call: Call, precision: Precision) -> Iterator[tuple[slice, list[Any], Call]]:
    """For each block of queries: its rows, then q, k, v and the mask, and the scores' options."""
    q, mask = call["q"], call["attn_mask"]
    (batch, heads, q_length), kv_length = q.shape[:3], call["k"].shape[2]
    k, v = (_dequantised(call, name, precision(q[:0]).dtype) for name in "kv")
    if mask is not None:
        mask = with_rank(mask, 4)
    step = max(1, SCORES_AT_ONCE // max(1, batch * heads * kv_length))
    for first in range(0, max(q_length, 1), step):
        rows = slice(first, first + step)
        mask_rows = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
        options = {name: call[name] for name in ("is_causal", "scale", "window_size", *OPTIONS)}
        options |= {name: precision(call[name]) for name in PER_HEAD}
        options["diagonal"] = first + (kv_length - q_length if call["lower_right"] else 0)
        yield rows, [precision(q[:, :, rows]), k, v, precision(mask_rows)], options


def _dropout(call: Call, rows: slice) -> Call:
    keep = None if call["keep"] is None else call["keep"][:, :, rows]
    return {"keep": keep, "dropout_p": call["dropout_p"]}


def _log_sum_exp(call: Call, maxima: Tensor, sums: Tensor) -> Tensor:
    return log_sum_exp(maxima.double(), sums.double(), call)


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
            options["out"] = out if call.get("sinks") is None else None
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
    if call.get("sinks") is not None:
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
    q = precision(call["q"])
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
        dense |= _options_of(call, number)
        for name, tokens in new.items():
            if k.element_size() == 1:
                stored = tokens[number] / _scale_of(dense, name)
                largest = torch.finfo(k.dtype).max
                stored = stored.clamp(-largest, largest)
                tokens[number] = stored if q.dtype == torch.float64 else stored.to(k.dtype).double()
        own_out, own_lse = _forward(dense, precision).values()
        out[number], lse[number] = own_out[0].transpose(0, 1), own_lse[0]
    appended = {f"the appended {name}": tensor for name, tensor in new.items()}
    return {"out": out, "the log-sum-exp": lse, **appended}


def _observed_step(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    new = [torch.empty_like(call[name]) for name in "kv" if call[name] is not None]
    for number, (_, *held) in enumerate(_cached_sequences(call)):
        for tokens, slots in zip(new, held, strict=False):
            tokens[number] = slots[len(slots) - tokens.shape[1] :].float()
    return *_observed_forward(call, results), *new


_reference = partial(Reference, least_precision=lambda call: precision_of(call["q"].dtype))
REFERENCES = {
    flash_attn_forward: _reference(_forward, _observed_forward),
    flash_attn_backward: _reference(_backward, terms=_backward_terms),
    flash_attn_sinks_backward: Reference(
        _sinks_backward,
        terms=_sinks_terms,
        least_precision=lambda call: precision_of(call["out"].dtype),
    ),
    flash_attn_with_kvcache: _reference(_step, _observed_step),
}
