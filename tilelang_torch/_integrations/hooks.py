"""What the routes from PyTorch's own calls share."""

import hashlib
import inspect
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import torch

from .._base import switch

BEFORE_THE_BACKEND = torch.DispatchKey.BackendSelect
"""Every call passes this key after the tracers and just before its kernel, which can thus stay."""


def is_tracing() -> bool:
    """Of this thread, unlike `torch.compiler.is_compiling()`."""
    return torch._guards.TracingContext.try_get() is not None


def is_off_in_this_thread() -> bool:
    """Compiled code serves every thread, so what it holds may not depend on the one that traces."""
    return not (switch.is_unanimous or switch.options_of(threading.get_ident()) or is_tracing())


@cache
def cache_tag() -> str:
    """Keeps the disk caches' graphs apart from PyTorch's own, and from other versions' of ours."""
    package = Path(__file__).parents[1]
    sources = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return f"+tilelang_torch-{hashlib.sha256(sources).hexdigest()[:16]}"


def replace(undo: ExitStack, owner: object, name: str, replacement: object) -> None:
    undo.callback(setattr, owner, name, inspect.getattr_static(owner, name))
    setattr(owner, name, replacement)
