"""The large tiles' machine code, executed on ragged shapes. These run only under tests/emulate.py.

A call that fills the GPU would take hours there, so a small one borrows its configuration.
"""

import os
from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import our_kernels_into_nan
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._base.cases import Sample
from tilelang_torch._families.attention.cases import Attention, Packed
from tilelang_torch._families.flex import samples as flex
from tilelang_torch._families.gemm import GEMM, GROUPED_GEMM

pytestmark = pytest.mark.skipif("EMULATED_TARGET" not in os.environ, reason="needs emulate.py")
CPU = torch.device("cpu")
float16 = torch.float16

ATTENTION = [
    Attention((1, 1, 300, 128), keys=420),
    Attention((1, 2, 333, 128), group=2, causal=True),
    Attention((1, 1, 300, 128), float16, keys=420, mask="bool"),
    Attention((1, 1, 300, 128), keys=420, mask="float"),
    Attention((1, 1, 300, 64), keys=420),
    Attention((1, 1, 333, 64), float16, causal=True, dropout=0.1),
    Attention((1, 1, 200, 128), keys=300, backward="atomic"),
    Attention((1, 2, 270, 128), group=2, causal=True, backward="atomic"),
    Attention((1, 1, 200, 128), float16, keys=300, mask="bool", backward="atomic"),
    Attention((1, 1, 200, 64), keys=300, backward="atomic"),
    Attention((1, 1, 270, 128), float16, causal=True, backward="deterministic"),
]
GEMMS = [
    ((300, 280, 392), {}),
    ((300, 280, 392), {"dtype": float16, "transposed": False, "bias": True}),
    ((300, 280, 200), {"bias": True, "gated": True}),
]
UNBORROWED = [
    Attention((2, 8, 1, 128), keys=1500, group=4),
    Attention((1, 4, 3, 128), float16, keys=700, group=4, mask="bool"),
    Packed((150, 0, 33, 70)),
    Packed((100, 1, 40), page_size=16),
    Sample(GEMM, (8, 200, 4104)),
    Attention((1, 2, 700, 64), keys=100, group=2, backward="atomic"),
    Sample(flex.FORWARD, (1, 1, 330, 64)),
    Sample(flex.BACKWARD, (1, 1, 330, 64)),
]


def check(case, large_inputs=None):
    inputs = case.inputs(CPU)
    trial = _compiler.Trial()
    with tlt.offload("hip"):
        if large_inputs:
            large = ranking.task_of(partial(case.run, large_inputs))
            trial = _compiler.Trial(ranking.task_of(partial(case.run, inputs)), large.chosen())
            trial.splits_sums = False
        with ranking.trial(trial), our_kernels_into_nan():
            results = case.run(inputs)
        judge = case.judge(inputs)
    assert judge(results)


@pytest.mark.parametrize("case", ATTENTION, ids=str)
def test_attention(case):
    q, _, _, mask, *options, _ = case.inputs(CPU)
    q, k = (q.new_empty(4, heads, 4096, q.shape[-1]) for heads in (32, 32 // case.group))
    check(case, [q, k, k, None if mask is None else mask.new_empty(4096, 4096), *options, q])


@pytest.mark.parametrize(("shape", "options"), GEMMS, ids=str)
def test_gemm(shape, options):
    large = Sample(GEMM, (8192, 8192, 8192), **options)
    check(Sample(GEMM, shape, **options), large.arguments(torch.empty, CPU))


@pytest.mark.parametrize("sums", [False, True])
def test_grouped_gemm(sums):
    large = Sample(GROUPED_GEMM, (8, 16384, 8192, 4096), sums=sums)
    check(Sample(GROUPED_GEMM, (2, 450, 280, 264), sums=sums), large.arguments(torch.empty, CPU))


@pytest.mark.parametrize("case", UNBORROWED, ids=str)
def test_decoding_and_packed_batches(case):
    check(case)
