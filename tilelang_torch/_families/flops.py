"""What `FlopCounterMode` counts for each operator.

As for PyTorch's own, that is the matrix products alone, with every score, hidden or not.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from .._base.imports import after_import
from .._base.library import named
from .attention.cache import flash_attn_with_kvcache
from .attention.operators import flash_attn_backward, flash_attn_forward
from .gemm.operators import gemm, gemm_forward, scaled_gemm

Call = dict[str, Any]
"""The arguments, by their names in the schema."""
Count = Any
"""An int, or a SymInt under a tracer."""


def register(formulas: dict[Any, Callable[[Call], Count]]) -> None:
    def add_to(counter: Any) -> None:
        for operator, formula in formulas.items():
            add = counter.register_flop_formula(operator.overloadpacket, get_raw=True)
            add(partial(_count, operator, formula))

    after_import("torch.utils.flop_counter", add_to)


def _count(
    operator: Any, formula: Callable[[Call], Count], *arguments: Any, **options: Any
) -> Count:
    return formula(named(operator, arguments) | options)


def attention(call: Call, *, backward: bool) -> Count:
    q, k, v = call["q"], call["k"], call["v"]
    if call.get("cu_seqlens_q") is None:
        pairs = q.shape[0] * q.shape[2] * k.shape[2]
    else:
        pairs = _packed_pairs(call)
    # The backward computes the scores again, and then two gradients of each product.
    key_products, value_products = (3, 2) if backward else (1, 1)
    return 2 * q.shape[1] * pairs * (key_products * q.shape[3] + value_products * v.shape[3])


def _packed_pairs(call: Call) -> Count:
    """Of a query and a key. Without the offsets' values, it is the most that there can be."""
    queries, keys, k = call["cu_seqlens_q"], call["cu_seqlens_k"], call["k"]
    if _has_values(queries):
        return int((queries.diff().long() * keys.diff()).sum())
    pages = call.get("block_table")
    return call["max_seqlen_q"] * k.shape[2] * (1 if pages is None else pages.numel())


def _decoding(call: Call) -> Count:
    batch, length, heads, head_size = call["q"].shape
    lengths, pads, pages = call["cache_seqlens"], call["cache_leftpad"], call["block_table"]
    keys = batch * call["k_cache"].shape[1] * (1 if pages is None else pages.shape[1])
    if _has_values(lengths):
        keys = int(lengths.sum()) + (0 if call["k"] is None else batch * call["k"].shape[1])
    if _has_values(pads):
        keys -= int(pads.sum())
    return 2 * heads * length * keys * (head_size + call["v_cache"].shape[3])


def _has_values(tensor: Tensor | None) -> bool:
    return not (tensor is None or tensor.is_meta or is_fake(tensor))


def _product(call: Call) -> Count:
    a, b = call["a"], call["b"]
    matrices = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    weights = 1 if call.get("up") is None else 2
    return 2 * weights * matrices * a.shape[-2] * a.shape[-1] * b.shape[-1]


register(
    {
        flash_attn_forward: partial(attention, backward=False),
        flash_attn_backward: partial(attention, backward=True),
        flash_attn_with_kvcache: _decoding,
        **dict.fromkeys((gemm, gemm_forward, scaled_gemm), _product),
    }
)
