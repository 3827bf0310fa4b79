"""The tile language, with TileLang's names: `import tilelang_torch.language as T`.

It traces Python into tile IR text, and imports neither torch nor the compiler.
"""

from typing import TYPE_CHECKING, Any

from . import foreign
from .addresses import make_tensor, make_tensor_from_addr, ptr
from .allreduce import attr, comm_reducer, tvm_thread_allreduce
from .atomics import atomic_add, atomic_addx2, atomic_addx4, atomic_max, atomic_min, atomic_or
from .branches import Else, If, Then, thread_return
from .buffers import alloc_fragment, alloc_local, alloc_shared, alloc_var
from .copies import copy
from .cuda_source import import_source
from .debugging import device_assert, print
from .derived import (
    And,
    Not,
    Or,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    copysign,
    exp10,
    expm1,
    ieee_add,
    ieee_mul,
    ieee_sub,
    log1p,
    log10,
    popcount,
    tan,
    truncdiv,
    truncmod,
)
from .eager import prim_func
from .errors import TraceError as TraceError
from .expressions import DType as dtype
from .functions import Function, derivative, function, is_given
from .grid_barriers import sync_grid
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
from .pairs import abs2, add2, fma2, max2, min2, mul2, sub2
from .parameters import (
    Optional,
    StridedTensor,
    Tensor,
    Workspace,
    alloc_buffer,
    empty,
)
from .pointers import access_ptr, call_extern, dp4a, ptx_cp_async, tvm_access_ptr
from .program import PrimFunc, Ref, const, dynamic, knob, macro
from .rearranging import im2col, index_to_coordinates, transpose
from .reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from .reductions import (
    all_of,
    any_of,
    cummax,
    cumsum,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from .roles import (
    alloc_barrier,
    mbarrier_arrive,
    mbarrier_wait_parity,
    named_barrier_arrive,
    tma_copy,
    ws,
)
from .scalars import (
    Cast,
    abs,
    align_up,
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
from .sparse import gemm_sp
from .streams import rng_init, rng_rand, rng_rand_float
from .threads import (
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    sync_threads,
    thread_binding,
)
from .views import annotate_layout, reshape, view
from .warps import (
    all_sync,
    any_sync,
    ballot_sync,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    match_all_sync,
    match_any_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    sync_warp,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    tvm_warp_shuffle_xor,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)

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
float8_e5m2: Any = dtype("float8_e5m2")
float8_e8m0fnu: Any = dtype("float8_e8m0fnu")
float4_e2m1fn: Any = dtype("float4_e2m1fn")
int4: Any = dtype("int4")
float16x2: Any = dtype("float16x2")
bfloat16x2: Any = dtype("bfloat16x2")

# TileLang's other spellings.
Serial = parallel = serial
alloc_global = alloc_buffer
Unroll, Vectorized, symbolic, cdiv, Select = unroll, vectorized, dynamic, ceildiv, if_then_else
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
int, half, float, tfloat32, float8_e4m3 = int32, float16, float32, float32, float8_e4m3fn
uint, long, short, type_annotation = uint32, int64, int16, dtype
Min, Max, FloorDiv, FloorMod, nearbyint = min, max, floordiv, floormod, round
async_copy, c2d_im2col, wgmma_gemm, gemm_v1, gemm_v2 = copy, im2col, gemm, gemm, gemm
barrier_arrive = cp_async_barrier_noinc = mbarrier_arrive
barrier_wait, WarpSpecialize, address_of = mbarrier_wait_parity, ws, access_ptr
ballot, get_warp_idx_sync, call_pure_extern = ballot_sync, get_warp_idx, call_extern

__exp, __exp10, __log, __log2, __log10 = exp, exp10, log, log2, log10
__sin, __cos, __tan = sin, cos, tan

__all__ = [
    "And",
    "Buffer",
    "Cast",
    "Else",
    "FloorDiv",
    "FloorMod",
    "Fragment",
    "FragmentBuffer",
    "Function",
    "GemmWarpPolicy",
    "If",
    "Kernel",
    "Layout",
    "LocalBuffer",
    "Max",
    "Min",
    "Not",
    "Optional",
    "Or",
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
    "Then",
    "Unroll",
    "Vectorized",
    "WarpSpecialize",
    "While",
    "Workspace",
    "abs",
    "abs2",
    "access_ptr",
    "add2",
    "address_of",
    "align_up",
    "all_of",
    "all_sync",
    "alloc_barrier",
    "alloc_buffer",
    "alloc_fragment",
    "alloc_global",
    "alloc_local",
    "alloc_reducer",
    "alloc_shared",
    "alloc_var",
    "annotate_layout",
    "any_of",
    "any_sync",
    "async_copy",
    "atomic_add",
    "atomic_addx2",
    "atomic_addx4",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "attr",
    "ballot",
    "ballot_sync",
    "barrier_arrive",
    "barrier_wait",
    "bfloat16",
    "bfloat16x2",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "bool",
    "c2d_im2col",
    "call_extern",
    "call_pure_extern",
    "cast",
    "cdiv",
    "ceil",
    "ceildiv",
    "clamp",
    "clear",
    "comm_reducer",
    "const",
    "copy",
    "copysign",
    "cos",
    "cp_async_barrier_noinc",
    "cummax",
    "cumsum",
    "derivative",
    "device_assert",
    "dp4a",
    "dtype",
    "dynamic",
    "empty",
    "erf",
    "exp",
    "exp2",
    "exp10",
    "expm1",
    "fill",
    "finalize_reducer",
    "float",
    "float4_e2m1fn",
    "float8_e4m3",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float16",
    "float16x2",
    "float32",
    "floor",
    "floordiv",
    "floormod",
    "fma2",
    "function",
    "gemm",
    "gemm_sp",
    "gemm_v1",
    "gemm_v2",
    "get_block_binding",
    "get_block_bindings",
    "get_block_extent",
    "get_lane_idx",
    "get_thread_binding",
    "get_thread_bindings",
    "get_thread_extent",
    "get_warp_group_idx",
    "get_warp_idx",
    "get_warp_idx_sync",
    "grid",
    "half",
    "ieee_add",
    "ieee_mul",
    "ieee_sub",
    "if_then_else",
    "im2col",
    "import_source",
    "index_to_coordinates",
    "infinity",
    "int",
    "int4",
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
    "log1p",
    "log2",
    "log10",
    "long",
    "loop_break",
    "macro",
    "make_tensor",
    "make_tensor_from_addr",
    "match_all_sync",
    "match_any_sync",
    "max",
    "max2",
    "max_value",
    "mbarrier_arrive",
    "mbarrier_wait_parity",
    "min",
    "min2",
    "min_value",
    "mul2",
    "named_barrier_arrive",
    "nearbyint",
    "parallel",
    "popcount",
    "pow",
    "prim_func",
    "print",
    "ptr",
    "ptx_cp_async",
    "reduce",
    "reduce_absmax",
    "reduce_abssum",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "reducer_init",
    "reducer_update",
    "reinterpret",
    "reshape",
    "rng_init",
    "rng_rand",
    "rng_rand_float",
    "round",
    "rsqrt",
    "serial",
    "shfl_down",
    "shfl_sync",
    "shfl_up",
    "shfl_xor",
    "shift_left",
    "shift_right",
    "short",
    "shuffle_elect",
    "sigmoid",
    "sin",
    "sqrt",
    "sub2",
    "symbolic",
    "sync_grid",
    "sync_threads",
    "sync_warp",
    "syncthreads_and",
    "syncthreads_count",
    "syncthreads_or",
    "tan",
    "tanh",
    "tfloat32",
    "thread_binding",
    "thread_return",
    "tma_copy",
    "transpose",
    "trunc",
    "truncdiv",
    "truncmod",
    "tvm_access_ptr",
    "tvm_thread_allreduce",
    "tvm_warp_shuffle",
    "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up",
    "tvm_warp_shuffle_xor",
    "type_annotation",
    "uint",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "use_swizzle",
    "vectorized",
    "view",
    "warp_reduce_bitand",
    "warp_reduce_bitor",
    "warp_reduce_max",
    "warp_reduce_min",
    "warp_reduce_sum",
    "wgmma_gemm",
    "ws",
]

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name: str) -> Any:
        if name in foreign.HINTS:
            return foreign.ignore
        raise foreign.MissingName(name, __all__)
