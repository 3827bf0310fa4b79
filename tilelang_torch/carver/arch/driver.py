"""What a persistent kernel needs to know of the device."""

import torch

from ..._jit.targets import default_device

__all__ = ["get_num_sms"]


def get_num_sms() -> int:
    """The current GPU's SMs or compute units. Where there is none, PyTorch's threads."""
    device = default_device()
    if device.type == "cpu":
        return torch.get_num_threads()
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
