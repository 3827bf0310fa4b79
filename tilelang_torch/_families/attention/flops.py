"""What `FlopCounterMode` counts: as for PyTorch's own, the products, with hidden scores too."""

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from ..._base.flops import Count
from ..._base.library import Call


def attention(call: Call) -> Count:
    q, k, v = call["q"], call["k"], call["v"]
    if call.get("cu_seqlens_q") is None:
        pairs = q.shape[0] * q.shape[2] * k.shape[2]
    else:
        pairs = _packed_pairs(call)
    # The backward computes the scores again, and then two gradients of each product.
    key_products, value_products = (3, 2) if "grad_out" in call else (1, 1)
    return 2 * q.shape[1] * pairs * (key_products * q.shape[3] + value_products * v.shape[3])


def _packed_pairs(call: Call) -> Count:
    """Of a query and a key. Without the offsets' values, it is the most that there can be."""
    queries, keys, k = call["cu_seqlens_q"], call["cu_seqlens_k"], call["k"]
    if _has_values(queries):
        return int((queries.diff().long() * keys.diff()).sum())
    pages = call.get("block_table")
    return call["max_seqlen_q"] * k.shape[2] * (1 if pages is None else pages.numel())


def decoding(call: Call) -> Count:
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
