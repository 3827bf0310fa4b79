"""The steps of latent attention that the commands call."""

import torch
from torch import Tensor

from ..._base.cases import Subject, Tensors
from ..._base.library import Call
from .operators import mla_decode, mla_sparse_prefill
from .references import FLOAT8, SCALED_COLUMNS

PAGE_SIZE = 64


def _spread(count: int, among: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) * 7919 % max(among, 1)).int()


def _in_float8(rows: Tensor, value_size: int) -> Tensor:
    scales = (rows[..., : value_size // SCALED_COLUMNS].float().abs() + 1) / 4
    parts = rows[..., :value_size].to(FLOAT8), scales, rows[..., value_size:].contiguous()
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def _decoding(
    tensor: Tensors,
    batch: int,
    tokens: int,
    heads: int,
    keys: int,
    head_size: int,
    value_size: int,
    *,
    causal: bool = False,
    sparse: bool = False,
    float8: bool = False,
) -> Call:
    q, pages = tensor(batch, tokens, heads, head_size), -(-keys // PAGE_SIZE)
    cache = tensor(batch * pages, PAGE_SIZE, 1, head_size)
    table = torch.arange(batch * pages, dtype=torch.int32, device=q.device).view(pages, batch)
    slots = _spread(batch * tokens * keys, batch * keys, q.device).view(batch, tokens, keys)
    return {
        "q": q,
        "k_cache": _in_float8(cache, value_size) if float8 else cache,
        "block_table": None if sparse else table.T.contiguous(),
        "cache_seqlens": None if sparse else table.new_full((batch,), keys),
        "head_dim_v": value_size,
        "causal": causal,
        "indices": slots if sparse else None,
    }


def _prefill(
    tensor: Tensors, tokens: int, heads: int, chosen: int, head_size: int, value_size: int
) -> Call:
    q, keys = tensor(tokens, heads, head_size), max(tokens, 2 * chosen)
    return {
        "q": q,
        "kv": tensor(keys, 1, head_size),
        "indices": _spread(tokens * chosen, keys, q.device).view(tokens, 1, chosen),
        "sm_scale": head_size**-0.5,
        "d_v": value_size,
    }


DECODE = Subject(
    "mla_decode",
    mla_decode,
    "batch,tokens,heads,keys,size,value_size",
    _decoding,
    dict.fromkeys(["causal", "sparse", "float8"], bool),
)
PREFILL = Subject(
    "mla_sparse_prefill", mla_sparse_prefill, "tokens,heads,chosen,size,value_size", _prefill
)
