"""Attention's operators, their fake kernels for tracing, and the composite `flash_attn`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._base import autocast
from ..._base.library import Call, library, register_fake
from .options import options_in

flash_attn = torch.ops.tilelang.flash_attn.default
flash_attn_forward = torch.ops.tilelang.flash_attn_forward.default
flash_attn_backward = torch.ops.tilelang.flash_attn_backward.default
flash_attn_sinks_backward = torch.ops.tilelang.flash_attn_sinks_backward.default

LARGEST_HEAD_SIZE = 512
LARGEST_HEAD_SIZE_WITH_GRADIENT = 256


def draw_seed(q: Tensor, dropout_p: float, k: Tensor | None = None) -> Tensor | None:
    """From PyTorch's generator, so that `manual_seed`, checkpointing and graphs govern dropout.

    DTensors get a seed for each shard. With `k`, the shards may also divide the heads.
    """
    if not 0 < dropout_p < 1:
        return None
    seed = torch.randint(2**62, (), device=q.device)
    if type(q).__name__ != "DTensor":  # Its module is slow to import.
        return seed
    from .seeds import spread

    return spread(seed, q, k)


def unit_of_maxima(call: Call) -> float:
    """What the forward's maxima lack of their scale. See `late_scale` in kernels/scores.py."""
    mask = call.get("attn_mask")
    scale: float | None = call.get("scale")
    if options_in(call) or (mask is not None and mask.dtype != torch.bool):
        return 1.0
    if scale is None:
        return 1 / math.sqrt(max(call["q"].shape[-1], 1))
    return scale if scale > 0 else 1.0


def log_sum_exp(maxima: Tensor, sums: Tensor, call: Call) -> Tensor:
    """`call` has `q`, and any mask, scale and score options that the forward had."""
    return sums.log() + maxima * unit_of_maxima(call)


def seeded_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    lower_right: bool = False,
    *others: Any,
    **options: Any,
) -> Any:
    """`flash_attn_forward`, less the seed, which it draws."""
    seed = draw_seed(q, dropout_p, k)
    return flash_attn_forward(
        q, k, v, attn_mask, dropout_p, seed, is_causal, scale, lower_right, *others, **options
    )


def composite_flash_attn(*arguments: Any, **options: Any) -> Any:
    return seeded_forward(*arguments, **options)[0]


def keep_mask(q: Tensor, k: Tensor, dropout_p: float, seed: Tensor | None) -> Tensor | None:
    """The weights that dropout keeps, as (batch, heads, L, S), or None if there is no seed.

    The kernel shows them itself: with equal scores, and columns of the identity for values, a
    result is zero exactly where a weight was dropped.
    """
    if seed is None or not 0 < dropout_p < 1:
        return None
    (batch, heads, q_length), kv_length, width = q.shape[:3], k.shape[2], 64
    zeros = torch.zeros(max(q_length, kv_length), width, dtype=torch.bfloat16, device=q.device)
    zeros = zeros.expand(batch, heads, -1, -1)
    keys, columns = (torch.arange(count, device=q.device) for count in (kv_length, width))
    parts = []
    for first in range(0, max(kv_length, 1), width):
        end = min(first + width, kv_length)
        identity = (keys[:end, None] == first + columns).bfloat16().expand(batch, heads, -1, -1)
        inputs = zeros[:, :, :q_length], zeros[:, :, :end], identity
        out = flash_attn_forward(*inputs, None, dropout_p, seed, False, None)[0]
        parts.append(out[..., : end - first] != 0)
    return torch.cat(parts, -1)


def empty_in_order_of(model: Tensor, head_size: int) -> Tensor:
    """Predicts the strides of `layout_like` in csrc/families/attention/ops/inputs.h."""
    order, model_strides = [0, 1, 2], model.stride()
    if all(model_strides[dimension] != 0 for dimension in order):
        order.sort(key=lambda dimension: -model_strides[dimension])
    packed = model.new_empty([*(model.shape[dimension] for dimension in order), head_size])
    strides = [packed.stride(order.index(dimension)) for dimension in range(3)]
    return model.new_empty_strided((*model.shape[:3], head_size), (*strides, 1))


def fake_forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    for name in "qkv":
        if call[name].dim() != 4:
            raise RuntimeError(
                f"flash_attn: {name} has shape {tuple(call[name].shape)}. "
                "Give it 4 dimensions: (batch, heads, length, head size)."
            )
    maxima = call["q"].new_empty(call["q"].shape[:3], dtype=torch.float32)
    return empty_in_order_of(call["q"], call["v"].shape[3]), maxima, torch.empty_like(maxima)


def _fake_flash_attn_backward(call: Call) -> tuple[Tensor, ...]:
    mask, dmask = call["attn_mask"], call["q"].new_empty(0)
    if call["mask_grad"] and mask is not None:
        dmask = mask.new_empty(mask.shape)
    return *(empty_in_order_of(call[name], call[name].shape[3]) for name in "qkv"), dmask


register_fake(flash_attn_forward, fake_forward)
register_fake(flash_attn_backward, _fake_flash_attn_backward)
register_fake(flash_attn_sinks_backward, lambda call: call["sinks"].new_empty(call["sinks"].shape))
library.impl(flash_attn, composite_flash_attn, "CompositeImplicitAutograd")
autocast.register(flash_attn)
