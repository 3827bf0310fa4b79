"""Runs a kernel or its reference for a comparison, leaving the caller's state as it was."""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from .targets import default_device

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)


def copies(inputs: Sequence[Any], positions: Collection[int] | None = None) -> list[Any]:
    """With a copy of each tensor at `positions`, or of every one. Strides stay as they are."""
    return [
        _copy(value)
        if isinstance(value, Tensor) and (positions is None or n in positions)
        else value
        for n, value in enumerate(inputs)
    ]


def _copy(tensor: Tensor) -> Tensor:
    shape, strides = tensor.shape, tensor.stride()
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))
    return memory.clone().as_strided(shape, strides).detach().requires_grad_(tensor.requires_grad)


@contextmanager
def generators_restored(inputs: Sequence[Any]) -> Iterator[None]:
    devices = {default_device(), *(each.device for each in inputs if isinstance(each, Tensor))}
    state = random.getstate()
    try:
        with torch.random.fork_rng([each.index for each in devices if each.type == "cuda"]):
            yield
    finally:
        random.setstate(state)


def results_of(returned: object) -> list[Any]:
    if returned is None:
        return []
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def run_reference(
    function: Callable[..., Any], inputs: Sequence[Any], mutated: Sequence[int]
) -> tuple[list[Any], list[Tensor | None]]:
    """What it returns, and its copy of each input at `mutated`.

    If it returns something, an input that it does not write to is None.
    """
    with torch.inference_mode(False), torch.no_grad():  # Its inputs count their versions.
        own = copies(inputs)
    with generators_restored(inputs), _ZerosForEmpty():
        returned = results_of(function(*own))
    return returned, [own[n] if own[n]._version or not returned else None for n in mutated]


def run_in_float64(
    function: Callable[..., Any], inputs: Sequence[Any], mutated: Sequence[int]
) -> tuple[list[Any], list[Tensor | None]]:
    """Also where the function converts to another float, or uses tensors of its own."""

    def widened(*arguments: Any) -> Any:
        with _InFloat64():  # type: ignore[no-untyped-call]
            return function(*arguments)

    return run_reference(widened, list(map(_wide, inputs)), mutated)


class _ZerosForEmpty(TorchFunctionMode):
    """What a reference leaves unwritten is zero, as what a kernel leaves unwritten is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _EMPTY:
            result.detach().zero_()
        return result


class _InFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs or {})
        return tree_map(_wide, func(*tree_map(_wide, args), **tree_map(_wide, kwargs or {})))


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value
