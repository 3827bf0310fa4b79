"""A transformers layer's attention over its latent rows, on our MLA operator.

A head's key is `K @ latent` and its value `V @ latent`, where K and V are rows of `kv_b_proj`. So
`query @ K` scores the latents themselves, and V can follow the weighted sum of them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from ..._base import autocast
from ..._families.gemm.operators import gemm
from ..._families.mla.operators import mla_decode
from .. import reasons
from .latents import Unexpanded, runs
from .masks import DeferredMask

LARGEST_RANK, LARGEST_ROW = 512, 576  # The operator's limits.

MOST_TOKENS = 16
"""Of a decoding step. Each token reads all the rows, of 576 numbers. Expanding one moves about 900
for each head, and published models have at least 16 heads."""

_LINEAR = nn.Linear.forward
_LACKED = "softcap", "sinks", "cu_seq_lens_q"


def serves(
    layer: Any, query: Tensor, cache: Unexpanded, mask: Tensor | None, options: Mapping[str, Any]
) -> bool:
    """Whether `attend` gives this call's result, and is the better way to it."""
    if any(options.get(name) is not None for name in _LACKED) or options.get("output_attentions"):
        return False
    if not _is_plain_product(layer.kv_b_proj):
        return False
    tensors = query, cache.latents, cache.rotaries, layer.kv_b_proj.weight
    rank, tokens = cache.latents.shape[3], query.shape[2]
    if (
        rank > LARGEST_RANK
        or rank + cache.rotaries.shape[3] > LARGEST_ROW
        or reasons.may_need_gradient(*tensors, options.get("s_aux"))
        or torch._C._are_functorch_transforms_active()
        or reasons.reason_for(query, query, query, None) is not None
        or any(_kind_of(tensor) != _kind_of(query) for tensor in tensors)
    ):
        return False
    if options.get("indices") is not None:
        # A layer that merely hands them down has a mask that says more than they do.
        return "indices" in getattr(layer, "_tilelang_words", ()) and options["indices"].dim() == 3
    if mask is None:
        return tokens == 1
    is_shared = mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1] == 1
    return is_shared and tokens <= MOST_TOKENS and tokens < cache.shape[2]


def _is_plain_product(projection: Any) -> bool:
    """Whether its weight says all that it does. Adapters, quantisers and sharding change that."""
    return (
        type(projection) is nn.Linear
        and runs(projection, _LINEAR)
        and type(projection.weight) is nn.Parameter
        and projection.bias is None
        and not (projection._forward_hooks or projection._forward_pre_hooks)
        and not (all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks)
    )


def _kind_of(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
    """Its device, and its dtype after autocast."""
    return tensor.device, autocast.dtype_of(tensor)


def attend(
    layer: Any,
    query: Tensor,
    cache: Unexpanded,
    mask: Tensor | None,
    scale: float | None,
    options: Mapping[str, Any],
) -> Tensor:
    """Takes (batch, heads, tokens, head size), and gives (batch, tokens, heads, value size)."""
    tensors = query, cache.latents[:, 0], cache.rotaries[:, 0], layer.kv_b_proj.weight
    query, latents, rotaries, weight = (autocast.cast(tensor) for tensor in tensors)
    batch, heads, tokens, size = query.shape
    scale = size**-0.5 if scale is None else scale
    unrotated = layer.qk_nope_head_dim
    weight = weight.unflatten(0, (heads, -1))

    q = query.transpose(1, 2).flatten(0, 1)
    q = torch.cat([_by_head(q[..., :unrotated], weight[:, :unrotated]), q[..., unrotated:]], -1)
    if options.get("indices") is None:
        out, lse = _over_shown(q, latents, rotaries, mask, scale)
    else:
        out, lse = _over_chosen(q, latents, rotaries, options["indices"], scale)
    out = _by_head(out, weight[:, unrotated:].mT)
    if options.get("s_aux") is not None:  # A sink takes its share of the weight, and has no value.
        out = (out * torch.sigmoid(lse - options["s_aux"].flatten())[..., None]).to(out.dtype)
    return out.contiguous().view(batch, tokens, heads, out.shape[2])


def _by_head(rows: Tensor, matrices: Tensor) -> Tensor:
    """(tokens, heads, K) times (heads, K, N)."""
    product: Tensor = gemm(rows.transpose(0, 1), matrices)
    return product.transpose(0, 1)


def _in_pages_of_one(part: Tensor) -> Tensor:
    """The operator is compiled for a page size, so a growing length cannot be one."""
    return part.flatten(0, 1)[:, None, None]


def _over_shown(
    q: Tensor, latents: Tensor, rotaries: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Each token is a sequence whose pages are the keys that it sees, so any mask is obeyed."""
    batch, keys, rank = latents.shape
    slots = torch.arange(batch * keys, dtype=torch.int32, device=q.device).view(batch, keys)
    if mask is None:
        table, lengths = slots, slots.new_full((batch,), keys)
    else:
        mask = mask.built if isinstance(mask, DeferredMask) else mask
        is_shown = mask[:, 0].expand(batch, len(q) // batch, keys)
        counts = is_shown.cumsum(-1)
        # Hidden keys fill the table from its end, so that no two keys have one place.
        places = torch.where(is_shown, counts - 1, keys - 1 - slots[0] + counts)
        table = slots.new_empty(places.shape).scatter(-1, places, slots[:, None].expand_as(places))
        table, lengths = table.flatten(0, 1), counts[..., -1].flatten().int()
    rows, rest = _in_pages_of_one(latents), _in_pages_of_one(rotaries)
    out, lse = mla_decode(q[:, None], rows, table, lengths, rank, scale, k_rotary=rest)
    return out[:, 0], lse[..., 0]


def _over_chosen(
    q: Tensor, latents: Tensor, rotaries: Tensor, indices: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """An index that names no key fills an unused place. The layer's mask says nothing more."""
    batch, keys, rank = latents.shape
    items = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None, None]
    slots = (indices.int() + items * keys).where((indices >= 0) & (indices < keys), -1)
    rows, rest = _in_pages_of_one(latents), _in_pages_of_one(rotaries)
    q = q.unflatten(0, (batch, -1))
    out, lse = mla_decode(q, rows, None, None, rank, scale, indices=slots, k_rotary=rest)
    return out.flatten(0, 1), lse.mT.flatten(0, 1)
