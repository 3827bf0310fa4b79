"""The modules that stand for TileLang's.

A name that they lack can be imported, and raises when it is used. So one kernel that needs
TileLang's internals does not take the rest of its package with it.
"""

import importlib.util
import sys
from collections.abc import Mapping, Set
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from ..language.errors import not_built

ORIGIN = "tilelang_torch.alias_tilelang"


class _Absent(ModuleType):
    """A module, a class or a function."""

    def __getattr__(self, name: str) -> "_Absent":
        return _absent(self.__name__, name)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise not_built(
            self.__name__,
            "It belongs to TileLang's compiler. docs/from_tilelang.md says what to write instead.",
        )

    __call__ = __bool__ = __iter__ = __getitem__ = __mro_entries__ = _refuse


def _absent(owner: str, name: str) -> _Absent:
    if name.startswith("__"):
        raise AttributeError(f"{owner} has no {name}")
    return _Absent(f"{owner}.{name}")


def module_with(name: str, members: Mapping[str, object]) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, origin=ORIGIN, is_package=True))
    vars(module).update({"__getattr__": lambda missing: _absent(name, missing), **members})
    return module


@dataclass(eq=False)
class Finder:
    """Finds, and loads, every other module in these packages."""

    packages: Set[str]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        parent, _, child = name.rpartition(".")
        if parent and child in vars(sys.modules[parent]):  # The import would overwrite it.
            raise ModuleNotFoundError(f"{name} is no module here. Import from {parent}.", name=name)
        return ModuleSpec(name, self, origin=ORIGIN, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code."""
