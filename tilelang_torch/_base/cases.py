"""What the cases have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import accuracy

Inputs = Sequence[Any]
"""Tensors, and None for an absent one."""
Judge = Callable[[Sequence[Tensor]], list[accuracy.Accuracy]]
"""Takes a run's results on the CPU, and raises an AssertionError unless they meet the rule."""


def describe(name: str, shape: Sequence[int], dtype: torch.dtype, flags: dict[str, bool]) -> str:
    start = f"{name} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    return ", ".join([start, *(flag for flag, is_set in flags.items() if is_set)])


def random_tensors(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return partial(torch.randn, generator=generator, dtype=dtype, device=device)
