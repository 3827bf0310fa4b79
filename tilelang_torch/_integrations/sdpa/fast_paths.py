"""The fused operators that PyTorch's modules call in evaluation, in steps around our attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base import switch
from ..._base.library import named
from ..._families.attention.operators import flash_attn_forward
from ..._families.attention.shapes import Attention

_ENCODER_LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default
OPERATORS = torch.ops.aten._native_multi_head_attention.default, _ENCODER_LAYER

_KEY_PADDING = 1  # The `mask_type` of a mask of shape (batch, keys).


class Call:
    """The arguments of either operator, by the names in its schema."""

    def __init__(self, operator: Any, arguments: Any, options: dict[str, Any]) -> None:
        self.operator = operator
        self.named = named(operator, arguments) | options
        self.x: Tensor = next(iter(self.named.values()))
        self.heads: int = self.named.get("num_head") or self.named["num_heads"]
        self.needs_weights: bool = self.named.get("need_weights", False)
        self.is_self_attention = self.named.get("key", self.x) is self.x
        self.is_self_attention &= self.named.get("value", self.x) is self.x

    def results(self, out: Tensor, weights: Tensor | None) -> Any:
        return out if self.operator is _ENCODER_LAYER else (out, weights)

    def in_heads(self, x: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(2, (self.heads, -1))
        return heads.transpose(1, 2)

    def linear(self, x: Tensor, layer: str, suffix: str = "") -> Tensor:
        named = self.named
        return F.linear(x, named[f"{layer}_weight{suffix}"], named[f"{layer}_bias{suffix}"])

    def norm(self, x: Tensor, number: int) -> Tensor:
        weight, bias = self.named[f"norm_weight_{number}"], self.named[f"norm_bias_{number}"]
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.named["eps"])


def in_steps(call: Call, attention: Attention) -> Tensor:
    """The operator's output, for self-attention that needs no weights."""
    if call.operator is _ENCODER_LAYER:
        return _encoder_layer(call, attention)
    return _attend(call, call.x, attention)


def packed_in_steps(call: Call) -> Tensor:
    """The same for a strided nested tensor, into which `nn.TransformerEncoder` packs its batch."""
    nested: Any = call.x.contiguous()
    sizes = nested._nested_tensor_size()
    offsets = F.pad(sizes[:, 0].cumsum(0), (1, 0)).to(nested.device, torch.int32)

    def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        out: Tensor = flash_attn_forward(
            *(q, k, v, mask, 0.0, None, False, None),
            cu_seqlens_q=offsets,
            cu_seqlens_k=offsets,
            max_seqlen_q=int(sizes[:, 0].max()),
        )[0]
        return out

    call.x = nested.values().view(1, -1, nested.size(2))
    layout = sizes, nested._nested_tensor_strides(), nested._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(in_steps(call, attention).flatten(), *layout)


def _encoder_layer(call: Call, attention: Attention) -> Tensor:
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
    packed = torch.unflatten(call.linear(x, "qkv"), 2, (3, call.heads, -1))
    q, k, v = packed.permute(2, 0, 3, 1, 4).unbind()
    mask = call.named["mask"]
    if mask is not None:
        if call.named["mask_type"] == _KEY_PADDING:
            mask = mask[:, None, None]
        mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
        # These operators hide a key wherever a float mask is not zero. The drop-in adds it to the
        # scores, as the modules document, and as they do in training.
        adds = switch.is_routed and mask.is_floating_point()
        mask = mask if adds else mask == 0
    return call.linear(attention(q, k, v, mask).transpose(1, 2).flatten(2), "proj")
