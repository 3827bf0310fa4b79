"""Times the kernels that TileLang scripts launch, under the `tilelang` package and under ours.

    python benchmarks/beside_tilelang.py examples/gemm/example_gemm.py "other.py --seq_len 2048"
    python benchmarks/beside_tilelang.py --examples tilelang/examples --processes 15

Each script runs unchanged, once for each compiler. The first launch of each of its kernels is timed
again on the same tensors, by the same timer, and samples of the two results are compared. A script
that fails is left out of the mean, and so is a kernel whose results differ.
"""

import argparse
import contextlib
import fcntl
import functools
import importlib
import math
import multiprocessing
import os
import pickle
import re
import runpy
import shlex
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tilelang_examples
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tilelang_torch import alias_tilelang
from tilelang_torch._base import timing
from tilelang_torch._jit import tensor_layouts

COMPILERS = "tilelang", "ours"
FLUSHED_BYTES = 256 << 20
HEAD_START_CYCLES = 10_000_000  # The GPU idles while a busy host queues the launches.
SAMPLED_ELEMENTS = 4099
AGREEMENT = 0.02  # Of a sample's norm.


@dataclass
class Launch:
    seconds: float
    first_call: float
    """From the script's start or its last new kernel, so it includes tracing and compiling."""
    samples: list[list[float] | None]
    source: str


@dataclass
class Outcome:
    launches: dict[str, Launch] = field(default_factory=dict)
    error: str = "it crashed or ran out of time"


class Turns(TorchDispatchMode):
    """Gives the device to one process at a time: for each of PyTorch's operators, or a timing."""

    def __init__(self, path: Path) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._file = path.open("w")
        self.seconds = 0.0

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        start = time.monotonic()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
            synchronize()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self.seconds += time.monotonic() - start

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.turn():
            return func(*args, **(kwargs or {}))


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def sample(tensor: torch.Tensor) -> list[float] | None:
    """Nothing for a tensor under a `T.Layout`, which each compiler stores in its own order."""
    if tensor in tensor_layouts.laid_out:
        return None
    flat = tensor.detach().flatten()
    return flat[:: flat.numel() // SAMPLED_ELEMENTS | 1].cpu().double().tolist()


class Stopwatch:
    """Stands between a script and its kernels. Each is known by its name and its place in line."""

    def __init__(self, turns: Turns, repeats: int) -> None:
        self._turns, self._repeats = turns, repeats
        self.restart()

    def restart(self) -> None:
        self.launches: dict[str, Launch] = {}
        self._timed: list[object] = []
        self._mark = self._clock()

    def _clock(self) -> float:
        return time.monotonic() - self._turns.seconds

    def launch(self, call: Callable[..., Any], kernel: Any, *operands: Any) -> Any:
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        again = functools.partial(call, kernel, *operands)
        with _disable_current_modes():
            if not tensors or any(each is kernel for each in self._timed):
                with self._turns.turn():
                    return again()
            self._timed.append(kernel)
            result = again()  # This call may compile, so it cannot keep the others waiting.
            first_call = self._clock() - self._mark
            synchronize()
            results = list(result) if isinstance(result, (list, tuple)) else [result]
            with self._turns.turn(), torch.no_grad():
                samples = [sample(each) for each in tensors + results if each is not None]
                seconds = self._time(again, tensors)
        function = kernel.prim_func
        name = getattr(function, "name", None) or str(function.attrs["global_symbol"])
        launch = Launch(seconds, first_call, samples, kernel.get_kernel_source())
        self.launches[f"{len(self._timed)} {name}"] = launch
        self._mark = self._clock()
        return result

    def _time(self, call: Callable[[], object], tensors: list[torch.Tensor]) -> float:
        """A kernel may add to its arguments, so they are put back afterwards."""
        storages = [each.untyped_storage() for each in tensors]
        before = [each.clone() for each in storages]
        device = tensors[0].device
        timing.single_calls(call, 1, device, FLUSHED_BYTES)
        if device.type == "cuda":
            torch.cuda._sleep(HEAD_START_CYCLES)
        times = timing.single_calls(call, self._repeats, device, FLUSHED_BYTES)
        for storage, kept in zip(storages, before, strict=True):
            storage.copy_(kept)
        return statistics.median(times)


def intercept(compiler: str, stopwatch: Stopwatch) -> None:
    if compiler == "ours":
        alias_tilelang(replace=True)
    kernel_type = importlib.import_module("tilelang").JITKernel
    call = kernel_type.__call__
    kernel_type.__call__ = lambda *given, **named: (
        call(*given, **named) if named else stopwatch.launch(call, *given)
    )
    if compiler == "tilelang":  # Its profiler launches past the kernel object.
        get_profiler = kernel_type.get_profiler

        def profiler_of(kernel: Any, *given: Any, **named: Any) -> Any:
            profiler = get_profiler(kernel, *given, **named)
            profiler.adapter = functools.partial(stopwatch.launch, call, kernel)
            return profiler

        kernel_type.get_profiler = profiler_of


def run_script(script: str) -> str:
    """Returns its error. The modules beside it are forgotten, as the next may have their names."""
    sys.argv = shlex.split(script)
    folder, path, known = str(Path(sys.argv[0]).resolve().parent), sys.path[:], set(sys.modules)
    sys.path.insert(0, folder)
    torch.manual_seed(0)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except (Exception, SystemExit) as fault:
        if getattr(fault, "code", 1) not in (0, None):
            traceback.print_exc()
            return re.sub(r"\s+", " ", f"{type(fault).__name__}: {fault}")[:200]
    finally:
        for name in set(sys.modules) - known:
            if str(vars(sys.modules[name]).get("__file__")).startswith(folder):
                del sys.modules[name]
        sys.path[:] = path
    return ""


class Jobs:
    """Each script under each compiler, as a file that the process which takes the job creates."""

    def __init__(self, scripts: list[str], folder: Path) -> None:
        self.scripts, self.folder = scripts, folder

    def _path(self, compiler: str, number: int) -> Path:
        return self.folder / f"{compiler}.{number}"

    def left(self, compiler: str) -> int:
        return sum(not self._path(compiler, each).exists() for each in range(len(self.scripts)))

    def take(self, compiler: str) -> Iterator[tuple[str, Path]]:
        for number, script in enumerate(self.scripts):
            try:
                self._path(compiler, number).touch(exist_ok=False)
            except FileExistsError:
                continue
            yield script, self._path(compiler, number)

    def outcome(self, compiler: str, number: int) -> Outcome:
        try:
            launches, error = pickle.loads(self._path(compiler, number).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return Outcome()
        return Outcome({name: Launch(**each) for name, each in launches.items()}, error)


def work(compiler: str, jobs: Jobs, options: argparse.Namespace) -> None:
    """Takes jobs until one fails, since that may have left the device unusable."""
    os.setpgid(0, 0)
    with Path(options.log).open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    turns = Turns(jobs.folder / "lock")
    stopwatch = Stopwatch(turns, options.repeats)
    for count, (script, path) in enumerate(jobs.take(compiler)):
        signal.alarm(options.seconds)
        if count == 0:
            intercept(compiler, stopwatch)
            synchronize()
        stopwatch.restart()
        with turns:
            error = run_script(script)
        launches = {name: vars(each) for name, each in stopwatch.launches.items()}
        path.write_bytes(pickle.dumps((launches, error)))
        print(f"{time.strftime('%X')} {compiler} ended {script} {error}", flush=True)
        if error:
            return
        if torch.cuda.is_available():
            with turns.turn():
                torch.cuda.empty_cache()


def run_all(jobs: Jobs, options: argparse.Namespace) -> None:
    """TileLang takes longer to compile, so it gets three processes of four while both have jobs."""
    workers: list[Any] = []
    end = time.monotonic() + options.deadline
    try:
        while time.monotonic() < end:
            workers = [each for each in workers if each.is_alive()]
            wanted = [each for each in COMPILERS if jobs.left(each)]
            if not workers and not wanted:
                break
            if wanted and len(workers) < options.processes:
                has_enough = 4 * sum(each.name == "ours" for each in workers) >= options.processes
                compiler = wanted[0 if has_enough else -1]
                workers.append(
                    multiprocessing.get_context("fork").Process(
                        target=work, args=(compiler, jobs, options), name=compiler
                    )
                )
                workers[-1].start()
            time.sleep(0.05)
    finally:
        for each in workers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(each.pid, signal.SIGKILL)


def difference(theirs: Launch, ours: Launch) -> float:
    """The largest among the tensors, over their sample's norm. Equal infinities and NaNs agree."""
    if len(theirs.samples) != len(ours.samples):
        return math.inf
    worst = 0.0
    for first, second in zip(theirs.samples, ours.samples, strict=True):
        if first is None or second is None:
            continue
        if len(first) != len(second):
            return math.inf
        a, b = torch.tensor([first, second], dtype=torch.float64)
        gaps = (a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
        gap = float(gaps.norm() / a.nan_to_num(0, 0, 0).norm().clamp(min=1e-30))
        worst = max(worst, math.inf if math.isnan(gap) else gap)
    return worst


def report(jobs: Jobs, titles: list[str]) -> None:
    ratios, first_calls = [], []
    print(f"{'':40}{'Kernel, us':>22}{'Theirs':>8}{'First call, s':>18}{'Results':>10}")
    print(f"{'':40}{'TileLang':>11}{'Ours':>11}{'/ ours':>8}{'TileLang':>11}{'Ours':>7} differ by")
    for number, title in enumerate(titles):
        theirs, ours = outcomes = [jobs.outcome(each, number) for each in COMPILERS]
        for compiler, outcome in zip(COMPILERS, outcomes, strict=True):
            if outcome.error:
                print(f"{title} failed under {compiler}: {outcome.error}")
            else:
                alone = outcome.launches if theirs.error or ours.error else {}
                for name, each in alone.items():
                    print(f"  {name} took {each.seconds * 1e6:.1f} us under {compiler}")
        if theirs.error or ours.error:
            continue
        for name, a, b in zip(
            ours.launches, theirs.launches.values(), ours.launches.values(), strict=False
        ):
            label, gap = title if len(ours.launches) == 1 else f"{title}: {name}", difference(a, b)
            print(
                f"{label:40}{a.seconds * 1e6:11.1f}{b.seconds * 1e6:11.1f}"
                f"{a.seconds / b.seconds:8.2f}{a.first_call:11.1f}{b.first_call:7.1f}{gap:10.1e}"
                + ("" if gap <= AGREEMENT else "  left out")
            )
            if gap <= AGREEMENT:
                ratios.append(a.seconds / b.seconds)
                first_calls.append(a.first_call / b.first_call)
    if ratios:
        print(
            f"{len(ratios)} kernels: a geometric mean of {statistics.geometric_mean(ratios):.2f}, "
            f"and at worst {min(ratios):.2f}. "
            f"Our first call ends {statistics.geometric_mean(first_calls):.1f} times as soon."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scripts", nargs="*", help="each with its own options, in quotes")
    parser.add_argument("--examples", help="TileLang's folder, to run tilelang_examples.py's calls")
    parser.add_argument("--only", default="", help="a pattern for the names of those calls")
    parser.add_argument("--processes", type=int, default=1, help="at a time (%(default)s)")
    parser.add_argument("--repeats", type=int, default=20, help="of each kernel (%(default)s)")
    parser.add_argument("--seconds", type=int, default=180, help="for a script (%(default)s)")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds for everything")
    parser.add_argument("--log", default=os.devnull, help="a file for the scripts' output")
    parser.add_argument("--keep", type=Path, help="a folder of outcomes, which are not run again")
    options = parser.parse_args()
    cases = [x for x in tilelang_examples.CASES if options.examples and re.search(options.only, x)]
    calls = [shlex.join([tilelang_examples.__file__, options.examples, each]) for each in cases]
    if not options.scripts + calls:
        parser.error("give scripts, or --examples")
    importlib.import_module("torch._dynamo")  # Or each process would, at its first operator.
    with tempfile.TemporaryDirectory() as folder:
        for name in ("TILELANG_CACHE_DIR", "TILELANG_TORCH_CACHE_DIR"):
            os.environ.setdefault(name, str(Path(folder, name)))
        jobs = Jobs(options.scripts + calls, options.keep or Path(folder))
        jobs.folder.mkdir(parents=True, exist_ok=True)
        run_all(jobs, options)
        report(jobs, options.scripts + cases)


if __name__ == "__main__":
    main()
