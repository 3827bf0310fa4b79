"""Attention and GEMM for PyTorch, from kernels that a tile compiler generates on first use.

Importing this package registers `torch.ops.tilelang.flash_attn` and `torch.ops.tilelang.gemm`,
and the name "tilelang" for the attention and the experts of transformers.
It makes no call to a GPU's driver, so a process may fork afterwards.
"""

from . import autotuner, distributed, language, layout, math, profiler, testing, transform
from ._base import tuning_file
from ._base.state import Stats, offload, set_batch_invariant, simulate, stats
from ._commands.tune import Tuning, tune
from ._commands.warm import warm
from ._families.quantized.checkpoints import repack_4bit, repack_float8
from ._integrations.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from ._integrations.flash_mla import (
    append_to_mla_cache,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)
from ._integrations.flex.function import flex_attention
from ._integrations.inductor.backend import inductor_options
from ._integrations.sdpa import checkpoints as _checkpoints  # noqa: F401
from ._integrations.sdpa.enable import disable, enable, enabled
from ._integrations.sdpa.function import scaled_dot_product_attention
from ._integrations.transformers import attention as _transformers  # noqa: F401
from ._integrations.transformers import experts as _experts  # noqa: F401
from ._jit.custom_op import custom_op
from ._jit.function import compile, jit
from ._jit.kernel import JITKernel
from ._switch import alias_tilelang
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
    "alias_tilelang",
    "append_to_mla_cache",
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
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flex_attention",
    "get_mla_metadata",
    "inductor_options",
    "jit",
    "language",
    "layout",
    "math",
    "next_power_of_2",
    "offload",
    "profiler",
    "repack_4bit",
    "repack_float8",
    "scaled_dot_product_attention",
    "set_batch_invariant",
    "simulate",
    "stats",
    "testing",
    "transform",
    "tune",
    "warm",
]

tuning_file.adopt(tuning_file.default_path())
