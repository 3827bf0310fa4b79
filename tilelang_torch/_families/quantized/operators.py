"""The operators, with their fake kernels and their rules for autocast, autograd and `vmap`."""

from typing import Any

import torch
from torch import Tensor

from ..._base import autocast
from ..._base.autograd import refuse_derivatives
from ..._base.library import Call, library, register_fake
from ..._base.vmap import Dimensions
from ..gemm.formulas import ALIGNED, BLOCK
from ..gemm.vmap import item_by_item
from .packing import IN_WORD, RUN

gemm_4bit = torch.ops.tilelang.gemm_4bit.default
quantize_float8 = torch.ops.tilelang.quantize_float8.default


def _fake_quantize(call: Call) -> tuple[Tensor, Tensor]:
    x = call["x"]
    if x.dim() == 0:
        raise RuntimeError("quantize_float8: x has shape (). Give it at least one dimension.")
    strides, rows = [], 1
    for size in reversed(x.shape[:-1]):
        strides.append(rows)
        rows *= torch.sym_max(size, 1)
    shape = *x.shape[:-1], (x.shape[-1] + BLOCK - 1) // BLOCK
    apart = (rows + ALIGNED - 1) // ALIGNED * ALIGNED
    scales = x.new_empty_strided(shape, (*reversed(strides), apart), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=call["dtype"] or torch.float8_e4m3fn), scales


def _fake_gemm_4bit(call: Call) -> Tensor:
    x, codes, is_grouped = call["x"], call["codes"], call["offs"] is not None
    fits = codes.dim() == 2 + is_grouped and (x.dim() == 2 if is_grouped else x.dim() > 0)
    if not fits or codes.shape[-1] != (x.shape[-1] + RUN - 1) // RUN * (RUN // IN_WORD):
        raise RuntimeError(
            f"gemm_4bit: x has shape {tuple(x.shape)} and codes has shape {tuple(codes.shape)}. "
            "Give (..., K) and (N, K / 8), or with offs (T, K) and (G, N, K / 8)."
        )
    out: Tensor = x.new_empty((*x.shape[:-1], codes.shape[-2]))
    return out


def _mapped_quantize(info: Any, dimensions: Dimensions, x: Tensor, *rest: Any) -> Any:
    return quantize_float8(x.movedim(dimensions[0] or 0, 0), *rest), (0, 0)


def _mapped_gemm_4bit(info: Any, dimensions: Dimensions, x: Tensor, *rest: Any) -> Any:
    """Items that share a weight are only more rows."""
    if any(each is not None for each in dimensions[1:]) or rest[0].dim() > 2:
        return item_by_item(gemm_4bit, info, dimensions, x, *rest)
    return gemm_4bit(x.movedim(dimensions[0] or 0, 0), *rest), 0


register_fake(quantize_float8, _fake_quantize)
register_fake(gemm_4bit, _fake_gemm_4bit)
autocast.register(gemm_4bit, keeps="scales")
torch.library.register_vmap(quantize_float8, _mapped_quantize, lib=library)
torch.library.register_vmap(gemm_4bit, _mapped_gemm_4bit, lib=library)
for _operator in (quantize_float8, gemm_4bit):
    refuse_derivatives(
        _operator,
        f"{_operator._opname} has no derivative. Call it under torch.no_grad(), or inside an "
        "autograd.Function of your own.",
    )
