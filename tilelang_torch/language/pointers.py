"""Pointers into buffers, and the calls of CUDA's functions that have a meaning here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import derived, scalars, warps
from .buffers import Buffer, Element, Region
from .builder import current
from .cuda_source import call_imported
from .errors import TraceError, not_built
from .expressions import DType, Expr, Integer, Scalar, is_literal
from .layouts import flatten
from .loops import serial_loop, unflatten
from .scalars import abs, cast, if_then_else, reinterpret


class Pointer(NamedTuple):
    start: Element

    def run(self, length: int, offset: Integer) -> Element:
        """One of `length` elements that follow each other, and are aligned to that number."""
        buffer, (*outer, last) = self.start.buffer, self.start.indices
        indices = [*outer, last + offset]
        stays_in_row = buffer.shape[-1] % length == 0
        for place in range(0 if stays_in_row is True else len(outer), 0, -1):
            carry = if_then_else(stays_in_row, 0, indices[place] // buffer.shape[place])
            indices[place - 1] += carry
            indices[place] -= carry * buffer.shape[place]
        return Element(buffer, indices)


def access_ptr(
    base: object,
    access_type: str = "r",
    *extents: object,
    offset: Integer = 0,
    extent: object = None,
    ignore_last_ndim: int = 0,
) -> Pointer:
    """Points to an element, or to the first of a buffer or a slice."""
    if isinstance(base, Buffer):
        base = Region(base)
    if isinstance(base, Region):
        base = base.element([0] * len(base.shape))
    if not isinstance(base, Element):
        raise TraceError(f"`{base}` has no address. Pass a buffer, a slice or an element.")
    if ignore_last_ndim:
        kept = base.indices[:-ignore_last_ndim]
        base = Element(base.buffer, [*kept, *[0] * (len(base.indices) - len(kept))])
    if not is_literal(offset, 0):
        place = flatten(base.indices, base.buffer.shape) + offset
        base = Element(base.buffer, unflatten(place, base.buffer.shape))
    return Pointer(base)


def tvm_access_ptr(
    ptype: object, data: Buffer, offset: Integer, extent: object, rw_mask: object
) -> Pointer:
    """TVM's spelling. `offset` counts elements of `ptype`, which must be the buffer's."""
    if not isinstance(data, Buffer) or DType(ptype) != data.dtype:
        raise not_built(f"T.tvm_access_ptr to {ptype} in `{data}`", "Point into a T.view of it.")
    return access_ptr(data, offset=offset)


def _pointer(value: object) -> Pointer:
    """The start of a run of elements, which must follow each other in memory."""
    pointer = value if isinstance(value, Pointer) else access_ptr(value)
    buffer = pointer.start.buffer
    if any(
        x.handle is buffer.name and not is_literal(x.strides[-1], 1) for x in current().parameters
    ):
        raise not_built(f"a pointer into `{buffer}`, whose last stride is not 1,", "Use T.copy.")
    return pointer


def ptx_cp_async(dst: Pointer, src: Pointer, num_elems: int, predicate: object = True) -> None:
    """Each thread copies so many elements, or stores zeros if the predicate is false."""
    target, source = _pointer(dst), _pointer(src)
    if target.start.dtype != source.start.dtype:
        raise not_built("T.ptx_cp_async between different types", "Use T.copy, which converts.")
    with serial_loop("T.ptx_cp_async", 0, num_elems, "element", (" unrolled",)) as offset:
        value = if_then_else(predicate is None or predicate, source.run(num_elems, offset), 0)
        target.run(num_elems, offset).store(value)


def dp4a(A: object, B: object, C: object) -> None:
    """Adds the product of two runs of four int8 to an int32."""
    a, b, total = _pointer(A), _pointer(B), _pointer(C).start
    if (a.start.dtype, b.start.dtype, total.dtype) != ("int8", "int8", "int32"):
        raise TraceError("T.dp4a takes two buffers of int8 and one of int32. Use T.view.")
    total.store(total + sum(a.run(4, offset) * b.run(4, offset) for offset in range(4)))


def _towards_zero(dtype: str) -> Callable[[Scalar], Expr]:
    def convert(x: Scalar) -> Expr:
        nearest = cast(x, dtype)
        return reinterpret(reinterpret(nearest, "uint16") - (abs(nearest) > abs(x)), dtype)

    return convert


def _as(source: str, target: str) -> Callable[[Scalar], Expr]:
    return lambda x: reinterpret(cast(x, source), target)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "__all_sync": lambda mask, predicate: warps.all_sync(predicate, mask),
    "__any_sync": lambda mask, predicate: warps.any_sync(predicate, mask),
    "__ballot_sync": lambda mask, predicate: warps.ballot_sync(predicate, mask),
    "__match_any_sync": lambda mask, value: warps.match_any_sync(value, mask),
    "__shfl_sync": warps.tvm_warp_shuffle,
    "__shfl_xor_sync": warps.tvm_warp_shuffle_xor,
    "__shfl_up_sync": warps.tvm_warp_shuffle_up,
    "__shfl_down_sync": warps.tvm_warp_shuffle_down,
    "__syncwarp": warps.sync_warp,
    "__popc": lambda x: derived.popcount(cast(x, "uint32")),
    "__popcll": lambda x: derived.popcount(cast(x, "uint64")),
    "__float2half_rz": _towards_zero("float16"),
    "__float2bfloat16_rz": _towards_zero("bfloat16"),
    "__float2half_rn": DType("float16"),
    "__float2bfloat16_rn": DType("bfloat16"),
    "__float_as_int": _as("float32", "int32"),
    "__float_as_uint": _as("float32", "uint32"),
    "__int_as_float": _as("int32", "float32"),
    "__uint_as_float": _as("uint32", "float32"),
    "__fadd_rn": derived.ieee_add,
    "__fmul_rn": derived.ieee_mul,
    "__expf": scalars.exp,
    "__logf": scalars.log,
    "__log2f": scalars.log2,
    "fabsf": scalars.abs,
    "fmaxf": scalars.max,
    "fminf": scalars.min,
    **{
        f"{name}f": getattr(scalars, name)
        for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos")
    },
}


def call_extern(*arguments: Any, dtype: object = None) -> Any:
    """Calls a function of CUDA's or an imported one. Its type comes first, or as `dtype`."""
    result, name, *operands = arguments if dtype is None else (dtype, *arguments)
    current().kernel("T.call_extern")
    if name not in _FUNCTIONS:
        starts = [each.start if isinstance(each, Pointer) else None for each in operands]
        return call_imported(str(name), result, operands, starts)
    value = _FUNCTIONS[name](*operands)
    return None if value is None else cast(value, result)
