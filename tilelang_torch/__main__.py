"""The command line, `python -m tilelang_torch`."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from . import _compiler
from ._base import ranking as _ranking
from ._commands import amd_report, demo, doctor, hot_loop, warm_shapes
from ._commands import cache as _cache
from ._commands import inspect as _inspect
from ._commands import selftest as _selftest
from ._commands import tune as _tune
from ._commands import warm as _warm


def sizes(text: str) -> tuple[int, ...]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and 0 < int(part) < 2**31 for part in parts):
        raise argparse.ArgumentTypeError(f"'{text}' is not positive sizes with commas between them")
    return tuple(int(part) for part in parts)


def size_ranges(text: str) -> list[range]:
    error = argparse.ArgumentTypeError(f"'{text}' is not sizes or ranges, as in 1-4096,512,512")
    try:
        ends = [sizes(part.replace("-", ",")) for part in text.split(",")]
    except argparse.ArgumentTypeError:
        raise error from None
    if any(len(pair) > 2 or pair[0] > pair[-1] for pair in ends):
        raise error
    return [range(pair[0], pair[-1] + 1) for pair in ends]


def count(text: str) -> int:
    (number,) = sizes(text)
    return number


def inspect(arguments: argparse.Namespace) -> None:
    target = _compiler.runnable_cpu_targets()[0] if arguments.target == "cpu" else arguments.target
    dtype = getattr(torch, arguments.dtype)
    with _ranking.trial(_compiler.Trial()) as seen:
        build = _inspect.build_for_shape(
            arguments.operator, target, dtype, arguments.shape, arguments.causal
        )
    assert seen.task is not None
    ranking = _ranking.describe(seen.task)
    print(ranking + build.report, end="")
    if arguments.out:
        _inspect.write_files(build, arguments.out)
        (arguments.out / "ranking.txt").write_text(ranking)
    if target in hot_loop.ARCHITECTURES:
        counts = amd_report.describe(seen.task, arguments.shape, build)
        print(counts, end="")
        if arguments.out:
            (arguments.out / "hot_loop.txt").write_text(counts)
    if arguments.out:
        print(f"The IR, source and binary are in {arguments.out}")


def tune(arguments: argparse.Namespace) -> None:
    device = arguments.device or demo.best_device()
    randn = partial(torch.randn, dtype=getattr(torch, arguments.dtype), device=device)
    operator, deadline = arguments.operator, time.monotonic() + arguments.seconds
    options = {} if operator == "gemm" else {"is_causal": arguments.causal}
    for shape in arguments.shape:  # A mistake in the last should not wait for the others.
        _inspect.inputs_for_shape(operator, shape, arguments.causal, partial(randn, device="meta"))
    for done, shape in enumerate(arguments.shape):
        inputs = _inspect.inputs_for_shape(operator, shape, arguments.causal, randn)
        share = max(deadline - time.monotonic(), 0) / (len(arguments.shape) - done)
        _tune.tune(operator, *inputs, seconds=share, file=arguments.file, **options)


def warm(arguments: argparse.Namespace) -> None:
    dtype, options = getattr(torch, arguments.dtype), (arguments.causal, arguments.bias)
    calls = warm_shapes.Calls(
        arguments.operator, dtype, arguments.shape, *options, arguments.kv_heads
    )
    calls.check()
    with _warm.warm(arguments.out, arguments.card, processors=arguments.processors):
        calls.make()
    held = _cache.summary(_compiler.list_bundle(bytes(arguments.out)))
    print(f"{arguments.out} holds {held}. To use it, name it in TILELANG_TORCH_BUNDLE.")


def cache(arguments: argparse.Namespace) -> None:
    (_cache.clear if arguments.action == "clear" else _cache.show)()


def duration(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not 0 or more seconds")
    return float(text)


def add_call_options(
    command: argparse.ArgumentParser, shapes: str, parse: Callable[[str], object] = sizes
) -> None:
    command.add_argument("operator", choices=["flash_attn", "flash_attn_backward", "gemm"])
    command.add_argument("--dtype", default="bfloat16", choices=["float16", "bfloat16", "float32"])
    command.add_argument(
        "--shape",
        action=shapes,
        type=parse,
        required=True,
        help="batch,heads,length,head size for flash_attn; M,N,K for gemm, as x @ w.T",
    )
    command.add_argument("--causal", action="store_true")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tilelang_torch")
    commands = parser.add_subparsers(title="commands", required=True)

    command = commands.add_parser("demo", help="run attention and GEMM beside PyTorch")
    command.set_defaults(run=lambda _: demo.run())

    command = commands.add_parser("doctor", help="show the devices, compilers and caches found")
    command.set_defaults(run=lambda _: doctor.run())

    command = commands.add_parser("inspect", help="compile a kernel for any target; needs no GPU")
    command.set_defaults(run=inspect)
    add_call_options(command, "store")
    command.add_argument(
        "--target",
        default="gfx942",
        help="gfx942, gfx90a, gfx950, sm_90a, sm_80, cpu (this one), avx2, avx512, neon...",
    )
    command.add_argument("--out", type=Path, help="a folder for the IR, source and binary")

    command = commands.add_parser("selftest", help="check and time every kernel on the GPU")
    command.set_defaults(run=lambda arguments: _selftest.run(arguments.quick, arguments.out))
    command.add_argument("--quick", action="store_true", help="tiny shapes, and no timing")
    command.add_argument(
        "--out", type=Path, default="tilelang-selftest.txt", help="the report (%(default)s)"
    )

    command = commands.add_parser(
        "tune", help="time the best-ranked configurations; save the winner"
    )
    command.set_defaults(run=tune)
    add_call_options(command, "append")
    command.add_argument("--device", type=torch.device, help="the default is the best present")
    command.add_argument(
        "--seconds", type=duration, default=60, help="for all shapes (%(default)s)"
    )
    command.add_argument("--file", type=Path, help="the tuning file to update")

    command = commands.add_parser(
        "warm",
        help="build kernels ahead of time, for a server without a compiler; needs no GPU",
        epilog="Any size may be a range, as in --shape 1-4096,4096,4096.",
    )
    command.set_defaults(run=warm)
    add_call_options(command, "append", size_ranges)
    command.add_argument("--bias", action="store_true", help="for gemm")
    command.add_argument("--kv-heads", type=count, help="for grouped heads")
    command.add_argument("--card", required=True, help="H100, MI300X, a target, or cpu (this one)")
    command.add_argument("--processors", type=count, help="SMs, compute units or threads")
    command.add_argument("--out", type=Path, required=True, help="the bundle to make or add to")

    command = commands.add_parser("cache", help="list or clear the disk cache")
    command.set_defaults(run=cache)
    command.add_argument("action", nargs="?", default="list", choices=["list", "clear"])
    return parser


def main(words: Sequence[str] | None = None) -> None:
    arguments = make_parser().parse_args(words)
    try:
        arguments.run(arguments)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
