"""A selective checkpoint's policy that saves PyTorch's fused attention saves ours too."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch

from ..._base.imports import after_import
from ..._base.library import Call, named
from .operators import flash_attn_forward

_FLEX_FORWARD = torch.ops.tilelang._flex_attention_forward.default
_THEIRS = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
)
_THEIR_NAMES = {"query": "q", "key": "k", "value": "v", "attn_bias": "attn_mask"}
_THEIR_NAMES |= {"cu_seq_q": "cu_seqlens_q", "cu_seq_k": "cu_seqlens_k", "max_q": "max_seqlen_q"}


def _ask(
    policy: Callable[..., Any], context: Any, operator: Any, /, *arguments: Any, **options: Any
) -> Any:
    """Unless it saves ours by name, the policy is asked about each of PyTorch's in its place."""
    answer = policy(context, operator, *arguments, **options)
    if operator is _FLEX_FORWARD and not _keeps(answer):
        other = policy(context, torch.ops.higher_order.flex_attention, *arguments[:3])
        return other if _keeps(other) else answer
    if operator is not flash_attn_forward or _keeps(answer):
        return answer
    call = named(operator, arguments)
    for theirs in _counterparts(call):
        their_arguments = (
            call.get(_THEIR_NAMES.get(each.name, each.name), each.default_value)
            for each in theirs._schema.arguments
            if not each.kwarg_only
        )
        if _keeps(other := policy(context, theirs, *their_arguments)):
            return other
    return answer


def _counterparts(call: Call) -> Iterator[Any]:
    """`varlen_attn`'s operator exists only once its module is imported."""
    if call["cu_seqlens_q"] is not None and hasattr(torch.ops.torch_attn, "_varlen_attn"):
        yield torch.ops.torch_attn._varlen_attn.default
    yield from (getattr(torch.ops.aten, name).default for name in _THEIRS)


def _keeps(answer: Any) -> bool:
    """Of a bool or a CheckpointPolicy."""
    return answer if isinstance(answer, bool) else not answer.name.endswith("RECOMPUTE")


def _translate_policies_of(mode: Any) -> None:
    initialise = mode.__init__

    @wraps(initialise)
    def with_translation(self: Any, policy_fn: Any, *arguments: Any, **options: Any) -> None:
        initialise(self, policy_fn and partial(_ask, policy_fn), *arguments, **options)

    mode.__init__ = with_translation


def _hook(checkpoint: Any) -> None:
    _translate_policies_of(checkpoint._CachingTorchDispatchMode)
    _translate_policies_of(checkpoint._CachedTorchDispatchMode)  # Older releases ask it again.


after_import("torch.utils.checkpoint", _hook)
