"""Times our kernels beside each of PyTorch's backends, interleaved in one run.

    python benchmarks/compare.py                            # every suite, on the best device
    python benchmarks/compare.py forward backward --shape 4,16,4096,128 --triton
    python benchmarks/compare.py gemm --shape 4096,4096,4096 --dtype float16 --sustained

Our result must meet the accuracy rule before it is timed. docs/performance.md gives the method.
"""

import argparse
import contextlib
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import latency
import torch
from suites import SUITES, TRITON, Case, Setting

from tilelang_torch import _compiler
from tilelang_torch.__main__ import sizes
from tilelang_torch._base import timing
from tilelang_torch._commands import demo

NAMES = [*SUITES, "host", "first"]


def measure(case: Case, scale: float, arguments: argparse.Namespace) -> dict[str, Any]:
    seconds = timing.race(case.calls, arguments.device, arguments.rounds, arguments.sustained)
    rates = {name: case.work / each / scale for name, each in seconds.items()}
    best = max((name for name in rates if name not in ("ours", TRITON)), key=rates.__getitem__)
    ratio = rates["ours"] / rates[best]
    figures = "  ".join(f"{name} {rate:6.1f}" for name, rate in rates.items())
    print(f"  {case.label:32} {ratio:6.3f}x {best:10} {figures}", flush=True)
    return {"label": case.label, "ratio": ratio, "best": best, "rates": rates}


def run_suite(name: str, setting: Setting, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    suite, on_gpu = SUITES[name], arguments.device.type == "cuda"
    shapes = suite.gpu_shapes if on_gpu else suite.cpu_shapes
    shapes = [each for each in arguments.shape or shapes if len(each) == len(shapes[0])]
    unit = "GB/s" if suite.counts_bytes else "TFLOP/s" if on_gpu else "GFLOP/s"
    print(f"{name}: ours over the best rival, then {unit}")
    rows = [
        measure(case, 1e12 if unit == "TFLOP/s" else 1e9, arguments)
        for shape in shapes
        for case in suite.cases(shape, setting)
    ]
    if len(ratios := [row["ratio"] for row in rows]) > 1:
        print(
            f"  geometric mean {statistics.geometric_mean(ratios):.3f}x, least {min(ratios):.3f}x"
        )
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help=", ".join(NAMES))
    parser.add_argument("--shape", action="append", type=sizes, help="may be repeated")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--device", type=torch.device, default=demo.best_device())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--triton", action="store_true", help="also FlexAttention and Inductor's GEMM"
    )
    parser.add_argument("--fa4", action="store_true", help="also FlashAttention-4, if installed")
    parser.add_argument("--sustained", action="store_true", help="keep the GPU at its power limit")
    parser.add_argument("--tuned", action="store_true", help="use the tuning file")
    parser.add_argument("--json", type=Path, help="a file for the figures, which plot.py reads")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(NAMES):
        parser.error(f"no suite is named {unknown.pop()}; choose among {', '.join(NAMES)}")
    if (
        arguments.triton or arguments.fa4 or arguments.sustained
    ) and arguments.device.type != "cuda":
        parser.error("--triton, --fa4 and --sustained need a GPU")
    arguments.suites = arguments.suites or NAMES
    ranks = [len(SUITES[name].gpu_shapes[0]) for name in arguments.suites if name in SUITES]
    for shape in arguments.shape or []:
        if len(shape) not in ranks:
            parser.error(f"--shape {shape} suits no chosen suite: attention takes 4 sizes, gemm 3")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device, on_gpu = arguments.device, arguments.device.type == "cuda"
    if on_gpu and device.index is not None:
        torch.cuda.set_device(device)
    if not arguments.tuned:
        _compiler.forget_tuned_configurations()
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if on_gpu else "float32"))
    setting = Setting(
        partial(torch.randn, dtype=dtype, device=device), arguments.triton, arguments.fa4
    )
    torch.manual_seed(0)
    heading = f"{demo.describe(device)}; PyTorch {torch.__version__}; {str(dtype).split('.')[1]}"
    print(heading)

    # A backward runs on its forward's stream, and the default one cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
        timed = [name for name in arguments.suites if name in SUITES]
        results = {name: run_suite(name, setting, arguments) for name in timed}
    if arguments.json:
        arguments.json.write_text(json.dumps({"setting": heading, "suites": results}, indent=1))
    if "host" in arguments.suites:
        latency.report_warm_calls(setting.randn, arguments.rounds)
    if "first" in arguments.suites:
        latency.report_first_calls(device, dtype)


if __name__ == "__main__":
    main()
