"""Times our kernels and their rivals in turn, and gives our speed over the best rival's.

    python benchmarks/compare.py                            # the usual suites, on the best device
    python benchmarks/compare.py model-training -k Qwen -k Swin --fa4
    python benchmarks/compare.py gemm --shape 4096,4096,4096 --dtype float16 --sustained
    python benchmarks/compare.py flex-forward flex-training flex-first
    python benchmarks/compare.py steps generation           # whole models; needs transformers

docs/performance.md gives the suites and the method. The exit status is 3 if a case failed.
"""

import argparse
import faulthandler
import gc
import importlib
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import latency
import real_models
import torch
from contest import FA4, Case, Setting, summary_of
from mla_cases import MLA
from report import Results
from suites import EXPERTS, FLEX, LISTED, SHAPED, WHOLE_MODELS

from tilelang_torch.__main__ import sizes
from tilelang_torch._base.timing import Call
from tilelang_torch._commands import demo

BY_DEFAULT = [*SHAPED, *LISTED, "drawn", "host", "first"]
NAMES = [*BY_DEFAULT, *FLEX, "flex-first", "experts", "mla", *WHOLE_MODELS]


def cases_of(suite: str, arguments: argparse.Namespace) -> list[Case]:
    """Models' shapes are too large for a CPU, which therefore takes their tiny forms."""
    on_gpu, is_tiny = arguments.device.type == "cuda", arguments.tiny
    cases: Sequence[Case]
    if suite in SHAPED:
        shaped = SHAPED[suite]
        own = shaped.gpu_shapes if on_gpu else shaped.cpu_shapes
        shapes = [each for each in arguments.shape or own if len(each) == len(own[0])]
        cases = [case for shape in shapes for case in shaped.cases(shape)]
    else:
        drawn = real_models.drawn(arguments.draw, arguments.seed)
        others: dict[str, Sequence[Case]] = {"experts": EXPERTS, "mla": MLA, "drawn": drawn}
        cases = {**LISTED, **FLEX, **WHOLE_MODELS, **others}[suite]
        is_tiny = is_tiny or not on_gpu
    chosen = [case for case in cases if any(word in case.label for word in arguments.only or [""])]
    forms = [case.tiny() for case in chosen] if is_tiny else chosen
    return list({case.label: case for case in forms}.values())


@contextmanager
def guarded(setting: Setting, patience: float) -> Iterator[None]:
    """Ends a process whose job hangs or leaves the GPU unusable, and frees the job's memory."""
    faulthandler.dump_traceback_later(patience, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
        if setting.on_gpu:
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()
    finally:
        faulthandler.cancel_dump_traceback_later()


def compile_some(jobs: list[Call], setting: Setting, patience: float) -> None:
    setting.enter()
    for job in jobs:
        with guarded(setting, patience):
            try:
                job()
            except Exception as error:  # The timed run meets it again, and reports it.
                print(f"not compiled ahead: {summary_of(error)}", file=sys.stderr)


def compile_all(cases: list[Case], setting: Setting, processes: int, patience: float) -> None:
    start, context = time.perf_counter(), multiprocessing.get_context("spawn")
    jobs = [job for case in cases for job in case.compilations(setting)]
    workers = [
        context.Process(target=compile_some, args=(jobs[number::processes], setting, patience))
        for number in range(min(processes, len(jobs)))
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)


def measure(suite: str, case: Case, setting: Setting, results: Results) -> None:
    results.begin(suite, case.label)
    try:
        rows = case.measure(setting)
    except KeyboardInterrupt:
        results.add(suite, case.label, [])  # A resumed run tries it again.
        raise
    except Exception as error:
        traceback.print_exc()
        results.fail(suite, case.label, summary_of(error))
    else:
        results.add(suite, case.label, rows)


def has_flash_attention_4(is_required: bool) -> bool:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    try:
        importlib.import_module("flash_attn.cute")
    except ImportError as error:
        if is_required:
            raise SystemExit(f"--fa4 needs the package flash-attn-4: {error}") from error
        return False
    return True


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=", ".join(NAMES))
    add("-k", "--only", action="append", metavar="TEXT", help="cases whose names contain it")
    add("--list", action="store_true", help="print the cases' names, and run nothing")
    add("--tiny", action="store_true", help="shrink each case, to try the code")
    add("--shape", action="append", type=sizes, help="may be repeated")
    add("--draw", type=positive, default=20, help="the number of cases in the suite `drawn`")
    add("--seed", type=int, default=0, help="of that draw")
    add("--dtype", choices=["float16", "bfloat16", "float32"])
    add("--device", type=torch.device)
    add("--rounds", type=positive, default=7)
    add("--triton", action="store_true", help="also FlexAttention and Inductor's GEMM")
    add("--fa4", action="store_true", help="stop unless FlashAttention-4 imports")
    add("--without", action="append", default=[], metavar="RIVAL", help="leave it out")
    add("--sustained", action="store_true", help="keep the GPU at its power limit")
    add("--tuned", action="store_true", help="use the tuning file")
    add("--processes", type=positive, help="first compile the kernels, in so many processes")
    add("--patience", type=positive, default=600, help="the seconds after which a case has hung")
    add("--json", type=Path, help="a file for the figures, which plot.py reads")
    add("--resume", action="store_true", help="skip the cases that this file has")
    arguments = parser.parse_args(words)

    arguments.device = arguments.device or demo.best_device()
    if unknown := set(arguments.suites) - set(NAMES):
        parser.error(f"no suite is named {unknown.pop()}; choose among {', '.join(NAMES)}")
    needs_gpu = arguments.triton or arguments.fa4 or arguments.sustained
    if needs_gpu and arguments.device.type != "cuda":
        parser.error("--triton, --fa4 and --sustained need a GPU")
    if arguments.resume and not arguments.json:
        parser.error("--resume needs --json")
    if not arguments.suites:
        narrowed = SHAPED if arguments.shape else BY_DEFAULT[:-2] if arguments.only else None
        arguments.suites = list(narrowed or BY_DEFAULT)
    ranks = [len(SHAPED[name].gpu_shapes[0]) for name in arguments.suites if name in SHAPED]
    for shape in arguments.shape or []:
        if len(shape) not in ranks:
            parser.error(f"--shape {shape} suits no chosen suite: attention takes 4 sizes, gemm 3")
    return arguments


def setting_of(arguments: argparse.Namespace) -> Setting:
    on_gpu = arguments.device.type == "cuda"
    return Setting(
        arguments.device,
        getattr(torch, arguments.dtype or ("bfloat16" if on_gpu else "float32")),
        arguments.rounds,
        arguments.sustained,
        arguments.triton,
        on_gpu and FA4 not in arguments.without and has_flash_attention_4(arguments.fa4),
        arguments.without,
        arguments.tuned,
    )


def heading_of(setting: Setting) -> str:
    dtype = str(setting.dtype).removeprefix("torch.")
    parts = [demo.describe(setting.device), f"PyTorch {torch.__version__}", dtype]
    parts += [f"{'with' if setting.flash_attention_4 else 'no'} {FA4}"] * setting.on_gpu
    return "; ".join(parts + ["sustained"] * setting.sustained + ["tuned"] * setting.tuned)


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(words)
    timed = [name for name in arguments.suites if name not in ("host", "first", "flex-first")]
    suites = {name: cases for name in timed if (cases := cases_of(name, arguments))}
    if arguments.only and not suites:
        raise SystemExit(f"No case's name contains {' or '.join(arguments.only)}. Try --list.")
    if arguments.list:
        print(*(f"{name}: {case.label}" for name in suites for case in suites[name]), sep="\n")
        return 0

    setting = setting_of(arguments)
    setting.enter()
    print(heading := heading_of(setting))
    results = Results(heading, arguments.json, arguments.resume)
    left = {
        name: [case for case in cases if not results.has(name, case.label)]
        for name, cases in suites.items()
    }
    if arguments.processes:
        everything = [case for cases in left.values() for case in cases]
        compile_all(everything, setting, arguments.processes, arguments.patience)
    for name, cases in left.items():
        print(f"{name}: our speed over the best rival's, that rival, and the rates", flush=True)
        for case in cases:
            with guarded(setting, arguments.patience):
                measure(name, case, setting, results)
    labels = {name: [case.label for case in cases] for name, cases in suites.items()}
    failures = [line for name in suites for line in results.failed(name, labels[name])]
    for line in [
        line for name in suites for line in results.summary(name, labels[name])
    ] + failures:
        print(line, flush=True)

    if "host" in arguments.suites:
        latency.report_warm_calls(setting.randn, arguments.rounds)
    if "first" in arguments.suites:
        latency.report_first_calls(setting.device, setting.dtype)
    if "flex-first" in arguments.suites:
        latency.report_new_score_functions(setting.device, setting.dtype, arguments.tiny)
    return 3 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
