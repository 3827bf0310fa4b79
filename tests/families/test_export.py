"""torch.export, AOTInductor, and a C++ program with no Python in its process."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilelang_torch as tlt
from support.helpers import CACHE_VARIABLE, ROOT, each, flash_attn, gemm, on, our_kernels

LENGTH = {"x": {1: torch.export.Dim("length", min=2, max=512)}}


class Unchanged(nn.Module):
    """It names none of our operators, and leaves Inductor no kernel of its own to build."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        heads = x.unflatten(2, (4, 16)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        attended = attended.transpose(1, 2).flatten(2)
        return x + self.down(F.silu(self.gate(attended)) * self.up(attended))


class Direct(Unchanged):
    """The same function, in our operators."""

    def forward(self, x):
        heads = x.unflatten(2, (4, 16)).transpose(1, 2)
        attended = flash_attn(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        up = {"up": self.up.weight.T, "up_bias": self.up.bias}
        hidden = gemm(attended, self.gate.weight.T, self.gate.bias, "silu", **up)
        return gemm(hidden, self.down.weight.T, self.down.bias, residual=x)


def sequence(place, length):
    return torch.linspace(-1, 1, length * 64, device=place.device).view(1, length, 64)


def check_lengths(place, function, model):
    for length in (100, 37):
        x, before = sequence(place, length), tlt.stats().launches
        with our_kernels(), torch.no_grad():
            torch.testing.assert_close(function(x), Unchanged.forward(model, x), atol=1e-4, rtol=0)
        assert tlt.stats().launches - before >= 3


@each("strict", [False, True])
@on("cpu", "gpu")
def test_an_exported_program_is_saved_and_trains(place, strict, tmp_path):
    model, x = Direct().to(place.device), sequence(place, 100)
    program = torch.export.export(model, (x,), dynamic_shapes=LENGTH, strict=strict)
    for form in (program, program.run_decompositions()):
        torch.export.save(form, tmp_path / "program.pt2")
        loaded = torch.export.load(tmp_path / "program.pt2").module()
        check_lengths(place, loaded, model)
        x.requires_grad_()
        gradients = [torch.autograd.grad(each(x).sum(), x) for each in (loaded, model)]
        torch.testing.assert_close(*gradients)


def run(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


@on("cpu", "gpu")
def test_ahead_of_time_in_python_and_in_cpp(place, tmp_path, lacking):
    model, x = Unchanged().to(place.device), sequence(place, 100)
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, (x,), dynamic_shapes=LENGTH),
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs=tlt.inductor_options(force=True),
    )
    check_lengths(place, torch._inductor.aoti_load_package(package), model)

    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if cmake is None:
        lacking("the example needs CMake")
    build, cache = tmp_path / "build", tmp_path / "cache"
    prefix = f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}"
    try:
        run(cmake, "-S", ROOT / "examples/libtorch", "-B", build, prefix)
    except AssertionError as error:
        if "Caffe2 version uses CUDA but I cannot find" in str(error):
            lacking("with a PyTorch for CUDA, the example needs the CUDA toolkit")
        raise
    run(cmake, "--build", build)
    library = Path(tlt.__file__).with_name("libtilelang_ops.so")
    environment = {**os.environ, CACHE_VARIABLE: str(cache), "LD_DEBUG": "files"}
    process = run(build / "tilelang_from_cpp", library, place.device.type, package, env=environment)

    loaded = set(re.findall(r"file=(?:\S*/)?(\S+)", process.stderr))
    assert library.name in loaded
    assert not [name for name in loaded if "python" in name]
    assert any(cache.iterdir())
    errors = re.findall(r"(\w+) differs from PyTorch by (\S+)", process.stdout)
    assert [name for name, error in errors if float(error) < 1e-4] == ["flash_attn", "gemm"]
    norm = float(re.search(r"has norm (\S+)", process.stdout)[1])
    assert norm == pytest.approx(model(x).norm().item(), rel=1e-4)
