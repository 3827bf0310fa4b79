"""Attention and GEMM for PyTorch, from kernels that a tile compiler generates on first use.

Importing this package registers `torch.ops.tilelang.flash_attn` and `torch.ops.tilelang.gemm`.
It makes no call to a GPU's driver, so a process may fork afterwards.
"""

from . import _operators as _operators
from ._attention import scaled_dot_product_attention
from ._state import Stats, simulate, stats

__all__ = ["Stats", "scaled_dot_product_attention", "simulate", "stats"]
