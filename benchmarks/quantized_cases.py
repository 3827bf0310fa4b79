"""Products with block-scaled FP8 and with 4-bit weights as cases."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from contest import OURS, CallCase, Contest, Setting
from gemm_cases import contest_of
from torch import Tensor

import tilelang_torch as tlt
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import BLOCK, plain_gemm, plain_scaled_gemm
from tilelang_torch._families.quantized.formulas import dequantized

GROUP = 128
CHECKED_ROWS = 256


@dataclass(frozen=True)
class QuantizedCase(CallCase):
    """A Linear of K inputs and N outputs on M rows."""

    m: int
    n: int
    k: int
    kind: Literal["blocks", "rows", "int4", "int4 with zeros", "mxfp4"]

    @property
    def label(self) -> str:
        return f"{self.m, self.n, self.k} {self.kind}"

    def tiny(self) -> "QuantizedCase":
        return replace(self, m=min(self.m, 32), n=256, k=256)

    def contest(self, setting: Setting) -> Contest:
        x, work = setting.randn(self.m, self.k), 2 * self.m * self.n * self.k
        if self.kind in ("blocks", "rows"):
            return float8(x, setting.randn(self.n, self.k), self.kind == "blocks", work, setting)
        return four_bits(x, self.n, self.kind, work)


def float8(x: Tensor, w: Tensor, has_blocks: bool, work: float, setting: Setting) -> Contest:
    """Each side gets the scales as it likes them to lie."""
    (n, k), m = w.shape, len(x)
    shape = (-(-n // BLOCK), -(-k // BLOCK)) if has_blocks else (n, 1)
    w, of_w = tlt.repack_float8(w.to(torch.float8_e4m3fn), 0.5 + torch.rand(shape, device=w.device))
    if has_blocks:
        x, of_x = torch.ops.tilelang.quantize_float8(x, w.dtype)
    else:
        x, of_x = x.to(w.dtype), 0.5 + torch.rand(m, 1, device=x.device)
    inputs = x, w.T, of_x, of_w.T
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(torch.ops.tilelang.scaled_gemm, *inputs, out_dtype=torch.bfloat16)
    }
    if setting.on_gpu and not has_blocks:
        calls["_scaled_mm"] = partial(torch._scaled_mm, *inputs, out_dtype=torch.bfloat16)
    elif setting.on_gpu and not setting.on_rocm and torch.cuda.get_device_capability()[0] == 9:
        recipes = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        padded = F.pad(of_w, (0, -shape[1] % 4)).T
        calls["scaled_mm"] = partial(
            F.scaled_mm, x, w.T, of_x.T.contiguous().T, recipes[0], padded, recipes[1]
        )
    else:  # PyTorch has no kernel here.
        calls["dequantised"] = partial(plain_scaled_gemm, *inputs, out_dtype=torch.bfloat16)

    def check(out: Tensor) -> object:
        last = x[-CHECKED_ROWS:], w.T, of_x[-CHECKED_ROWS:], of_w.T
        return accuracy.check(out[-CHECKED_ROWS:], plain_scaled_gemm, *last, out_dtype=out.dtype)

    return contest_of(calls, check, work)


def four_bits(x: Tensor, n: int, kind: str, work: float) -> Contest:
    """The rival is our own product with the same weights in the dtype of `x`."""
    k = x.shape[1]
    random_bytes = partial(torch.randint, dtype=torch.uint8, device=x.device)
    if kind == "mxfp4":
        blocks, exponents = (
            random_bytes(256, (n, k // 32, 16)),
            random_bytes(120, 128, (n, k // 32)),
        )
        weight = tlt.repack_4bit("mxfp4", blocks, exponents)
    else:
        codes, zeros = (
            random_bytes(256, (rows, n // 2)).view(torch.int32) for rows in (k, k // GROUP)
        )
        scales = (0.5 + torch.rand(k // GROUP, n, device=x.device)).to(x.dtype)
        weight = tlt.repack_4bit("awq", codes, scales, zeros if "zeros" in kind else None)
    exact = dequantized(k, weight.codes, weight.scales, weight.zeros)
    wide = exact.T.to(x.dtype).contiguous().T
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(torch.ops.tilelang.gemm_4bit, x, *weight),
        "our gemm": partial(torch.ops.tilelang.gemm, x, wide),
    }

    def check(out: Tensor) -> object:
        last = x[-CHECKED_ROWS:]
        plain = plain_gemm(last, wide)
        return accuracy.check_result(out[-CHECKED_ROWS:], plain, last.double() @ exact.double())

    return contest_of(calls, check, work)
