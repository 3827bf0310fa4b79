"""What a kernel shows of itself: its source, its passes, its graph and its layouts."""

import re
from xml.etree import ElementTree

import pytest

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.user_kernels import matmul

KERNEL = matmul.compile(m=128, n=128, k=128, policy=T.GemmWarpPolicy.FullRow)


def test_the_source_is_that_of_the_target():
    assert "mfma" in KERNEL.get_kernel_source(target="hip").rpartition("matmul(")[2]
    assert "wgmma" in KERNEL.get_kernel_source(target="sm_90a").rpartition("matmul(")[2]
    with tlt.simulate("gfx942"):
        assert KERNEL.get_kernel_source() == KERNEL.get_kernel_source(target="gfx942")
    assert "__global__" not in KERNEL.get_kernel_source(target="llvm")
    assert tlt.compile(KERNEL.prim_func, target="hip").explain().target.startswith("gfx")
    with pytest.raises(RuntimeError, match=r"metal.*gfx942"):
        KERNEL.explain("metal")


def test_the_graph_follows_each_tile_from_its_writer_to_its_readers():
    graph = KERNEL.explain("sm_90a").dataflow
    kinds = dict(re.findall(r'^ +(\d+) \[label="(\w+)', graph, re.MULTILINE))
    edges = {
        (kinds.get(start, start), kinds.get(end, end), tile, bool(dashed))
        for start, end, tile, dashed in re.findall(
            r'"?(\w+)"? -> "?(\w+)"?(?: \[label="(\w+)"(, style=dashed)?\])?;', graph
        )
    }
    assert edges == {
        *(("a", "copy", "", False), ("b", "copy", "", False), ("copy", "c", "", False)),
        *(("copy", "gemm", "a_tile", False), ("copy", "gemm", "b_tile", False)),
        *(("fill", "gemm", "total", False), ("gemm", "gemm", "total", True)),
        ("gemm", "copy", "total", False),
    }


def test_the_picture_of_an_accumulator_is_that_of_the_ptx_manual():
    _, _, *rows = KERNEL.explain("sm_90a").layout("total").text().splitlines()
    assert len(rows) == 64
    for row, line in enumerate(rows):
        for column, cell in enumerate(line.split()[1:]):
            lane = row % 8 * 4 + column % 8 // 2
            register = column // 8 * 4 + row % 16 // 8 * 2 + column % 2
            assert cell == f"w{row // 16}.L{lane}.r{register}"


def test_the_picture_of_a_shared_tile_shows_its_swizzle():
    _, _, *rows = KERNEL.explain("sm_90a").layout("b_tile").text(8, 1).splitlines()
    assert [row.split()[1] for row in rows] == [f"{72 * n}.b{4 * n}" for n in range(8)]
    with pytest.raises(ValueError, match=r"`totl` has no layout on sm_90a.*matmul\.total"):
        KERNEL.explain("sm_90a").layout("totl")


def test_the_warp_partition_and_the_stages_are_the_authors():
    def warps(policy):
        explanation = matmul.compile(m=128, n=128, k=128, block=128, policy=policy).explain(
            "gfx942"
        )
        return re.search(r"warps (\[.*?\])", "".join(explanation.passes.values()))[1]

    assert warps(T.GemmWarpPolicy.FullRow) == "[2, 1]"
    assert warps(T.GemmWarpPolicy.FullCol) == "[1, 2]"
    passes = matmul.compile(m=128, n=128, k=512, stages=5).explain("sm_90a").passes
    assert " ring 5" in "".join(passes.values())


def test_everything_is_saved(tmp_path):
    dumping = tlt.jit(matmul.func, target="gfx942", debug_root_path=tmp_path / "dumps")
    dumping.compile(m=64, n=64, k=64)
    files = {path.name: path.read_text() for path in (tmp_path / "dumps").iterdir()}
    assert {"report.txt", "dataflow.dot", "matmul.hip", "matmul.01.bind.tile"} < files.keys()
    assert "user_kernels.py:" in files["report.txt"]
    picture = ElementTree.fromstring(files["matmul.total.svg"])
    assert len(picture.findall("{*}rect")) == 64 * 64
