"""What the vendors' compilers make of latent attention at DeepSeek's sizes."""

import re

import pytest
import torch

from support.helpers import each
from tilelang_torch import _compiler
from tilelang_torch._base import cycle_model
from tilelang_torch._base.cases import Sample
from tilelang_torch._base.disassembly import disassemble
from tilelang_torch._commands import hot_loop, inspect
from tilelang_torch._families.mla.samples import DECODE


def build(target, heads=128, **options):
    return inspect.build_for(Sample(DECODE, (128, 1, heads, 4096, 576, 512), **options), target)


@pytest.mark.sweep(keep=1, per=[])
def test_gfx942_has_no_scratch_and_little_arithmetic(rocm):
    kernels = build("gfx942").kernels
    assert {kernel.resources.scratch_bytes for kernel in kernels} == {0}
    loop = hot_loop.profile(disassemble(kernels[1].binary), "gfx942").usual
    assert loop.valu_per_cycle <= 0.12
    assert loop.exposed_loads == 0
    assert cycle_model.model(kernels[1], "gfx942").alone.matrix_share >= 0.5


@pytest.mark.sweep(keep=1, per=[])
@each("form", ["dense", "sparse", "float8"])
def test_hopper_loads_a_row_once_and_multiplies_by_wgmma(nvrtc, form):
    made = build("sm_90a", **({} if form == "dense" else {form: True}))
    assert set(re.findall(r"gemm into `\w+` uses (\w+)", made.report)) == {"wgmma"}
    assert f"the producer fills `{'narrow' if form == 'float8' else 'latent'}`" in made.report
    assert not made.kernels[1].resources.warnings


def test_hopper_frees_each_piece_of_its_only_tile_while_the_next_is_multiplied():
    sample = Sample(DECODE, (128, 1, 128, 4096, 576, 512))
    program = inspect.programs_for(
        "sm_90a", DECODE.operator, *sample.arguments(torch.empty, "meta")
    )[-1]
    source = _compiler.sources(*program, "sm_90a")[1]
    step = source[source.index("wgmma_ss_bf16<64, 0, 1>(totals") :]
    events = re.findall(r"wgmma_commit\(|wgmma_wait<\d>|latent\w*_released\[0\] =", step)
    assert "".join(event[6] if "wgmma" in event else "r" for event in events) == "ccwrcwrcwrwr"
