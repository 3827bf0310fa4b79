"""Calls avoid the kernels that AMD's compiler spills. Here a compiler says which those are."""

import re
import sys

import pytest
import torch

import stand_ins
import tilelang_torch as tlt
from support.helpers import CACHE_VARIABLE, each, gemm
from support.oracle import check_training
from support.processes import run_alone
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._base.cases import Sample
from tilelang_torch._base.family import Family
from tilelang_torch._commands import doctor
from tilelang_torch._families import SUBJECTS

# Each kernel that multiplies takes the next outcome from a file: the bytes of scratch to claim in
# its metadata, or "fail". With none left, compiling is a mistake. A kernel that is compiled again
# under a more modest schedule has the same tiles, and the same outcome.
COMPILER = """#!{python}
import pathlib, re, subprocess, sys

subprocess.run([{clang!r}, *sys.argv[1:]], check=True)
output = pathlib.Path(sys.argv[-1])
code = output.read_bytes()
if name := re.search(rb"(gemm|flash_attn|backward_keys)[.]kd", code):
    [source] = (pathlib.Path(word).read_text() for word in sys.argv if word.endswith(".hip"))
    sizes = re.findall(r"(?:kSharedBytes = |KERNEL[(]|f32 \\w*(?:total|scores)\\[)(\\d+)", source)
    kernel = "-".join([name[1].decode(), *sizes])
    outcomes = pathlib.Path(__file__).with_name("outcomes")
    left, _, last = outcomes.read_text().partition(";")
    scratch, *rest = [last.split()[1], *left.split()] if kernel in last.split() else left.split()
    outcomes.write_text(" ".join([*rest, ";", kernel, scratch]))
    for key in (b".private_segment_fixed_size", b".vgpr_spill_count"):
        code = code.replace(key + bytes([0]), key + bytes([int(scratch)]))
    output.write_bytes(code)
"""
SAMPLE = Sample(SUBJECTS["gemm"], (64, 64, 128))


@pytest.fixture
def spilling(tmp_path, monkeypatch, lacking):
    """From the outcomes, to the settings of a process with a card of one compute unit."""
    monkeypatch.setenv("TILELANG_TORCH_HIP_COMPILER", "clang")
    stand_ins.require_compiler("gfx942", lacking)
    compiler, outcomes = tmp_path / "clang", tmp_path / "outcomes"
    compiler.write_text(
        COMPILER.format(python=sys.executable, clang=_compiler.toolchain("gfx942").name)
    )
    compiler.chmod(0o700)

    def settings(text):
        outcomes.write_text(text)
        return {
            "TILELANG_TORCH_CLANG": compiler,
            "TILELANG_TORCH_HIP_RUNTIME": stand_ins.hip_runtime(),
            "STAND_IN_HIP_DEVICES": "gfx942 1",
            CACHE_VARIABLE: tmp_path / "cache",
        }

    yield settings
    assert not outcomes.read_text().partition(";")[0].strip()


def product():
    return gemm(*SAMPLE.arguments(torch.ones, "cpu"))


def spill_of_a_product(setting=None):
    """The first tile and its scratch, those that ran, and the compilations."""
    with tlt.offload("hip"):
        task = ranking.task_of(product)
        if setting == "tuned":
            task.adopt(task.chosen())
        given = (task, task.chosen()) if setting == "forced" else ()
        with ranking.trial(_compiler.Trial(*given)) as seen:
            assert product().unique().tolist() == [128]
    return [row[2:] for row in seen.spills()], tlt.stats().compiles


def test_a_substitute_runs_and_the_next_process_compiles_nothing(spilling):
    [(first, first_bytes, used, used_bytes)], compiles = found = run_alone(
        spill_of_a_product, **spilling("40 fail 0")
    )
    assert (first_bytes, used_bytes, compiles) == (40, 0, 2)
    assert used["block_m"] * used["block_n"] < first["block_m"] * first["block_n"]
    assert run_alone(spill_of_a_product, **spilling("fail")) == (found[0], 0)


@each("setting", ["tuned", "forced"])
def test_a_configuration_that_the_user_chose_stands(spilling, setting):
    rows, compiles = run_alone(spill_of_a_product, setting, **spilling("40"))
    assert compiles == 1
    assert [(row[0] == row[2], row[3]) for row in rows] == [(True, 40)] * (setting == "tuned")


def warm_a_product(folder):
    with tlt.warm(folder, "gfx942", processors=1):
        product()


def test_a_bundle_holds_what_a_server_needs_to_choose_among_four_that_spill(spilling, tmp_path):
    bundle = tmp_path / "bundle"
    run_alone(warm_a_product, bundle, **spilling("100 30 20 60"))
    server = spilling("") | {"TILELANG_TORCH_BUNDLE": bundle, CACHE_VARIABLE: tmp_path / "empty"}
    server["TILELANG_TORCH_CLANG"] = tmp_path / "absent"
    [(_, first_bytes, _, used_bytes)], compiles = run_alone(spill_of_a_product, **server)
    assert (first_bytes, used_bytes, compiles) == (100, 30, 0)


def train_with_a_mask():
    q, k, v = torch.randn(3, 1, 1, 150, 32).bfloat16()
    mask = torch.rand(150, 150) < 0.75
    mask[:70, 60:] = False  # Whole tiles, so the plan must suit the tiles that run.
    with tlt.offload("hip"), ranking.trial(_compiler.Trial()) as seen:
        check_training(q, k, v, mask)
    return {(row[0].fields()["operator"], row[3], row[5]) for row in seen.spills()}


def test_planners_and_workspaces_follow_the_substitute(spilling):
    found = run_alone(train_with_a_mask, **spilling("8 0 16 0"))
    assert found == {("flash_attn", 8, 0), ("flash_attn_backward", 16, 0)}


def findings_of_doctor():
    doctor.FAMILIES = [Family({}, {}, [], quick=[], crowded=[SAMPLE])]
    findings = [*doctor.spilled_kernels(_compiler.Device("hip")), *doctor.disk_cache()]
    return "\n".join(text for _, text, verdict in findings if verdict is doctor.Verdict.NOTE)


def test_doctor_says_so(spilling):
    notes = run_alone(findings_of_doctor, **spilling("40 0"))
    assert re.search(r"gemm 1x64x64x128 .* 64x64 spills 40 bytes, so \d+x\d+ runs in its", notes)
    assert re.search(r"It has 1 that spill.*\ngemm-gfx942-\w+: 40 bytes$", notes)
