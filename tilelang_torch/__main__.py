"""The command line, `python -m tilelang_torch`."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ._base.cases import Sample
from ._commands import cache, demo, doctor, inspect, selftest, tune, warm
from ._families import SUBJECTS

OPTIONS = {name: kind for subject in SUBJECTS.values() for name, kind in subject.options.items()}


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


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def takers_of(option: str) -> str:
    return " and ".join(name for name, subject in SUBJECTS.items() if option in subject.options)


def sample_of(arguments: argparse.Namespace, shape: Sequence[int]) -> Sample:
    subject = SUBJECTS[arguments.operator]
    if len(shape) != len(subject.sizes.split(",")):
        raise ValueError(f"--shape is {tuple(shape)}. Give {subject.sizes}.")
    options = {name: value for name in OPTIONS if (value := getattr(arguments, name))}
    for name in options.keys() - subject.options.keys():
        raise ValueError(
            f"{flag_of(name)} is an option of {takers_of(name)}. Leave it out for {subject.name}."
        )
    return Sample(subject, shape, getattr(torch, arguments.dtype), **options)


def run_inspect(arguments: argparse.Namespace) -> None:
    inspect.run(sample_of(arguments, arguments.shape), arguments.target, arguments.out)


def run_tune(arguments: argparse.Namespace) -> None:
    device, deadline = arguments.device or demo.best_device(), time.monotonic() + arguments.seconds
    samples = [sample_of(arguments, shape) for shape in arguments.shape]
    for sample in samples:  # A mistake in the last should not wait for the others.
        sample.call(torch.empty, "meta")
    for done, sample in enumerate(samples):
        call = sample.call(torch.randn, device)
        share = max(deadline - time.monotonic(), 0) / (len(samples) - done)
        tune.tune(arguments.operator, seconds=share, file=arguments.file, **call)


def run_warm(arguments: argparse.Namespace) -> None:
    where = arguments.out, arguments.card, arguments.processors
    warm.run(partial(sample_of, arguments), arguments.shape, *where)


def run_census(given: argparse.Namespace) -> None:
    from ._commands import census  # No other command needs its mocks, or TileLang's names.

    place = given.on or ("gpu" if census.has_gpu() else None)
    targets = tuple(given.target or (() if place else ("sm_90a",)))
    options = given.binaries, given.scripts, given.cases, given.seconds, given.largest
    census.run(given.path, census.Settings(place, targets, *options), given.jobs, given.out)


def duration(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not 0 or more seconds")
    return float(text)


def add_call_options(
    command: argparse.ArgumentParser, shapes: str, parse: Callable[[str], object] = sizes
) -> None:
    command.add_argument("operator", choices=list(SUBJECTS))
    command.add_argument("--dtype", default="bfloat16", choices=["float16", "bfloat16", "float32"])
    meanings = "; ".join(f"{subject.sizes} for {name}" for name, subject in SUBJECTS.items())
    command.add_argument("--shape", action=shapes, type=parse, required=True, help=meanings)
    for name, kind in OPTIONS.items():
        how: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": count}
        command.add_argument(flag_of(name), help=f"for {takers_of(name)}", **how)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tilelang_torch")
    commands = parser.add_subparsers(title="commands", required=True)

    command = commands.add_parser("demo", help="run attention and GEMM beside PyTorch")
    command.set_defaults(run=lambda _: demo.run())

    command = commands.add_parser("doctor", help="show the devices, compilers and caches found")
    command.set_defaults(run=lambda _: doctor.run())

    command = commands.add_parser("inspect", help="compile a kernel for any target; needs no GPU")
    command.set_defaults(run=run_inspect)
    add_call_options(command, "store")
    command.add_argument(
        "--target",
        default="gfx942",
        help="gfx942, gfx950, gfx1100, gfx1201, sm_90a, sm_80, cpu (this one), avx2, neon...",
    )
    command.add_argument("--out", type=Path, help="a folder for the IR, source and binary")

    command = commands.add_parser("selftest", help="check and time every kernel on the GPU")
    command.set_defaults(run=lambda arguments: selftest.run(arguments.quick, arguments.out))
    command.add_argument("--quick", action="store_true", help="tiny shapes, and no timing")
    command.add_argument(
        "--out", type=Path, default="tilelang-selftest.txt", help="the report (%(default)s)"
    )

    command = commands.add_parser(
        "tune", help="time the best-ranked configurations; save the winner"
    )
    command.set_defaults(run=run_tune)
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
    command.set_defaults(run=run_warm)
    add_call_options(command, "append", size_ranges)
    command.add_argument("--card", required=True, help="H100, MI300X, a target, or cpu (this one)")
    command.add_argument("--processors", type=count, help="SMs, compute units or threads")
    command.add_argument("--out", type=Path, required=True, help="the bundle to make or add to")

    command = commands.add_parser(
        "census",
        help="run a TileLang project's own tests on this compiler; sort the failures by cause",
        epilog="It runs the project's code. PYTEST_ADDOPTS selects tests, as in '-m smoke'.",
    )
    command.set_defaults(run=run_census)
    command.add_argument("path", type=Path, nargs="+", help="a checkout, a folder in it, or a file")
    command.add_argument("--scripts", action="store_true", help="run its scripts, not its tests")
    command.add_argument("--on", help="gpu (if there is one), cpu, or a target to simulate")
    command.add_argument("--target", action="append", help="compile each kernel for this too")
    command.add_argument("--binaries", action="store_true", help="with the vendor's compiler")
    command.add_argument("--cases", type=count, default=2, help="of each test (%(default)s)")
    command.add_argument("--seconds", type=count, default=120, help="for a case (%(default)s)")
    command.add_argument(
        "--largest", type=count, default=2**21, help="elements of a tensor that run with no GPU"
    )
    command.add_argument("--jobs", type=count, default=1, help="files at a time (%(default)s)")
    command.add_argument("--out", type=Path, help="a JSON file for every case and kernel")

    command = commands.add_parser("cache", help="list or clear the disk cache")
    command.set_defaults(
        run=lambda given: cache.clear() if given.action == "clear" else cache.show()
    )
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
