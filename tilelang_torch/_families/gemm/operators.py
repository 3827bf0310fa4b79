"""The matrix products' operators, and their fake kernels for tracing."""

import torch
from torch import Tensor

from ..._base import autocast
from ..._base.library import library, require_one_device

gemm = torch.ops.tilelang.gemm.default
gemm_forward = torch.ops.tilelang.gemm_forward.default
scaled_gemm = torch.ops.tilelang.scaled_gemm.default

FLOAT8_FORMATS = {
    "sm_90a": torch.float8_e4m3fn,
    "gfx942": torch.float8_e4m3fnuz,
    "gfx950": torch.float8_e4m3fn,
}
"""What `scaled_gemm` multiplies on a GPU, by its target. A CPU takes both formats."""


def _empty_product(operator: str, a: Tensor, b: Tensor, **others: Tensor | None) -> Tensor:
    require_one_device(operator, a=a, b=b, **others)
    if min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"{operator}: a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}. "
            "Give them the shapes (..., M, K) and (..., K, N)."
        )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]))


def _fake_gemm_forward(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    out = _empty_product("gemm", a, b, bias=bias, residual=residual, up=up, up_bias=up_bias)
    return out, torch.empty_like(out), a.new_empty(0 if up is None else out.shape)


def _fake_scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    out = _empty_product("scaled_gemm", a, b, scale_a=scale_a, scale_b=scale_b, bias=bias)
    return torch.empty_like(out, dtype=out_dtype)


torch.library.register_fake(gemm, lambda *arguments: _fake_gemm_forward(*arguments)[0], lib=library)
torch.library.register_fake(gemm_forward, _fake_gemm_forward, lib=library)
torch.library.register_fake(scaled_gemm, _fake_scaled_gemm, lib=library)
autocast.register(gemm)
