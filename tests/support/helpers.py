"""What the operators' tests share. The accuracy rule itself is _base.accuracy.check."""

import contextlib
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import tilelang_torch as tlt
from tilelang_torch import _compiler
from tilelang_torch._base import accuracy, ranking
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._families.gemm.formulas import plain_gemm

ROOT = Path(__file__).parents[2]
CACHE_VARIABLE = "TILELANG_TORCH_CACHE_DIR"
HALF_DTYPES = [torch.float16, torch.bfloat16]
DTYPES = [*HALF_DTYPES, torch.float32]

flash_attn = torch.ops.tilelang.flash_attn
gemm = torch.ops.tilelang.gemm


@dataclass(frozen=True)
class Place:
    name: str

    @property
    def simulated(self):
        return self.name not in ("cpu", "gpu")

    @property
    def device(self):
        return torch.device("cuda" if self.name == "gpu" else "cpu")

    def entered(self):
        """Brings calls on CPU tensors here. Under emulate.py, its target runs machine code."""
        if self.name == os.environ.get("EMULATED_TARGET"):
            return tlt.offload("hip")
        return tlt.simulate(self.name) if self.simulated else contextlib.nullcontext()

    def randn(self, *shape, dtype=torch.bfloat16):
        """The same numbers in every place."""
        return torch.randn(shape).to(self.device, dtype)

    def random_mask(self, *shape):
        """Keeps three keys in four."""
        return (torch.rand(shape) < 0.75).to(self.device)


def place_parameters(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name == "gpu")) for name in names]


PLACES = place_parameters("cpu", "gfx942", "sm_90a", "gpu")


def on(*names):
    """Limits a test's `place` fixture."""
    return pytest.mark.parametrize("place", place_parameters(*names), indirect=True)


def each(name, values):
    """Parametrises a test, with readable names for the cases."""
    labels = (getattr(value, "__name__", str(value)) for value in values)
    ids = [f"{name}={label.removeprefix('torch.').replace(' ', '')}" for label in labels]
    return pytest.mark.parametrize(name, values, ids=ids)


def unadapted():
    """Leaves a user's program the threads, stages and tiles that it was written with."""
    trial = _compiler.Trial()
    trial.adapts = False
    return ranking.trial(trial)


@contextlib.contextmanager
def our_kernels():
    """Insists on a launch, and on no fallback."""
    before = tlt.stats()
    yield
    assert tlt.stats().launches > before.launches
    assert tlt.stats().fallbacks == before.fallbacks


@contextlib.contextmanager
def deterministic_algorithms(mode=True):
    """This also fills new tensors with NaN, which shows an unwritten element."""
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def our_kernels_into_nan():
    with our_kernels(), deterministic_algorithms():
        yield


def configured(call, configuration):
    """A context in which such a call gets this configuration."""
    return ranking.trial(_compiler.Trial(ranking.task_of(call), configuration))


def check_attention(q, k, v, **options):
    with our_kernels_into_nan():
        out = flash_attn(q, k, v, **options)
    mask = options.pop("attn_mask", None)
    accuracy.check(out, plain_attention, q, k, v, mask, **options)
    return out


def check_gemm(a, b, bias=None):
    with our_kernels_into_nan():
        out = gemm(a, b, bias)
    accuracy.check(out, plain_gemm, a, b, bias)
    return out


def amid_nan(tensor, offset=0, padding=0):
    """A copy that starts `offset` elements into a buffer of NaN, with `padding` after each row."""
    *outer, rows, columns = tensor.shape
    padded = torch.Size([*outer, rows + 1, columns + padding])
    buffer = tensor.new_full((offset + padded.numel(),), torch.nan)
    return buffer[offset:].view(padded)[..., :rows, :columns].copy_(tensor)


def start_python(*arguments, **environment):
    """A new interpreter that imports this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": 1, **environment}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, output + errors
    return output


def start_script(code, **environment):
    """Runs code in a new process, with `torch` and `tlt` imported."""
    prologue = "import torch, tilelang_torch as tlt\n"
    return start_python("-c", prologue + textwrap.dedent(code), **environment)
