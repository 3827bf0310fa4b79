"""Times our kernels beside each of PyTorch's backends, interleaved in one run.

    python benchmarks/compare.py                            # every suite, on the best device
    python benchmarks/compare.py attention --shape 4,16,4096,128
    python benchmarks/compare.py gemm --shape 4096,4096,4096 --dtype float16

Our result must meet the accuracy rule before it is timed. A figure is the median of the rounds;
on a GPU a round is one replay of a graph of about 4 ms. `host` times tiny calls without graphs.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilelang_torch as tlt
from tilelang_torch import _accuracy, _demo, _timing
from tilelang_torch.__main__ import sizes

Shape = tuple[int, ...]

# Batch, heads, length and head size; then M, N and K of x @ w.T.
GPU_SHAPES: dict[str, list[Shape]] = {
    "attention": [
        (16384 // length, 2048 // size, length, size)
        for size in (64, 128, 256)
        for length in (1024, 4096, 16384)
    ],
    "gemm": [
        *((size, size, size) for size in (1024, 2048, 4096, 8192)),
        (4096, 6144, 4096),
        (4096, 4096, 14336),
        (16, 4096, 4096),
    ],
}
CPU_SHAPES: dict[str, list[Shape]] = {
    "attention": [(1, 12, 128, 64), (1, 8, 1024, 64), (1, 4, 2048, 128)],
    "gemm": [(256, 256, 256), (1024, 1024, 1024), (128, 3072, 768), (1, 3072, 768)],
}
ATTENTION_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
MOST_SCORES_FOR_MATH = 2**30  # That backend holds them all, in float32, several times over.


@dataclass
class Case:
    label: str
    flop: float
    calls: dict[str, _timing.Call]  # The first is "ours".


def runs(call: _timing.Call) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            call()
        except RuntimeError:
            return False
    return True


def pytorch_attention(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def check_attention(out: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> None:
    """Checks the first and the last head by the rule, and that every other is finite."""
    assert out.isfinite().all(), "the result is not finite"
    for i in (0, -1):
        head_out, head_q, head_k, head_v = (tensor[i, i][None] for tensor in (out, q, k, v))
        _accuracy.check(
            head_out, _accuracy.plain_attention, head_q, head_k, head_v, is_causal=causal
        )


def attention_cases(shape: Shape, randn: Callable[..., Tensor]) -> Iterator[Case]:
    batch, heads, length, size = shape
    q, k, v = (randn(batch, length, heads, size).transpose(1, 2) for _ in range(3))
    scores = batch * heads * length**2
    for causal in (False, True):
        ours = partial(tlt.scaled_dot_product_attention, q, k, v, is_causal=causal)
        check_attention(ours(), q, k, v, causal)
        calls: dict[str, _timing.Call] = {"ours": ours}
        for name, backend in ATTENTION_BACKENDS.items():
            theirs = partial(pytorch_attention, backend, q, k, v, causal=causal)
            if (name != "math" or scores < MOST_SCORES_FOR_MATH) and runs(theirs):
                calls[name] = theirs
        yield Case(f"{shape}{' causal' * causal}", 4 * scores * size / (1 + causal), calls)


def gemm_cases(shape: Shape, randn: Callable[..., Tensor]) -> Iterator[Case]:
    m, n, k = shape
    x, w = randn(m, k), randn(n, k)
    ours = partial(torch.ops.tilelang.gemm, x, w.T)
    _accuracy.check(ours(), _accuracy.plain_gemm, x, w.T)
    yield Case(str(shape), 2 * m * n * k, {"ours": ours, "matmul": partial(torch.matmul, x, w.T)})


SUITES = {"attention": (attention_cases, 4), "gemm": (gemm_cases, 3)}


def report_speed(case: Case, device: torch.device, rounds: int) -> None:
    seconds = _timing.race(case.calls, device, rounds)
    scale = 1e12 if device.type == "cuda" else 1e9
    rates = "  ".join(f"{name} {case.flop / each / scale:6.1f}" for name, each in seconds.items())
    ours = seconds.pop("ours")
    best = min(seconds, key=seconds.__getitem__)
    print(f"  {case.label:32} {seconds[best] / ours:5.2f}x {best:10} {rates}", flush=True)


def report_host_time(randn: Callable[..., Tensor], rounds: int) -> None:
    """Few enough calls that a GPU's queue never fills, so the host never waits for it."""
    q, x = randn(1, 1, 8, 64), randn(8, 64)
    calls: dict[str, _timing.Call] = {
        "flash_attn": partial(torch.ops.tilelang.flash_attn, q, q, q),
        "our sdpa": partial(tlt.scaled_dot_product_attention, q, q, q),
        "PyTorch's sdpa": partial(F.scaled_dot_product_attention, q, q, q),
        "gemm": partial(torch.ops.tilelang.gemm, x, x.T),
        "matmul": partial(torch.matmul, x, x.T),
    }

    def after_draining(call: _timing.Call) -> float:
        call()
        if q.is_cuda:
            torch.cuda.synchronize()
        return _timing.host_timer(call, 200)()

    timers = {name: partial(after_draining, call) for name, call in calls.items()}
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            seconds = _timing.medians(timers, rounds)
        times = "  ".join(f"{name} {each * 1e6:.1f}" for name, each in seconds.items())
        print(f"  {mode.__name__:16} {times}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help="attention, gemm or host")
    parser.add_argument("--shape", action="append", type=sizes, help="may be repeated")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--device", type=torch.device)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - {*SUITES, "host"}:
        parser.error(f"no suite is named {unknown.pop()}; choose attention, gemm or host")
    suites = arguments.suites or [*SUITES, "host"]
    for shape in arguments.shape or []:
        if len(shape) not in [SUITES[suite][1] for suite in suites if suite in SUITES]:
            parser.error(f"--shape {shape} suits no chosen suite: attention takes 4 sizes, gemm 3")

    device = arguments.device or _demo.best_device()
    on_gpu = device.type == "cuda"
    if on_gpu and device.index is not None:
        torch.cuda.set_device(device)
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if on_gpu else "float32"))
    randn = partial(torch.randn, dtype=dtype, device=device)
    torch.manual_seed(0)
    print(f"{_demo.describe(device)}; PyTorch {torch.__version__}; {dtype}")
    for suite in suites:
        if suite == "host":
            print("host: microseconds a call")
            report_host_time(randn, arguments.rounds)
            continue
        print(f"{suite}: ours over PyTorch's best, then {'TFLOP/s' if on_gpu else 'GFLOP/s'}")
        cases, rank = SUITES[suite]
        for shape in arguments.shape or (GPU_SHAPES if on_gpu else CPU_SHAPES)[suite]:
            for case in cases(shape, randn) if len(shape) == rank else ():
                report_speed(case, device, arguments.rounds)


if __name__ == "__main__":
    main()
