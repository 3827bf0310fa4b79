"""The attention that `inspect`, `tune` and `warm` call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._base.cases import STEPS, Inputs, Subject, Tensors, bound
from ..._base.library import Call, in_order, named
from .operators import (
    LARGEST_HEAD_SIZE,
    LARGEST_HEAD_SIZE_WITH_GRADIENT,
    flash_attn,
    flash_attn_backward,
    flash_attn_forward,
)

_SIZES = "batch,heads,length,head size"
_OPTIONS: dict[str, type] = {"causal": bool, "kv_heads": int}


def _sample(
    tensor: Tensors, *shape: int, backward: bool = False, causal: bool = False, kv_heads: int = 0
) -> Call:
    batch, heads, length, size = shape
    if size > (limit := LARGEST_HEAD_SIZE_WITH_GRADIENT if backward else LARGEST_HEAD_SIZE):
        raise ValueError(f"--shape is {shape}. Give {_SIZES} (up to {limit}).")
    if kv_heads and heads % kv_heads:
        raise ValueError(f"--kv-heads is {kv_heads}. Give a divisor of the heads.")
    k, v = (tensor(batch, kv_heads or heads, length, size) for _ in "kv")
    call = {"q": tensor(shape), "k": k, "v": v, "is_causal": causal}
    return call | {"grad_out": tensor(shape)} if backward else call


def _forward(*inputs: Any, **options: Any) -> Inputs:
    call = bound(flash_attn, inputs, options)
    if call["dropout_p"]:
        call["seed"] = call["q"].new_zeros(1, dtype=torch.int64)
    return in_order(flash_attn_forward, call)


def _backward(
    *inputs: Any, grad_out: Tensor | None = None, saved: Inputs = (), **options: Any
) -> Inputs:
    """Runs the forward, unless its results are given as `saved`."""
    call = named(flash_attn_forward, _forward(*inputs, **options))
    call["out"], call["maxima"], call["sums"] = saved or flash_attn_forward(*call.values())
    call["grad_out"] = torch.randn_like(call["out"]) if grad_out is None else grad_out
    call["mask_grad"] = call["attn_mask"] is not None and call["attn_mask"].requires_grad
    call["deterministic"] = torch.are_deterministic_algorithms_enabled()
    return in_order(flash_attn_backward, call)


def _one_block(
    tile: dict[str, int], tensor: Tensors, *shape: int, backward: bool = False, **options: Any
) -> Call:
    """The forward's loop is over the keys, and the backward's over the queries."""
    q = tensor(1, 1, tile["block_m"] * (STEPS if backward else 1), shape[3])
    k = tensor(1, 1, tile["block_n"] * (1 if backward else STEPS), shape[3])
    call = {"q": q, "k": k, "v": k, "is_causal": options.get("causal", False)}
    rows = torch.ones(q.shape[:3])
    return call | {"grad_out": q, "saved": (q, rows, rows)} if backward else call


FORWARD = Subject(
    "flash_attn", flash_attn_forward, _SIZES, _sample, _OPTIONS, _forward, one_block=_one_block
)
BACKWARD = Subject(
    "flash_attn_backward",
    flash_attn_backward,
    _SIZES,
    partial(_sample, backward=True),
    _OPTIONS,
    _backward,
    one_block=partial(_one_block, backward=True),
)
