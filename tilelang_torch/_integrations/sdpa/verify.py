"""`enable(verify=True)`: holds each new kernel's first result to the accuracy rule."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._base import references
from ..._base.family import Family
from ..._base.library import Call, named
from ..._base.state import stats
from ..._families import FAMILIES
from .routes import register

# Every call passes this key, compiled or not, after autograd and the tracers and before the kernel.
_KEY = torch.DispatchKey.BackendSelect

_logger = logging.getLogger("tilelang_torch")
_checking = ContextVar("checking", default=False)


@contextmanager
def new_kernels() -> Iterator[None]:
    passed: set[object] = set()
    library = torch.library.Library("tilelang", "IMPL")
    try:
        for family in FAMILIES:
            for operator, composite in family.composites.items():
                register(library, operator, composite, _KEY.name)
            for operator in family.references:
                kernel = partial(_run, family, operator, passed)
                register(library, operator, kernel, _KEY.name, with_keyset=True)
        yield
    finally:
        library._destroy()


def _run(family: Family, operator: Any, passed: set[object], keys: Any, *arguments: Any) -> Any:
    before = stats()
    results = operator.redispatch(keys.remove(_KEY), *arguments)
    after = stats()
    if after.launches == before.launches or _checking.get():
        return results

    call = named(operator, arguments)
    unseen = family.unseen(operator, call, results)

    # A kind of call stays under suspicion from the loading of a kernel until a check has passed.
    kind = operator, *map(_kind, call.values())
    if after.compiles + after.disk_hits > before.compiles + before.disk_hits:
        passed.discard(kind)
    if kind in passed or (arguments[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return results

    token = _checking.set(True)
    try:
        with torch.no_grad(), torch._C._DisableAutocast():
            _check(operator, arguments, results, unseen)
    finally:
        _checking.reset(token)
    passed.add(kind)
    return results


def _kind(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.device, argument.dtype
    if isinstance(argument, list):
        return tuple(map(_kind, argument))
    return argument > 0 if isinstance(argument, int | float) else argument


def _check(operator: Any, arguments: Sequence[Any], results: Any, unseen: Call) -> None:
    given = zip(named(operator), arguments, strict=False)
    text = ", ".join(f"{name}={_describe(argument)}" for name, argument in given)
    try:
        references.judge_of(operator, arguments, **unseen)(results)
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
