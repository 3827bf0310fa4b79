"""benchmarks/compare.py, on the tiny forms of its cases."""

import json
import math
import pickle
import sys
from dataclasses import replace
from types import SimpleNamespace

import attention_entrants
import beside_tilelang
import compare
import pytest
import real_models
import suites
import torch
from attention_cases import AttentionCase
from attention_shapes import AttentionShape
from contest import Setting, peak_bytes
from flex_cases import VARIANTS, FlexCase
from gemm_cases import ProductCase

from support.helpers import ROOT, on, output_of, start_script
from tilelang_torch._base import timing
from tilelang_torch._families.attention.formulas import plain_attention

CPU = Setting(torch.device("cpu"), torch.float32, rounds=1)
SMALL = AttentionShape(2, 2, 40, 16)
GPU_SUITES = {
    name: [case for shape in suite.gpu_shapes for case in suite.cases(shape)]
    for name, suite in suites.SHAPED.items()
} | {**suites.LISTED, "drawn": real_models.drawn(20, 0)}


def each_tiny(*groups):
    cases = {f"{name} {case.tiny().label}": case.tiny() for name, all in groups for case in all}
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def setting_for(place):
    return replace(CPU, device=place.device, dtype=torch.bfloat16) if place.name == "gpu" else CPU


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(timing, "CPU_ROUND_SECONDS", 0)


@pytest.mark.sweep(keep=3, per=[])
@each_tiny(*GPU_SUITES.items())
@on("cpu", "gpu")
def test_a_call_is_timed_against_its_best_rival(place, case):
    (row,) = case.measure(setting_for(place))
    ours, *rivals = row["rates"].values()
    assert row["ratio"] == ours / max(rivals) == ours / row["rates"][row["best"]]
    assert place.name == "gpu" or not row["absent"]
    assert list(row["peaks"]) == list(row["rates"]) * (getattr(case, "work", "") == "training")


def check_whole_model(place, case):
    rows = case.measure(setting := setting_for(place))
    assert [row["contender"] for row in rows] == case.variants(setting)[1:]
    for row in rows:
        assert row["ratio"] == row["rates"][row["contender"]] / row["rates"]["stock"]
        assert min(row["peaks"].values()) > 0


@pytest.mark.sweep(keep=1, per=[])
@each_tiny(*((name, suites.WHOLE_MODELS[name]) for name in ("steps", "generation")))
@on("cpu", "gpu")
def test_a_whole_model(place, case, transformers):
    check_whole_model(place, case)


@pytest.mark.sweep(keep=0, per=[])
@each_tiny(*((name, all[:1]) for name, all in suites.WHOLE_MODELS.items() if "compiled" in name))
@on("cpu", "gpu")
def test_a_compiled_model(place, case, transformers):
    check_whole_model(place, case)


def test_no_two_cases_of_a_suite_share_a_name():
    for cases in (GPU_SUITES | suites.FLEX | suites.WHOLE_MODELS).values():
        assert len({case.label for case in cases}) == len(cases)


def test_a_draw_follows_its_seed():
    assert real_models.drawn(30, 1)[:20] == real_models.drawn(20, 1) != real_models.drawn(20, 2)
    many = real_models.drawn(2000, 0)
    assert {case.name.split()[1] for case in many} == set(real_models.MODELS)
    for shape in (case.shape for case in many if isinstance(case, AttentionCase)):
        assert 0 < shape.batch * shape.length * shape.kv_heads * shape.size <= 2**28


def test_the_work_of_a_call():
    square, deep = 2 * 2 * 2 * 40 * 40, replace(SMALL, value_size=8)
    assert AttentionCase(SMALL, "training").operations() == 7 * square * 16
    assert AttentionCase(replace(deep, causal=True)).operations() == square * (16 + 8) / 2
    assert ProductCase(2, 3, 5, "of w", batch=(7,)).contest(CPU).work == 2 * 2 * 3 * 5 * 7


def test_a_peak_counts_what_is_held_at_once():
    def call():
        return torch.empty(1000).sum() + torch.empty(3000).sum()

    assert 12_000 <= peak_bytes(call, CPU.device) < 12_100


# ---- Rivals ----


def doubled(entrant):
    def enter(*arguments):
        function, tensors = entrant(*arguments)
        return attention_entrants.Attention(lambda *qkv: 2 * function(*qkv), tensors)

    return enter


def refuse(*arguments):
    raise AssertionError("not this shape")


def test_a_rival_that_refuses_or_differs_is_absent(monkeypatch):
    ours, sdpa = attention_entrants.ours, attention_entrants.sdpa
    entrants = {"ours": ours, "refuses": refuse, "wrong": doubled(sdpa), "right": sdpa}
    monkeypatch.setattr("attention_cases.entrants", lambda *_: entrants)
    (row,) = AttentionCase(SMALL).measure(CPU)
    assert list(row["rates"]) == ["ours", "right"]
    assert row["absent"]["refuses"] == "AssertionError: not this shape"
    assert row["absent"]["wrong"].startswith("differs")

    with pytest.raises(AssertionError, match="no rival confirms"):
        AttentionCase(SMALL).measure(replace(CPU, without=["right"]))
    entrants["ours"] = doubled(ours)
    with pytest.raises(AssertionError, match="the rule allows"):
        AttentionCase(SMALL).measure(CPU)


def attend(q, k, v, causal):
    by_head = (each.transpose(0, 1) for each in (q, k, v))
    return plain_attention(*by_head, is_causal=causal, diagonal=len(k) - len(q)).transpose(0, 1)


def flash_attn_func(q, k, v, *, causal, deterministic):
    return torch.stack([attend(*each, causal) for each in zip(q, k, v, strict=True)]), None


def flash_attn_varlen_func(q, k, v, *, causal, deterministic, max_seqlen_k, **layout):
    """FlashAttention-4's keywords and layouts, in the plain formula."""
    if "page_table" in layout:
        table, lengths = layout.pop("page_table"), layout.pop("seqused_k")
        queries, join = q, torch.stack
        keys, values = (
            [pool[pages].flatten(0, 1)[:used] for pages, used in zip(table, lengths, strict=True)]
            for pool in (k, v)
        )
    else:
        queries, join = q.split(layout.pop("cu_seqlens_q").diff().tolist()), torch.cat
        lengths = layout.pop("cu_seqlens_k").diff()
        keys, values = (each.split(lengths.tolist()) for each in (k, v))
        assert layout.pop("max_seqlen_q") == max(map(len, queries))
    assert (layout, lengths.dtype, max_seqlen_k) == ({}, torch.int32, max(lengths))
    return join([attend(*each, causal) for each in zip(queries, keys, values, strict=True)]), None


@pytest.mark.sweep(keep=1, per=[])
@each_tiny(
    ("paged", suites.LISTED["paged"]),
    ("training", [case for case in suites.LISTED["model-training"] if not case.shape.mask]),
)
def test_the_calls_of_flash_attention_4(case, monkeypatch):
    functions = {each.__name__: each for each in (flash_attn_func, flash_attn_varlen_func)}
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(**functions))
    (row,) = case.measure(replace(CPU, flash_attention_4=True))
    assert "FA4" in row["rates"], row["absent"]


# ---- FlexAttention ----


@pytest.mark.sweep(keep=1, per=[])
@each_tiny(("forward", suites.FLEX["flex-forward"]))
def test_flex_attention_has_a_ratio_for_each_rival(case, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert run("flex-forward", "-k", case.name, "--without", "Inductor", "--json", path) == 0
    (row,) = json.loads(path.read_text())["suites"]["flex-forward"]
    rivals, rates = ["SDPA"] + ["fixed"] * (case.name == "causal"), row["rates"]
    assert row["ratios"] == {name: rates["ours"] / rates[name] for name in rivals}
    assert (row["best"], row["ratio"]) == ("SDPA", row["ratios"]["SDPA"])
    assert f"over SDPA: geometric mean {row['ratio']:.3f} of 1" in capsys.readouterr().out


@pytest.mark.sweep(keep=0, per=[])
@each_tiny(*suites.FLEX.items())
def test_flex_attention_against_every_rival_of_a_cpu(case):
    (row,) = case.measure(CPU)
    assert not row["absent"]
    assert ("Inductor" in row["rates"]) == (case.work == "forward")


@pytest.mark.sweep(keep=0, per=[])
def test_a_new_score_function_is_timed(capsys):
    assert run("flex-first") == 0
    lines = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [words[0] for words in lines] == ["ALiBi", "softcap", "table"]
    assert min(int(time) for words in lines for time in words[2::2]) > 0


def test_flex_attention_counts_the_listed_blocks():
    cases = [FlexCase(SMALL, "training", name).tiny() for name in VARIANTS]
    block = 7 * 2 * 2 * 2 * 128 * 128 * 16
    assert [round(case.contest(CPU).work / block, 3) for case in cases] == [6, 5, 7, 7, 6, 6]


# ---- A run ----


def run(*words):
    return compare.main([*map(str, words), "--device", "cpu", "--rounds", "1"])


def test_a_run_keeps_its_figures_and_goes_on(tmp_path, monkeypatch, capsys):
    path, measure, seen = tmp_path / "results.json", ProductCase.measure, []
    troubles = {2: SystemExit("a crash"), 3: KeyboardInterrupt(), 4: ValueError("a fault")}

    def troubled(case, setting):
        seen.append(case.m)
        if case.m in troubles:
            raise troubles.pop(case.m)
        return measure(case, setting)

    monkeypatch.setattr(ProductCase, "measure", troubled)
    words = "gemm", *(f"--shape={m},32,32" for m in range(1, 5)), "--json", path, "--resume"
    with pytest.raises(SystemExit):
        run(*words)
    assert len(json.loads(path.read_text())["suites"]["gemm"]) == 1
    with pytest.raises(KeyboardInterrupt):
        run(*words)
    assert run(*words) == 3
    assert seen == [1, 2, 3, 3, 4]

    saved, output = json.loads(path.read_text()), capsys.readouterr().out
    assert list(saved["failures"]["gemm"]) == ["(2, 32, 32)", "(4, 32, 32)"]
    first, second = (row["ratio"] for row in saved["suites"]["gemm"])
    assert f"mean {math.sqrt(first * second):.3f} of 2; worst {min(first, second):.3f}" in output
    assert "gemm: FAILED (4, 32, 32): ValueError: a fault" in output
    with pytest.raises(SystemExit, match="another setting"):
        run(*words, "--dtype", "float16")


def test_cases_are_chosen_by_name(capsys):
    assert run("model-training", "paged", "-k", "Swin", "-k", "16 queries", "--list") == 0
    assert [line.split(" (")[0] for line in capsys.readouterr().out.splitlines()] == [
        "model-training: Swin",
        "paged:",
    ]
    with pytest.raises(SystemExit, match="No case's name contains Swan"):
        run("-k", "Swan")


@pytest.mark.sweep(keep=0, per=[])
def test_other_processes_compile_first(tmp_path):
    code = f"""
        import sys
        sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import compare
        compare.main("gradients --tiny --device cpu --rounds 1 --processes 2".split())
        assert tlt.stats().launches and not tlt.stats().compiles, tlt.stats()
    """
    assert "mean" in output_of(start_script(code, TILELANG_TORCH_CACHE_DIR=tmp_path))


def test_beside_tilelang_counts_only_kernels_whose_results_agree(tmp_path, capsys):
    jobs = beside_tilelang.Jobs(["agrees", "differs", "crashes"], tmp_path)
    for name, seconds, last in [
        ("tilelang.0", 2e-6, math.inf),
        ("ours.0", 1e-6, math.inf),
        ("tilelang.1", 9e-6, 1.0),
        ("ours.1", 1e-6, math.nan),
        ("tilelang.2", 9e-6, 1.0),
    ]:
        launch = beside_tilelang.Launch(seconds, 1.0, [[1.0, last]], "")
        (tmp_path / name).write_bytes(pickle.dumps(({"1 main": vars(launch)}, "")))
    beside_tilelang.report(jobs, jobs.scripts)
    printed = capsys.readouterr().out
    assert "left out" in printed and "crashes failed under ours" in printed
    assert "1 kernels: a geometric mean of 2.00" in printed
