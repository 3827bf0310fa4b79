"""Attention and GEMM for PyTorch, from kernels that a tile compiler generates on first use.

Importing this package registers `torch.ops.tilelang.flash_attn` and `torch.ops.tilelang.gemm`,
and `attn_implementation="tilelang"` for transformers.
It makes no call to a GPU's driver, so a process may fork afterwards.
"""

from . import _checkpoints as _checkpoints
from . import _transformers as _transformers
from . import (
    _tuning_file,
    autotuner,
    distributed,
    language,
    layout,
    math,
    profiler,
    testing,
    transform,
)
from ._attention import scaled_dot_product_attention
from ._enable import disable, enable, enabled
from ._flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from ._inductor.backend import inductor_options
from ._jit.custom_op import custom_op
from ._jit.function import compile, jit
from ._jit.kernel import JITKernel
from ._offload import offload
from ._operators import registrations as _registrations  # noqa: F401
from ._state import Stats, simulate, stats
from ._tune import Tuning, tune
from ._warm import warm
from .autotuner import autotune
from .math import cdiv, next_power_of_2
from .profiler import TensorSupplyType
from .transform import PassConfigKey

__all__ = [
    "JITKernel",
    "PassConfigKey",
    "Stats",
    "TensorSupplyType",
    "Tuning",
    "autotune",
    "autotuner",
    "cdiv",
    "compile",
    "custom_op",
    "disable",
    "distributed",
    "enable",
    "enabled",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "inductor_options",
    "jit",
    "language",
    "layout",
    "math",
    "next_power_of_2",
    "offload",
    "profiler",
    "scaled_dot_product_attention",
    "simulate",
    "stats",
    "testing",
    "transform",
    "tune",
    "warm",
]

_tuning_file.adopt(_tuning_file.default_path())
