"""Times the kernels that TileLang scripts launch, under the `tilelang` package and under ours.

    python benchmarks/beside_tilelang.py examples/gemm/example_gemm.py "other.py --seq_len 2048"

Each script runs unchanged, once for each compiler, in a process of its own. The first launch of
each of its kernels is timed again on the same tensors, by the same timer. The script's own checks
judge the results, and one that fails is left out of the mean.
"""

import argparse
import contextlib
import functools
import importlib
import json
import re
import runpy
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tilelang_torch import alias_tilelang
from tilelang_torch._base import timing

COMPILERS = "tilelang", "ours"
FLUSHED_BYTES = 256 << 20


class Stopwatch:
    """Stands between a script and its kernels. Each is known by its name and its place in line."""

    def __init__(self, repeats: int) -> None:
        self.repeats = repeats
        self.seconds: dict[str, float] = {}
        self._timed: list[object] = []
        self._counts: Counter[str] = Counter()

    def launch(self, call: Callable[..., Any], kernel: Any, *operands: Any) -> Any:
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        if tensors and not any(each is kernel for each in self._timed):
            self._timed.append(kernel)
            function = kernel.prim_func
            name = getattr(function, "name", None) or str(function.attrs["global_symbol"])
            self._counts[name] += 1
            self.seconds[f"{name} {self._counts[name]}"] = self._time(
                functools.partial(call, kernel, *operands), tensors
            )
        return call(kernel, *operands)

    def _time(self, call: Callable[[], object], tensors: list[torch.Tensor]) -> float:
        """A kernel may add to its arguments, so they are put back afterwards."""
        storages = [each.untyped_storage() for each in tensors]
        before = [each.clone() for each in storages]
        with torch.no_grad():
            call()
            times = timing.single_calls(call, self.repeats, tensors[0].device, FLUSHED_BYTES)
        for storage, kept in zip(storages, before, strict=True):
            storage.copy_(kept)
        return statistics.median(times)


def measure(compiler: str, script: str, repeats: int, out: Path) -> None:
    if compiler == "ours":
        alias_tilelang(replace=True)
    kernel_type = importlib.import_module("tilelang").JITKernel
    stopwatch, call = Stopwatch(repeats), kernel_type.__call__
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
    sys.argv = shlex.split(script)
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    error = ""
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except (Exception, SystemExit) as fault:
        if getattr(fault, "code", 1) not in (0, None):
            error = re.sub(r"\s+", " ", f"{type(fault).__name__}: {fault}")[:150]
    out.write_text(json.dumps({"seconds": stopwatch.seconds, "error": error}))


def run_apart(compiler: str, script: str, options: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        out, start = Path(folder, "times.json"), time.monotonic()
        command = [sys.executable, __file__, script, "--repeats", str(options.repeats)]
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [*command, "--measure", compiler, str(out)],
                capture_output=True,
                timeout=options.seconds,
            )
        ended = {"seconds": {}, "error": "it crashed or ran out of time"}
        found: dict[str, Any] = json.loads(out.read_text()) if out.exists() else ended
    return found | {"whole": time.monotonic() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scripts", nargs="+", help="each with its own options, in quotes")
    parser.add_argument("--repeats", type=int, default=30, help="of each kernel (%(default)s)")
    parser.add_argument("--seconds", type=float, default=180, help="for a script (%(default)s)")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        compiler, out = options.measure
        return measure(compiler, options.scripts[0], options.repeats, Path(out))

    ratios = []
    print(f"{'':44}{'TileLang, us':>14}{'Ours, us':>12}{'Theirs / ours':>15}")
    for script in options.scripts:
        theirs, ours = runs = [run_apart(each, script, options) for each in COMPILERS]
        print(f"{script}: {theirs['whole']:.0f} s and {ours['whole']:.0f} s in all", flush=True)
        errors = [
            f"{name}: {x['error']}" for name, x in zip(COMPILERS, runs, strict=True) if x["error"]
        ]
        for error in errors:
            print(f"  failed under {error}")
        for name in (each for each in theirs["seconds"] if each in ours["seconds"]):
            a, b = theirs["seconds"][name], ours["seconds"][name]
            print(f"  {name:42}{a * 1e6:14.1f}{b * 1e6:12.1f}{a / b:15.2f}")
            ratios += [] if errors else [a / b]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"{len(ratios)} kernels: a geometric mean of {mean:.2f}, and at worst {min(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
