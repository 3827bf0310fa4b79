"""`enable(verify=True)`: holds each new kernel's first result to the accuracy rule."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _accuracy
from ._formulas import plain_attention, plain_attention_gradients, plain_gemm, widened
from ._operators import (
    composite_flash_attn,
    flash_attn,
    flash_attn_backward,
    flash_attn_forward,
    gemm,
    keep_mask,
)
from ._shapes import with_rank
from ._state import stats

SCORES_AT_ONCE = 2**24
"""Bounds the reference's memory, so that a long sequence can be checked too."""

# Every call passes this key, compiled or not, after autograd and the tracers and before the kernel.
_KEY = torch.DispatchKey.BackendSelect

_logger = logging.getLogger("tilelang_torch")
_checking = ContextVar("checking", default=False)

Call = dict[str, Any]
Precision = Callable[[Any], Any]


@contextmanager
def new_kernels() -> Iterator[None]:
    passed: set[object] = set()
    library = torch.library.Library("tilelang", "IMPL")
    try:
        library.impl(flash_attn, composite_flash_attn, _KEY.name)  # So that the seed is seen.
        for operator in _REFERENCES:
            library.impl(operator, partial(_run, operator, passed), _KEY.name, with_keyset=True)
        yield
    finally:
        library._destroy()


def _run(operator: Any, passed: set[object], keys: Any, *arguments: Any) -> Any:
    before = stats()
    results = operator.redispatch(keys.remove(_KEY), *arguments)
    after = stats()
    if after.launches == before.launches or _checking.get():
        return results

    # A kind of call stays under suspicion from the loading of a kernel until a check has passed.
    kind = operator, *map(_kind, arguments)
    if after.compiles + after.disk_hits > before.compiles + before.disk_hits:
        passed.discard(kind)
    if kind in passed or (arguments[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return results

    names = (argument.name for argument in operator._schema.arguments)
    token = _checking.set(True)
    try:
        with torch.no_grad(), torch._C._DisableAutocast():
            _check(operator, dict(zip(names, arguments, strict=False)), results)
    finally:
        _checking.reset(token)
    passed.add(kind)
    return results


def _kind(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.device, argument.dtype
    return argument > 0 if isinstance(argument, float) else argument


def _check(operator: Any, call: Call, results: Any) -> None:
    text = ", ".join(f"{name}={_describe(argument)}" for name, argument in call.items())
    if "seed" in call:
        call["keep"] = keep_mask(call["q"], call["k"], call["dropout_p"], call["seed"])
    plain = _REFERENCES[operator](call, lambda tensor: tensor)
    exact = _REFERENCES[operator](call, _accuracy.in_float64)
    ours = [results] if isinstance(results, Tensor) else results[: len(plain)]

    # Where the inputs or an overflow leave PyTorch without a number, there is nothing to compare.
    finite = [one.isfinite() & other.isfinite() for one, other in zip(plain, exact, strict=True)]
    ours, plain, exact = (
        [tensor.where(known, 0) for tensor, known in zip(tensors, finite, strict=True)]
        for tensors in (ours, plain, exact)
    )
    try:
        if operator is flash_attn_backward:
            _accuracy.check_gradients(ours, plain, exact)
        else:
            _accuracy.check_result(ours[0], plain[0], exact[0])
    except AssertionError as error:
        raise RuntimeError(
            f"{operator.name()}({text}) differs from PyTorch: {error}. "
            "Call tilelang_torch.disable(), and please report this message."
        ) from None
    _logger.info("%s(%s) agrees with PyTorch.", operator.name(), text)


def _describe(argument: object) -> str:
    if not isinstance(argument, Tensor):
        return str(argument)
    shape, strides = tuple(argument.shape), argument.stride()
    return f"<{argument.dtype} {shape} with strides {strides} on {argument.device}>"


def _row_blocks(call: Call, precision: Precision) -> Iterator[tuple[slice, list[Any], Call]]:
    """For each block of queries: its rows, and the plain formula's inputs and options."""
    q, k, v, mask, keep = (call[name] for name in ("q", "k", "v", "attn_mask", "keep"))
    (batch, heads, q_length), kv_length = q.shape[:3], k.shape[2]
    k, v = precision(k), precision(v)
    if mask is not None:
        mask = with_rank(mask, 4)
    step = max(1, SCORES_AT_ONCE // max(1, batch * heads * kv_length))
    for first in range(0, max(q_length, 1), step):
        rows = slice(first, first + step)
        mask_rows = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
        options = {name: call[name] for name in ("dropout_p", "is_causal", "scale")}
        options["diagonal"] = first + (kv_length - q_length if call.get("lower_right") else 0)
        options["keep"] = None if keep is None else keep[:, :, rows]
        yield rows, [precision(q[:, :, rows]), k, v, precision(mask_rows)], options


def _forward(call: Call, precision: Precision) -> Sequence[Tensor]:
    blocks = _row_blocks(call, precision)
    return [torch.cat([plain_attention(*inputs, **options) for _, inputs, options in blocks], 2)]


def _backward(call: Call, precision: Precision) -> Sequence[Tensor]:
    names = ["q", "k", "v", *["attn_mask"] * call["mask_grad"]]
    zeros = [precision(torch.zeros_like(call[name])) for name in names]
    totals = [widened(tensor) for tensor in zeros]
    for rows, inputs, options in _row_blocks(call, precision):
        grad_out = precision(call["grad_out"][:, :, rows])
        dq, dk, dv, grad_scores = plain_attention_gradients(grad_out, *inputs, **options)
        totals[0][:, :, rows] = dq
        totals[1] += dk
        totals[2] += dv
        if call["mask_grad"]:
            dmask = with_rank(totals[3], 4)
            dmask = dmask if dmask.shape[2] == 1 else dmask[:, :, rows]
            dmask += grad_scores.sum_to_size(dmask.shape)
    return [total.to(zero.dtype) for total, zero in zip(totals, zeros, strict=True)]


def _gemm(call: Call, precision: Precision) -> Sequence[Tensor]:
    return [plain_gemm(*map(precision, call.values()))]


_REFERENCES = {flash_attn_forward: _forward, flash_attn_backward: _backward, gemm: _gemm}
