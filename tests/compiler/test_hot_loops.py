"""Finding, counting and pricing the hot loop in AMD's machine code."""

import re
import shutil
from types import SimpleNamespace

import pytest

from support.user_kernels import matmul
from tilelang_torch import _compiler
from tilelang_torch._base import cycle_model, disassembly
from tilelang_torch._base.cycle_model import Timed
from tilelang_torch._base.flow_graph import FlowGraph
from tilelang_torch._commands import hot_loop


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
    counted = hot_loop.profile(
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


def timed_loop(text):
    graph, unit = FlowGraph(disassembly.parse(listing(text))), _compiler.ComputeUnit("gfx942")
    return cycle_model.timed_lap(graph, graph.hot_lap(unit), unit)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("v_mfma_f32_32x32x8_bf16 a[0:15]", Timed("matrix", 32)),
        ("v_mfma_f32_16x16x4_f32 a[0:3]", Timed("matrix", 32)),
        ("v_mfma_i32_16x16x32_i8 a[0:3]", Timed("matrix", 16)),
        ("v_pk_fma_f32 v[0:1]", Timed("packed")),
        ("v_pk_mul_f16 v0", Timed("vector")),
        ("v_rcp_f32_e32 v0", Timed("transcendental")),
        ("ds_read_u16 v0", Timed("shared_read", 1)),
        ("ds_read2st64_b64 v[0:3]", Timed("shared_read", 4)),
        ("ds_write_b96 v0", Timed("shared_write", 3)),
        ("ds_bpermute_b32 v0", Timed("permute", 1)),
        ("buffer_load_dwordx4 v[0:3]", Timed("load", 4)),
        ("scratch_store_short v0", Timed("store", 1)),
        ("global_atomic_add_f32 v0", Timed("atomic", 1)),
        ("s_waitcnt vmcnt(0)", Timed("wait", 0, 0, 15)),
        ("s_waitcnt vmcnt(17) lgkmcnt(2)", Timed("wait", 0, 17, 2)),
        ("s_nop 2", Timed("nop", 12)),
        ("s_setprio 3", Timed("priority", 3)),
    ],
)
def test_an_instruction_reaches_the_model_with_its_size(line, expected):
    loop = timed_loop(f"top:\n{line}\nv_mfma_f32_16x16x16_f16 a[0:3]\ns_cbranch_scc1 top\ns_endpgm")
    assert loop == [expected, Timed("matrix", 16), Timed("jump")]
    assert _compiler.ComputeUnit("gfx942").price(loop, 4).cycles >= 20


def test_the_priced_loop_is_the_shortest_lap_through_the_most_mfmas():
    loop = timed_loop("""
        small:
        v_mfma_f32_16x16x16_f16 a[0:3]
        s_cbranch_scc1 small
        s_branch entry
        large:
        s_barrier
        entry:
        s_cbranch_scc1 skipped
        v_exp_f32_e32 v0
        skipped:
        v_mfma_f32_32x32x8_f16 a[0:15]
        s_cbranch_scc1 done
        s_branch large
        done:
        v_mfma_f32_32x32x8_f16 a[0:15]
        v_mfma_f32_32x32x8_f16 a[0:15]
        s_endpgm
    """)
    assert [each.kind for each in loop] == ["barrier", "jump", "matrix", "scalar", "jump"]


def test_a_load_behind_a_branch_has_a_figure_of_its_own(monkeypatch):
    monkeypatch.setattr(cycle_model, "disassemble", listing)
    code = """
        top:
        v_mfma_f32_32x32x8_f16 a[0:15]
        s_cbranch_scc1 unmasked
        buffer_load_dword v0
        s_waitcnt vmcnt(0)
        unmasked:
        s_cbranch_scc1 top
        s_endpgm
    """
    kernel = SimpleNamespace(binary=code, threads=256, resources=None)
    modelled = cycle_model.model(kernel, "gfx942")
    assert modelled.alone.cycles == modelled.slow_memory.cycles == 4 + 16 + 16  # Two jumps.
    assert modelled.every_access.cycles > 600


def test_code_without_a_loop_of_mfmas_has_no_hot_loop():
    assert timed_loop("v_mfma_f32_16x16x16_f16 a[0:3]\ntop:\ns_cbranch_scc1 top\ns_endpgm") == []


def test_doubled_latencies_reach_the_price():
    unit, loop = _compiler.ComputeUnit("gfx942"), [Timed("load", 1), Timed("wait")]
    usual, slow = (unit.price(loop, 4, latency_factor=factor) for factor in (1, 2))
    assert slow.cycles - usual.cycles == 600
    assert max(slow.idle, key=slow.idle.get) == "waiting on memory"


def test_the_model_refuses_what_it_cannot_price():
    with pytest.raises(RuntimeError, match="'sm_90a', which is not AMD's"):
        _compiler.ComputeUnit("sm_90a")
    with pytest.raises(RuntimeError, match=r"kind is 'mfma'\. Give one of matrix"):
        _compiler.ComputeUnit("gfx942").price([Timed("mfma")], 4)


@pytest.mark.parametrize(
    ("registers", "lds_bytes", "threads", "blocks"),
    [
        (512, 0, 256, 1),
        (236, 32768, 512, 1),
        (121, 1024, 256, 4),
        (64, 32768, 256, 2),
        (8, 0, 64, 32),
    ],
)
def test_occupancy(registers, lds_bytes, threads, blocks):
    unit = _compiler.ComputeUnit("gfx942")
    assert unit.resident_blocks(threads, registers, lds_bytes) == blocks


def test_a_users_kernel_reports_its_modelled_loop(lacking, monkeypatch):
    try:
        _compiler.toolchain("gfx942")
    except RuntimeError as error:
        lacking(str(error))
    if disassembly.find_objdump() is None:
        lacking("disassembling AMD's code needs llvm-objdump 19 or later")
    explanation = matmul.compile(m=128, n=128, k=4096).explain("gfx942")
    report = explanation.compile().partition("matmul's hot loop, modelled")[2]
    share, slow_share = map(float, re.findall(r"([\d.]+)%", report)[:2])
    assert 0 < slow_share <= share < 100
    assert re.search(r"idle cycles: \d+ for ", report)

    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "was not modelled: disassembling AMD's code needs" in explanation.compile()
