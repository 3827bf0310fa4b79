"""The `doctor` command: what this machine has, and what to do about what it lacks."""

import importlib.metadata
import itertools
import os
import platform
import re
import tempfile
import textwrap
from collections.abc import Iterator
from enum import Enum
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from .. import _compiler
from .._base import tuning_file
from .._base.cases import Sample
from .._families import FAMILIES
from . import cache, inspect, spills

BUNDLE_VARIABLE = "TILELANG_TORCH_BUNDLE"
MOST_SPILLS = 8
RUNTIMES = {"hip": ("ROCm", "gfx942"), "cuda": ("CUDA", "sm_90a")}


class Verdict(Enum):
    FINE = "ok"
    NOTE = "note"  # This machine can do without.
    PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    subject: str
    text: str
    verdict: Verdict = Verdict.FINE


Gpus = dict[str, list[_compiler.Gpu]]


def run() -> None:
    """Raises a RuntimeError at the end if something that this machine needs is amiss."""
    gpus: Gpus = {}
    sections = {
        "Software": software(),
        "Runtimes": runtimes(gpus),
        "Devices": devices(gpus),
        "Compilers": compilers(gpus),
        "Files": itertools.chain(disk_cache(), bundle(), tuning()),
        "Settings": settings(),
    }
    problems = []
    for title, findings in sections.items():
        print(title)
        for subject, text, verdict in findings:
            lines = textwrap.indent(text, " " * 23).strip()
            print(f"  {verdict.value:9}{subject:11} {lines}", flush=True)
            problems += [subject] * (verdict is Verdict.PROBLEM)
    if problems:
        raise RuntimeError(f"there is a problem with {', '.join(problems)}. The remedy is above.")


def package_release() -> str:
    try:
        release = importlib.metadata.version("tilelang_torch")
    except importlib.metadata.PackageNotFoundError:
        release = "not installed"
    return f"{release}, compiler {_compiler.source_digest()}"


def software() -> Iterator[Finding]:
    yield Finding("package", f"{package_release()} ({Path(__file__).parents[1]})")
    runtime = pytorchs_runtime()
    yield Finding(
        "PyTorch", f"{torch.__version__}, for {RUNTIMES[runtime][0] if runtime else 'no GPU'}"
    )
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")


def pytorchs_runtime() -> str | None:
    return "hip" if torch.version.hip else "cuda" if torch.version.cuda else None


def runtimes(gpus: Gpus) -> Iterator[Finding]:
    """Also fills `gpus`."""
    for runtime in RUNTIMES:
        found = gpus[runtime] = []
        try:
            while True:  # Until the runtime refuses a number.
                found.append(_compiler.Gpu(runtime, len(found)))
        except RuntimeError as error:
            text, verdict = (found[0].driver, Verdict.FINE) if found else (str(error), Verdict.NOTE)
            yield Finding(runtime, text, verdict)


def devices(gpus: Gpus) -> Iterator[Finding]:
    threads = torch.get_num_threads()
    yield Finding("cpu", as_card(_compiler.cpu_target(), threads))
    for runtime, found in gpus.items():
        for index, gpu in enumerate(found):
            subject, card = f"{runtime}:{index}", as_card(gpu.architecture, gpu.processors)
            if gpu.architecture not in _compiler.flagship_gpus():
                supported = ", ".join(_compiler.flagship_gpus())
                remedy = f"Kernels exist for {supported}; the drop-in hands others to PyTorch."
                yield Finding(subject, f"{gpu.name} is {gpu.architecture}. {remedy}", Verdict.NOTE)
            elif runtime != pytorchs_runtime() or not torch.cuda.is_available():
                remedy = f"Install a {RUNTIMES[runtime][0]} build of PyTorch that suits the driver."
                text = f"{gpu.name}, {card}\nThis PyTorch cannot use it. {remedy}"
                yield Finding(subject, text, Verdict.PROBLEM)
            else:
                yield Finding(subject, f"{gpu.name}, {card}")


def as_card(target: str, processors: int) -> str:
    return f"for `warm`: --card {target} --processors {processors}"


def compilers(gpus: Gpus) -> Iterator[Finding]:
    """A compiler for a device that is present must prove itself on a small kernel."""
    architectures = {gpu.architecture for found in gpus.values() for gpu in found}
    present = [target for target in _compiler.flagship_gpus() if target in architectures]
    cpu = _compiler.cpu_target()
    needed = [] if os.environ.get(BUNDLE_VARIABLE) else present or [cpu]
    for target in dict.fromkeys([cpu, *present, *(usual for _, usual in RUNTIMES.values())]):
        try:
            if target in (cpu, *present):
                text = f"{proven_compiler(target)}, which compiled a kernel"
            else:
                text = _compiler.toolchain(target).name
        except RuntimeError as error:
            yield Finding(target, str(error), Verdict.PROBLEM if target in needed else Verdict.NOTE)
        else:
            yield Finding(target, text)
            amd_targets = [gpu.architecture for gpu in gpus["hip"]]
            if target in amd_targets:
                yield from spilled_kernels(_compiler.Device("hip", amd_targets.index(target)))


def proven_compiler(target: str) -> str:
    """Its name, once it has compiled a kernel. AMD's compilers write their release in it."""
    build = inspect.build_for(smallest_sample(), target)
    signature = re.search(rb"(AMD )?clang version [\w.]+", build.kernels[0].binary)
    is_amds = build.toolchain.binary_suffix == ".hsaco"
    return build.toolchain.name + (f" ({signature[0].decode()})" if signature and is_amds else "")


def spilled_kernels(gpu: _compiler.Device) -> Iterator[Finding]:
    """Compiles the largest kernels as calls would, so they stay in the cache."""

    def call(sample: Sample) -> None:
        sample.run(sample.arguments(torch.empty, "cpu"))

    calls = [partial(call, sample) for family in FAMILIES for sample in family.crowded]
    try:
        lines = spills.compile_calls(gpu, calls)
    except RuntimeError as error:
        yield Finding(gpu.target, str(error), Verdict.PROBLEM)
    else:
        yield from (Finding("spills", line, Verdict.NOTE) for line in lines)
        if not lines:
            yield Finding("spills", f"none in the largest kernels for {gpu.target}")


def smallest_sample() -> Sample:
    cases = (case for family in FAMILIES for case in family.quick if case.target is None)
    return min((case for case in cases if isinstance(case, Sample)), key=lambda case: case.flop)


def disk_cache() -> Iterator[Finding]:
    try:
        text = cache.describe(_compiler.list_cache())
        folder = Path(cache.folder()).absolute()
        with tempfile.TemporaryFile(
            dir=next(filter(os.path.exists, [folder, *folder.parents]))
        ) as file:
            file.write(b"room")
    except RuntimeError as error:
        yield Finding("cache", str(error), Verdict.NOTE)
    except OSError as error:
        remedy = "Each process compiles anew. Set TILELANG_TORCH_CACHE_DIR to another folder."
        yield Finding(
            "cache", f"{text}\nIt cannot be written: {error.strerror}. {remedy}", Verdict.NOTE
        )
    else:
        yield Finding("cache", text)
        if spilled := [f"{name}: {size} bytes" for name, size in spills.in_cache()]:
            start = f"It has {len(spilled)} that spill. An untuned call avoids them where it can."
            yield Finding("cache", "\n".join([start, *spilled[:MOST_SPILLS]]), Verdict.NOTE)


def bundle() -> Iterator[Finding]:
    if folder := os.environ.get(BUNDLE_VARIABLE):
        try:
            entries = _compiler.list_bundle(os.fsencode(folder))
        except RuntimeError as error:
            yield Finding("bundle", str(error), Verdict.PROBLEM)
        else:
            targets = ", ".join(sorted({entry.name.split("-")[-2] for entry in entries}))
            yield Finding(
                "bundle", f"{folder}: {cache.summary(entries)}, for {targets or 'no target'}"
            )


def tuning() -> Iterator[Finding]:
    path = tuning_file.default_path()
    usable, problems = tuning_file.survey(path)
    yield Finding("tuning", f"{path}: {len(usable)} tuned shapes")
    for problem in problems:
        yield Finding("tuning", problem, Verdict.NOTE)


def settings() -> Iterator[Finding]:
    chosen = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith("TILELANG_TORCH_")
    ]
    yield Finding("environment", "\n".join(chosen) or "no TILELANG_TORCH_ variable is set")
