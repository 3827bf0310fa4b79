"""Attention and GEMM for PyTorch, from kernels that a tile compiler generates on first use.

Importing this package registers `torch.ops.tilelang.flash_attn` and `torch.ops.tilelang.gemm`,
and `attn_implementation="tilelang"` for transformers.
It makes no call to a GPU's driver, so a process may fork afterwards.
"""

from . import _transformers as _transformers
from . import _tuning_file
from ._attention import scaled_dot_product_attention
from ._enable import disable, enable, enabled
from ._flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._offload import offload
from ._operators import registrations as _registrations  # noqa: F401
from ._state import Stats, simulate, stats
from ._tune import Tuning, tune
from ._warm import warm

__all__ = [
    "Stats",
    "Tuning",
    "disable",
    "enable",
    "enabled",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "offload",
    "scaled_dot_product_attention",
    "simulate",
    "stats",
    "tune",
    "warm",
]

_tuning_file.adopt(_tuning_file.default_path())
