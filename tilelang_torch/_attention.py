"""PyTorch's attention interface over `torch.ops.tilelang.flash_attn`."""

import math

import torch
from torch import Tensor

from ._operators import flash_attn


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on our kernels.

    `query` is (..., L, E), and `key` and `value` are (..., S, E). Masks, dropout, a value size
    unlike the key size, and gradients are not supported yet: they raise.
    """
    if torch._C._is_any_autocast_enabled():
        query, key, value = (_autocast(tensor) for tensor in (query, key, value))

    shape = None
    if not _suits_the_operator(query.shape, key.shape, value.shape, enable_gqa):
        shape, query, key, value = _broadcast(query, key, value, enable_gqa)
    out: Tensor = flash_attn(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    return out if shape is None else out.view(shape)


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _suits_the_operator(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    )


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor]:
    """The result's shape, and the three tensors as (batch, heads, length, head size)."""
    tensors = query, key, value

    def mismatch(remedy: str) -> RuntimeError:
        query_shape, key_shape, value_shape = (tuple(tensor.shape) for tensor in tensors)
        return RuntimeError(
            f"scaled_dot_product_attention: query has shape {query_shape}, key {key_shape} "
            f"and value {value_shape}. {remedy}"
        )

    # Grouped heads do not broadcast, so each tensor keeps its own.
    kept = 3 if enable_gqa else 2
    if min(tensor.dim() for tensor in tensors) < kept:
        raise mismatch(f"Give each at least {kept} dimensions.")
    leading = _broadcast_shape([tensor.shape[:-kept] for tensor in tensors])
    if leading is None:
        raise mismatch(
            "Give them leading dimensions that are equal or 1, "
            "and pass enable_gqa=True if key and value have fewer heads."
        )

    def with_four_dimensions(tensor: Tensor) -> Tensor:
        *batch, heads, length, size = (1, *leading, *tensor.shape[-kept:])
        expanded = tensor.expand(*batch, heads, length, size)
        return expanded.reshape(math.prod(batch), heads, length, size)

    return (
        (*leading, *query.shape[-kept:]),
        with_four_dimensions(query),
        with_four_dimensions(key),
        with_four_dimensions(value),
    )


def _broadcast_shape(shapes: list[torch.Size]) -> tuple[int, ...] | None:
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        return None
