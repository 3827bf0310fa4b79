"""Checks and times every family of kernels on the GPU that HIP or CUDA reports."""

import contextlib
import platform
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TextIO

import torch

from .. import _compiler
from .._base import timing
from .._base.cases import Case
from .._base.ranking import trial
from .._base.search import compilers
from .._base.state import offload, stats
from .._families import FAMILIES

CPU = torch.device("cpu")
OFFLOADED_ROUNDS = 5


def run(quick: bool, path: Path) -> None:
    """Prints the report and writes it to `path`. Raises a RuntimeError if anything failed."""
    with path.open("w") as file:
        report = Report(file)
        try:
            run_cases(report, quick)
        except RuntimeError as error:
            file.write(f"\nerror: {error}\n")
            raise RuntimeError(f"{error}\nThe report is in {path}") from None
    print(f"The report is in {path}")


class Report:
    """Writes at once, since a fault on the GPU may end the process: the last line then names it."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.failures = 0

    def write(self, text: str, end: str = "\n") -> None:
        print(text, end=end, flush=True)
        print(text, end=end, flush=True, file=self.file)

    def attempt(self, case: Case, action: Callable[[Case], str]) -> None:
        self.write(f"  {case}: ", end="")
        try:
            self.write(action(case))
        except (AssertionError, RuntimeError) as error:
            self.failures += 1
            self.write(f"FAILED: {error}")


def run_cases(report: Report, quick: bool) -> None:
    start = time.perf_counter()
    report.write(f"tilelang_torch selftest, {time.strftime('%Y-%m-%d %H:%M %Z')}")
    report.write(f"  system    {platform.platform()}, Python {platform.python_version()}")
    report.write(f"  PyTorch   {torch.__version__}")
    runtime = find_runtime()
    gpu, device = _compiler.Gpu(runtime), pytorchs_device(runtime)
    report.write(f"  GPU       {gpu.name}, {gpu.architecture}, {gpu.processors} processors")
    report.write(f"  runtime   {gpu.driver}")
    report.write(f"  compiler  {_compiler.toolchain(gpu.architecture).name}")
    also = ", and PyTorch's on the GPU" if device else "; PyTorch cannot use this GPU"
    report.write(f"  tensors   offloaded from the CPU{also}")

    def cases(kind: str) -> list[Case]:
        every = (case for family in FAMILIES for case in getattr(family, kind))
        return [case for case in every if case.target in (None, gpu.architecture)]

    checked, timed = cases("quick"), [] if quick else cases("timed")
    checked += [] if quick else cases("large")
    report.write("\nCompiling: ", end="")
    report.write(compile_ahead(runtime, checked))
    report.write("\nAccuracy against float64, as the worst row's share of the error allowed")
    for case in checked:
        report.attempt(case, partial(check, runtime, device))
    if timed:
        method = "medians of graph replays" if device else "best single calls, by the host's clock"
        report.write(f"\nSpeed: {method}. A backward includes its forward.")
    for case in timed:
        report.attempt(case, partial(race, device) if device else partial(time_alone, runtime))

    count, seconds = len(checked) + len(timed), time.perf_counter() - start
    if report.failures:
        raise RuntimeError(f"{report.failures} of {count} cases failed. Please send us the report.")
    report.write(f"\nAll {count} cases passed, in {seconds:.0f} s.")


def find_runtime() -> str:
    reasons = ""
    for runtime in ("hip", "cuda"):
        try:
            _compiler.Device(runtime)
        except RuntimeError as error:
            reasons += f"\n  {runtime}: {error}"
        else:
            return runtime
    raise RuntimeError(f"selftest needs a GPU that tilelang_torch supports.{reasons}")


def pytorchs_device(runtime: str) -> torch.device | None:
    """The runtime's device 0, if PyTorch can use it."""
    same_runtime = (runtime == "hip") == (torch.version.hip is not None)
    return torch.device("cuda", 0) if same_runtime and torch.cuda.is_available() else None


def compile_ahead(runtime: str, cases: Sequence[Case]) -> str:
    """Compiles in parallel and launches nothing, so that the cases can then run one at a time."""

    def compile_case(case: Case) -> None:
        setting = _compiler.Trial(_compiler.Until.COMPILED)  # Its check will report a failure.
        with contextlib.suppress(RuntimeError), offload(runtime), trial(setting):
            case.run(case.inputs(CPU))

    before, start = stats(), time.perf_counter()
    with ThreadPoolExecutor(compilers()) as pool:
        list(pool.map(compile_case, cases))
    after, seconds = stats(), time.perf_counter() - start
    compiles, hits = after.compiles - before.compiles, after.disk_hits - before.disk_hits
    return f"{compiles} programs compiled and {hits} read from the cache, in {seconds:.1f} s"


def check(runtime: str, device: torch.device | None, case: Case) -> str:
    inputs = case.inputs(CPU)
    with offload(runtime):
        results = case.run(inputs)
        judge = case.judge(inputs)
    accuracies = judge(results)
    if device:
        results = case.run([x.to(device) if torch.is_tensor(x) else x for x in inputs])
        try:
            accuracies += judge([result.cpu() for result in results])
        except AssertionError as error:
            raise AssertionError(f"only on PyTorch's GPU tensors, {error}") from None
    return f"passed, {max(accuracy.share for accuracy in accuracies):.0%}"


def race(device: torch.device, case: Case) -> str:
    inputs = case.inputs(device)
    calls: dict[str, timing.Call] = {
        "ours": partial(case.run, inputs),
        "PyTorch": partial(case.run_pytorch, inputs),
    }
    try:
        calls["PyTorch"]()
    except RuntimeError as error:
        del calls["PyTorch"]
        comparison = f"PyTorch failed: {error}"
    seconds = timing.race(calls, device)
    if theirs := seconds.get("PyTorch"):
        comparison = f"PyTorch {speed(case, theirs)}; {theirs / seconds['ours']:.2f}x"
    return f"{speed(case, seconds['ours'])}; {comparison}"


def time_alone(runtime: str, case: Case) -> str:
    inputs = case.inputs(CPU)

    def seconds() -> float:
        _compiler.take_offloaded_seconds()
        case.run(inputs)
        return _compiler.take_offloaded_seconds()

    with offload(runtime):
        return speed(case, min(seconds() for _ in range(OFFLOADED_ROUNDS)))


def speed(case: Case, seconds: float) -> str:
    return f"{1000 * seconds:.3f} ms, {case.flop / seconds / 1e12:.0f} TFLOP/s"
