"""Under autocast the operators cast their inputs, as PyTorch's attention and `linear` do."""

from typing import Any

import torch
from torch import Tensor

from .library import library, named

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def cast(argument: Any) -> Any:
    """What autocast makes of one argument. An expanded tensor stays so, gradients permitting."""
    if not isinstance(argument, Tensor) or not argument.is_floating_point():
        return argument
    device = argument.device.type
    if not (device in _KEYS and torch.is_autocast_enabled(device)):
        return argument
    dtype = torch.get_autocast_dtype(device)
    if argument.dtype in (dtype, torch.float64):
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
