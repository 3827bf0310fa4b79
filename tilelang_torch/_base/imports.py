"""Waits for a slow module until the program imports it itself."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Calls `action` with the module once it has run, which may be now."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


@dataclass(eq=False)
class _Watcher:
    """A finder that leaves finding to the others."""

    name: str
    action: Callable[[ModuleType], object]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def run_and_act(module: ModuleType) -> None:
            run(module)
            if module.__name__ == name:  # An archive has one loader for all its modules.
                self.action(module)

        spec.loader.exec_module = run_and_act  # type: ignore[method-assign]
        return spec
