"""The matrix products' operators, and their fake kernels for tracing."""

import torch
from torch import Tensor

from ... import _compiler
from ..._base import autocast
from ..._base.library import Call, register_fake

gemm = torch.ops.tilelang.gemm.default
gemm_forward = torch.ops.tilelang.gemm_forward.default
scaled_gemm = torch.ops.tilelang.scaled_gemm.default

FLOAT8_FORMATS = {
    target: torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn
    for target in _compiler.flagship_gpus()
}
"""A format that `scaled_gemm` multiplies on each GPU. A target without instructions takes both."""


def _empty_product(operator: str, a: Tensor, b: Tensor) -> Tensor:
    if min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"{operator}: a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}. "
            "Give them the shapes (..., M, K) and (..., K, N)."
        )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]))


def _fake_gemm_forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    out = _empty_product("gemm", call["a"], call["b"])
    return out, torch.empty_like(out), out.new_empty(0 if call["up"] is None else out.shape)


def _fake_scaled_gemm(call: Call) -> Tensor:
    out = _empty_product("scaled_gemm", call["a"], call["b"])
    return torch.empty_like(out, dtype=call["out_dtype"])


register_fake(gemm, lambda call: _fake_gemm_forward(call)[0])
register_fake(gemm_forward, _fake_gemm_forward)
register_fake(scaled_gemm, _fake_scaled_gemm)
autocast.register(gemm)
