"""Attention under `torch.vmap`: the mapped dimension joins the batch wherever it can."""

from typing import Any

import torch
from torch import Tensor

from ..._base.library import library, named
from ..._base.vmap import Dimensions, mapped_first
from .operators import (
    composite_flash_attn,
    flash_attn,
    flash_attn_backward,
    flash_attn_forward,
    flash_attn_sinks_backward,
)
from .shapes import folded_mask


def _one_by_one(operator: Any, count: int, dimensions: Dimensions, arguments: Any) -> list[Tensor]:
    def calls_of(argument: Any, dimension: int | None) -> Any:
        if not isinstance(dimension, int):
            return [argument] * max(count, 1)
        return argument.unbind(dimension) or [argument.sum(dimension, dtype=argument.dtype)]

    # With no calls to make, one on zeros gives the shapes.
    columns = map(calls_of, arguments, dimensions)
    results = [operator(*call) for call in zip(*columns, strict=True)]
    tuples = [result if isinstance(result, tuple) else (result,) for result in results]
    return [torch.stack(parts)[:count] for parts in zip(*tuples, strict=True)]


def _attention(
    operator: Any, count: int, dimensions: Dimensions, arguments: Any, mask_grad: bool
) -> list[Tensor]:
    """Both inner operators take tensors that start with the batch, the mask, and then options."""
    place = list(named(operator)).index("attn_mask")
    mask, dropout_p, seed, *options = arguments[place:]
    if count == 0:
        dropout_p, seed = 0.0, None
    # What a seed keeps depends on the index in the batch, and an option's tensor may too.
    if seed is not None or any(isinstance(option, Tensor) for option in options):
        return _one_by_one(operator, count, dimensions, arguments)

    tensors = [
        tensor.expand(count, *tensor.shape) if dimension is None else tensor.movedim(dimension, 0)
        for tensor, dimension in zip(arguments[:place], dimensions, strict=False)
    ]
    batch = tensors[0].shape[1]
    if mask is not None:
        mask = mapped_first(mask, dimensions[place], 4)
        if not mask_grad:
            mask = folded_mask(mask, count, batch)
        elif mask.shape[1] == batch or count == 0:  # Each call has a gradient of its own.
            mask = folded_mask(mask.expand(count, batch, -1, -1, -1), count, batch)
        else:
            mask = None
        if mask is None:
            return _one_by_one(operator, count, dimensions, arguments)

    results = operator(*(each.flatten(0, 1) for each in tensors), mask, dropout_p, seed, *options)
    return [*(result.unflatten(0, (count, batch)) for result in results[:3]), *results[3:]]


def _forward(info: Any, dimensions: Dimensions, *arguments: Any) -> Any:
    results = _attention(flash_attn_forward, info.batch_size, dimensions, arguments, False)
    return tuple(results), (0, 0, 0)


def _backward(info: Any, dimensions: Dimensions, *arguments: Any) -> Any:
    count, mask, mask_grad = info.batch_size, arguments[7], arguments[13]
    *gradients, dmask = _attention(flash_attn_backward, count, dimensions, arguments, mask_grad)
    shape = [0]
    if mask_grad:
        shape = [size for index, size in enumerate(mask.shape) if index != dimensions[7]]
    return (*gradients, dmask.reshape(count, *shape)), (0, 0, 0, 0)


def _sinks_backward(info: Any, dimensions: Dimensions, *arguments: Any) -> Any:
    return _one_by_one(flash_attn_sinks_backward, info.batch_size, dimensions, arguments)[0], 0


# On this key the seed is drawn under vmap's `randomness`, even if no input is mapped.
library.impl(flash_attn, composite_flash_attn, "FuncTorchVmapMode")
torch.library.register_vmap(flash_attn_forward, _forward, lib=library)
torch.library.register_vmap(flash_attn_backward, _backward, lib=library)
torch.library.register_vmap(flash_attn_sinks_backward, _sinks_backward, lib=library)
