"""Sorts the objects that a function may read, by how one can tell that they have changed."""

import functools
import re
import sys
from collections import deque
from collections.abc import Hashable, Mapping, Sequence, Set
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_OURS = __name__.partition(".")[0], "tilelang"  # The second under `alias_tilelang`.

_CONTAINERS = (Mapping, Sequence, Set, deque, nn.ModuleDict, nn.ModuleList, nn.Sequential)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_packages_with_kernels: set[str] = set()


def _module_name(thing: Any) -> str:
    if isinstance(thing, FunctionType):
        return str(thing.__globals__.get("__name__"))
    return str(
        thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    )


def is_our_module(value: object) -> bool:
    return type(value) is ModuleType and value.__name__.partition(".")[0] in _OURS


def count_as_users(function: object) -> None:
    """The package of a function under `@jit` is the user's code, even if it is installed."""
    _packages_with_kernels.add(_module_name(function).partition(".")[0])


def is_users(thing: FunctionType | type | ModuleType) -> bool:
    """All but Python's own, ours, and installed packages that have nothing to do with kernels."""
    name = _module_name(thing)
    package = name.partition(".")[0]
    if package in (*_OURS, "torch") or package in sys.stdlib_module_names:
        return False
    scope = getattr(sys.modules.get(name) or sys.modules.get(package), "__dict__", {})
    return (
        package in _packages_with_kernels
        or not _INSTALLED.search(str(scope.get("__file__")))
        or any(map(is_our_module, list(scope.values())))
    )


def definer(kind: type, name: str) -> type | None:
    return next((base for base in kind.__mro__ if name in vars(base)), None)


def is_container(value: object) -> bool:
    """One that lists its items without the user's code."""
    owner = definer(type(value), "__iter__")
    is_listed = isinstance(value, _CONTAINERS) and not isinstance(value, str | bytes | range)
    return is_listed and owner is not None and not is_users(owner)


def is_structure(value: object) -> bool:
    return isinstance(value, tuple | list | dict | set | frozenset | MethodType | functools.partial)


def is_record(kind: type) -> bool:
    """A user's class that defines equality, such as a dataclass, and has only attributes."""
    bases = kind.__mro__[:-1]
    are_python = all(is_users(base) or base.__module__ in ("abc", "typing") for base in bases)
    return are_python and definer(kind, "__eq__") is not object


def is_value(value: object) -> bool:
    """Immutable, with a library's equality: a device, a fraction, a range."""
    owner = definer(type(value), "__eq__") or object
    is_compared = owner is not object and not is_users(owner) and isinstance(value, Hashable)
    return is_compared and not isinstance(value, Tensor) and not is_structure(value)
