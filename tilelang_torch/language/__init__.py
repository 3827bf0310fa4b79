"""The tile language, with TileLang's names: `import tilelang_torch.language as T`.

It traces Python into tile IR text, and imports neither torch nor the compiler.
"""

from typing import TYPE_CHECKING, Any

from .buffers import StridedTensor, Tensor, alloc_fragment, alloc_local, alloc_shared, alloc_var
from .errors import TraceError as TraceError
from .expressions import DType as dtype
from .loops import Kernel, Parallel, Pipelined, serial, unroll, use_swizzle
from .operations import (
    GemmWarpPolicy,
    atomic_add,
    clear,
    copy,
    fill,
    gemm,
    reduce_absmax,
    reduce_max,
    reduce_min,
    reduce_sum,
    sync_threads,
)
from .program import PrimFunc, Ref, const, dynamic, macro, prim_func
from .scalars import (
    Cast,
    abs,
    cast,
    ceildiv,
    clamp,
    erf,
    exp,
    exp2,
    floor,
    floordiv,
    floormod,
    if_then_else,
    infinity,
    log,
    log2,
    max,
    max_value,
    min,
    min_value,
    reinterpret,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
)

Serial = serial
symbolic = dynamic

# These also annotate scalar parameters, which a type checker allows only for `Any`.
bool: Any = dtype("bool")
int8: Any = dtype("int8")
uint8: Any = dtype("uint8")
int16: Any = dtype("int16")
uint16: Any = dtype("uint16")
int32: Any = dtype("int32")
uint32: Any = dtype("uint32")
int64: Any = dtype("int64")
uint64: Any = dtype("uint64")
float16: Any = dtype("float16")
bfloat16: Any = dtype("bfloat16")
float32: Any = dtype("float32")

__all__ = [
    "Cast",
    "GemmWarpPolicy",
    "Kernel",
    "Parallel",
    "Pipelined",
    "PrimFunc",
    "Ref",
    "Serial",
    "StridedTensor",
    "Tensor",
    "abs",
    "alloc_fragment",
    "alloc_local",
    "alloc_shared",
    "alloc_var",
    "atomic_add",
    "bfloat16",
    "bool",
    "cast",
    "ceildiv",
    "clamp",
    "clear",
    "const",
    "copy",
    "dtype",
    "dynamic",
    "erf",
    "exp",
    "exp2",
    "fill",
    "float16",
    "float32",
    "floor",
    "floordiv",
    "floormod",
    "gemm",
    "if_then_else",
    "infinity",
    "int8",
    "int16",
    "int32",
    "int64",
    "log",
    "log2",
    "macro",
    "max",
    "max_value",
    "min",
    "min_value",
    "prim_func",
    "reduce_absmax",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "reinterpret",
    "rsqrt",
    "serial",
    "sigmoid",
    "sqrt",
    "symbolic",
    "sync_threads",
    "tanh",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "use_swizzle",
]


class _MissingName(TraceError, AttributeError):
    pass


if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name: str) -> Any:
        raise _MissingName(f"T.{name} is not supported yet. docs/language.md lists what is.")
