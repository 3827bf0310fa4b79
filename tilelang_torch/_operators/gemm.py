"""The matrix products' operators, and their fake kernels for tracing."""

import torch
from torch import Tensor

from . import autocast
from .library import library, require_one_device

gemm = torch.ops.tilelang.gemm.default


def _fake_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    require_one_device("gemm", a=a, b=b, bias=bias)
    if min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"gemm: a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}. "
            "Give them the shapes (..., M, K) and (..., K, N)."
        )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]))


torch.library.register_fake(gemm, _fake_gemm, lib=library)
autocast.register(gemm)
