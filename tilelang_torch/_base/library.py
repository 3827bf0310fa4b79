"""The handle through which the operators' Python kernels are registered."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import extension

extension.load()

library = torch.library.Library("tilelang", "FRAGMENT")

Call = dict[str, Any]
"""An operator's arguments, by their names in the schema."""


def require_one_device(operator: str, **tensors: Tensor | None) -> None:
    """A single meta tensor brings a call to the fake kernel, which must not accept the mixture."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise RuntimeError(f"{operator}: {places}. Move them to one device.")


def named(operator: Any, arguments: Sequence[Any]) -> Call:
    """A call's arguments, with the defaults that the dispatcher leaves out."""
    names, defaults = _parameters_of(operator)
    return dict(zip(names, (*arguments, *defaults[len(arguments) :]), strict=True))


@cache
def _parameters_of(operator: Any) -> tuple[list[str], list[Any]]:
    parameters = operator._schema.arguments
    return [each.name for each in parameters], [each.default_value for each in parameters]


def tensors_of(operator: Any, arguments: Sequence[Any]) -> dict[str, Tensor]:
    return {name: x for name, x in named(operator, arguments).items() if isinstance(x, Tensor)}
