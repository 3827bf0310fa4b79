"""Matrix products as cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from contest import OURS, TRITON, CallCase, Contest, Entry, Setting, preferring
from torch import Tensor

from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import plain_fused_gemm, plain_gemm, plain_grouped_gemm


@dataclass(frozen=True)
class ProductCase(CallCase):
    """A Linear of K inputs and N outputs on M rows, or one of the two products of its backward."""

    m: int
    n: int
    k: int
    kind: Literal["", "of x", "of w", "silu", "swiglu", "float8", "float8 fast"] = ""
    batch: tuple[int, ...] = ()
    name: str = ""

    @property
    def label(self) -> str:
        batch = "".join(f"{each} of " for each in self.batch)
        return f"{self.name} {batch}{self.m, self.n, self.k} {self.kind}".strip()

    def tiny(self) -> "ProductCase":
        return replace(self, m=min(self.m, 32), n=32, k=32, batch=(2,) * len(self.batch))

    def contest(self, setting: Setting) -> Contest:
        x, w = (setting.randn(*self.batch, rows, self.k) for rows in (self.m, self.n))
        work = 2 * x.numel() * self.n
        match self.kind:
            case "of x":
                return product(setting.randn(*self.batch, self.m, self.n), w, work, setting)
            case "of w":
                return product(setting.randn(*self.batch, self.m, self.n).mT, x, work, setting)
            case "silu":
                return linear_silu(x, w / self.k**0.5, setting.randn(self.n), work)
            case "swiglu":
                return swiglu(x, w / self.k**0.5, torch.randn_like(w) / self.k**0.5, 2 * work)
            case "float8" | "float8 fast":
                return float8(x, w, self.kind == "float8 fast", work, setting)
        return product(x, w.mT, work, setting)


@dataclass(frozen=True)
class GroupedCase(CallCase):
    """Experts of K inputs and N outputs, which share the rows unevenly."""

    experts: int
    rows: int
    n: int
    k: int
    trains: bool = False

    @property
    def label(self) -> str:
        return f"{self.experts, self.rows, self.n, self.k}{' training' * self.trains}"

    def tiny(self) -> "GroupedCase":
        return replace(self, experts=3, rows=40, n=32, k=32)

    def contest(self, setting: Setting) -> Contest:
        x, w = setting.randn(self.rows, self.k), setting.randn(self.experts, self.n, self.k)
        change = setting.randn(self.rows, self.n)
        chosen = torch.multinomial(0.5 + torch.rand(self.experts), self.rows, replacement=True)
        offs = chosen.bincount(minlength=self.experts).cumsum(0, dtype=torch.int32).to(x.device)

        def run(
            product: Callable[..., Tensor], x: Tensor, w: Tensor, change: Tensor
        ) -> list[Tensor]:
            inputs = [each.detach().requires_grad_(self.trains) for each in (x, w)]
            out = product(inputs[0], inputs[1].mT, offs=offs)
            return [out, *torch.autograd.grad(out, inputs, change)] if self.trains else [out]

        def check(results: Sequence[Tensor]) -> object:
            # The plain formula's backward would hold a gradient of all of w for each expert.
            calls = [(x, w.mT), (change, w), (change.T, x)]
            formula = partial(plain_grouped_gemm, offs=offs)
            return [
                accuracy.check(out, formula, *call)
                for out, call in zip(results, calls, strict=False)
            ]

        def enter(product: Callable[..., Tensor]) -> Entry:
            call = partial(run, product, x, w, change)
            return Entry(call, call)

        products: dict[str, Any] = {
            OURS: torch.ops.tilelang.grouped_gemm,
            "grouped_mm": F.grouped_mm,
        }
        work = 2 * x.numel() * self.n * (3 if self.trains else 1)
        return Contest({name: partial(enter, each) for name, each in products.items()}, check, work)


def contest_of(
    calls: dict[str, Callable[[], Tensor]], check: Callable[[Tensor], object], work: float
) -> Contest:
    def enter(call: Callable[[], Tensor]) -> Entry:
        return Entry(call, lambda: [call()])

    def check_first(results: Sequence[Tensor]) -> object:
        return check(results[0])

    return Contest({name: partial(enter, call) for name, call in calls.items()}, check_first, work)


def product(a: Tensor, b: Tensor, work: float, setting: Setting) -> Contest:
    def by_library(library: str | None) -> Tensor:
        with preferring(torch.backends.cuda.preferred_blas_library, library):
            return torch.matmul(a, b)

    libraries: dict[str, str | None] = {"PyTorch": None}
    if setting.on_rocm:
        libraries = {"rocBLAS": "hipblas", "hipBLASLt": "hipblaslt"}
    elif setting.on_gpu:
        libraries = {"cuBLAS": None, "cuBLASLt": "cublaslt"}
    calls: dict[str, Callable[[], Tensor]] = {OURS: partial(torch.ops.tilelang.gemm, a, b)}
    calls |= {name: partial(by_library, library) for name, library in libraries.items()}
    if setting.triton:
        torch.compiler.reset()
        options: Any = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
        calls[TRITON] = partial(torch.compile(torch.matmul, dynamic=False, options=options), a, b)
    return contest_of(calls, lambda out: accuracy.check(out, plain_gemm, a, b), work)


def linear_silu(x: Tensor, w: Tensor, bias: Tensor, work: float) -> Contest:
    def check(out: Tensor) -> object:
        return accuracy.check(out, plain_fused_gemm, x, w.T, bias, activation="silu")

    ours = partial(torch.ops.tilelang.gemm, x, w.T, bias, "silu")
    return contest_of({OURS: ours, "eager": lambda: F.silu(F.linear(x, w, bias))}, check, work)


def swiglu(x: Tensor, gate: Tensor, up: Tensor, work: float) -> Contest:
    def check(out: Tensor) -> object:
        return accuracy.check(out, plain_fused_gemm, x, gate.T, None, None, up.T, activation="silu")

    ours = partial(torch.ops.tilelang.gemm, x, gate.T, None, "silu", None, up.T)
    return contest_of({OURS: ours, "eager": lambda: F.silu(x @ gate.T) * (x @ up.T)}, check, work)


def float8(x: Tensor, w: Tensor, is_fast: bool, work: float, setting: Setting) -> Contest:
    is_fnuz = setting.on_rocm and "gfx942" in torch.cuda.get_device_properties(x.device).gcnArchName
    x, w = (each.to(torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn) for each in (x, w))
    one = torch.ones((), device=x.device)
    options: Any = {"out_dtype": torch.bfloat16, "use_fast_accum": is_fast}
    ours = partial(torch.ops.tilelang.scaled_gemm, x, w.T, one, one, **options)
    theirs = partial(torch._scaled_mm, x, w.T, one, one, **options)

    def check(out: Tensor) -> object:
        return accuracy.check_result(out[-256:], theirs()[-256:], x[-256:].double() @ w.double().T)

    return contest_of({OURS: ours, "_scaled_mm": theirs}, check, work)
