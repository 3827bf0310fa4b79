"""Under autocast the operators cast their inputs, as PyTorch's attention and `linear` do."""

from typing import Any

import torch
from torch import Tensor

from .library import library, named

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def dtype_of(tensor: Tensor) -> torch.dtype:
    """The dtype that `cast` gives a tensor."""
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor.dtype
    device = tensor.device.type
    if not (device in _KEYS and torch.is_autocast_enabled(device)):
        return tensor.dtype
    return torch.get_autocast_dtype(device)


def cast(argument: Any) -> Any:
    """What autocast makes of one argument. An expanded tensor stays so, gradients permitting."""
    if not isinstance(argument, Tensor):
        return argument
    dtype = dtype_of(argument)
    if dtype == argument.dtype:
        return argument
    if argument.requires_grad or argument.is_nested or 0 not in argument.stride():
        return argument.to(dtype)
    if torch._C._are_functorch_transforms_active():  # Then `requires_grad` tells only a part.
        return argument.to(dtype)
    distinct = tuple(slice(1 if stride == 0 else None) for stride in argument.stride())
    return argument[distinct].to(dtype).expand(argument.shape)


def register(operator: Any, keeps: str = "") -> None:
    """The argument named `keeps` is not cast."""
    names = list(named(operator))

    def kernel(*arguments: object, **options: object) -> Any:
        pairs = zip(names, arguments, strict=False)
        cast_arguments = [each if name == keeps else cast(each) for name, each in pairs]
        with torch._C._DisableAutocast():
            return operator(*cast_arguments, **options)

    for key in _KEYS.values():
        library.impl(operator, kernel, key)
