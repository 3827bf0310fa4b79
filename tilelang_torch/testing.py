"""For the scripts that check a kernel."""

import random
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from ._jit.tolerances import Tolerances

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
    max_mismatched_ratio: float | None = None,
    *,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = False,
    check_dtype: bool = False,
    check_layout: bool = False,
    check_stride: bool = False,
    base_name: str = "the result",
    ref_name: str = "the reference",
    **unknown: object,
) -> None:
    """Compares values, and lets the share `max_mismatched_ratio` of them miss the tolerance.

    Without it 0.1% may, but only so narrowly that each row is within the tolerance as a whole.
    A NaN or an infinity that the other tensor lacks always fails.
    """
    if unknown:
        raise ValueError(f"torch_assert_close has no option {min(unknown)!r}. Check its spelling.")
    attributes: dict[str, tuple[bool, Callable[[Tensor], object]]] = {
        "device": (check_device, lambda tensor: tensor.device),
        "dtype": (check_dtype, lambda tensor: tensor.dtype),
        "layout": (check_layout, lambda tensor: tensor.layout),
        "strides": (check_stride, Tensor.stride),
    }
    for name, (is_checked, read) in attributes.items():
        if is_checked and read(tensor_a) != read(tensor_b):
            raise AssertionError(
                f"{base_name} has the {name} {read(tensor_a)}, but {ref_name} has {read(tensor_b)}"
            )
    Tolerances(atol, rtol, max_mismatched_ratio).check(
        tensor_a, tensor_b, base_name, ref_name, usual_share=0.001, equal_nan=equal_nan
    )
