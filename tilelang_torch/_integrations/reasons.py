"""Which calls of attention are handed to PyTorch, and why."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._families.attention.operators import LARGEST_HEAD_SIZE, LARGEST_HEAD_SIZE_WITH_GRADIENT

ARCHITECTURES = (
    *("gfx90a", "gfx942", "gfx950"),
    *("gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201"),
    *("sm_8x", "sm_9x", "sm_10x", "sm_12x"),
)
"""An NVIDIA card runs the code of any earlier one with its major number."""

FORWARD_MODE = "a forward-mode derivative is taken"
NESTED = "an input is a nested tensor"
WIDE_GRADIENT = f"a gradient is needed at a head size above {LARGEST_HEAD_SIZE_WITH_GRADIENT}"

_architectures: dict[int, str] = {}


def reason_for(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    """Why our kernels do not run this call. None if they do, or if they will reject it."""
    if q.is_nested or k.is_nested or v.is_nested:
        return NESTED
    if forward_ad._current_level >= 0:
        return FORWARD_MODE
    if q.dtype is torch.float64:
        return "the dtype is float64"
    if (reason := reason_for_device(q)) is not None:
        return reason
    if type(q) is not Tensor and (reason := _reason_for_subclass(q)) is not None:
        return reason

    q_shape, v_shape, limit = q.shape, v.shape, LARGEST_HEAD_SIZE_WITH_GRADIENT
    if not q_shape or not v_shape or (q_shape[-1] <= limit and v_shape[-1] <= limit):
        return None
    if q_shape[-1] > LARGEST_HEAD_SIZE or v_shape[-1] > LARGEST_HEAD_SIZE:
        return f"the head size is above {LARGEST_HEAD_SIZE}"
    return WIDE_GRADIENT if may_need_gradient(q, k, v, mask) else None


def reason_for_device(tensor: Tensor) -> str | None:
    if tensor.is_cuda:
        name = _architecture(tensor.get_device())
        if name not in ARCHITECTURES and f"{name[:-1]}x" not in ARCHITECTURES:
            return f"the GPU is {name}, and none of {', '.join(ARCHITECTURES)}"
    elif not (tensor.is_cpu or tensor.is_meta):
        return f"the device is {tensor.device.type}"
    return None


def _reason_for_subclass(q: Any) -> str | None:
    name = type(q).__name__  # Their modules are slow to import.
    if name == "AsyncCollectiveTensor" or not hasattr(q, "__tensor_flatten__"):
        return None
    if name != "DTensor":
        return f"the query is a {name}"
    # PyTorch's context parallelism passes these, in an order of tokens that only it knows.
    if any(placement.is_shard(q.dim() - 2) for placement in q.placements):
        return "the query is a DTensor that is sharded along its length"
    return None


def may_need_gradient(*tensors: Tensor | None) -> bool:
    # Under a transform, `requires_grad` says nothing of the levels further out.
    return torch.is_grad_enabled() and (
        any(tensor is not None and tensor.requires_grad for tensor in tensors)
        or torch._C._are_functorch_transforms_active()
    )


def _architecture(index: int) -> str:
    if index not in _architectures:
        _architectures[index] = _find_architecture(index)
    return _architectures[index]


# What `torch.compiler.assume_constant_result` does, without the seconds that its import takes.
vars(_architecture)["_dynamo_marked_constant"] = True


def _find_architecture(index: int) -> str:
    if torch.version.hip:
        name: str = torch.cuda.get_device_properties(index).gcnArchName
        return name.split(":")[0]
    major, minor = torch.cuda.get_device_capability(index)
    return f"sm_{major}{minor}"
