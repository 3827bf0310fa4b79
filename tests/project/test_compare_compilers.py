"""The tool that compiles with each ROCm release's LLVM."""

import re
import subprocess
from pathlib import Path

import compare_compilers
from support.rocm_releases import NEWEST, OLDEST
from tilelang_torch import _compiler
from tilelang_torch._base.disassembly import disassemble

SOURCE = """
    extern "C" __attribute__((global)) void mark(int* out) { *out = 1000 + __clang_major__; }
"""


def compile_with(folder, *options):
    flags = ["--offload-arch=gfx942", "-O3", "-x", "hip", "-nogpuinc", "-nogpulib"]
    flags += ["--offload-device-only", *options, "-", "-o", folder / "mark.hsaco"]
    command = [_compiler.toolchain("gfx942").name, *flags]
    return subprocess.run(command, input=SOURCE, text=True, capture_output=True)


def test_a_release_compiles_as_itself(rocm, tmp_path):
    assert compile_with(tmp_path).returncode == 0
    assert hex(1000 + rocm.major) in disassemble((tmp_path / "mark.hsaco").read_bytes())
    assert "Unknown command line" in compile_with(tmp_path, "-mllvm", "-no-such-option").stderr


def test_each_release_is_another_compiler_to_the_cache(use_rocm):
    def identity(name):
        use_rocm(name)
        path = Path(_compiler.toolchain("gfx942").name).resolve()
        return path, path.stat().st_mtime_ns

    assert identity(OLDEST) == identity(OLDEST) != identity(NEWEST)


def test_the_table_and_the_status(use_rocm, monkeypatch, capsys):
    use_rocm(NEWEST)  # Which also restores the environment.
    arguments = ["--rocm", NEWEST, "--targets", "gfx942", "--wide", "--calls", "gemm 1x8192x8192$"]
    assert compare_compilers.main(arguments) == 0
    assert re.search(
        rf"{NEWEST} +gfx942 +0 +\d+ .* gemm 1x8192x8192: gemm\n", capsys.readouterr().out
    )

    def spill(*_):
        return [compare_compilers.Row("spiller", 24, 512, None)]

    monkeypatch.setattr(compare_compilers, "measure", spill)
    assert compare_compilers.main([*arguments, "--spills"]) == 1
    assert re.search(
        r"gfx942 +24 +512 .*: spiller\n.*(takes|substitute).*\n.* 1 had scratch",
        capsys.readouterr().out,
    )
