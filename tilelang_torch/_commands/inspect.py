"""Builds the kernels that a call would run on a target's flagship card. Needs no GPU."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _compiler
from .._families.attention.operators import flash_attn_backward, flash_attn_forward
from .._families.gemm.operators import gemm

Program = tuple[str, _compiler.Specialization]
"""A tile program's IR, and what one call fixes of it."""


def programs_for(target: str, operator: Any, *arguments: Any, **options: Any) -> list[Program]:
    """What a call of an inner operator would launch, in order. Its tensors may be meta tensors."""
    warming = _compiler.Warming(target, 0, None)
    previous = _compiler.exchange_warming(warming)
    try:
        operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **options)
    finally:
        _compiler.exchange_warming(previous)
    return warming.programs()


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
        return _compiler.build(*programs_for(target, gemm, *inputs)[-1], target)
    options = None, 0.0, None, causal, None, False
    call = flash_attn_forward, *inputs, *options
    if operator == "flash_attn_backward":
        out, *rows = flash_attn_forward(*inputs, *options)
        call = flash_attn_backward, out, *inputs, out, *rows, *options, False, False
    return _compiler.build(*programs_for(target, *call)[-1], target)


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
