"""The cases of matrix products, and the results that they should give."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, bfloat16, float32

from ..._base import accuracy
from ..._base.cases import Inputs, Judge, describe, random_tensors
from .formulas import plain_fused_gemm, plain_gemm, plain_scaled_gemm
from .operators import gemm, scaled_gemm


@dataclass(frozen=True)
class Gemm:
    """`x @ w.T`, or `x @ w` unless `transposed`."""

    m: int
    n: int
    k: int
    dtype: torch.dtype = bfloat16
    transposed: bool = True
    bias: bool = False

    def __str__(self) -> str:
        flags = {"x @ w": not self.transposed, "bias": self.bias}
        return describe("gemm", (self.m, self.n, self.k), self.dtype, flags)

    @property
    def flop(self) -> float:
        return 2 * self.m * self.n * self.k

    def inputs(self, device: torch.device) -> Inputs:
        randn = random_tensors(self.dtype, device)
        b = randn(self.n, self.k).T if self.transposed else randn(self.k, self.n)
        return randn(self.m, self.k), b, randn(self.n) if self.bias else None

    def run(self, inputs: Inputs) -> Sequence[Tensor]:
        return [gemm(*inputs)]

    def run_pytorch(self, inputs: Inputs) -> object:
        a, b, bias = inputs
        return a @ b if bias is None else torch.addmm(bias, a, b)

    def formula(self, inputs: Inputs) -> Tensor:
        return plain_gemm(*inputs)

    def judge(self, inputs: Inputs) -> Judge:
        plain, exact = self.formula(inputs), self.formula(list(map(accuracy.in_float64, inputs)))
        return lambda results: [accuracy.check_result(results[0], plain, exact)]


@dataclass(frozen=True)
class GatedGemm(Gemm):
    """`silu(x @ w.T + bias) * (x @ up.T) + residual`. It is checked, and never timed."""

    def __str__(self) -> str:
        return f"{super().__str__()}, SwiGLU, residual"

    def inputs(self, device: torch.device) -> Inputs:
        a, b, bias = super().inputs(device)
        residual = random_tensors(self.dtype, device)(self.m, self.n)
        return a / self.k**0.5, b, bias, residual, b.flip(1)

    def run(self, inputs: Inputs) -> Sequence[Tensor]:
        return [gemm(*inputs[:3], "silu", *inputs[3:])]

    def formula(self, inputs: Inputs) -> Tensor:
        return plain_fused_gemm(*inputs, activation="silu")


@dataclass(frozen=True)
class ScaledGemm(Gemm):
    """Of 8-bit floats, with a scale for each row of `x` and of `w`. It is never timed."""

    def inputs(self, device: torch.device) -> Inputs:
        randn = random_tensors(float32, device)
        a, b = (randn(size, self.k).to(self.dtype) for size in (self.m, self.n))
        return a, b.T, randn(self.m, 1).abs(), randn(1, self.n).abs()

    def run(self, inputs: Inputs) -> Sequence[Tensor]:
        return [scaled_gemm(*inputs, out_dtype=bfloat16)]

    def formula(self, inputs: Inputs) -> Tensor:
        return plain_scaled_gemm(*inputs, out_dtype=bfloat16)
