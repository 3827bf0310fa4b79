"""The Python kernels of the operator behind `flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

from ..._base.autograd import refuse_derivatives
from ..._base.library import Call, library, register_fake
from ..._base.written_views import pin_offsets

flash_attn_with_kvcache = torch.ops.tilelang.flash_attn_with_kvcache.default


def _fake(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    q, v_cache = call["q"], call["v_cache"]
    pin_offsets(call["k_cache"], v_cache)
    batch, length, heads, _ = q.shape
    maxima = q.new_empty((batch, heads, length), dtype=torch.float32)
    return q.new_empty(batch, length, heads, v_cache.shape[3]), maxima, torch.empty_like(maxima)


def _count_writes(*arguments: Any) -> Any:
    """So that autograd notices if it had saved a cache."""
    _, k_cache, v_cache, k, *_ = arguments
    if k is not None:
        torch.autograd.graph.increment_version((k_cache, v_cache))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return flash_attn_with_kvcache(*arguments)


register_fake(flash_attn_with_kvcache, _fake)
library.impl(flash_attn_with_kvcache, _count_writes, "ADInplaceOrView")
refuse_derivatives(
    flash_attn_with_kvcache,
    "flash_attn_with_kvcache has no gradient. Call it under torch.no_grad(), "
    "or train with flash_attn_func.",
)
