"""Calls of a kernel that makes tensors from addresses, and so touches what PyTorch cannot see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..language.builder import Parameter
from ..language.expressions import Address
from .targets import default_device

Call = Callable[[Sequence[Any], Tensor], Any]


def call_by_address(
    name: str, call: Call, inputs: Sequence[Parameter], arguments: Sequence[Any]
) -> Any:
    """Outside any graph, which would reorder or drop the launch. `call` also gets the device."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_call)(name, call, inputs, arguments)
    return _call(name, call, inputs, arguments)


def _call(name: str, call: Call, inputs: Sequence[Parameter], arguments: Sequence[Any]) -> Any:
    if torch.compiler.is_compiling():
        raise RuntimeError(f"{name} uses T.make_tensor, so no graph can hold it. Pass each tensor.")
    devices = {each.device for each in arguments if isinstance(each, Tensor)}
    if len(devices) > 1:
        places = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{name}: its tensors are on {places}. Move them to one device.")
    values = [
        value.data_ptr() if _points(parameter) and isinstance(value, Tensor) else value
        for parameter, value in zip(inputs, arguments, strict=True)
    ]
    device = devices.pop() if devices else default_device()
    return call(values, torch.empty(0, dtype=torch.float32, device=device))


def _points(parameter: Parameter) -> bool:
    return isinstance(parameter.dtype, Address) and not parameter.shape
