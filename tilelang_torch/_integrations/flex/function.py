"""`flex_attention`, with PyTorch's signature."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._families.flex.calls import NO_BLOCKS, Blocks, attend, bind
from ..._families.flex.tape import Untranslatable
from .operator import OWNER, claim, refuse

_Call = tuple[Tensor, Tensor, Tensor, Any, Any, float | None, bool, bool]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's `flex_attention`, on our kernels and with no need to compile.

    A function that cannot be translated raises NotImplementedError. `kernel_options` tunes
    PyTorch's kernels, and so has no effect.
    """
    _check(query, key, value, block_mask, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("flex_attention: return_lse and return_aux are both given. Give one.")
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    with_maxima = return_aux is not None and return_aux.max_scores
    run = _in_graph if torch.compiler.is_dynamo_compiling() else _at_once
    out, lse, maxima = run((query, key, value, score_mod, block_mask, scale, with_lse, with_maxima))
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse=lse, max_scores=maxima)


def _check(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, enable_gqa: bool) -> None:
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        if tensor.is_nested or tensor.dim() != 4:
            raise ValueError(
                f"flex_attention: {name} is nested or has {tensor.dim()} dimensions. "
                "Give it (batch, heads, length, head size)."
            )
    if not enable_gqa and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"flex_attention: query has {q.shape[1]} heads and key has {k.shape[1]}. "
            "Pass enable_gqa=True."
        )
    if block_mask is None or tuple(block_mask.BLOCK_SIZE) == (NO_BLOCKS, NO_BLOCKS):
        return
    if tuple(block_mask.seq_lengths) != (q.shape[2], k.shape[2]):
        raise ValueError(
            f"flex_attention: block_mask is for the lengths {tuple(block_mask.seq_lengths)}, and "
            f"the call has {(q.shape[2], k.shape[2])}. Create one for these."
        )


def _at_once(call: _Call) -> Any:
    q, k, v, score_mod, mask, scale, with_lse, with_maxima = call
    blocks = None
    if mask is not None:
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        blocks = Blocks(lists, mask.BLOCK_SIZE, mask.mask_mod)
    try:
        bound = bind(q, k, v, score_mod, blocks, scale, with_maxima)
    except Untranslatable as cause:
        raise refuse(cause) from cause
    return attend(bound, with_lse)


def _in_graph(call: _Call) -> Any:
    """Dynamo knows how to capture the functions of PyTorch's operator, so the call goes by that."""
    from torch.nn.attention import flex_attention as pytorch

    q, k, v, score_mod, mask, scale, with_lse, with_maxima = call
    options = {OWNER: claim(), "OUTPUT_LOGSUMEXP": with_lse, "OUTPUT_MAX": with_maxima}
    for tensor in (q, k, v):
        torch._dynamo.mark_static(tensor, -1)
    mask = pytorch._create_empty_block_mask(q, k) if mask is None else mask
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    out, lse, maxima = torch.ops.higher_order.flex_attention(
        q, k, v, score_mod or pytorch._identity, mask.as_tuple(), scale, options
    )
    return (
        out,
        lse * math.log(2) if with_lse else None,
        maxima * math.log(2) if with_maxima else None,
    )
