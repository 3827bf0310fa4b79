"""Makes `import tilelang` resolve to this package."""

import importlib.util
import sys

from . import names
from .modules import ORIGIN, Finder, module_with


def alias_tilelang(*, replace: bool = False) -> None:
    """From now on, `import tilelang` and its usual submodules give this package's names.

    Raises if TileLang itself is installed, unless `replace` is set, and if it is already imported.
    """
    if "tilelang" in sys.modules:
        if getattr(sys.modules["tilelang"].__spec__, "origin", None) == ORIGIN:
            return
        raise RuntimeError(
            "tilelang is already imported, and two compilers cannot share a program. "
            "Call alias_tilelang before anything imports it."
        )
    if not replace and (installed := _location("tilelang")):
        raise RuntimeError(
            f"TileLang is installed, at {installed}. Pass replace=True to hide it in this process."
        )
    modules = {name: module_with(name, members) for name, members in names.modules().items()}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            vars(modules[parent]).setdefault(child, module)  # `tilelang.jit` stays the decorator.
    vars(modules["tilelang"])["tvm"] = modules["tvm"]
    if _location("tvm"):
        modules = {name: each for name, each in modules.items() if not name.startswith("tvm")}
    sys.modules.update(modules)
    sys.meta_path.insert(0, Finder(modules.keys() & {"tilelang", "tvm"}))


def _location(package: str) -> str | None:
    """A folder of that name with no `__init__.py`, such as a checkout's, is no installation."""
    spec = importlib.util.find_spec(package)
    return spec.origin if spec else None
