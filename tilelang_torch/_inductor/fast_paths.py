"""The fused operators that PyTorch's modules call in evaluation, in steps that can be lowered."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .nodes import by_name

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

_KEY_PADDING = 1  # The `mask_type` of a mask of shape (batch, keys).


class Call:
    """The arguments of either operator, by the names in its schema."""

    def __init__(self, operator: Any, arguments: Any, options: dict[str, Any]) -> None:
        self.named = by_name(operator, arguments, options)
        self.x: Tensor = next(iter(self.named.values()))
        self.heads: int = self.named.get("num_head") or self.named["num_heads"]
        self.needs_weights: bool = self.named.get("need_weights", False)
        self.is_self_attention = self.named.get("key", self.x) is self.x
        self.is_self_attention &= self.named.get("value", self.x) is self.x

    def in_heads(self, x: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(2, (self.heads, -1))
        return heads.transpose(1, 2)

    def linear(self, x: Tensor, layer: str, suffix: str = "") -> Tensor:
        weight, bias = (self.named[f"{layer}_{part}{suffix}"] for part in ("weight", "bias"))
        return F.linear(x, weight, bias)

    def norm(self, x: Tensor, number: int) -> Tensor:
        weight, bias = (self.named[f"norm_{part}_{number}"] for part in ("weight", "bias"))
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.named["eps"])


def self_attention(call: Call, attention: Attention) -> tuple[Tensor, Tensor]:
    """`aten._native_multi_head_attention`, without the weights."""
    return _attend(call, call.x, attention), call.x.new_empty(0)


def encoder_layer(call: Call, attention: Attention) -> Tensor:
    """`aten._transformer_encoder_layer_fwd`."""

    def feed_forward(x: Tensor) -> Tensor:
        hidden = call.linear(x, "ffn", "_1")
        return call.linear(F.gelu(hidden) if call.named["use_gelu"] else hidden.relu(), "ffn", "_2")

    x = call.x.contiguous()
    if call.named["norm_first"]:
        x = x + _attend(call, call.norm(x, 1), attention)
        return x + feed_forward(call.norm(x, 2))
    x = call.norm(x + _attend(call, x, attention), 1)
    return call.norm(x + feed_forward(x), 2)


def _attend(call: Call, x: Tensor, attention: Attention) -> Tensor:
    q, k, v = map(call.in_heads, call.linear(x, "qkv").chunk(3, -1))
    mask = call.named["mask"]
    if mask is not None:
        if call.named["mask_type"] == _KEY_PADDING:
            mask = mask[:, None, None]
        # These operators hide a key wherever the mask is not zero, even a float mask.
        distinct = tuple(slice(1 if stride == 0 else None) for stride in mask.stride())
        mask = mask[distinct] == 0
    return call.linear(attention(q, k, v, mask).transpose(1, 2).flatten(2), "proj")
