"""What `doctor` says of machines that lack one thing or another."""

import contextlib
import io
import re

import stand_ins
from support.helpers import CACHE_VARIABLE
from support.processes import run_alone
from tilelang_torch.__main__ import main


def doctor():
    """Its output, and its complaint."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main(["doctor"])
        except SystemExit as complaint:
            return output.getvalue(), str(complaint)
    return output.getvalue(), None


def without_gpus(tmp_path):
    absent = tmp_path / "absent.so"
    return {"TILELANG_TORCH_HIP_RUNTIME": absent, "TILELANG_TORCH_CUDA_DRIVER": absent}


def test_a_cpu_with_a_compiler_is_healthy(tmp_path):
    settings = {CACHE_VARIABLE: tmp_path / "cache", **without_gpus(tmp_path)}
    output, complaint = run_alone(doctor, **settings)
    assert complaint is None
    assert re.search(r"ok +cpu +for `warm`: --card \w+ --processors 1\n", output)
    assert re.search(r"ok +\w+ +\S+, which compiled a kernel", output)
    assert re.search(r"note +cuda .* Set it to the path of libcuda.so.1", output)
    assert re.search(rf"ok +cache +{tmp_path}/cache: 0 programs", output)


def test_a_broken_compiler_and_an_unwritable_cache(tmp_path):
    settings = stand_ins.compiler(tmp_path / "c++", "echo 'as: not found'; exit 1")
    settings |= {CACHE_VARIABLE: tmp_path / "c++" / "cache", **without_gpus(tmp_path)}
    output, complaint = run_alone(doctor, **settings)
    assert "there is a problem with" in complaint
    assert re.search(r"PROBLEM .*c\+\+ could not compile.*\n +as: not found", output)
    assert re.search(r"note +cache .*\n +It cannot be written: Not a directory", output)


def test_gpus_that_pytorch_cannot_use_and_a_bad_bundle(tmp_path):
    output, complaint = run_alone(
        doctor,
        TILELANG_TORCH_HIP_RUNTIME=stand_ins.hip_runtime(),
        TILELANG_TORCH_CUDA_DRIVER=tmp_path / "absent.so",
        TILELANG_TORCH_HIP_COMPILER="clang",
        TILELANG_TORCH_CLANG=tmp_path / "absent",
        TILELANG_TORCH_BUNDLE=tmp_path,
        STAND_IN_HIP_DEVICES="gfx942 228 gfx1030 48",
        HIP_VISIBLE_DEVICES=-1,
    )
    assert "a problem with hip:0, bundle." in complaint
    assert re.search(r"ok +hip +HIP 7.0.0 \(", output)
    assert re.search(r"--card gfx942 --processors 228\n .* Install a ROCm build", output)
    assert re.search(r"note +hip:1 .* is gfx1030. Kernels exist for", output)
    assert re.search(r"note +gfx942 +TILELANG_TORCH_CLANG is", output)  # A bundle may do.
    assert re.search(r"PROBLEM +bundle .* has no file `manifest`", output)
    assert f"TILELANG_TORCH_BUNDLE={tmp_path}\n" in output
