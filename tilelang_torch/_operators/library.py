"""The handle through which the operators' Python kernels are registered."""

import torch
from torch import Tensor

from .. import _extension

_extension.load()

library = torch.library.Library("tilelang", "FRAGMENT")


def require_one_device(operator: str, **tensors: Tensor | None) -> None:
    """A single meta tensor brings a call to the fake kernel, which must not accept the mixture."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise RuntimeError(f"{operator}: {places}. Move them to one device.")
