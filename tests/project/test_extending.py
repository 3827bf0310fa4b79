"""Follows docs/extending.md in a copy of the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import ROOT

BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
FILES = {
    found[1]: found[2] for each in BLOCKS if (found := re.match(r"\S+ (\S+/\S+)\n(.*)", each, re.S))
}
OBJECTS = "CMakeFiles/tilelang_ops.dir"

# An option with a tensor, beside the page's with a number.
TEMPERATURES = """
@T.function
def heat(score, distance, item, head, row, values: per_head("heat")):
    return T.if_then_else(distance > 0, score * values[item, head, row], T.max(score, -1.0))
"""

CHECKS = """
from tilelang_torch.__main__ import main
from tilelang_torch._families import FAMILIES

def plain(q, k, v, heat):
    distance = torch.arange(100)[:, None] - torch.arange(100)
    scores = 3 * torch.tanh(q @ k.mT / 32**0.5 / 3) * torch.exp(-distance.abs() / 20)
    scores = torch.where(distance > 0, scores * heat[:, None, None], scores.clamp(min=-1))
    return scores.softmax(-1) @ v

heat, options = torch.tensor([0.5, 2.0]), {"softcap": 3.0, "fade": 20.0}
wanted = plain(q, k, v, heat)
wanted = wanted, *torch.autograd.grad(wanted.square().sum(), (q, k, v))
with tlt.enabled(verify=True):
    out = torch.ops.tilelang.flash_attn(q, k, v, heat=heat, **options)
    found = out, *torch.autograd.grad(out.square().sum(), (q, k, v))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    out, _ = torch.ops.tilelang.flash_attn_with_lse(q, k, v, heat=heat, **options)
    torch.testing.assert_close(out, wanted[0], rtol=1e-4, atol=1e-4)

x, weight = torch.randn(70, 96), torch.randn(96)
compiled = torch.compile(torch.ops.tilelang.rms_norm, backend="aot_eager", fullgraph=True)
torch.testing.assert_close(compiled(x), torch.rms_norm(x, [96], None, 1e-6))
with tlt.simulate("gfx942"):
    torch.testing.assert_close(compiled(x, weight), torch.rms_norm(x, [96], weight, 1e-6))
(case,) = FAMILIES[-1].quick
inputs = case.inputs(torch.device("cpu"))
assert case.judge(inputs)(case.run(inputs))
main(["inspect", "rms_norm", "--shape", "64,96", "--target", "cpu"])
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def object_of(source):
    """A release compiles each folder as one file."""
    return f"{OBJECTS}/folders/{Path(source).parent}.cpp.o"


def build_operators(copy, changed):
    """Compiles only what the walk changes, and takes the rest from this checkout's build."""
    build = copy / "build"
    torch_folder = sys.modules["torch"].__path__[0]
    options = "-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"
    run("cmake", "-S", copy, "-B", build, "-G", "Ninja", *options)
    fresh = set(map(object_of, changed))
    run("ninja", "-C", build, "-j1", *fresh)
    built = {object_of(source.relative_to(ROOT)) for source in ROOT.glob("csrc/**/ops/*.cpp")}
    others = [ROOT / "build/release" / name for name in built - fresh]
    package = copy / "tilelang_torch"
    libraries = package / "libtilelang_core.so", f"{torch_folder}/lib/libtorch_cpu.so"
    objects = *others, *(build / name for name in fresh)
    run("c++", "-shared", *objects, *libraries, "-o", package / "libtilelang_ops.so")


def test_an_option_is_one_function_and_a_family_is_three_files(tmp_path):
    if not (ROOT / "build/release" / OBJECTS).exists():
        pytest.skip("this checkout was built elsewhere")
    for folder in ("cmake", "csrc", "kernels", "tilelang_torch"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    assert len(FILES) == 4
    for name, text in [*FILES.items(), ("kernels/score_options.py", TEMPERATURES)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(text)
    sources = [name for name in FILES if name.endswith(".cpp")]
    build_operators(tmp_path, [*sources, "csrc/families/attention/ops/score_options.cpp"])

    uses = [each for each in BLOCKS if not any(text in each for text in FILES.values())]
    script = "\n".join(["import torch, tilelang_torch as tlt", *uses, CHECKS])
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert "kernel rms_norm" in run(sys.executable, "-c", script, cwd=tmp_path, env=environment)
