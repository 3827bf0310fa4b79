"""Shows how the generated source differs between two commits, for many calls on every target.

    python tests/compare_sources.py HEAD           that commit beside the working tree, as built
    python tests/compare_sources.py HEAD~3 HEAD

A commit is built once, in build/commits. The exit status is 1 if any source differs.
"""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from check_programs import source_of
from support.programs import attention_programs, meta, operators, programs_for
from support.random_programs import draw_program
from tilelang_torch import _compiler

ROOT = Path(__file__).resolve().parents[1]
MAIN_TARGETS = ["gfx942", "sm_90a", "sm_80", "avx2"]
OTHER_TARGETS = ["gfx90a", "gfx950", "sm_86", "sm_90", "sm_100", "sm_120", "avx512", "neon"]
FLOAT8 = {"gfx942": torch.float8_e4m3fnuz, "sm_90a": torch.float8_e4m3fn}
PARAMETERS = re.compile(r"(?<=\(\n)(?:    [^\n]*,\n)+    [^\n]*(?=\) \{)")


def attention_calls():
    for size, causal, backward in itertools.product((64, 128), (False, True), (False, True)):
        q = meta(4, 16, 4096, size)
        yield f"flagship {size} {causal} {backward}", (q, q, q, causal), {"backward": backward}
    q = meta(1, 16, 4096, 128)
    options = {name: {name: True} for name in ("window", "softcap", "alibi", "sinks", "packed")}
    options["everything"] = dict.fromkeys(options, True) | {"dropout": 0.1}
    options["bool mask"] = {"mask": meta(4096, 4096, dtype=torch.bool)}
    options["float mask"] = {"mask": meta(16, 4096, 4096).requires_grad_(), "dropout": 0.1}
    options["deterministic"] = {"deterministic": True}
    for (name, each), backward in itertools.product(options.items(), (False, True)):
        yield f"{name} {backward}", (q, q, q, True), each | {"backward": backward}
    odd = {
        "float32": meta(2, 4, 500, 64, dtype=torch.float32),
        "misaligned": meta(2, 4, 500, 36, dtype=torch.float16, offset=1),
        "wide": meta(2, 4, 500, 256),
    }
    for (name, q), backward in itertools.product(odd.items(), (False, True)):
        yield f"{name} {backward}", (q, q, q), {"backward": backward}
    q, cache, pages = meta(8, 32, 1, 128), meta(8, 8, 8192, 128), meta(99, 8, 16, 128)
    yield "decoding", (q, cache, cache), {}
    for flags in ("", "appends rotary", "window softcap alibi sinks", "paged", "paged window"):
        k = pages if "paged" in flags else cache
        yield f"cached {flags}", (q, k, k, True), dict.fromkeys(["cached", *flags.split()], True)


def gemm_calls(target):
    for m, n, k in [(4096, 4096, 4096), (16, 4096, 14336), (128, 1024, 4096), (100, 50257, 770)]:
        yield f"flagship {m} {n}", operators.gemm, (meta(m, k), meta(n, k).T)
    a, b = meta(2048, 1024), meta(1024, 2048)
    yield "float32", operators.gemm, (a.float(), b.float())
    for activation in ("relu", "gelu", "gelu_tanh", "silu"):
        yield activation, operators.gemm, (a, b, meta(2048), activation)
    gated = a, b, meta(2048), "silu", meta(2048, 2048), b, meta(2048)
    yield "gated", operators.gemm_forward, gated
    b = meta(8192, 512)
    yield "gated and split", operators.gemm, (meta(16, 8192), b, None, None, None, b)
    if target in FLOAT8:
        scale = meta(2048, 1, dtype=torch.float32)
        a = a.to(FLOAT8[target])
        yield "float8", operators.scaled_gemm, (a, a.T, scale, scale.T, None, torch.bfloat16)


def sources_for(target):
    """Each call's name, with a function that gives the source of its kernels."""

    def translated(find):
        return [source for program in find() for source in _compiler.sources(*program, target)]

    for name, arguments, options in attention_calls():
        find = partial(attention_programs, target, *arguments, **options)
        yield f"attention {name}", partial(translated, find)
    for name, operator, arguments in gemm_calls(target):
        find = partial(programs_for, target, operator.default, *arguments)
        yield f"gemm {name}", partial(translated, find)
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
