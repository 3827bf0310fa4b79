"""What a call costs the host: when it is warm, and when it is a process's first."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tilelang_torch as tlt
from tilelang_torch import _compiler
from tilelang_torch._base import ranking, timing
from tilelang_torch._commands import inspect

FIRST_CALL = """
import time, torch, tilelang_torch
a = torch.randn({shape}, dtype={dtype}, device="{device}")
a.sum().item()
start = time.perf_counter()
torch.ops.tilelang.{call}
print(time.perf_counter() - start)
"""
FIRST_CALLS = {
    "flash_attn": ((1, 16, 4096, 128), "flash_attn(a, a, a)"),
    "gemm": ((4096, 4096), "gemm(a, a.T)"),
}
NEW_SCORE_FUNCTIONS = """
import time, torch, tilelang_torch
from torch.nn.attention.flex_attention import create_block_mask

_, heads, length, _ = shape = {shape}
q, k, v, grad_out = (torch.randn(shape, dtype={dtype}, device="{device}") for _ in range(4))
leaves = [each.requires_grad_() for each in (q, k, v)]
slopes, biases = torch.rand(heads, device=q.device), torch.rand(heads, 2 * length, device=q.device)
mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, q.device)
functions = dict(
    ALiBi=lambda score, b, h, i, j: score + slopes[h] * (j - i),
    softcap=lambda score, b, h, i, j: 30 * torch.tanh(score / 30),
    table=lambda score, b, h, i, j: score + biases[h, i - j + length],
)
torch.autograd.grad(2 * q, q, grad_out)  # Autograd's own first call is slow.

def now():
    grad_out[0, 0, 0, 0].item()  # Waits for a GPU.
    return time.perf_counter()

for name, function in functions.items():
    start = now()
    out = tilelang_torch.flex_attention(q, k, v, function, mask)
    middle = now()
    torch.autograd.grad(out, leaves, grad_out)
    print(name, middle - start, now() - middle)
"""


def report_warm_calls(randn: Callable[..., Tensor], rounds: int) -> None:
    """Few enough calls that a GPU's queue never fills, so the host never waits for it."""
    q, x = randn(1, 1, 64, 64), randn(64, 64)
    calls: dict[str, timing.Call] = {
        "flash_attn": partial(torch.ops.tilelang.flash_attn, q, q, q),
        "our sdpa": partial(tlt.scaled_dot_product_attention, q, q, q),
        "PyTorch's sdpa": partial(F.scaled_dot_product_attention, q, q, q),
        "gemm": partial(torch.ops.tilelang.gemm, x, x.T),
        "mm": partial(torch.mm, x, x.T),
    }

    def after_draining(call: timing.Call) -> float:
        call()
        if q.is_cuda:
            torch.cuda.synchronize()
        return timing.host_timer(call, 200)()

    print("host: microseconds a call")
    timers = {name: partial(after_draining, call) for name, call in calls.items()}
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            seconds = timing.medians(timers, 3 * rounds)
        times = "  ".join(f"{name} {each * 1e6:.1f}" for name, each in seconds.items())
        print(f"  {mode.__name__:16} {times}")


def report_first_calls(device: torch.device, dtype: torch.dtype) -> None:
    """Each figure but our compiler's is from a new process. On a GPU it ends at the launch."""
    print("first call: milliseconds")
    for operator, (large, call) in FIRST_CALLS.items():
        shape = large if device.type == "cuda" else tuple(min(size, 128) for size in large)
        script = FIRST_CALL.format(shape=shape, dtype=dtype, device=device, call=call)
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = (float(output_of(script, cache)) for _ in "12")
        ours = compiler_seconds(operator, shape, device, dtype)
        print(
            f"  {operator:16} cold {cold * 1e3:.0f}, of which our compiler {ours * 1e3:.0f}; "
            f"from the disk cache {cached * 1e3:.1f}"
        )


def report_new_score_functions(device: torch.device, dtype: torch.dtype, is_tiny: bool) -> None:
    """One new process meets them in turn, so the first also pays for what they all share."""
    shape = (2, 16, 8192, 128) if device.type == "cuda" and not is_tiny else (2, 2, 384, 16)
    script = NEW_SCORE_FUNCTIONS.format(shape=shape, dtype=dtype, device=device)
    print(f"flex-first: milliseconds for a new score function's first call, at {shape}")
    with tempfile.TemporaryDirectory() as cache:
        lines = output_of(script, cache).splitlines()
    for name, forward, backward in map(str.split, lines):
        print(
            f"  {name:16} forward {float(forward) * 1e3:.0f}, backward {float(backward) * 1e3:.0f}"
        )


def output_of(script: str, cache: str) -> str:
    """Of a new process whose kernel caches, ours and CUDA's, are in that folder."""
    caches = {"TILELANG_TORCH_CACHE_DIR": f"{cache}/ours", "CUDA_CACHE_PATH": f"{cache}/cuda"}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env={**os.environ, **caches}, text=True)


def compiler_seconds(
    operator: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> float:
    """To rank the configurations, and to turn the program into source."""
    a = torch.empty(shape, dtype=dtype, device="meta")
    runtime = "hip" if torch.version.hip else "cuda"
    on_gpu = device.type == "cuda"
    target = _compiler.Gpu(runtime).architecture if on_gpu else _compiler.runnable_cpu_targets()[0]
    with ranking.trial(_compiler.Trial()) as seen:
        forward = torch.ops.tilelang.flash_attn_forward.default, a, a, a, None, 0, None, False, None
        call = (torch.ops.tilelang.gemm.default, a, a.T) if operator == "gemm" else forward
        (program,) = inspect.programs_for(target, *call)
    _compiler.forget_tuned_configurations()
    assert seen.task is not None
    start = time.perf_counter()
    seen.task.chosen()
    _compiler.sources(*program, target)
    return time.perf_counter() - start
