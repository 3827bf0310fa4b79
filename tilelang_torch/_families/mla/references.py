"""Multi-head latent attention in plain PyTorch, by which its results are judged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._base.accuracy import precision_of
from ..._base.library import Call
from ..._base.references import Precision, Reference, Results
from .operators import mla_append, mla_decode, mla_sparse_prefill

SCALED_COLUMNS = 128
"""Those of an 8-bit row that share a scale."""
FLOAT8 = torch.float8_e4m3fn


def _split(rows: Tensor, value_size: int, dtype: torch.dtype) -> list[Tensor]:
    """An 8-bit row's numbers, its scales and its rotary part."""
    parts = rows.tensor_split([value_size, value_size + value_size // SCALED_COLUMNS * 4], -1)
    types = FLOAT8, torch.float32, dtype
    return [
        part.flatten().clone().view(each).view(*part.shape[:-1], part.shape[-1] // each.itemsize)
        for part, each in zip(parts, types, strict=True)
    ]


def rows_at(cache: Tensor, slots: Tensor, value_size: int, dtype: torch.dtype) -> Tensor:
    """In float64 if the cache has 8 bits. A negative slot gives zeros."""
    stored = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    rows = stored.new_zeros(*slots.shape, cache.shape[-1])
    used = slots[slots >= 0]
    rows[slots >= 0] = stored[used // cache.shape[1], used % cache.shape[1], 0]
    if cache.element_size() > 1:
        return rows
    numbers, scales, rotary = (part.double() for part in _split(rows, value_size, dtype))
    return torch.cat([numbers * scales.repeat_interleave(SCALED_COLUMNS, -1), rotary], -1)


def _attend(q: Tensor, rows: Tensor, is_seen: Tensor, scale: float, value_size: int) -> Results:
    """From (..., queries, head size), (..., keys, head size) and (..., queries or 1, keys)."""
    rows = rows.to(q.dtype)
    scores = (q @ rows.mT * scale).masked_fill(~is_seen, -torch.inf)
    weights = scores.softmax(-1).where(is_seen.any(-1, keepdim=True), 0)
    wide = torch.nn.functional.pad(scores.double(), (0, 1), value=-torch.inf)
    return {
        "the result": weights @ rows[..., :value_size],
        "max_logits": wide.amax(-1, keepdim=True),
        "lse": wide.logsumexp(-1, keepdim=True),
    }


def _decode(call: Call, precision: Precision) -> Results:
    q, cache, value_size = call["q"], call["k_cache"], call["head_dim_v"]
    if call["k_rotary"] is not None:
        cache = torch.cat([cache, call["k_rotary"]], -1)
    scale = q.shape[3] ** -0.5 if call["softmax_scale"] is None else call["softmax_scale"]
    if (slots := call["indices"]) is not None:
        is_seen = slots >= 0
    else:
        lengths, table = call["cache_seqlens"].view(-1, 1, 1), call["block_table"]
        keys = torch.arange(max(lengths.flatten().tolist(), default=0), device=q.device)
        slots = table[:, None, keys // cache.shape[1]].long() * cache.shape[1]
        slots = (slots + keys % cache.shape[1]).where(keys < lengths, -1)
        later = torch.arange(q.shape[1], device=q.device).flip(0).view(-1, 1)
        is_seen = keys < lengths - later * call["causal"]
    rows = rows_at(cache, slots, value_size, q.dtype)
    results = _attend(precision(q), rows, is_seen.unsqueeze(-2), scale, value_size)
    return {"the result": results["the result"], "lse": results["lse"].transpose(1, 2)}


def _prefill(call: Call, precision: Precision) -> Results:
    q, kv, slots = call["q"], call["kv"], call["indices"][:, 0]
    slots = slots.where(slots < len(kv), -1)
    rows = rows_at(kv.unsqueeze(1), slots, call["d_v"], q.dtype)
    return _attend(precision(q), rows, slots.unsqueeze(1) >= 0, call["sm_scale"], call["d_v"])


def _appended(call: Call, precision: Precision) -> Results:
    """The plain formula is the one that rounds as the cache does."""
    rows, size = precision(call["rows"]), call["head_dim_v"]
    if call["k_cache"].element_size() == 1 and rows.dtype != torch.float64:
        groups = rows[:, :size].float().unflatten(1, (-1, SCALED_COLUMNS))
        scales = groups.abs().amax(-1, keepdim=True) / torch.finfo(FLOAT8).max
        scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
        rounded = (groups / scales).to(FLOAT8).float() * scales
        rows = torch.cat([rounded.flatten(1), rows[:, size:]], 1)
    return {"the new rows": rows.where(call["slots"].unsqueeze(1) >= 0, 0)}


def _stored(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    return [rows_at(call["k_cache"], call["slots"], call["head_dim_v"], call["rows"].dtype)]


def _each_a_row(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    return [results[0], *(each.unsqueeze(-1) for each in results[1:])]


def _of_queries(call: Call) -> float:
    return precision_of(call["q"].dtype)


REFERENCES = {
    mla_decode: Reference(_decode, _each_a_row, least_precision=_of_queries),
    mla_sparse_prefill: Reference(_prefill, _each_a_row, least_precision=_of_queries),
    mla_append: Reference(_appended, _stored),
}
