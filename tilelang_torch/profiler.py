"""Timing and checking a kernel, with TileLang's names. Times are in milliseconds."""

from ._jit.profiler import Profiler, TensorSupplyType, do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
