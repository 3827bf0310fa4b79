"""Speed belongs to the compiler, not to a spelling; and no schedule changes a result."""

import random
import re
from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from benchmarks.spellings import SPELLINGS, attention
from examples.kernels.gated_mlp import gated_mlp
from examples.kernels.mla_decode import mla_decode
from support import wgmma_operands
from support.helpers import each, on
from support.oracle import check_training
from tilelang_torch import _compiler
from tilelang_torch._base import accuracy, ranking
from tilelang_torch._base.disassembly import disassemble
from tilelang_torch._commands import hot_loop
from tilelang_torch._families.attention.formulas import plain_attention

SAVINGS = [
    "the mask runs only when",
    "moves only when a weight would pass",
    "only when it passes",
    "threads combine their sums",
    "skipped while",
]
AMD_TILE = {"block_m": 256, "block_n": 64, "threads": 512}


def mixed(seed):
    """Several spellings at once."""
    draw = random.Random(seed)
    masks = [name for name in SPELLINGS if name.startswith("mask_")]
    others = [name for name in SPELLINGS if name not in masks]
    return "+".join([draw.choice(masks), *draw.sample(others, 4)])


def explained(spelling, target):
    tile = AMD_TILE if target == "gfx942" else {}
    return attention(4, 16, 4096, 128, True, spelling, **tile).explain(target)


def predicted_step(report):
    return int(re.search(r"a step should take (\d+) cycles", report)[1])


@each("target", ["sm_90a", "gfx942"])
def test_every_spelling_gets_every_saving_and_as_short_a_step(target):
    plain = predicted_step(explained("plain", target).report)
    for spelling in [*SPELLINGS, *map(mixed, range(8))]:
        report = explained(spelling, target).report
        assert [each for each in SAVINGS if each not in report] == [], spelling
        assert predicted_step(report) <= 1.03 * plain, spelling
        assert re.search(r"the gemm into `total\w*` .* runs a step late", report), spelling


@pytest.mark.sweep(keep=1, per=[])
@each("spelling", SPELLINGS)
def test_a_spelling_has_the_same_loop_on_amd(spelling, lacking):
    def counts(name):
        explanation = explained(name, "gfx942")
        try:
            (kernel,) = _compiler.build(
                explanation._ir, explanation._specialization, "gfx942"
            ).kernels
            steady = hot_loop.profile(disassemble(kernel.binary), "gfx942").steady
        except RuntimeError as error:
            lacking(str(error))
        assert kernel.resources.scratch_bytes == 0
        return [
            steady.count(kind) for kind in ("mfma", "valu", "transcendental", "lds_read", "barrier")
        ]

    assert counts(spelling) == pytest.approx(counts("plain"), rel=0.05)


@pytest.mark.sweep(keep=1, per=["place"])
@each("spelling", [*SPELLINGS, *map(mixed, range(20))])
@on("cpu", "gfx942", "sm_90a", "sm_80", "gpu")
def test_a_spelling_is_attention(place, spelling):
    q, k, v = place.randn(3, 1, 1, 300, 64, dtype=torch.float16)
    k *= torch.linspace(0.1, 6, 300, device=place.device)[:, None]  # The maxima keep moving.
    for is_causal in (False, True):
        kernel = attention(*q.shape, is_causal, spelling, "float16", block_n=64)
        accuracy.check(kernel(q, k, v), plain_attention, q, k, v, None, is_causal=is_causal)


@pytest.mark.sweep(keep=1, per=["place"])
@each("seed", range(3, 23))
@on("gfx942", "sm_90a", "sm_80", "gpu")
def test_training_is_right_under_a_random_schedule(place, seed):
    trial = _compiler.Trial()
    trial.options.schedule = seed
    q, k, v = place.randn(3, 1, 2, 330, 64 << seed % 2)
    with ranking.trial(trial), torch.autograd.set_multithreading_enabled(False):
        check_training(q, k[:, :1], v[:, :1], is_causal=seed % 4 < 2)


@pytest.mark.sweep(keep=1, per=[])
@each("schedule", [1, 0, *range(3, 7)])
@each("size", [64, 128])
def test_ptxas_keeps_the_register_operands_under_any_schedule(nvrtc, size, schedule):
    trial = _compiler.Trial()
    trial.options.holds_operands, trial.options.schedule = True, schedule
    kernel = attention(1, 1, 1000, size, False, "plain", block_m=64, block_n=size, threads=128)
    with ranking.trial(trial):
        source = kernel.explain("sm_90a").source
    assert wgmma_operands.has_operands(source)
    assert wgmma_operands.faults_in(source) == []


def test_the_report_draws_amds_instructions():
    report = explained("plain", "gfx942").report
    assert "The matrix unit bounds it at 4096" in report
    rows = dict(re.findall(r"(?m)^ +(matrix|vector|special|shared|memory) +([\w.|]+)$", report))
    assert rows["matrix"].count("|") == 2
    assert sum(int(count) for count in rows["special"] if count != ".") in (32, 33)


def test_the_report_explains_a_loop_and_draws_each_unit():
    report = explained("plain", "sm_90a").report
    assert "The matrix unit bounds it at 2048" in report
    assert re.search(r"Its longest wait, of \d+, is that of .*`totals` .*spellings.py:\d+", report)
    rows = dict(re.findall(r"(?m)^ +(matrix|vector|special|shared|memory) +([\w.]{72})$", report))
    assert len(rows) == 5
    late = re.search(r"(?m)^ +(\w) gemm into `totals` .*, a step late", report)[1]
    exponentials = re.search(r"(?m)^ +(\w) statement that sets `scores`", report)[1]
    assert rows["special"].index(exponentials) <= rows["matrix"].rindex(late)


def test_a_schedule_that_lacks_registers_is_declined_with_its_line():
    kernel = attention(4, 16, 4096, 256, False, "plain", block_m=128, block_n=80)
    reports = [kernel.explain("sm_90a").report]
    kernel = attention(4, 16, 4096, 128, False, "plain", block_m=192, block_n=128, threads=384)
    reports.append(kernel.explain("sm_90a").report)
    declined = r"spellings.py:\d+: declined a faster schedule: .* registers"
    assert [bool(re.search(declined, each)) for each in reports] == [False, True]


def test_a_late_gemm_stays_in_flight_across_the_barrier_of_a_reduction():
    shapes = (1, 64, 256), (1, 64, 64), (1, 1024, 256), (1, 1024, 64)
    kernel = mla_decode.compile(*(torch.empty(each).half() for each in shapes), 1, 64, 64, 4)
    waits = re.findall(r"wgmma_wait<.>|sync_threads<256>", kernel.explain("sm_90a").source)
    assert "wgmma_wait<1> sync_threads<256> wgmma_wait<0>" in " ".join(waits)


def test_warpgroups_that_could_fall_in_step_keep_a_round():
    x, weight = torch.empty(256, 128).bfloat16(), torch.empty(512, 128).bfloat16()
    kernels = [
        gated_mlp.compile(x, weight, weight, weight.view(128, 512)),
        attention(1, 1, 960, 64, True, "plain", block_m=192, threads=384),
        attention(1, 1, 960, 64, True, "plain"),
    ]
    reports = [kernel.explain("sm_90a").report for kernel in kernels]
    assert ["in a fixed round" in report for report in reports] == [True, True, False]


@each("is_causal", [False, True])
@on("sm_90a")
def test_no_round_holds_up_the_barrier_of_a_tile_that_ends_early(place, is_causal):
    q, k, v = place.randn(3, 500, 1, 64)
    starts = torch.tensor([0, 330, 500], dtype=torch.int32)
    call = partial(tlt.flash_attn_varlen_func, q, k, v, starts, starts, 330, 330, causal=is_causal)
    task = ranking.task_of(call)
    tile = {"block_m": 192, "block_n": 128, "threads": 384, "occupancy": 1}
    with ranking.trial(_compiler.Trial(task, task.chosen() | tile)):
        out = call()
    for rows in (slice(330), slice(330, 500)):
        found, *inputs = (each[None, rows].transpose(1, 2) for each in (out, q, k, v))
        accuracy.check(found, plain_attention, *inputs, None, is_causal=is_causal)
