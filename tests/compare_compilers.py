"""Compiles AMD's recommended kernels with the LLVM of each ROCm release, and shows what they use.

    python tests/compare_compilers.py                      the main kernels, everywhere
    python tests/compare_compilers.py --wide --spills      many more, and only those with scratch
    python tests/compare_compilers.py --rocm 7.2 --targets gfx942 --calls backward

A release is installed once, in build/rocm_releases. The exit status is 1 if a kernel has scratch or
does not compile.
"""

import argparse
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from support.rocm_releases import RELEASES, TARGETS
from support.sample_calls import main_calls, wide_calls
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._base.disassembly import disassemble
from tilelang_torch._base.search import compilers
from tilelang_torch._commands import hot_loop, inspect

HEADINGS = "ROCm", "target", "scratch", "registers", "AGPR copies"


class Row(NamedTuple):
    """A kernel. One without a loop of MFMAs has no figures for it."""

    kernel: str
    scratch_bytes: int
    registers: int
    copies: int | None


def distinct_programs(calls, target):
    """Each with the name of the first call that needs it, and how to find that call's programs."""
    programs = {}
    for name, find in calls:
        for program in find():
            try:
                sources = tuple(_compiler.sources(*program, target))
            except RuntimeError:
                sources = name  # Its row will give the reason.
            programs.setdefault(sources, (name, program, find))
    return list(programs.values())


def rows_of(build, target, only_spills):
    for kernel in build.kernels:
        used = kernel.resources
        is_shown = used.scratch_bytes or not only_spills
        loop = hot_loop.profile(disassemble(kernel.binary), target).steady if is_shown else None
        yield Row(kernel.name, used.scratch_bytes, used.registers, loop and loop.register_copies)


def measure(target, folder, only_spills, named_program):
    """Its rows, or the compiler's complaint."""
    name, program, _ = named_program
    try:
        build = _compiler.build(*program, target)
    except RuntimeError as error:
        return str(error)
    if folder:
        inspect.write_files(build, folder / target / "_".join(name.split()))
    return list(rows_of(build, target, only_spills))


def substitute_for(find, target):
    """What a call runs when its first choice spills."""
    task = ranking.task_of(find)
    for tile in task.substitutes():
        with ranking.trial(_compiler.Trial(task, tile)):
            build = _compiler.build(*find()[-1], target)
        if not any(kernel.resources.scratch_bytes for kernel in build.kernels):
            return f"  The call takes {tile['block_m']}x{tile['block_n']}, which has no scratch."
    return "  Every substitute has scratch too."


def line(cells, rest):
    texts = ("" if cell is None else str(cell) for cell in cells)
    columns = (text.rjust(len(title)) for text, title in zip(texts, HEADINGS, strict=True))
    return f"{'  '.join(columns)}  {rest}"


def compare(release, target, programs, options):
    """Prints as it goes. Gives the number of kernels, and of faults."""
    kernels = faults = 0
    work = partial(measure, target, options.out and options.out / release.name, options.spills)
    with ThreadPoolExecutor(options.jobs) as pool:
        for (name, _, find), rows in zip(programs, pool.map(work, programs), strict=True):
            if isinstance(rows, str):
                faults += 1
                print(f"{release.name:>4}  {target}  FAILED  {name}: {rows}", flush=True)
                continue
            kernels += len(rows)
            for kernel, scratch, *figures in rows:
                faults += scratch > 0
                if scratch or figures[-1] is not None:
                    cells = release.name, target, scratch, *figures
                    print(line(cells, f"{name}: {kernel}"), flush=True)
            if any(row.scratch_bytes for row in rows):
                print(line([None] * len(HEADINGS), substitute_for(find, target)), flush=True)
    return kernels, faults


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rocm", nargs="+", choices=list(RELEASES), default=list(RELEASES))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--wide", action="store_true", help="a broad range of calls")
    parser.add_argument("--calls", default="", help="only names that hold this regular expression")
    parser.add_argument("--spills", action="store_true", help="show only kernels with scratch")
    parser.add_argument("--jobs", type=int, default=compilers(), help="compilers at once")
    parser.add_argument("--out", type=Path, help="keep the IR, sources and binaries there")
    options = parser.parse_args(arguments)
    try:
        options.calls = re.compile(options.calls)
    except re.error as error:
        parser.error(f"--calls is no regular expression: {error}")
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}. Give 1 or more.")
    return options


def main(arguments=None):
    options = parse(arguments)
    calls = wide_calls if options.wide else main_calls
    programs = {}
    for target in options.targets:
        chosen = [(name, find) for name, find in calls(target) if options.calls.search(name)]
        programs[target] = distinct_programs(chosen, target)
    pairs = [
        (RELEASES[name], target)
        for name in options.rocm
        for target in options.targets
        if target in RELEASES[name].targets and programs[target]
    ]
    if not pairs:
        sys.exit("Nothing to compile: no call has such a name, or no release knows the target.")
    for release, _ in pairs:
        release.install()
    print(line(HEADINGS, "call: kernel"))
    totals = []
    for release, target in pairs:
        os.environ.update(release.settings())
        totals.append(compare(release, target, programs[target], options))
    kernels, faults = map(sum, zip(*totals, strict=True))
    print(f"{kernels} kernels compiled. {faults or 'None'} had scratch or failed.")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
