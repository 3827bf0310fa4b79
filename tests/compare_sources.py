"""Shows how the generated source differs between two commits, for many calls on every target.

    python tests/compare_sources.py HEAD           that commit beside the working tree, as built
    python tests/compare_sources.py HEAD~3 HEAD

A commit is built once, in build/commits. The exit status is 1 if any source differs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from check_programs import source_of
from support.random_programs import draw_program
from support.sample_calls import usual_calls
from tilelang_torch import _compiler

ROOT = Path(__file__).resolve().parents[1]
MAIN_TARGETS = ["gfx942", "sm_90a", "sm_80", "avx2"]
OTHER_TARGETS = [
    "gfx90a",
    "gfx950",
    "gfx1100",
    "gfx1201",
    "sm_86",
    "sm_90",
    "sm_100",
    "sm_120",
    "avx512",
    "neon",
]
PARAMETERS = re.compile(r"(?<=\(\n)(?:    [^\n]*,\n)+    [^\n]*(?=\) \{)")


def sources_for(target):
    """Each call's name, with a function that gives the source of its kernels."""

    def translated(find):
        return [source for program in find() for source in _compiler.sources(*program, target)]

    for name, find in usual_calls(target):
        yield name, partial(translated, find)
    for seed in range(40):
        yield f"random {seed}", lambda seed=seed: [source_of(draw_program(seed), target)]


def comparable(source):
    """Neither the order of parameters nor the program's line numbers change an instruction."""
    source = re.sub(r"(?m)^ *// \S+:\d+\n", "", source)
    return PARAMETERS.sub(lambda found: ",\n".join(sorted(found[0].split(",\n"))), source)


def write(folder):
    shutil.rmtree(folder, ignore_errors=True)
    for target in MAIN_TARGETS + OTHER_TARGETS:
        (folder / target).mkdir(parents=True)
        for name, generate in sources_for(target):
            if target in MAIN_TARGETS or "flagship" in name:
                try:
                    text = "\n".join(map(comparable, generate()))
                except RuntimeError as refusal:
                    text = f"{refusal}\n"
                (folder / target / "_".join(name.split())).write_text(text)
    return folder


def sources_of_commit(name):
    """Written by that commit's own copy of this file."""
    run = partial(subprocess.run, check=True, cwd=ROOT)
    commit = run(["git", "rev-parse", "--verify", name], stdout=subprocess.PIPE, text=True).stdout
    tree = ROOT / "build/commits" / commit[:12]
    if not (tree / "sources").exists():
        tree.mkdir(parents=True, exist_ok=True)
        archive = run(["git", "archive", commit.strip()], stdout=subprocess.PIPE).stdout
        run(["tar", "-x"], input=archive, cwd=tree)
        run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=tree)
        command = [sys.executable, "tests/compare_sources.py", "--write", "draft"]
        run(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)})
        (tree / "draft").rename(tree / "sources")
    return tree / "sources"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("old", nargs="?", default="HEAD")
    parser.add_argument("new", nargs="?", help="by default, the working tree")
    parser.add_argument("--patch", action="store_true", help="show the lines, not only the files")
    parser.add_argument("--write", type=Path, help="only write this tree's sources there")
    options = parser.parse_args()
    if options.write:
        write(options.write)
        return 0
    old = sources_of_commit(options.old)
    new = sources_of_commit(options.new) if options.new else write(ROOT / "build/sources")
    form = "--patch" if options.patch else "--stat"
    status = subprocess.run(["git", "--no-pager", "diff", "--no-index", form, old, new]).returncode
    if status == 0:
        print(f"The source of all {len(list(new.glob('*/*')))} calls is the same.")
    return status


if __name__ == "__main__":
    sys.exit(main())
