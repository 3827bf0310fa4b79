"""The matrix products under `torch.vmap`: the mapped dimension is one more batch dimension."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._base.library import library, named
from ..._base.vmap import Dimensions, mapped_first, with_rank
from .operators import gemm, gemm_forward, grouped_gemm, has_block_scales, scaled_gemm


def _items(dimensions: Dimensions, arguments: Sequence[Any]) -> list[Any]:
    """Stand-ins with the shapes of one item's tensors."""
    return [
        x if at is None else torch.empty(x.movedim(at, 0).shape[1:], device="meta")
        for x, at in zip(arguments, dimensions, strict=True)
    ]


def _mapped(operator: Any, info: Any, dimensions: Dimensions, *arguments: Any) -> Any:
    if operator is scaled_gemm and has_block_scales(named(operator, _items(dimensions, arguments))):
        return item_by_item(operator, info, dimensions, *arguments)
    pairs = list(zip(arguments, dimensions, strict=True))
    ranks = [tensor.dim() - (dimension is not None) for tensor, dimension in pairs[:2]]
    if min(ranks) < 2:
        raise RuntimeError(
            f"gemm: under vmap, a has {ranks[0]} dimensions and b has {ranks[1]}. "
            "Give each at least 2; unsqueeze a vector."
        )
    call = {
        name: value if dimension is None else mapped_first(value, dimension, max(ranks))
        for name, (value, dimension) in zip(named(operator), pairs, strict=False)
    }
    if call.get("up") is not None and call["up"].dim() != call["b"].dim():
        call["b"], call["up"] = torch.broadcast_tensors(call["b"], call["up"])
    elif dimensions[0] is None and dimensions[1] is None:  # A bias may not enlarge the product.
        a = with_rank(call["a"], max(ranks))
        call["a"] = a.expand(info.batch_size, *a.shape)
    results = operator(**call)
    if isinstance(results, Tensor):
        return results, 0
    return results, (0, 0, None if call.get("up") is None else 0)


def _zero_item(tensor: Tensor, dimension: int) -> Tensor:
    """Unlike new zeros, a sum over no item has a gradient."""
    if tensor.itemsize == 1:
        return tensor.new_zeros(tensor.movedim(dimension, 0).shape[1:])
    return tensor.sum(dimension, dtype=tensor.dtype)


def item_by_item(operator: Any, info: Any, dimensions: Dimensions, *arguments: Any) -> Any:
    """Groups already take the kernels' batch dimension, so each item is a call."""
    pairs = list(zip(arguments, dimensions, strict=True))
    if info.batch_size == 0:
        one = operator(*(x if at is None else _zero_item(x, at) for x, at in pairs))
        return one.expand(0, *one.shape), 0
    items = (
        operator(*(x if dimension is None else x.select(dimension, i) for x, dimension in pairs))
        for i in range(info.batch_size)
    )
    return torch.stack(list(items)), 0


torch.library.register_vmap(grouped_gemm, partial(item_by_item, grouped_gemm), lib=library)
for _operator in (gemm, gemm_forward, scaled_gemm):
    torch.library.register_vmap(_operator, partial(_mapped, _operator), lib=library)
