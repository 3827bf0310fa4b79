"""Loads the library that registers the operators."""

from pathlib import Path

import torch

OLDEST_TORCH = (2, 10)
TORCH_RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])


def load() -> None:
    if TORCH_RELEASE < OLDEST_TORCH:
        raise ImportError(
            f"tilelang_torch needs PyTorch 2.10 or later, and this is {torch.__version__}. "
            "Upgrade it as https://pytorch.org/get-started describes."
        )
    library = Path(__file__).parents[1] / "libtilelang_ops.so"
    if not library.exists():
        raise ImportError(
            f"tilelang_torch is not built: {library} is missing. "
            "Run `./run build` in the repository, and use .venv/bin/python."
        )
    torch.ops.load_library(str(library))
