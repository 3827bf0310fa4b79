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

UNSEEN = [
    ("gemm", (3072, 3072, 3072), False),
    ("gemm", (2048, 11008, 4096), False),
    ("gemm", (768, 2304, 768), False),
    ("gemm", (32, 8192, 8192), False),
    ("gemm", (320, 5120, 13824), False),
    ("gemm", (16384, 1024, 2048), False),
    ("flash_attn", (2, 32, 2048, 128), True),
    ("flash_attn", (8, 20, 1500, 64), False),
    ("flash_attn", (1, 24, 3000, 96), True),
    ("flash_attn_backward", (8, 12, 2048, 64), True),
]


def main() -> None:
    device = demo.best_device()
    _compiler.forget_tuned_configurations()
    print(f"{demo.describe(device)}; the recommendation's time over the tuner's best")
    ratios = []
    for operator, shape, causal in UNSEEN:
        options: Any = {"causal": True} if causal else {}
        call = Sample(SUBJECTS[operator], shape, **options).call(torch.randn, device)
        with tempfile.TemporaryDirectory() as folder:
            found = tlt.tune(operator, file=f"{folder}/tuning.json", seconds=60, **call)
        assert found.recommended_microseconds, "the recommendation failed"
        ratios.append(found.recommended_microseconds / found.microseconds)
        print(f"  {operator:20} {f'{shape}' + ' causal' * causal:32} {ratios[-1]:.3f}", flush=True)
    print(f"  geometric mean {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
