"""Jagged nested tensors in the drop-in. Their values are a packed batch as they lie."""

from typing import Any

import torch
from torch import Tensor

from ..._base.vmap import with_rank
from ..._families.attention.operators import seeded_forward
from .. import reasons


def suit_our_kernels(q: Any, k: Any, v: Any, mask: Tensor | None) -> bool:
    """PyTorch gets the others, most of which it rejects in its own words."""
    if mask is not None or any(tensor.layout != torch.jagged for tensor in (q, k, v)):
        return False
    kinds = [(x.dim(), x._ragged_idx, x.dtype, x.device) for x in (q, k, v)]
    rank, ragged = kinds[0][:2]
    return (
        kinds[0] == kinds[1] == kinds[2]
        and ((rank, ragged) in ((3, 1), (4, 2)) or (rank > 3 and ragged == 1))
        and reasons.reason_for(q.values(), k.values(), v.values(), None) is None
    )


def attend(
    q: Any, k: Any, v: Any, dropout_p: float, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    """For tensors whose length is the ragged dimension."""
    queries, keys, values = (with_rank(tensor.values(), 4) for tensor in (q, k, v))
    if (
        q.size(0) != k.size(0)
        or k.size(0) != v.size(0)
        or not (enable_gqa or keys.shape[1] in (1, queries.shape[1]))
    ):
        raise RuntimeError(
            f"scaled_dot_product_attention: query has shape {tuple(q.shape)}, key {tuple(k.shape)} "
            f"and value {tuple(v.shape)}. Give them one batch size, and pass enable_gqa=True if "
            "key and value have fewer heads."
        )
    if k.offsets() is not v.offsets() or k.lengths() is not v.lengths():
        torch._assert_async(
            (torch.stack(_spans(k)) == torch.stack(_spans(v))).all(),
            "scaled_dot_product_attention: key and value have different offsets or lengths. "
            "Give them the same.",
        )
    query_offsets, key_offsets = _offsets(q, k)
    longest = q._maybe_max_seqlen
    out = seeded_forward(
        *(queries, keys, values, None, dropout_p, is_causal, scale),
        cu_seqlens_q=query_offsets,
        cu_seqlens_k=key_offsets,
        max_seqlen_q=queries.shape[2] if longest is None else longest,
    )[0]
    return like(q, out.squeeze(0) if q.dim() == 4 else out.squeeze((0, 1)))


def like(q: Any, values: Tensor) -> Tensor:
    """It shares the offsets of `q`, and so its ragged size."""
    # The public function refuses to run under a tracer.
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    view: Any = nested_view_from_values_offsets_lengths
    extremes = q._maybe_min_seqlen, q._maybe_max_seqlen
    nested: Tensor = view(values, q.offsets(), q.lengths(), q._ragged_idx, *extremes)
    return nested


def _spans(tensor: Any) -> tuple[Tensor, Tensor]:
    """Where each sequence starts, and where it ends."""
    starts, lengths = tensor.offsets()[:-1], tensor.lengths()
    return starts, tensor.offsets()[1:] if lengths is None else starts + lengths


def _offsets(q: Any, k: Any) -> tuple[Tensor, Tensor]:
    """The holes after a sequence count as two more: queries with no keys, and the reverse.

    So whatever a hole holds, its results and gradients are zero.
    """
    if (q.lengths() is None and k.lengths() is None) or q.size(0) == 0:
        return q.offsets().int(), k.offsets().int()
    (q_starts, q_ends), (k_starts, k_ends) = _spans(q), _spans(k)
    queries = torch.stack([q_starts, q_starts, q_ends], 1).flatten()[1:]
    keys = torch.stack([k_starts, k_ends, k_ends], 1).flatten()[:-1]
    return queries.int(), keys.int()
