"""The hot-loop report, and the figures that AMD's kernels must reach. docs/amd.md explains them."""

import functools
import math
import re

import pytest
import torch

from support.helpers import DTYPES, HALF_DTYPES, each
from support.programs import build_flash_attn, flex_programs, meta
from tilelang_torch import _compiler
from tilelang_torch.__main__ import main
from tilelang_torch._base import cycle_model, ranking
from tilelang_torch._base.cases import Sample
from tilelang_torch._base.disassembly import disassemble, find_objdump
from tilelang_torch._commands import amd_report, inspect
from tilelang_torch._commands import hot_loop as _hot_loop
from tilelang_torch._families import SUBJECTS

# The shape, the gemms that the algorithm needs, and the most VALU per cycle, issue and LDS load.
TABLE = {
    "gemm": ((8192, 8192, 8192), 1, 0.02, 0.35, 0.40),
    "flash_attn": ((4, 32, 4096, 128), 2, 0.12, 0.95, 0.60),
    "flash_attn_backward": ((4, 32, 4096, 128), 5, 0.12, 0.95, 0.82),
}
ROWS = [("gemm", False)] + [(name, causal) for name in list(TABLE)[1:] for causal in (False, True)]
PRODUCTS_PER_CYCLE = 256  # Of one SIMD of gfx942.


@pytest.fixture(params=["clang", "hiprtc"])
def compiler(request, monkeypatch, lacking):
    monkeypatch.setenv("TILELANG_TORCH_HIP_COMPILER", request.param)
    try:
        _compiler.toolchain("gfx942")
    except RuntimeError as error:
        lacking(str(error))
    if find_objdump() is None:
        lacking("disassembling AMD's code needs llvm-objdump 19 or later")
    return request.param


def hot_loop(build, target="gfx942"):
    """The one kernel that multiplies, and its steady loop."""
    profiles = [(k, _hot_loop.profile(disassemble(k.binary), target)) for k in build.kernels]
    [found] = [(kernel, profile.steady) for kernel, profile in profiles if profile.steady]
    return found


def table_sample(operator, dtype, causal=False):
    options = {"causal": True} if causal else {}
    return Sample(SUBJECTS[operator], TABLE[operator][0], dtype, **options)


@functools.cache
def table_build(compiler, operator, dtype, causal):
    """`compiler` is the one that the fixture has selected."""
    return inspect.build_for(table_sample(operator, dtype, causal), "gfx942")


@each("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("operator", "causal"), ROWS)
def test_the_table(compiler, operator, causal, dtype):
    _, gemms, valu, issue, lds = TABLE[operator]
    build = table_build(compiler, operator, dtype, causal)
    kernel, loop = hot_loop(build)

    sizes = dict(build.specialization.constants)
    products = gemms * sizes["block_m"] * sizes["block_n"] * sizes["block_k"]
    assert loop.mfma_cycles * PRODUCTS_PER_CYCLE * kernel.threads // 64 == products
    assert loop.lds_load <= lds
    assert (loop.exposed_loads, loop.packed_float32) == (0, 0)
    assert all(each.resources.scratch_bytes == 0 for each in build.kernels)
    assert loop.valu_per_cycle <= valu
    assert loop.issue_load <= issue
    # The backward's scores and slopes leave the AGPRs, and under some LLVMs its dQ too.
    assert loop.register_copies <= (64 if operator == "flash_attn_backward" else 0)
    if operator == "gemm":
        assert loop.count("barrier") <= 2
        assert loop.longest_memory_burst <= 2


def attention(size, kv_heads=32, **options):
    q, k = meta(4, 32, 4096, size), meta(4, kv_heads, 4096, size)
    return lambda: build_flash_attn("gfx942", q, k, k, **options)


def grouped_build(sums):
    sample = Sample(SUBJECTS["grouped_gemm"], (128, 65536, 1536, 2048), sums=sums)
    return inspect.build_for(sample, "gfx942")


def block_build(experts):
    options = {"operands": torch.float8_e4m3fnuz, "blocks": True, "experts": experts}
    return inspect.build_for(
        Sample(SUBJECTS["scaled_gemm"], (16384, 7168, 2048), **options), "gfx942"
    )


SHARES = {
    "block scales": (lambda: block_build(0), 0.75),
    "grouped block scales": (lambda: block_build(8), 0.75),
    "grouped": (lambda: grouped_build(False), 0.90),
    "grouped sums": (lambda: grouped_build(True), 0.90),
    "gemm": (lambda: inspect.build_for(table_sample("gemm", torch.bfloat16), "gfx942"), 0.95),
    "forward": (attention(128), 0.85),
    "backward": (attention(128, backward=True), 0.75),
    "grouped heads": (attention(128, kv_heads=8, backward=True), 0.75),
    "head size 64": (attention(64), 0.65),
    "dense mask": (attention(128, mask=meta(1, 1, 4096, 4096)), 0.65),
}


@each("name", SHARES)
def test_the_matrix_pipes_work_under_every_rocm(rocm, name):
    make, least = SHARES[name]
    kernels = make().kernels
    assert {kernel.resources.scratch_bytes for kernel in kernels} == {0}
    [modelled] = filter(None, (cycle_model.model(kernel, "gfx942") for kernel in kernels))
    assert modelled.alone.matrix_share >= least
    assert name != "dense mask" or modelled.every_access.matrix_share >= least
    assert modelled.slow_memory.matrix_share >= modelled.alone.matrix_share - 0.05


def share_of(build):
    assert {kernel.resources.scratch_bytes for kernel in build.kernels} == {0}
    [modelled] = filter(None, (cycle_model.model(kernel, "gfx942") for kernel in build.kernels))
    return modelled.alone.matrix_share


@each("backward", [False, True])
def test_flex_attentions_full_blocks_are_within_five_points_of_the_fixed_loop(rocm, backward):
    q = meta(4, 32, 4096, 128)
    program = flex_programs("gfx942", q, None, lambda b, h, i, j: i >= j, backward)[-1]
    fixed = share_of(attention(128, backward=backward)())
    assert share_of(_compiler.build(*program, "gfx942")) >= fixed - 0.05


@pytest.mark.sweep(keep=1, per=["operator"])
@each("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("operator", "causal"), ROWS)
@pytest.mark.parametrize("compiler", ["clang"], indirect=True)
def test_no_bank_conflict(compiler, operator, causal, dtype):
    sample = table_sample(operator, dtype, causal)
    call = sample.subject.operator, *sample.arguments(torch.empty, "meta")
    task = ranking.task_of(lambda: inspect.programs_for("gfx942", *call))
    totals = amd_report.simulate_one_block(sample, task)
    assert totals["shared_reads"] > 0
    assert totals["bank_conflicts"] == 0


@pytest.mark.sweep(keep=1, per=["compiler", "target"])
@each("dtype", HALF_DTYPES)
@each("operator", list(TABLE))
@each("target", ["gfx90a", "gfx950"])
def test_the_other_cards(compiler, target, operator, dtype):
    try:
        build = inspect.build_for(table_sample(operator, dtype), target)
    except RuntimeError as error:
        if compiler == "hiprtc" and target == "gfx950" and "none was found" in str(error):
            pytest.skip("this hipRTC is older than gfx950")
        raise
    _, loop = hot_loop(build, target)
    deep = loop.count_named(r"v_mfma_f32_(16x16x32|32x32x16)")
    assert (deep > 0) == (target == "gfx950")
    assert all(each.resources.scratch_bytes == 0 for each in build.kernels)


@pytest.mark.sweep(keep=1, per=["compiler"])
@each("oddity", ["none", "misaligned", "transposed", "masked", "deterministic"])
@each("dtype", DTYPES)
@each("size", [32, 64, 96, 128, 160, 192, 224, 256])
def test_the_backward_has_no_scratch(compiler, size, dtype, oddity):
    def tensor(*shape):
        skipped = int(oddity == "misaligned")
        flat = torch.empty(skipped + math.prod(shape), dtype=dtype, device="meta")
        return flat[skipped:].view(shape)

    q, masked = tensor(4, 16, 4096, size), oddity == "masked"
    k = tensor(4, 16, size, 4096).mT if oddity == "transposed" else q
    options = {"mask": tensor(1, 1, 4096, 4096), "dropout": 0.1} if masked else {}
    build = build_flash_attn(
        "gfx942", q, k, k, True, backward=True, deterministic=oddity == "deterministic", **options
    )
    assert {kernel.resources.scratch_bytes for kernel in build.kernels} == {0}


@pytest.mark.parametrize("compiler", ["clang"], indirect=True)
def test_inspect_prints_the_hot_loop(compiler, capsys, tmp_path):
    main(["inspect", "gemm", "--shape", "16,16,4096", "--out", str(tmp_path)])
    output = capsys.readouterr().out
    assert re.search(r"steady loop +256 +16 ", output)
    assert re.search(r"issue load 0\.\d+, LDS load \d\.\d+", output)
    assert re.search(r"\d+ registers, occupancy \d", output)
    assert re.search(r"modelled .*\n  the matrix pipes work in \d+\.\d% of the cycles", output)
    assert re.search(r"\d+ bank conflicts in the [1-9]\d* LDS reads", output)
    assert (tmp_path / "hot_loop.txt").read_text() in output
