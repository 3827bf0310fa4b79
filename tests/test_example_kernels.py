"""The kernels in examples/kernels, each of which checks itself against PyTorch."""

import functools
import re
import runpy

from helpers import ROOT, each, our_kernels_into_nan
from tilelang_torch import _compiler

EXAMPLES = sorted(path.stem for path in (ROOT / "examples/kernels").glob("*.py"))


@functools.cache
def main_of(example):
    return runpy.run_path(str(ROOT / f"examples/kernels/{example}.py"))["main"]


@each("example", EXAMPLES)
def test_it_matches_pytorch(example, place):
    with our_kernels_into_nan():
        main_of(example)(place.device)


@each("target", ["gfx942", "sm_90a"])
@each("example", EXAMPLES)
def test_the_vendors_compile_it_without_spills(example, target, lacking):
    try:
        _compiler.toolchain(target)
    except RuntimeError as error:
        lacking(str(error))
    report = main_of(example)("cpu").explain(target).compile()
    assert set(re.findall(r"registers a thread, (\d+) bytes of scratch", report)) == {"0"}
