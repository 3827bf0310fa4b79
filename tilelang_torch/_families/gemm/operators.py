"""The matrix products' operators, and their fake kernels for tracing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _compiler
from ..._base import autocast
from ..._base.library import Call, register_fake

gemm = torch.ops.tilelang.gemm.default
gemm_forward = torch.ops.tilelang.gemm_forward.default
grouped_gemm = torch.ops.tilelang.grouped_gemm.default
scaled_gemm = torch.ops.tilelang.scaled_gemm.default

MOST_GROUPS = 65536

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


def are_block_scales(of_a: Sequence[int], of_b: Sequence[int], n: int) -> bool:
    """Whether scales of these shapes vary along K, or by blocks of columns."""
    of_a, of_b = (shape if len(shape) > 1 else (1, 1) for shape in (of_a, of_b))
    return of_a[-1] != 1 or of_b[-2] != 1 or of_b[-1] not in (1, n)


def has_block_scales(call: Call) -> bool:
    """Whether a call of `scaled_gemm` runs the kernel for blocks, as one with `offs` does."""
    shapes = call["scale_a"].shape, call["scale_b"].shape
    return call["offs"] is not None or are_block_scales(*shapes, call["b"].shape[-1])


def _fake_scaled_gemm(call: Call) -> Tensor:
    a, b, offs = call["a"], call["b"], call["offs"]
    out = _empty_product("scaled_gemm", a, b)
    if offs is not None:
        if (a.dim(), b.dim()) != (2, 3) or offs.shape != b.shape[:1]:
            raise RuntimeError(
                f"scaled_gemm: a has shape {tuple(a.shape)}, b {tuple(b.shape)} and offs "
                f"{tuple(offs.shape)}. Give (T, K), (G, K, N) and (G,)."
            )
        out = out.new_empty(out.shape[1:])
    return torch.empty_like(out, dtype=call["out_dtype"])


def _fake_grouped_gemm(call: Call) -> Tensor:
    a, b, offs = call["a"], call["b"], call["offs"]
    if offs is not None and offs.dtype != torch.int32:
        raise RuntimeError(f"grouped_gemm: offs has dtype {offs.dtype}. Convert it to int32.")
    out = _empty_product("grouped_gemm", a, b)
    match a.shape[:-2], b.shape[:-2], None if offs is None else offs.shape:
        case [], [], [groups]:
            return out.new_empty(groups, *out.shape)
        case ([], [count], [groups]) | ([count], [], [groups]) if count == groups:
            return out.new_empty(out.shape[1:])
        case [count], [groups], None if count == groups:
            return out
    raise RuntimeError(
        f"grouped_gemm: a has shape {tuple(a.shape)}, b {tuple(b.shape)} and offs "
        f"{None if offs is None else tuple(offs.shape)}. Give (T, K) and (G, K, N), (G, M, K) "
        "and (K, T), or (M, T) and (T, N), with (G,); or two of 3 dimensions without offs."
    )


register_fake(grouped_gemm, _fake_grouped_gemm)
register_fake(gemm, lambda call: _fake_gemm_forward(call)[0])
register_fake(gemm_forward, _fake_gemm_forward)
register_fake(scaled_gemm, _fake_scaled_gemm)
autocast.register(gemm)
autocast.register(grouped_gemm)
