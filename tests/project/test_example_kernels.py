"""The kernels in examples/kernels, which check themselves."""

import functools
import re
import runpy

import pytest

from support.helpers import ROOT, each, on, our_kernels_into_nan, output_of, start_python
from tilelang_torch import _compiler

EXAMPLES = sorted(path.stem for path in (ROOT / "examples/kernels").glob("*.py"))


@functools.cache
def main_of(example):
    return runpy.run_path(str(ROOT / f"examples/kernels/{example}.py"))["main"]


@pytest.mark.sweep(keep=2, per=["example"])
@each("example", EXAMPLES)
def test_it_matches_pytorch(example, place):
    with our_kernels_into_nan():
        main_of(example)(place.device)


@pytest.mark.sweep(keep=1, per=["example"])
@each("target", ["gfx942", "sm_90a"])
@each("example", EXAMPLES)
def test_the_vendors_compile_it_without_spills(example, target, lacking):
    try:
        _compiler.toolchain(target)
    except RuntimeError as error:
        lacking(str(error))
    report = main_of(example)("cpu").explain(target).compile()
    assert set(re.findall(r"registers a thread, (\d+) bytes of scratch", report)) == {"0"}


def test_an_unchanged_maximum_rescales_nothing():
    explained = main_of("flash_attention")("cpu").explain("sm_90a")
    assert "skipped while `decay` is 1" in explained.report
    assert re.search(r"exp2_f32\(\(old_top\[\w+\] - top\[\w+\]\) \* ", explained.source)


@each("work", ["forward", "backward"])
@on("cpu", "gpu")
def test_the_benchmark_of_plain_attention(place, work):
    options = f"--device {place.device} --dtype float16 --shape 1,2,152,64 --rounds 1"
    command = ROOT / "benchmarks/plain_attention.py", work, "--tiles=64,64,2,128", *options.split()
    output = output_of(start_python(*command))
    assert len(re.findall(r"plain 64,64,2,128 .*\dx the shipped", output)) == 2
