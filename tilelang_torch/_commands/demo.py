"""Attention and GEMM on the best device present, then the MI300X kernel in the simulator."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import _compiler
from .._base import accuracy, timing
from .._base.state import simulate, stats
from .._families.attention.formulas import plain_attention
from .._families.gemm.formulas import plain_gemm
from .._families.gemm.operators import gemm
from .._integrations.sdpa.function import scaled_dot_product_attention


def best_device() -> torch.device:
    """The current GPU if we support it, or else the CPU."""
    if torch.cuda.is_available():
        one = torch.ones(1, 1, dtype=torch.bfloat16, device="cuda")
        try:
            gemm(one, one)
        except RuntimeError as error:
            print(f"Not using the GPU: {error}\n")
        else:
            return one.device
    return torch.device("cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"the CPU, {torch.get_num_threads()} threads"


def first_call(call: Callable[[], Tensor]) -> Tensor:
    before, start = stats(), time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    how = "compiled" if stats().compiles > before.compiles else "already compiled"
    print(f"  first call  {seconds:.2f} s ({how})")
    return result


def show_accuracy(worst: accuracy.Accuracy) -> None:
    error, allowed = worst
    print(f"  error       {error:.1e} against float64 in the worst row ({allowed:.1e} allowed)")


def show_speed(ours: timing.Call, theirs: timing.Call, flop: float, device: torch.device) -> None:
    seconds = timing.race({"ours": ours, "PyTorch": theirs}, device)
    unit, scale = ("TFLOP/s", 1e12) if device.type == "cuda" else ("GFLOP/s", 1e9)
    rates = ", ".join(f"{name} {flop / each / scale:.0f} {unit}" for name, each in seconds.items())
    print(f"  speed       {rates} ({seconds['PyTorch'] / seconds['ours']:.2f}x)")


def show_attention(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    print(f"\nCausal attention, {shape}, {dtype}")
    q, k, v = (torch.randn(shape, dtype=dtype, device=device) for _ in range(3))
    ours = partial(scaled_dot_product_attention, q, k, v, is_causal=True)
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True)
    # The reference holds every score in float64, so it gets only the last head.
    out, *inputs = (tensor[-1:, -1:] for tensor in (first_call(ours), q, k, v))
    show_accuracy(accuracy.check(out, plain_attention, *inputs, is_causal=True))
    show_speed(ours, theirs, 2 * q.numel() * shape[2], device)


def show_gemm(size: int, dtype: torch.dtype, device: torch.device) -> None:
    print(f"\nGEMM, {size} cubed, {dtype}")
    x, w = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(2))
    ours = partial(gemm, x, w.T)
    show_accuracy(accuracy.check(first_call(ours), plain_gemm, x, w.T))
    show_speed(ours, partial(torch.matmul, x, w.T), 2 * size**3, device)


def show_simulator(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    print(f"\nThe MI300X kernel in the simulator: causal attention, {shape}, {dtype}")
    q, k, v = (torch.randn(shape, dtype=dtype) for _ in range(3))
    with simulate("gfx942"):
        out = first_call(partial(scaled_dot_product_attention, q, k, v, is_causal=True))
    show_accuracy(accuracy.check(out, plain_attention, q, k, v, is_causal=True))
    counts = _compiler.take_simulator_statistics()
    print(
        f"  executed    {counts['matrix_instructions']} MFMAs and "
        f"{counts['shared_reads'] + counts['shared_writes']} LDS accesses, "
        f"with {counts['bank_conflicts']} bank conflicts and no race"
    )


@torch.inference_mode()
def run() -> None:
    torch.manual_seed(0)
    device = best_device()
    print(f"tilelang_torch on {describe(device)}, beside PyTorch {torch.__version__}")
    if device.type == "cuda":
        show_attention((4, 16, 4096, 128), torch.bfloat16, device)
        show_gemm(4096, torch.bfloat16, device)
    else:
        show_attention((1, 8, 1024, 64), torch.float32, device)
        show_gemm(1024, torch.float32, device)
    show_simulator((1, 2, 256, 128), torch.bfloat16)
