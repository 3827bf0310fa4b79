"""The operators of multi-head latent attention, and their Python kernels."""

from typing import Any

import torch
from torch import Tensor

from ..._base.autograd import refuse_derivatives
from ..._base.library import Call, library, register_fake
from ..._base.written_views import pin_offsets

mla_decode = torch.ops.tilelang.mla_decode.default
mla_sparse_prefill = torch.ops.tilelang.mla_sparse_prefill.default
mla_append = torch.ops.tilelang.mla_append.default


def _queries(name: str, call: Call, *dimensions: str) -> Tensor:
    q: Tensor = call["q"]
    if q.dim() != len(dimensions):
        raise RuntimeError(
            f"{name}: q has shape {tuple(q.shape)}. Give it ({', '.join(dimensions)})."
        )
    return q


def _fake_decode(call: Call) -> tuple[Tensor, Tensor]:
    q = _queries("mla_decode", call, "batch", "tokens", "heads", "head size")
    batch, tokens, heads, _ = q.shape
    lse = q.new_empty((batch, heads, tokens), dtype=torch.float32)
    return q.new_empty(batch, tokens, heads, call["head_dim_v"]), lse


def _fake_prefill(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    q = _queries("mla_sparse_prefill", call, "tokens", "heads", "head size")
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    return q.new_empty(*q.shape[:2], call["d_v"]), torch.empty_like(lse), lse


def _count_writes(k_cache: Tensor, *arguments: Any) -> None:
    """So that autograd notices if it had saved the cache."""
    torch.autograd.graph.increment_version(k_cache)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        mla_append(k_cache, *arguments)


register_fake(mla_decode, _fake_decode)
register_fake(mla_sparse_prefill, _fake_prefill)
register_fake(mla_append, lambda call: pin_offsets(call["k_cache"]))
library.impl(mla_append, _count_writes, "ADInplaceOrView")
for _operator in (mla_decode, mla_sparse_prefill):
    refuse_derivatives(
        _operator,
        f"{_operator._opname} has no gradient. Call it under torch.no_grad(), "
        "or train with flash_attn_func.",
    )
