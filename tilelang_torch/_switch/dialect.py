"""`tilelang.language`: our language, but rounding as TileLang does on NVIDIA.

Its users count on that. They round operands for TF32 themselves, and compare exponentials with
PyTorch's bit for bit.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import language
from ..language.expressions import Expr, Scalar, call
from ..language.operations import gemm_of_tilelang


def _from_the_library(name: str) -> Callable[[Scalar], Expr]:
    return lambda x: Expr(("(", *call(f"${name}", x).text, ": float32)"))


_exp = _from_the_library("expf")


def _sigmoid(x: Scalar) -> Expr:
    return 1.0 / (1.0 + _exp(-x))


def members() -> dict[str, Any]:
    ours = {
        name: gemm_of_tilelang if value is language.gemm else value
        for name, value in vars(language).items()
        if not isinstance(value, ModuleType)
        and (name in ("__all__", "__getattr__") or not name.endswith("__"))
    }
    return ours | {"exp": _exp, "log": _from_the_library("logf"), "sigmoid": _sigmoid}
