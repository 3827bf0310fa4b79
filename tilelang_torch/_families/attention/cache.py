"""The Python kernels of the operator behind `flash_attn_with_kvcache`."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from ..._base.autograd import below_autograd, recorder, register
from ..._base.library import library, require_one_device, tensors_of

flash_attn_with_kvcache = torch.ops.tilelang.flash_attn_with_kvcache.default


def _fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    require_one_device("flash_attn_with_kvcache", **tensors_of(flash_attn_with_kvcache, arguments))
    q, _, v_cache = arguments[:3]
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


class Decoding(_SingleLevelFunction):
    """A step may run where gradients are on, but one that is asked for must not be dropped."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return below_autograd(flash_attn_with_kvcache, *arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(
            "flash_attn_with_kvcache has no gradient. Call it under torch.no_grad(), "
            "or train with flash_attn_func."
        )


torch.library.register_fake(flash_attn_with_kvcache, _fake, lib=library)
library.impl(flash_attn_with_kvcache, _count_writes, "ADInplaceOrView")
register(flash_attn_with_kvcache, recorder(Decoding, flash_attn_with_kvcache))
