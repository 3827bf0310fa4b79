"""FlashAttention as a TileLang user writes it, beside our shipped kernel and PyTorch's.

python benchmarks/plain_attention.py [--shape 4,16,4096,128] [--tiles 128,128,2,256]
"""

import argparse
import runpy
from functools import partial
from pathlib import Path

import torch

from tilelang_torch.__main__ import sizes
from tilelang_torch._base import accuracy, timing
from tilelang_torch._commands import demo
from tilelang_torch._families.attention.formulas import plain_attention

EXAMPLE = Path(__file__).parents[1] / "examples/kernels/flash_attention.py"
TILES = [(128, 64, 2, 256), (128, 128, 2, 256)]  # The example's, and TileLang's choice on Hopper.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=demo.best_device())
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--shape", type=sizes, default=(4, 16, 4096, 128))
    parser.add_argument(
        "--tiles", type=sizes, action="append", help="block_m,block_n,stages,threads"
    )
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    make_kernel = runpy.run_path(str(EXAMPLE))["flash_attention"]
    dtype = getattr(torch, options.dtype)
    q, k, v = torch.randn(3, *options.shape, dtype=dtype, device=options.device)
    print(f"{demo.describe(options.device)}; {options.dtype}, shape {options.shape}")
    for is_causal in (False, True):
        calls: dict[str, timing.Call] = {
            "shipped": partial(torch.ops.tilelang.flash_attn, q, k, v, is_causal=is_causal),
            "PyTorch": partial(
                torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=is_causal
            ),
        }
        for tiles in options.tiles or TILES:
            kernel = make_kernel(*options.shape, is_causal, options.dtype, *tiles)
            out, *inputs = (each[:1, :1] for each in (kernel(q, k, v), q, k, v))
            accuracy.check(out, plain_attention, *inputs, None, is_causal=is_causal)
            calls[f"plain {','.join(map(str, tiles))}"] = partial(kernel, q, k, v)
        seconds = timing.race(calls, options.device, options.rounds)
        for name, each in seconds.items():
            print(
                f"  {'causal' if is_causal else 'full':7}{name:22}{each * 1e6:10.1f} us"
                f"{seconds['shipped'] / each:7.2f}x the shipped kernel's speed"
            )


if __name__ == "__main__":
    main()
