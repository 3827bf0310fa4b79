"""Sends a graph's attention to our operator, before autograd sees it.

The pass only redirects calls. Each decides for itself while it is traced, when it has the tensors,
the autocast state and the grad mode that it will run with.
"""

from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..._base import autocast
from ..sdpa import fast_paths
from ..sdpa.function import scaled_dot_product_attention
from . import policy, report
from .nodes import aten, hint


def lower_attention(graph: Graph, force: bool, reports: bool) -> None:
    report.start_again()
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _METHODS:
            site = force, report.place_of(node) if reports else None, _memory_order(node)
            node.args = _METHODS[node.target], site, *node.args
            node.target = lowered_call


def lowered_call(method: str, site: tuple[Any, ...], /, *arguments: Any, **options: Any) -> Any:
    """A graph holds only literals and importable functions, or it could not be cached."""
    return getattr(Site(*site), method)(*arguments, **options)


@dataclass(frozen=True)
class Site:
    """One call in the graph. Its methods stand in for PyTorch's functions."""

    force: bool
    place: str | None
    """In the user's source, if a report is wanted."""
    order: tuple[int, ...] | None
    """That of the result's dimensions in memory, on which the rest of the graph may rely."""

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        reason = policy.reason_to_leave_attention(*arguments, self.force)
        self._report(query, reason)
        if reason is not None:
            return F.scaled_dot_product_attention(*arguments, **options)
        out = scaled_dot_product_attention(*arguments, **options)
        if self.order is None:
            return out
        inverse = [self.order.index(dimension) for dimension in range(out.dim())]
        return out.permute(self.order).contiguous().permute(inverse)

    def multi_head_attention(self, query: Tensor, *arguments: Any, **options: Any) -> Any:
        """PyTorch's own function, in a namespace where attention is ours."""
        theirs = F.multi_head_attention_forward
        names = {**vars(F), "scaled_dot_product_attention": self.attention}
        ours = FunctionType(theirs.__code__, names, argdefs=theirs.__defaults__)
        names[theirs.__name__] = ours  # Under a function mode it calls itself again.
        out, weights = ours(query, *arguments, **options)
        if weights is not None:
            self._report(query, _WEIGHTS_ARE_NEEDED)
        return out, weights

    def fused_attention(self, *arguments: Any, **options: Any) -> Any:
        return self._unfused(aten._native_multi_head_attention.default, arguments, options)

    def fused_encoder_layer(self, *arguments: Any, **options: Any) -> Any:
        return self._unfused(aten._transformer_encoder_layer_fwd.default, arguments, options)

    def _unfused(self, operator: Any, arguments: Any, options: Any) -> Any:
        call = fast_paths.Call(operator, arguments, options)
        heads = call.x if call.x.is_nested else call.in_heads(call.x)
        reason = policy.reason_to_leave_attention(heads, heads, heads, None, 0.0, False, self.force)
        if reason is None and not call.is_self_attention:
            reason = "it is a fused call whose query, key and value differ"
        if reason is None and call.needs_weights:
            reason = _WEIGHTS_ARE_NEEDED
        if reason is None:
            return call.results(fast_paths.in_steps(call, self.attention), call.x.new_empty(0))
        self._report(heads, reason)
        return operator(*arguments, **options)

    def _report(self, query: Tensor, reason: str | None) -> None:
        # A graph also runs once without being traced, for its metadata.
        if self.place is not None and get_proxy_mode() is not None:
            report.add(self.place, f"attention {report.described(autocast.cast(query))}", reason)


_WEIGHTS_ARE_NEEDED = "need_weights is True"

# Dynamo records PyTorch's functions, and `torch.export` its operators.
_METHODS: dict[Any, str] = {
    F.multi_head_attention_forward: "multi_head_attention",
    **{
        target: method
        for module, name, method in (
            (torch._C._nn, "scaled_dot_product_attention", "attention"),
            (torch, "_native_multi_head_attention", "fused_attention"),
            (torch, "_transformer_encoder_layer_fwd", "fused_encoder_layer"),
        )
        for target in (getattr(module, name), getattr(aten, name), getattr(aten, name).default)
    },
}


def _memory_order(node: Node) -> tuple[int, ...] | None:
    result = node.meta.get("example_value", node.meta.get("val"))
    if _METHODS[node.target] != "attention" or result is None or result.is_nested:
        return None
    return tuple(sorted(range(result.dim()), key=lambda each: -hint(result.stride(each))))
