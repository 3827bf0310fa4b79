"""The tile language, with TileLang's names: `import tilelang_torch.language as T`.

It traces Python into tile IR text, and imports neither torch nor the compiler.
"""

from typing import TYPE_CHECKING, Any

from . import foreign
from .buffers import alloc_fragment, alloc_local, alloc_shared, alloc_var
from .copies import atomic_add, atomic_addx2, atomic_addx4, copy
from .debugging import device_assert, print
from .eager import prim_func
from .errors import TraceError as TraceError
from .expressions import DType as dtype
from .functions import Function, derivative, function, is_given
from .jumps import loop_break
from .layouts import Fragment, Layout
from .loops import (
    Kernel,
    Parallel,
    Persistent,
    Pipelined,
    While,
    grid,
    serial,
    unroll,
    use_swizzle,
    vectorized,
)
from .operations import GemmWarpPolicy, clear, fill, gemm
from .parameters import (
    Optional,
    StridedTensor,
    Tensor,
    Workspace,
    alloc_buffer,
    empty,
)
from .program import PrimFunc, Ref, const, dynamic, knob, macro
from .reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from .reductions import cumsum, reduce_absmax, reduce_abssum, reduce_max, reduce_min, reduce_sum
from .scalars import (
    Cast,
    abs,
    cast,
    ceil,
    ceildiv,
    clamp,
    cos,
    erf,
    exp,
    exp2,
    floor,
    floordiv,
    floormod,
    if_then_else,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log2,
    max,
    max_value,
    min,
    min_value,
    pow,
    reinterpret,
    round,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
)
from .threads import get_block_binding, get_thread_binding, get_thread_bindings, sync_threads
from .views import annotate_layout, reshape, view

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
float8_e4m3fn: Any = dtype("float8_e4m3fn")
float8_e4m3fnuz: Any = dtype("float8_e4m3fnuz")
float16: Any = dtype("float16")
bfloat16: Any = dtype("bfloat16")
float32: Any = dtype("float32")

# TileLang's other spellings.
Serial = parallel = serial
alloc_global = alloc_buffer
Unroll, Vectorized, symbolic, cdiv, Select = unroll, vectorized, dynamic, ceildiv, if_then_else
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
int, half, float, tfloat32, float8_e4m3 = int32, float16, float32, float32, float8_e4m3fn

__all__ = [
    "Buffer",
    "Cast",
    "Fragment",
    "FragmentBuffer",
    "Function",
    "GemmWarpPolicy",
    "Kernel",
    "Layout",
    "LocalBuffer",
    "Optional",
    "Parallel",
    "Persistent",
    "Pipelined",
    "PrimFunc",
    "Ref",
    "Select",
    "Serial",
    "SharedBuffer",
    "StridedTensor",
    "Tensor",
    "Unroll",
    "Vectorized",
    "While",
    "Workspace",
    "abs",
    "alloc_buffer",
    "alloc_fragment",
    "alloc_global",
    "alloc_local",
    "alloc_reducer",
    "alloc_shared",
    "alloc_var",
    "annotate_layout",
    "atomic_add",
    "atomic_addx2",
    "atomic_addx4",
    "bfloat16",
    "bool",
    "cast",
    "cdiv",
    "ceil",
    "ceildiv",
    "clamp",
    "clear",
    "const",
    "copy",
    "cos",
    "cumsum",
    "derivative",
    "device_assert",
    "dtype",
    "dynamic",
    "empty",
    "erf",
    "exp",
    "exp2",
    "fill",
    "finalize_reducer",
    "float",
    "float8_e4m3",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float16",
    "float32",
    "floor",
    "floordiv",
    "floormod",
    "function",
    "gemm",
    "get_block_binding",
    "get_thread_binding",
    "get_thread_bindings",
    "grid",
    "half",
    "if_then_else",
    "infinity",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_given",
    "isfinite",
    "isinf",
    "isnan",
    "knob",
    "log",
    "log2",
    "loop_break",
    "macro",
    "max",
    "max_value",
    "min",
    "min_value",
    "parallel",
    "pow",
    "prim_func",
    "print",
    "reduce_absmax",
    "reduce_abssum",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "reducer_init",
    "reducer_update",
    "reinterpret",
    "reshape",
    "round",
    "rsqrt",
    "serial",
    "shift_left",
    "shift_right",
    "sigmoid",
    "sin",
    "sqrt",
    "symbolic",
    "sync_threads",
    "tanh",
    "tfloat32",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "use_swizzle",
    "vectorized",
    "view",
]

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name: str) -> Any:
        if name in foreign.HINTS:
            return foreign.ignore
        raise foreign.MissingName(name, __all__)
