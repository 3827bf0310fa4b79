"""Builds the kernels that a call would run on a target's flagship card. Needs no GPU."""

from pathlib import Path
from typing import Any

import torch

from .. import _compiler
from .._base import ranking
from .._base.cases import Sample
from .._base.state import exchanged
from .._jit.explanation import numbered
from . import amd_report

Program = tuple[str, _compiler.Specialization]
"""A tile program's IR, and what one call fixes of it."""


def programs_for(target: str, operator: Any, *arguments: Any, **options: Any) -> list[Program]:
    """What a call of an inner operator would launch, in order. Its tensors may be meta tensors."""
    with exchanged(_compiler.exchange_warming, _compiler.Warming(target, 0, None)) as warming:
        operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **options)
    return warming.programs()


def build_for(sample: Sample, target: str) -> _compiler.Build:
    """Of the last program, after any that plan its work."""
    arguments = sample.arguments(torch.empty, "meta")
    return _compiler.build(*programs_for(target, sample.subject.operator, *arguments)[-1], target)


def run(sample: Sample, target: str, folder: Path | None) -> None:
    target = _compiler.runnable_cpu_targets()[0] if target == "cpu" else target
    with ranking.trial(_compiler.Trial()) as seen:
        build = build_for(sample, target)
    # A program without knobs has no task.
    texts = {"ranking": ranking.describe(seen.task)} if seen.task else {}
    texts["report"] = build.report
    print(*texts.values(), sep="", end="")
    if target.startswith("gfx"):
        texts["hot_loop"] = amd_report.describe(build, target, sample, seen.task)
        print(texts["hot_loop"], end="")
    if folder:
        write_files(build, folder)
        for name, text in texts.items():
            (folder / f"{name}.txt").write_text(text)
        print(f"The IR, source and binary are in {folder}")


def write_files(build: _compiler.Build, folder: Path) -> None:
    """Writes each kernel's IR after every pass, its source, its binary and the compiler's log."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, ir in numbered(build.passes).items():
        (folder / f"{name}.tile").write_text(ir)
    for kernel in build.kernels:
        (folder / (kernel.name + build.toolchain.source_suffix)).write_text(kernel.source)
        (folder / (kernel.name + build.toolchain.binary_suffix)).write_bytes(kernel.binary)
        (folder / f"{kernel.name}.log").write_text(kernel.log)
