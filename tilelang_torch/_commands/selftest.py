"""Checks and times every family of kernels on the GPU that HIP or CUDA reports."""

import platform
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from .. import _compiler
from .._base.cases import Case
from .._base.state import offload, stats
from .._families import FAMILIES
from . import aiter, doctor, speed_table, spills
from .report import Report, quoted

CPU = torch.device("cpu")


def run(quick: bool, path: Path) -> None:
    """Prints the report and writes it to `path`. Raises a RuntimeError if anything failed."""
    with path.open("w") as file:
        try:
            run_cases(Report(file), quick)
        except RuntimeError as error:
            file.write(f"\nerror: {quoted(error)}\n")
            raise RuntimeError(f"{error}\nThe report is in {path}") from None
    print(f"The report is in {path}")


def run_cases(report: Report, quick: bool) -> None:
    start = time.perf_counter()
    report.write(f"## tilelang_torch selftest, {time.strftime('%Y-%m-%d', time.gmtime())}\n")
    report.write(f"- Package: {doctor.package_release()}")
    report.write(f"- System: {quoted(platform.platform())}, Python {platform.python_version()}")
    report.write(f"- PyTorch: {torch.__version__}")
    runtime = find_runtime()
    gpu, device = _compiler.Gpu(runtime), pytorchs_device(runtime)
    report.write(f"- GPU: {gpu.name}, {gpu.architecture}, {gpu.processors} processors")
    report.write(f"- Runtime: {quoted(gpu.driver)}")
    report.write(f"- Compiler: {quoted(doctor.proven_compiler(gpu.architecture))}")
    also = ", and PyTorch's on the GPU" if device else "; PyTorch cannot use this GPU"
    report.write(f"- Tensors: offloaded from the CPU{also}")

    def cases(kind: str) -> list[Case]:
        every = (case for family in FAMILIES for case in getattr(family, kind))
        return [case for case in every if case.target in (None, gpu.architecture)]

    checked, timed = cases("quick"), [] if quick else cases("timed")
    checked += [] if quick else cases("large")
    report.heading("Compiling")
    compile_ahead(report, runtime, checked + timed)
    report.heading("Accuracy")
    report.write("Against float64, as the worst row's share of the error allowed.\n")
    failures = attempt(report, checked, partial(check, runtime, device), "- {}: ", "")
    failures += time_cases(report, runtime, device, timed) if timed else 0

    count, seconds = len(checked) + len(timed), time.perf_counter() - start
    if failures:
        raise RuntimeError(f"{failures} of {count} cases failed. Please send us the report.")
    report.write(f"\nAll {count} cases passed, in {seconds:.0f} s.")


def time_cases(
    report: Report, runtime: str, device: torch.device | None, cases: Sequence[Case]
) -> int:
    """Gives the number that failed."""
    report.heading("Speed")
    table = speed_table.SpeedTable(runtime, device, find_rivals(report, runtime) if device else {})
    report.write(table.introduction())
    failures = attempt(report, cases, table.cells, "| {} | ", " |")
    if conclusion := table.conclusion():
        report.write(f"\n{conclusion}")
    return failures


def attempt(
    report: Report, cases: Sequence[Case], action: Callable[[Case], str], start: str, end: str
) -> int:
    """Writes a line for each case, whose name goes into `start`. Gives the number that failed."""
    failures = 0
    for case in cases:
        report.write(start.format(case), end="")
        try:
            report.write(action(case) + end)
        except (AssertionError, RuntimeError) as error:
            failures += 1
            report.write(f"FAILED: {quoted(error)}{end}")
    return failures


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


def find_rivals(report: Report, runtime: str) -> dict[str, speed_table.Rival]:
    rivals: dict[str, speed_table.Rival] = {"PyTorch": speed_table.pytorch}
    if runtime == "hip":
        report.write("AITER ", end="")
        try:
            release = aiter.release()
        except Exception as error:
            report.write(f"cannot be imported: {type(error).__name__}: {quoted(error)}\n")
        else:
            report.write(f"{quoted(release)} is installed.\n" if release else "is not installed.\n")
            rivals |= {"AITER": aiter.call_for} if release else {}
    return rivals


def compile_ahead(report: Report, runtime: str, cases: Sequence[Case]) -> None:
    """In parallel, so that the cases can then run one at a time. Those will report any failure."""

    def call(case: Case) -> None:
        case.run(case.inputs(CPU))

    before, start = stats(), time.perf_counter()
    calls = (partial(call, case) for case in cases)
    spilled = spills.compile_calls(_compiler.Device(runtime), calls, ignored=(RuntimeError,))
    after, seconds = stats(), time.perf_counter() - start
    compiles, hits = after.compiles - before.compiles, after.disk_hits - before.disk_hits
    report.write(
        f"{compiles} programs compiled and {hits} read from the cache, in {seconds:.1f} s."
    )
    if runtime == "hip":
        report.write("\n".join(f"- {line}" for line in spilled) or "No kernel spills.")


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
