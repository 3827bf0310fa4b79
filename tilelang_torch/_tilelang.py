"""The names that a TileLang program expects at the top of the package."""

from . import autotuner, language, layout, math, profiler, testing, transform
from ._jit.custom_op import custom_op
from ._jit.function import compile, jit
from ._jit.kernel import JITKernel
from .autotuner import autotune
from .math import cdiv, next_power_of_2
from .profiler import TensorSupplyType
from .transform import PassConfigKey

__all__ = [
    "JITKernel",
    "PassConfigKey",
    "TensorSupplyType",
    "autotune",
    "autotuner",
    "cdiv",
    "compile",
    "custom_op",
    "jit",
    "language",
    "layout",
    "math",
    "next_power_of_2",
    "profiler",
    "testing",
    "transform",
]
