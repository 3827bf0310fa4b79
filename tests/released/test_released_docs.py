"""The programs and the commands in the release's documentation."""

import argparse
import ast
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stand_ins
import tilelang_torch as tlt
from released.calls import DATA, group_of_one
from support import pages
from support.helpers import CACHE_VARIABLE, ROOT, each
from support.processes import run_alone

PAGES = {path.stem: path.read_text() for path in sorted((DATA / "docs").iterdir())}


def released(page, language="python"):
    return pages.code_in(PAGES[page], language)


def is_tested_with_the_present_page(page):
    """Whether that page's program starts with the released one, whatever its layout."""
    if page not in pages.TESTED:
        return False
    then, now = (ast.unparse(ast.parse(code)) for code in (released(page), pages.program_of(page)))
    return f"{now}\n".startswith(f"{then}\n")


# Each has a test of its own below.
NEED_A_SETTING = ["deployment", "language", "selftest", "simulator"]
CHANGED = [
    page
    for page in PAGES
    if released(page) and page not in NEED_A_SETTING and not is_tested_with_the_present_page(page)
]


@each("page", CHANGED)
def test_the_program_of_a_page_runs(page, tmp_path):
    pages.run_program(released(page), tmp_path)


def test_warming_a_bundle(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    exec(released("deployment"), {})
    assert any(tmp_path.glob("*/kernels-*/flash_attn-*/build"))


def test_tracing(tmp_path):
    (tmp_path / "scale.py").write_text(released("language"))
    traced = runpy.run_path(str(tmp_path / "scale.py"))["scale_rows"]
    assert "values[i, j] = values[i, j] * gain" in traced.ir


def check_attention(out, q, k, v, **options):
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), **options)
    torch.testing.assert_close(out.float(), expected, atol=0.03, rtol=0)


def heads():
    return dict(zip("qkv", torch.randn(3, 1, 2, 256, 64, dtype=torch.bfloat16), strict=True))


def test_simulating(tmp_path):
    inputs = heads()
    names = pages.run_program(
        released("simulator"), tmp_path, torch=torch, tilelang_torch=tlt, **inputs
    )
    check_attention(names["out"], **inputs)


def offload(folder):
    names = pages.run_program(released("selftest"), folder)
    check_attention(*(names[name] for name in ("out", *"qkv")), is_causal=True)


def test_offloading(tmp_path, lacking):
    stand_ins.require_compiler("gfx942", lacking)
    settings = {"TILELANG_TORCH_HIP_RUNTIME": stand_ins.hip_runtime()}
    run_alone(offload, tmp_path, **settings, **{CACHE_VARIABLE: tmp_path / "cache"})


def test_ring_attention(tmp_path):
    inputs, batch = heads(), dict.fromkeys(["tokens", "labels", "positions"], torch.ones(1, 256))
    with group_of_one():
        names = pages.run_program(released("distributed", "py"), tmp_path, **inputs, **batch)
    check_attention(names["out"], **inputs, is_causal=True)


def test_loading_gpt2(tmp_path, lacking):
    code = released("drop_in", "py") + "model(torch.arange(8)[None])"
    try:
        pages.run_program(code, tmp_path, torch=torch)
    except (ModuleNotFoundError, OSError) as error:
        lacking(f"the page needs transformers and its GPT-2: {error}")


def test_compiling_ahead_of_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
    exec(released("compile", "py"), {"torch": torch, "tlt": tlt, "model": model, "x": x})
    torch.testing.assert_close(torch._inductor.aoti_load_package("model.pt2")(x), model(x))


# ---- Commands, most of which take minutes or a GPU ----

COMMANDS = {
    command.translate({ord("["): None, ord("]"): None}).strip()
    for page in PAGES
    for command in re.findall(
        r"python ((?:-m tilelang_torch|benchmarks/|examples/)[^#\n]*)", released(page, "sh")
    )
}


class ParsedError(Exception):
    pass


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_a_command_takes_its_options(command, monkeypatch, lacking):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse(*arguments)
        raise ParsedError

    script, *words = shlex.split(command.replace("-m tilelang_torch", "tilelang_torch"))
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [script, *words])
    monkeypatch.delitem(sys.modules, "tilelang_torch.__main__", raising=False)
    try:
        with pytest.raises(ParsedError):
            if script == "tilelang_torch":
                runpy.run_module(script, run_name="__main__")
            else:
                monkeypatch.syspath_prepend(ROOT / Path(script).parent)
                runpy.run_path(str(ROOT / script), run_name="__main__")
    except ModuleNotFoundError as error:
        lacking(f"{script} needs {error.name}")
