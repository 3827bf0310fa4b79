"""Builds the kernels that a call would run on a target's flagship card. Needs no GPU."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from . import _compiler
from ._operators.attention import flash_attn_forward
from ._operators.gemm import gemm


def build_flash_attn(
    target: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float = 1.0,
    *,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    backward: bool = False,
    deterministic: bool = False,
    **options: bool,
) -> _compiler.Build:
    """The tensors are on the meta device. Only the signs of `scale` and `dropout` matter.

    The options are `window`, `softcap`, `alibi`, `sinks`, `packed`, `cached` and `paged`.
    """
    out, maxima, sums = flash_attn_forward(q, k, v, None, 0.0, None, causal, scale)
    gradients = None
    if backward:
        mask_gradient = mask if mask is not None and mask.requires_grad else None
        gradients = out, *(each.new_empty(each.shape) for each in (q, k, v)), mask_gradient
    specialization = _compiler.attention_specialization(
        (q, k, v, out, maxima, sums),
        scale,
        causal,
        target,
        mask,
        dropout,
        gradients,
        deterministic,
        **options,
    )
    program = _compiler.shipped_program("flash_attn_backward" if backward else "flash_attn")
    return _compiler.build(program, specialization, target)


def build_gemm(target: str, a: Tensor, b: Tensor, bias: Tensor | None = None) -> _compiler.Build:
    """The tensors are on the meta device."""
    specialization = _compiler.gemm_specialization((a, b, bias, gemm(a, b, bias)), target)
    return _compiler.build(_compiler.shipped_program("gemm"), specialization, target)


def inputs_for_shape(
    operator: str, shape: tuple[int, ...], causal: bool, tensor: Callable[..., Tensor]
) -> list[Tensor]:
    """Self-attention on contiguous tensors of `shape`, or `x @ w.T` for a `shape` of (M, N, K)."""
    if operator != "gemm":
        limit = 256 if operator == "flash_attn_backward" else 512
        if len(shape) != 4 or shape[3] > limit:
            raise ValueError(
                f"--shape is {shape}. Give batch,heads,length,head size (up to {limit})."
            )
        return [tensor(shape) for _ in "qkv"]
    if len(shape) != 3:
        raise ValueError(f"--shape is {shape}. Give M,N,K.")
    if causal:
        raise ValueError("--causal is an option of flash_attn. Leave it out for gemm.")
    m, n, k = shape
    return [tensor((m, k)), tensor((n, k)).T]


def build_for_shape(
    operator: str, target: str, dtype: torch.dtype, shape: tuple[int, ...], causal: bool
) -> _compiler.Build:
    inputs = inputs_for_shape(
        operator, shape, causal, partial(torch.empty, dtype=dtype, device="meta")
    )
    if operator == "gemm":
        return build_gemm(target, *inputs)
    q, k, v = inputs
    return build_flash_attn(target, q, k, v, causal, backward=operator == "flash_attn_backward")


def write_files(build: _compiler.Build, folder: Path) -> None:
    """Writes each kernel's IR after every pass, its source, its binary and the compiler's log."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.txt").write_text(build.report)
    passes_run: Counter[str] = Counter()
    for kernel_name, pass_name, ir in build.passes:
        passes_run[kernel_name] += 1
        (folder / f"{kernel_name}.{passes_run[kernel_name]:02}.{pass_name}.tile").write_text(ir)
    for kernel in build.kernels:
        (folder / (kernel.name + build.toolchain.source_suffix)).write_text(kernel.source)
        (folder / (kernel.name + build.toolchain.binary_suffix)).write_bytes(kernel.binary)
        (folder / f"{kernel.name}.log").write_text(kernel.log)
