"""Tensors made from addresses. csrc/ir/addressed.h says what the IR sees of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .aborts import abort_unless
from .buffers import Buffer, Indices, Region, Shape, Span, as_shape
from .builder import Assertion, Parameter, current
from .codes import PAIRS
from .errors import TraceError, caller, not_built
from .expressions import (
    Address,
    DType,
    Expr,
    Integer,
    all_of,
    as_expr,
    as_integer,
    is_coded,
    is_literal,
    text_of,
)
from .parameters import StridedTensor, Tensor
from .scalars import cast, if_then_else
from .text import Name, Symbol, names_in

ptr = Address("int64")

_ORIGIN = 4096  # A null pointer lies before it, and so out of range.
_PIECE_BITS = 30  # An index has 32 bits, so an address takes two.
_ADDRESS_BITS = 57
_VECTOR_BYTES = 16


def make_tensor(
    ptr: object, shape: Shape, dtype: object = "float32", strides: Sequence[Integer] | None = None
) -> Buffer:
    """The global tensor that starts at an address. It is row-major, unless it has `strides`."""
    builder, address, element = current(), as_expr(ptr), DType(dtype)
    if address.known_type is not None and str(address.known_type) not in ("int64", "uint64"):
        raise TraceError(f"T.make_tensor got `{address}`, of {address.dtype}. Give a T.ptr.")
    if is_coded(element) or element in PAIRS:
        raise not_built(f"T.make_tensor of {element}", "Make one of uint8, and T.view that.")
    if address.reads_memory and not builder.in_kernel:
        raise not_built("T.make_tensor of a loaded address, outside a kernel,", "Move it inside.")
    sizes = [_settled(size) for size in as_shape(shape)]
    declared = Tensor(sizes) if strides is None else StridedTensor(sizes, strides)
    steps = [_settled(as_integer(each, "a stride")) for each in declared.strides]
    address = _settled(cast(address, "int64"))

    tensor = Buffer(Name(), "tensor", sizes, element)
    is_boxed = all(map(_is_known_at_launch, (*sizes, *steps)))
    alignment = _VECTOR_BYTES if is_boxed and _has_whole_vectors(tensor, steps) else element.bytes
    _require(address % alignment == 0, f"T.make_tensor needs an address aligned to {alignment}")
    if is_boxed:
        corner = [_settled(each) for each in _indices_of(address, alignment)]
        tensor.alias = _Boxed(_memory(element, alignment, sizes, steps), corner)
    else:
        tensor.alias = _Scattered(_memory(element, alignment, [], []), address, sizes, steps)
    return tensor


def make_tensor_from_addr(
    addr: object,
    shape: Shape,
    dtype: object = "float32",
    strides: Sequence[Integer] | None = None,
    storage_scope: str = "global",
) -> Buffer:
    if storage_scope != "global":
        raise not_built(f"an address in {storage_scope!r} memory", "Use T.view of the tile.")
    return make_tensor(addr, shape, dtype, strides)


def _settled(value: Any) -> Any:
    """What it is now: a later store to the memory that it came from changes nothing."""
    is_loaded = isinstance(value, Expr) and value.reads_memory and current().in_kernel
    return current().let(value, "address") if is_loaded else value


def _is_known_at_launch(value: Integer) -> bool:
    if not isinstance(value, Expr):
        return True
    scalars = {each.handle for each in current().parameters if not each.shape}
    text = value.without_lets().text
    is_plain = not any(piece in text for piece in (" << ", " >> ", " & ", "select("))
    return is_plain and all(isinstance(x, Symbol) or x in scalars for x in names_in(text))


def _has_whole_vectors(tensor: Buffer, strides: Indices) -> bool:
    lengths, vector = [tensor.shape[-1], *strides[:-1]], _VECTOR_BYTES // DType(tensor.dtype).bytes
    outer_are_whole = all(_is_multiple(each, vector) for each in lengths)
    return is_literal(strides[-1], 1) and outer_are_whole


def _is_multiple(value: Integer, number: int) -> bool:
    weights = value.terms.values() if isinstance(value, Expr) else [value]
    return all(weight % number == 0 for weight in weights)


def _require(condition: Expr, message: str) -> None:
    if current().in_kernel:
        cause = f"{caller()}: {message} bytes"
        abort_unless(condition, cause, cause)
    else:
        current().assertions.append(Assertion(condition, f"{message} bytes", caller()))


def _indices_of(address: Any, alignment: int) -> list[Any]:
    distance = address - _ORIGIN
    high, low = distance >> _PIECE_BITS, distance & (2**_PIECE_BITS - 1)
    return [cast(high, "int32"), cast(low, "int32") // alignment]


def _memory(dtype: DType, alignment: int, sizes: Indices, strides: Indices) -> Buffer:
    """Addresses of one type and shape share a tensor, since a program may have only so many."""
    sizes, strides = (
        [each.without_lets() if isinstance(each, Expr) else each for each in values]
        for values in (sizes, strides)
    )
    shape = (2 ** (_ADDRESS_BITS - _PIECE_BITS), 2**_PIECE_BITS // alignment, *sizes)
    steps = (2**_PIECE_BITS // dtype.bytes, alignment // dtype.bytes, *strides)
    key = str(dtype), *map(text_of, (*shape, *steps))
    known = current().addressed
    if key not in known:
        known[key] = Parameter(Name("memory"), dtype, shape, steps, origin=_ORIGIN)
    return Buffer(known[key].handle, "tensor", shape, dtype)


@dataclass
class _Boxed:
    """Its dimensions are the last of the IR's tensor, so tiles of it can be copied whole."""

    base: Buffer
    corner: Indices

    def load(self, indices: Indices) -> Expr:
        return self.base.load([*self.corner, *indices])

    def store(self, indices: Indices, value: object, operator: str) -> None:
        self.base.store([*self.corner, *indices], value, operator)

    def box(self, region: Region) -> Region:
        return Region(self.base, [*map(Span, self.corner), *region.spans])


@dataclass
class _Scattered:
    """Only the kernel knows its shape, so each element has an address of its own."""

    base: Buffer
    address: Expr
    sizes: Indices
    strides: Indices

    def _at(self, indices: Indices) -> Indices:
        width = DType(self.base.dtype).bytes
        offset = sum(cast(i, "int64") * step for i, step in zip(indices, self.strides, strict=True))
        high, low = _indices_of(self.address + offset * width, width)
        pairs = [(as_expr(index), size) for index, size in zip(indices, self.sizes, strict=True)]
        inside = all_of([test for index, size in pairs for test in (index >= 0, index < size)])
        return [if_then_else(inside, high, -1), low]

    def load(self, indices: Indices) -> Expr:
        return self.base.load(self._at(indices))

    def store(self, indices: Indices, value: object, operator: str) -> None:
        self.base.store(self._at(indices), value, operator)
