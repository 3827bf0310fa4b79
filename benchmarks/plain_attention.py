"""FlashAttention as a TileLang user writes it, beside our shipped kernel and PyTorch's.

python benchmarks/plain_attention.py [backward | spellings] [--shape 4,16,4096,128]
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from typing import Any

import spellings
import torch
import torch.nn.functional as F
from torch import Tensor

from tilelang_torch.__main__ import sizes
from tilelang_torch._base import accuracy, timing
from tilelang_torch._commands import demo
from tilelang_torch._families.attention.formulas import plain_attention

EXAMPLES = Path(__file__).parents[1] / "examples/kernels"
TILES = [(128, 64, 2, 256), (128, 128, 2, 256)]  # The example's, and TileLang's choice on Hopper.

Calls = dict[str, timing.Call]


def example(name: str) -> Any:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


def forward_calls(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, options: Any) -> Calls:
    calls: Calls = {
        "shipped": partial(torch.ops.tilelang.flash_attn, q, k, v, is_causal=is_causal),
        "PyTorch": partial(F.scaled_dot_product_attention, q, k, v, is_causal=is_causal),
    }
    plain = partial(example("flash_attention"), *q.shape, is_causal, options.dtype)
    kernels = {f"plain {','.join(map(str, each))}": plain(*each) for each in options.tiles or TILES}
    if options.work == "spellings":
        spelt = partial(spellings.attention, *q.shape, is_causal, dtype=options.dtype)
        kernels = {name: spelt(name) for name in spellings.SPELLINGS}
    for name, kernel in kernels.items():
        out, *inputs = (each[:1, :1] for each in (kernel(q, k, v), q, k, v))
        accuracy.check(out, plain_attention, *inputs, None, is_causal=is_causal)
        calls[name] = partial(kernel, q, k, v)
    return calls


def backward_calls(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, options: Any) -> Calls:
    size, grad_out, rules = q.shape[3], torch.randn_like(q), (None, 0.0, None, is_causal, None)
    out, maxima, sums = torch.ops.tilelang.flash_attn_forward(q, k, v, *rules)
    arguments = grad_out, q, k, v, out, maxima, sums, *rules, False, False, False
    calls: Calls = {"shipped": partial(torch.ops.tilelang.flash_attn_backward, *arguments)}
    shipped = torch.ops.tilelang.flash_attn_backward(*arguments)
    for tiles in options.tiles or [(8192 // size, 128, 2, 256)]:
        kernel = example("flash_attention_backward")(*q.shape, is_causal, options.dtype, *tiles)
        call = partial(kernel, q, k, v, out, maxima * size**-0.5 + sums.log(), grad_out)
        for found, expected in zip(call(), shipped[:3], strict=True):
            accuracy.check_against(found, expected)
        calls[f"plain {','.join(map(str, tiles))}"] = call
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="?", choices=["forward", "backward", "spellings"])
    parser.add_argument("--device", type=torch.device, default=demo.best_device())
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--shape", type=sizes, default=(4, 16, 4096, 128))
    parser.add_argument(
        "--tiles", type=sizes, action="append", help="block_m,block_n,stages,threads"
    )
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    dtype = getattr(torch, options.dtype)
    q, k, v = torch.randn(3, *options.shape, dtype=dtype, device=options.device)
    print(f"{demo.describe(options.device)}; {options.dtype}, shape {options.shape}")
    for is_causal in (False, True):
        if options.work == "backward":
            calls = backward_calls(q, k, v, is_causal, options)
        else:
            calls = forward_calls(q, k, v, is_causal, options)
        seconds = timing.race(calls, options.device, options.rounds)
        for name, each in seconds.items():
            print(
                f"  {'causal' if is_causal else 'full':7}{name:22}{each * 1e6:10.1f} us"
                f"{seconds['shipped'] / each:7.3f}x the shipped kernel's speed"
            )


if __name__ == "__main__":
    main()
