"""Brings attention's tensors, of any rank, to the operator's (batch, heads, length, head size)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._base.library import TORCH_RELEASE
from ..._base.vmap import with_rank

# From 2.14 PyTorch gives inputs of rank 3 a batch of one, which their mask may have too.
_RANK_3_GAINS_A_BATCH = TORCH_RELEASE >= (2, 14)

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def suit_the_operator(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    )


def in_four_dimensions(
    attention: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool
) -> Tensor:
    """Broadcasts as PyTorch does, and calls `attention` as seldom as the mask's strides allow."""
    gains_a_batch = _RANK_3_GAINS_A_BATCH and q.dim() == k.dim() == v.dim() == 3
    if gains_a_batch and mask is not None and mask.dim() == 4 and mask.shape[0] == 1:
        mask = mask[0]
    leading = _leading_shape(q, k, v, mask, enable_gqa)
    *batch, heads = (*(1,) * (2 - len(leading)), *leading)
    rank = len(batch) + 3
    q, k, v = (with_rank(tensor, rank) for tensor in (q, k, v))
    kv_heads = _common_heads(k.shape[-3], v.shape[-3])

    def expanded(tensor: Tensor, count: int) -> Tensor:
        if tensor.shape[-3] not in (1, count):
            tensor = tensor.repeat_interleave(count // tensor.shape[-3], -3)
        return tensor.expand(*batch, count, -1, -1)

    inputs = expanded(q, heads), expanded(k, kv_heads), expanded(v, kv_heads)
    out = _over_batches(attention, inputs, None if mask is None else with_rank(mask, rank))
    return out.view(*leading, *out.shape[-2:])


def folded_mask(mask: Tensor, outer: int, inner: int) -> Tensor | None:
    """A view for a batch of (outer, inner) that became one dimension, or None if there is none."""
    if mask.shape[0] == mask.shape[1] == 1:
        return mask[0]
    whole = mask.expand(outer, inner, *mask.shape[2:])
    if min(outer, inner) <= 1 or whole.stride(0) == inner * whole.stride(1):
        return whole.flatten(0, 1)
    return None


def _over_batches(attention: Attention, qkv: Sequence[Tensor], mask: Tensor | None) -> Tensor:
    q, k, v = qkv
    if q.dim() == 4:
        return attention(q, k, v, mask)
    outer, inner = q.shape[:2]
    folded = None if mask is None else folded_mask(mask, outer, inner)
    if mask is None or folded is not None:
        out = _over_batches(attention, [tensor.flatten(0, 1) for tensor in qkv], folded)
        return out.view(outer, inner, *out.shape[1:])
    masks = mask.unbind() if mask.shape[0] > 1 else [mask[0]] * outer
    parts = zip(q.unbind(), k.unbind(), v.unbind(), masks, strict=True)
    return torch.stack([_over_batches(attention, part[:3], part[3]) for part in parts])


def _common_heads(k_heads: int, v_heads: int) -> int:
    if k_heads == v_heads or v_heads == 1:
        return k_heads
    return v_heads if k_heads == 1 else math.lcm(int(k_heads), int(v_heads))


def _leading_shape(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool
) -> list[int]:
    """The result's, without its last two dimensions. Raises what PyTorch raises if it has none."""

    def mismatch(remedy: str) -> str:
        return (
            f"scaled_dot_product_attention: query has shape {tuple(q.shape)}, "
            f"key {tuple(k.shape)} and value {tuple(v.shape)}. {remedy}"
        )

    least_rank = min(q.dim(), k.dim(), v.dim())
    if least_rank < 2:
        raise RuntimeError(mismatch("Give each at least 2 dimensions."))
    k_leading, v_leading = list(k.shape[:-2]), list(v.shape[:-2])
    if enable_gqa:
        if least_rank < 3:
            raise IndexError(mismatch("With enable_gqa=True, give each at least 3 dimensions."))
        heads = q.shape[-3]
        for shape in (k_leading, v_leading):
            if shape[-1] != heads and (shape[-1] == 0 or heads % shape[-1] != 0):
                raise RuntimeError(mismatch("Give key and value head counts that divide query's."))
            shape[-1] = heads

    scores = _broadcast(q.shape[:-2], k_leading)
    leading = None if scores is None else _broadcast(scores, v_leading)
    if scores is None or leading is None:
        raise RuntimeError(
            mismatch(
                "Give them leading dimensions that are equal or 1, "
                "and pass enable_gqa=True if key and value have fewer heads."
            )
        )
    scores = [*scores, q.shape[-2], k.shape[-2]]
    if mask is not None and _broadcast(scores, mask.shape) != scores:
        raise RuntimeError(
            f"scaled_dot_product_attention: attn_mask has shape {tuple(mask.shape)}. "
            f"Give it one that broadcasts to the scores' {tuple(scores)}."
        )
    return leading


def _broadcast(first: Sequence[int], second: Sequence[int]) -> list[int] | None:
    rank = max(len(first), len(second))
    padded = ([*(1,) * (rank - len(shape)), *shape] for shape in (first, second))
    pairs = list(zip(*padded, strict=True))
    if any(one != other and one != 1 and other != 1 for one, other in pairs):
        return None
    return [other if one == 1 else one for one, other in pairs]
