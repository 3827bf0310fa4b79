"""The calls that the `warm` command makes for ranges of shapes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from .. import _compiler
from .._base import ranking
from .._families.attention.operators import flash_attn
from .._families.gemm.operators import gemm
from . import inspect

MOST_SHAPES = 2**21


@dataclass(frozen=True)
class Calls:
    operator: str
    dtype: torch.dtype
    shapes: Sequence[Sequence[range]]
    causal: bool
    bias: bool
    kv_heads: int | None

    def check(self) -> None:
        """Raises a ValueError for a mistake, before any work is done."""
        if self.bias and self.operator != "gemm":
            raise ValueError("--bias is an option of gemm. Leave it out for attention.")
        if self.kv_heads is not None and self.operator == "gemm":
            raise ValueError("--kv-heads is an option of flash_attn. Leave it out for gemm.")
        for ranges in self.shapes:
            self.inputs(tuple(sizes[-1] for sizes in ranges), "meta")
            if self.kv_heads and any(heads % self.kv_heads for heads in ranges[1]):
                raise ValueError(f"--kv-heads is {self.kv_heads}. Give a divisor of the heads.")
        count = sum(math.prod(map(len, ranges)) for ranges in self.shapes)
        if count > MOST_SHAPES:
            raise ValueError(
                f"--shape covers {count} shapes; the limit is {MOST_SHAPES}. Narrow its ranges."
            )

    def make(self) -> None:
        """Tries every shape, since neighbours may differ in their tiles. Nothing touches memory."""
        with ranking.trial(_compiler.Trial(_compiler.Until.COMPILED)):  # Leaves results unfilled.
            for shape in itertools.chain(*(itertools.product(*ranges) for ranges in self.shapes)):
                self._call(self.inputs(shape, "cpu"))

    def _call(self, inputs: list[torch.Tensor]) -> None:
        if self.operator == "gemm":
            gemm(*inputs)
        elif self.operator == "flash_attn":
            flash_attn(*inputs, is_causal=self.causal)
        else:
            out = flash_attn(*(each.requires_grad_() for each in inputs), is_causal=self.causal)
            torch.autograd.grad(out, inputs, torch.empty_like(out))

    def inputs(self, shape: tuple[int, ...], device: str) -> list[torch.Tensor]:
        empty = partial(torch.empty, dtype=self.dtype, device=device)
        inputs = inspect.inputs_for_shape(self.operator, shape, self.causal, empty)
        if self.bias:
            inputs.append(empty(shape[1]))
        if self.kv_heads is not None:
            inputs[1:] = (each[:, : self.kv_heads] for each in inputs[1:])
        return inputs
