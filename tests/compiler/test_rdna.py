"""What Radeon cards' kernels must reach, and what is particular to them. See docs/rdna.md."""

import re

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import ROOT, each, on
from support.programs import attention_program, meta
from support.rocm_releases import RADEONS
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._base.cases import Sample
from tilelang_torch._base.disassembly import disassemble
from tilelang_torch._commands import amd_report, hot_loop, inspect
from tilelang_torch._families import SUBJECTS

# The shape, the gemms that the algorithm needs, and WMMA's least share of the issue cycles.
TABLE = {
    "gemm": ((8192, 8192, 8192), 1, 0.90),
    "flash_attn": ((4, 32, 4096, 128), 2, 0.70),
    "flash_attn_backward": ((4, 32, 4096, 128), 5, 0.65),
}
each_generation = each("target", ["gfx1100", "gfx1201"])


def sample_of(operator):
    return Sample(SUBJECTS[operator], TABLE[operator][0], torch.bfloat16)


@pytest.mark.sweep(keep=1, per=["target", "operator"])
@each("operator", list(TABLE))
@each_generation
def test_wmma_takes_most_of_a_loop(rocm, target, operator):
    _, gemms, least = TABLE[operator]
    build = inspect.build_for(sample_of(operator), target)
    assert {kernel.resources.scratch_bytes for kernel in build.kernels} == {0}
    loops = [(k, hot_loop.profile(disassemble(k.binary), target).usual) for k in build.kernels]
    [(kernel, loop)] = [(kernel, loop) for kernel, loop in loops if loop]

    sizes = dict(build.specialization.constants)
    products = gemms * sizes["block_m"] * sizes["block_n"] * sizes["block_k"]
    assert loop.count("mfma") * 16**3 * kernel.threads // 32 == products
    assert loop.issue_share >= least
    assert loop.count_named(r"buffer_load_[ui](8|16)|buffer_gl\d_inv|global_inv") == 0


@pytest.mark.sweep(keep=1, per=["target"])
@each("operator", list(TABLE))
@each_generation
def test_no_bank_conflict(target, operator):
    sample = sample_of(operator)
    call = sample.subject.operator, *sample.arguments(torch.empty, "meta")
    task = ranking.task_of(lambda: inspect.programs_for(target, *call))
    totals = amd_report.simulate_one_block(sample, task)
    assert totals["shared_reads"] > 0
    assert totals["bank_conflicts"] == 0


@each_generation
def test_the_forwards_weights_stay_in_registers(target):
    q = meta(4, 32, 4096, 128)
    build = _compiler.build(*attention_program(target, q, q, q), target, binaries=False)
    assert "converted" not in build.report
    assert ("join_halves<8>(weights" in build.kernels[0].body) == (target == "gfx1100")


@tlt.jit
def reverse_twice(x, scratch):
    x: T.Tensor((256,))
    scratch: T.Tensor((256,))
    with T.Kernel(1, threads=256):
        for i in T.Parallel(256):
            scratch[255 - i] = x[i]
        for i in T.Parallel(256):
            x[i] = scratch[i]


def test_a_barrier_orders_tensors_where_a_kernel_reads_what_it_wrote():
    source = reverse_twice.compile(torch.ones(256), torch.ones(256)).explain("gfx1100").source
    assert "kBarriersOrderTensors = true" in source
    assert "sync_block();" in source.partition("\nKERNEL(")[2]


@tlt.jit
def product(a, b, dtype, is_held):
    """With `is_held`, the left operand is a fragment."""
    a: T.Tensor((64, 64), dtype)
    b: T.Tensor((32, 64), dtype)
    sum_type = T.int32 if dtype == T.int8 else T.float32
    out = T.empty((64, 32), sum_type)
    with T.Kernel(1, threads=64):
        left = T.alloc_fragment((64, 64), dtype) if is_held else T.alloc_shared((64, 64), dtype)
        right, total = T.alloc_shared((32, 64), dtype), T.alloc_fragment((64, 32), sum_type)
        T.copy(a, left)
        T.copy(b, right)
        T.gemm(left, right, total, transpose_B=True, clear_accum=True)
        T.copy(total, out)
    return out


@pytest.mark.sweep(keep=1, per=["place", "name"])
@each("is_held", [False, True])
@each("name", ["int8", "float8_e4m3fn", "float32"])
@on("gfx1100", "gfx1201")
def test_a_users_gemm_of_any_type(place, name, is_held):
    a, b = (torch.randint(-8, 9, (rows, 64)) for rows in (64, 32))
    arguments = a.to(getattr(torch, name)), b.to(getattr(torch, name)), getattr(T, name), is_held
    assert torch.equal(product(*arguments).long(), a @ b.T)
    assert "uses wmma_" in product.compile(*arguments).explain(place.name).report


def best(target, *shape, processors=None):
    processors = processors or _compiler.flagship_gpus()[target][1]
    task = _compiler.Task("gemm", target, processors, "bfloat16", shape, ("aligned",))
    return ranking.candidates(task)[0]


@each("target", [name for name in RADEONS if name != "gfx1150"])  # Four fill its memory's bus.
def test_a_few_rows_fill_every_workgroup_processor(target):
    tile = best(target, 1, 16, 256, 32768).configuration
    blocks = 256 // tile["block_n"] * tile["splits"]
    assert blocks >= 0.65 * _compiler.flagship_gpus()[target][1]


def test_slow_memory_limits_strix_halo_sooner():
    shape = 1, 128, 8192, 8192
    assert best("gfx1151", *shape).limit == "memory"
    assert best("gfx1100", *shape, processors=20).limit != "memory"


def test_no_pass_names_a_radeon():
    folders = "analysis", "backends", "emit", "families", "lowering", "passes", "schedule", "tuning"
    files = [path for folder in folders for path in (ROOT / "csrc" / folder).rglob("*.cpp")]
    assert files
    assert not [path for path in files if re.search(r"(?i)gfx1\d|\"rdna", path.read_text())]
