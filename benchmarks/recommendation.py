"""How far the recommendation falls short of the tuner, on shapes that its model was not fitted to.

python benchmarks/recommendation.py
"""

import statistics
import tempfile
from typing import Any

import torch

import tilelang_torch as tlt
from tilelang_torch import _compiler
from tilelang_torch._base.cases import Sample
from tilelang_torch._commands import demo
from tilelang_torch._families import SUBJECTS

UNSEEN: list[tuple[str, tuple[int, ...], dict[str, Any]]] = [
    ("gemm", (3072, 3072, 3072), {}),
    ("gemm", (2048, 11008, 4096), {}),
    ("gemm", (768, 2304, 768), {}),
    ("gemm", (32, 8192, 8192), {}),
    ("gemm", (320, 5120, 13824), {}),
    ("gemm", (16384, 1024, 2048), {}),
    ("flash_attn", (2, 32, 2048, 128), {"causal": True}),
    ("flash_attn", (8, 20, 1500, 64), {}),
    ("flash_attn", (1, 24, 3000, 96), {"causal": True}),
    ("flash_attn_backward", (8, 12, 2048, 64), {"causal": True}),
]


def main() -> None:
    device = demo.best_device()
    _compiler.forget_tuned_configurations()
    print(f"{demo.describe(device)}; the recommendation's time over the tuner's best")
    ratios = []
    for operator, shape, options in UNSEEN:
        sample = Sample(SUBJECTS[operator], shape, **options)
        call = sample.call(torch.randn, device)
        with tempfile.TemporaryDirectory() as folder:
            found = tlt.tune(operator, file=f"{folder}/tuning.json", seconds=60, **call)
        assert found.recommended_microseconds, "the recommendation failed"
        ratios.append(found.recommended_microseconds / found.microseconds)
        print(f"  {sample!s:53} {ratios[-1]:.3f}", flush=True)
    print(f"  geometric mean {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
