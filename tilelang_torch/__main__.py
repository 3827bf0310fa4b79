"""The command line: `python -m tilelang_torch demo`, `inspect` and `selftest`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from . import _amd_report, _compiler, _demo, _hot_loop, _inspect, _selftest


def sizes(text: str) -> tuple[int, ...]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and 0 < int(part) < 2**31 for part in parts):
        raise argparse.ArgumentTypeError(f"'{text}' is not positive sizes with commas between them")
    return tuple(int(part) for part in parts)


def inspect(arguments: argparse.Namespace) -> None:
    target = _compiler.runnable_cpu_targets()[0] if arguments.target == "cpu" else arguments.target
    dtype = getattr(torch, arguments.dtype)
    build = _inspect.build_for_shape(
        arguments.operator, target, dtype, arguments.shape, arguments.causal
    )
    print(build.report, end="")
    if arguments.out:
        _inspect.write_files(build, arguments.out)
    if target in _hot_loop.ARCHITECTURES:
        counts = _amd_report.describe(arguments.operator, target, dtype, arguments.shape, build)
        print(counts, end="")
        if arguments.out:
            (arguments.out / "hot_loop.txt").write_text(counts)
    if arguments.out:
        print(f"The IR, source and binary are in {arguments.out}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tilelang_torch")
    commands = parser.add_subparsers(title="commands", required=True)

    command = commands.add_parser("demo", help="run attention and GEMM beside PyTorch")
    command.set_defaults(run=lambda _: _demo.run())

    command = commands.add_parser("inspect", help="compile a kernel for any target; needs no GPU")
    command.set_defaults(run=inspect)
    command.add_argument("operator", choices=["flash_attn", "flash_attn_backward", "gemm"])
    command.add_argument(
        "--target",
        default="gfx942",
        help="gfx942, gfx90a, gfx950, sm_90a, cpu (this one), avx2, avx512 or neon",
    )
    command.add_argument("--dtype", default="bfloat16", choices=["float16", "bfloat16", "float32"])
    command.add_argument(
        "--shape",
        type=sizes,
        required=True,
        help="batch,heads,length,head size for flash_attn; M,N,K for gemm, as x @ w.T",
    )
    command.add_argument("--causal", action="store_true")
    command.add_argument("--out", type=Path, help="a folder for the IR, source and binary")

    command = commands.add_parser("selftest", help="check and time every kernel on the GPU")
    command.set_defaults(run=lambda arguments: _selftest.run(arguments.quick, arguments.out))
    command.add_argument("--quick", action="store_true", help="tiny shapes, and no timing")
    command.add_argument(
        "--out", type=Path, default="tilelang-selftest.txt", help="the report (%(default)s)"
    )
    return parser


def main(words: Sequence[str] | None = None) -> None:
    arguments = make_parser().parse_args(words)
    try:
        arguments.run(arguments)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
