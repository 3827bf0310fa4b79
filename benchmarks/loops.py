"""Loops of many kinds, timed with the scheduler and without, beside its prediction of a step.

    python benchmarks/loops.py

Each gives all of an H100's processors the same work, in loops so long that little else counts.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from plain_attention import example
from torch import Tensor

import tilelang_torch as tlt
import tilelang_torch.language as T
from tilelang_torch import _compiler
from tilelang_torch._base import accuracy, ranking, timing
from tilelang_torch._commands import demo

PROCESSORS = 132
LENGTH = PROCESSORS * 128
FASTEST, AS_WRITTEN = 0, 1  # The compiler's `schedule` option.


class Loop(NamedTuple):
    kernel: tlt.JITKernel
    arguments: tuple[Tensor, ...]
    steps: int
    """That each processor takes."""


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype) * scale


@tlt.jit
def gated_pair(x: Any, gate: Any, up: Any) -> Any:
    """`silu(x @ gate.T) * (x @ up.T)`, with an accumulator for each product."""
    m, n, k = T.const("m, n, k")
    x: T.Tensor((m, k), T.bfloat16)
    gate: T.Tensor((n, k), T.bfloat16)
    up: T.Tensor((n, k), T.bfloat16)
    out = T.empty((m, n), T.bfloat16)
    with T.Kernel(m // 128, n // 128, threads=256) as (row, column):
        x_tile, gate_tile, up_tile = [T.alloc_shared((128, 64), T.bfloat16) for _ in range(3)]
        gates, values = [T.alloc_fragment((128, 128), T.float32) for _ in range(2)]
        T.clear(gates)
        T.clear(values)
        for step in T.Pipelined(k // 64, num_stages=4):
            T.copy(x[row * 128, step * 64], x_tile)
            T.copy(gate[column * 128, step * 64], gate_tile)
            T.copy(up[column * 128, step * 64], up_tile)
            T.gemm(x_tile, gate_tile, gates, transpose_B=True)
            T.gemm(x_tile, up_tile, values, transpose_B=True)
        for i, j in T.Parallel(128, 128):
            values[i, j] *= gates[i, j] * T.sigmoid(gates[i, j])
        T.copy(values, out[row * 128, column * 128])
    return out


def pair() -> Loop:
    arguments = randn(12 * 128, 16384), *randn(2, 11 * 128, 16384, scale=0.01)
    return Loop(gated_pair.compile(*arguments), arguments, 16384 // 64)


def attention(size: int, rows: int, keys: int) -> Loop:
    shape = 1, rows // 64, LENGTH, size
    kernel = example("flash_attention")(*shape, False, "bfloat16", rows, keys, 2, 2 * rows)
    return Loop(kernel, tuple(randn(3, *shape)), 2 * LENGTH // keys)


def gradients(size: int) -> Loop:
    shape, rows = (1, 1, LENGTH, size), 8192 // size
    kernel = example("flash_attention_backward")(*shape, False, "bfloat16", rows, 128)
    q, k, v, grad_out = randn(4, *shape)
    out, maxima, sums = torch.ops.tilelang.flash_attn_forward(q, k, v, None, 0, None, False, None)
    return Loop(kernel, (q, k, v, out, maxima * size**-0.5 + sums.log(), grad_out), LENGTH // rows)


def mlp(width: int) -> Loop:
    weights = (randn(*shape, scale=0.1) for shape in [(16384, width)] * 2 + [(width, 16384)])
    arguments = randn(LENGTH, width), *weights
    return Loop(example("gated_mlp").compile(*arguments), arguments, 16384 // 64)


def linear(size: int, stages: int) -> Loop:
    """Twelve blocks share a head's queries and keys, so that memory does not set the pace."""
    half = partial(randn, PROCESSORS // 12, 16384, dtype=torch.float16, scale=0.1)
    arguments = half(size), half(size), half(12 * 64)
    kernel = example("linear_attention").compile(*arguments, 64, 64, stages)
    return Loop(kernel, arguments, 16384 // 64)


def mla(latent: int, keys: int, stages: int) -> Loop:
    """Four blocks of 64 heads share a cache."""
    half = partial(randn, PROCESSORS // 4, dtype=torch.float16)
    arguments = half(256, latent), half(256, 64), half(16384, latent), half(16384, 64)
    kernel = example("mla_decode").compile(*arguments, 1, 64, keys, stages)
    return Loop(kernel, arguments, 16384 // keys)


LOOPS: dict[str, Callable[[], Loop]] = {
    "attention, size 128, 128 x 128": partial(attention, 128, 128, 128),
    "attention, size 128, 128 x 64": partial(attention, 128, 128, 64),
    "attention, size 64, 192 x 128": partial(attention, 64, 192, 128),
    "attention, size 256, 128 x 64": partial(attention, 256, 128, 64),
    "attention, size 96, 64 x 128": partial(attention, 96, 64, 128),
    "backward, size 128": partial(gradients, 128),
    "backward, size 64": partial(gradients, 64),
    "gated pair": pair,
    "gated MLP, width 128": partial(mlp, 128),
    "gated MLP, width 64": partial(mlp, 64),
    "linear attention, 128, 2 stages": partial(linear, 128, 2),
    "linear attention, 128, 4 stages": partial(linear, 128, 4),
    "linear attention, 64, 4 stages": partial(linear, 64, 4),
    "linear attention, 256, 2 stages": partial(linear, 256, 2),
    "MLA, latent 512, 64 keys, 2 stages": partial(mla, 512, 64, 2),
    "MLA, latent 512, 32 keys, 4 stages": partial(mla, 512, 32, 4),
    "MLA, latent 256, 64 keys, 4 stages": partial(mla, 256, 64, 4),
}


def run(loop: Loop, schedule: int) -> Iterator[Tensor]:
    trial = _compiler.Trial()
    trial.options.schedule = schedule
    with ranking.trial(trial):
        results = loop.kernel(*loop.arguments)
    return iter([results] if isinstance(results, Tensor) else results)


def main() -> None:
    device = torch.device("cuda")
    print(f"{demo.describe(device)}; nanoseconds a step")
    print(f"  {'':36}{'as written':>11}{'scheduled':>11}{'gain':>7}{'predicted':>11}{'error':>7}")
    for name, make in LOOPS.items():
        loop = make()
        for scheduled, written in zip(run(loop, FASTEST), run(loop, AS_WRITTEN), strict=True):
            accuracy.check_against(scheduled, written)
        calls = {str(each): partial(run, loop, each) for each in (AS_WRITTEN, FASTEST)}
        off, on = (1e9 * each / loop.steps for each in timing.race(calls, device).values())
        predicted = int(re.findall(r"cycles, or (\d+) ns", loop.kernel.explain().report)[0])
        error = predicted / on - 1
        print(f"  {name:36}{off:11.0f}{on:11.0f}{off / on:7.2f}{predicted:11}{error:+7.0%}")


if __name__ == "__main__":
    main()
