"""The matrix products under `torch.vmap`: the mapped dimension is one more batch dimension."""

from typing import Any

import torch

from .._shapes import with_rank
from .gemm import gemm
from .library import library
from .vmap import Dimensions, mapped_first


def _gemm(info: Any, dimensions: Dimensions, *arguments: Any) -> Any:
    pairs = list(zip(arguments, dimensions, strict=True))
    ranks = [tensor.dim() - (dimension is not None) for tensor, dimension in pairs[:2]]
    if min(ranks) < 2:
        raise RuntimeError(
            f"gemm: under vmap, a has {ranks[0]} dimensions and b has {ranks[1]}. "
            "Give each at least 2; unsqueeze a vector."
        )
    a, *others = (
        tensor if dimension is None else mapped_first(tensor, dimension, max(ranks))
        for tensor, dimension in pairs
    )
    if dimensions[0] is None and dimensions[1] is None:  # A bias may not enlarge the product.
        a = with_rank(a, max(ranks))
        a = a.expand(info.batch_size, *a.shape)
    return gemm(a, *others), 0


torch.library.register_vmap(gemm, _gemm, lib=library)
