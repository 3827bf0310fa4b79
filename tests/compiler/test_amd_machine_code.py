"""The hot-loop report, and the figures that AMD's kernels must reach. docs/amd.md explains them."""

import functools
import math
import re

import pytest
import torch

from support.helpers import DTYPES, HALF_DTYPES, each
from support.programs import build_flash_attn
from tilelang_torch import _compiler
from tilelang_torch.__main__ import main
from tilelang_torch._base import ranking
from tilelang_torch._base.cases import Sample
from tilelang_torch._commands import amd_report, inspect
from tilelang_torch._commands import hot_loop as _hot_loop
from tilelang_torch._families import SUBJECTS

# The shape, the gemms that the algorithm needs, and the most VALU per cycle, issue and LDS load.
TABLE = {
    "gemm": ((8192, 8192, 8192), 1, 0.02, 0.35, 0.40),
    "flash_attn": ((4, 32, 4096, 128), 2, 0.12, 0.95, 0.60),
    "flash_attn_backward": ((4, 32, 4096, 128), 5, 0.12, 0.95, 0.70),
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
    if _hot_loop.find_objdump() is None:
        lacking("disassembling AMD's code needs llvm-objdump 19 or later")
    return request.param


def hot_loop(build, target="gfx942"):
    """The one kernel that multiplies, and its steady loop."""
    profiles = [
        (k, _hot_loop.profile(_hot_loop.disassemble(k.binary), target)) for k in build.kernels
    ]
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
    # hipRTC's older LLVM puts the backward's scores in AGPRs, and copies them out.
    assert loop.register_copies == 0 or (compiler, operator) == ("hiprtc", "flash_attn_backward")
    if operator == "gemm":
        assert loop.count("barrier") <= 2
        assert loop.longest_memory_burst <= 2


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
    def meta(*shape):
        skipped = int(oddity == "misaligned")
        flat = torch.empty(skipped + math.prod(shape), dtype=dtype, device="meta")
        return flat[skipped:].view(shape)

    q, masked = meta(4, 16, 4096, size), oddity == "masked"
    k = meta(4, 16, size, 4096).mT if oddity == "transposed" else q
    options = {"mask": meta(1, 1, 4096, 4096), "dropout": 0.1} if masked else {}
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
    assert re.search(r"\d+ bank conflicts in the [1-9]\d* LDS reads", output)
    assert (tmp_path / "hot_loop.txt").read_text() in output


def listing(text):
    """What llvm-objdump prints for instructions of one word each. A label ends in a colon."""
    labels, lines = {}, []
    for line in map(str.strip, text.strip().splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        else:
            lines.append([*line.split(maxsplit=1), ""])
    return "".join(
        f"\t{name} {(labels[rest] - i - 1) % 65536 if rest in labels else rest} // {4 * i:08X}:\n"
        for i, (name, rest, *_) in enumerate(lines)
    )


def test_the_report_follows_the_steady_path():
    counted = _hot_loop.profile(
        listing("""
            v_mov_b32_e32 v0, 0
            heads:
            v_mov_b32_e32 v1, 0
            step:
            buffer_load_dword v2
            s_waitcnt vmcnt(0)
            ds_read_b128 v[4:7]
            ds_write2_b32 v0
            v_mfma_f32_32x32x8_bf16 a[0:15]
            s_cbranch_scc1 mask
            masked:
            s_cbranch_execz joined
            v_accvgpr_read_b32 v3, a0
            joined:
            v_exp_f32_e32 v3, v3
            v_pk_mul_f32 v[0:1]
            v_mfma_f32_16x16x16_f16 a[0:3]
            s_barrier
            s_cbranch_scc0 step
            s_cbranch_scc0 heads
            s_endpgm
            mask:
            v_cmp_lt_i32_e32 vcc
            v_cndmask_b32_e32 v3
            s_branch masked
        """),
        "gfx942",
    )
    loop = counted.steady
    assert (loop.mfma_cycles, loop.count("valu"), loop.count("barrier")) == (48, 2, 1)
    assert loop.issue_load == (4 * 2 + 4 * 2 + 16) / 48
    assert loop.lds_load == 4 * 64 * (16 + 8) / 128 / 48
    assert (loop.register_copies, loop.packed_float32, loop.exposed_loads) == (1, 1, 1)
    assert loop.longest_memory_burst == 3
    assert [branch.count("valu") for branch in counted.branches] == [2]
    assert counted.outside.count("valu") == 2


@pytest.mark.parametrize(
    ("registers", "lds_bytes", "threads", "waves"),
    [(512, 0, 256, 1), (236, 32768, 512, 2), (121, 1024, 256, 4), (64, 32768, 256, 2)],
)
def test_occupancy(registers, lds_bytes, threads, waves):
    assert _hot_loop.waves_per_simd("gfx942", registers, lds_bytes, threads) == waves
