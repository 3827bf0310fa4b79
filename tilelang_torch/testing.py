"""For the scripts that check a kernel."""

import random
import sys

import torch
from torch import Tensor

__all__ = ["set_random_seed", "torch_assert_close"]


def set_random_seed(seed: int = 42) -> None:
    """Seeds Python, PyTorch, and NumPy if it is in use."""
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def torch_assert_close(
    tensor_a: Tensor,
    tensor_b: Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    *,
    equal_nan: bool = True,
    base_name: str = "the result",
    ref_name: str = "the reference",
    **unchecked: object,
) -> None:
    """Compares values, whatever their types and devices, and lets a share of them differ."""
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(
            f"{base_name} has shape {tuple(tensor_a.shape)}, but {ref_name} has "
            f"{tuple(tensor_b.shape)}"
        )
    found, wanted = tensor_a.detach().double(), tensor_b.detach().to(tensor_a.device).double()
    differs = ~torch.isclose(found, wanted, rtol, atol, equal_nan)
    count = int(differs.sum())
    if count > max_mismatched_ratio * differs.numel():
        first = tuple(differs.nonzero()[0].tolist())
        raise AssertionError(
            f"{base_name} differs from {ref_name} in {count} of {differs.numel()} elements, and "
            f"{max_mismatched_ratio:.2%} may. At {first} it has {found[first]:g}, against "
            f"{wanted[first]:g}."
        )
