"""Tensors and on-chip buffers: their declarations, elements and regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .builder import current
from .errors import TraceError, not_built
from .expressions import (
    ElementType,
    Expr,
    Integer,
    Scalar,
    as_integer,
    as_type,
    call,
    is_literal,
    text_of,
)
from .text import Name, Symbol, Text, commas, sketch

Shape: TypeAlias = "Sequence[Integer] | Integer"


class Span(NamedTuple):
    """One dimension of a region: a range, or with no extent a single index."""

    start: Integer
    extent: "Integer | None" = None
    end: "Integer | None" = None  # Where a copy takes the tensor to end.

    @property
    def text(self) -> Text:
        start = text_of(self.start)
        text = start if self.extent is None else (*start, " +: ", *text_of(self.extent))
        return text if self.end is None else (*text, " until ", *text_of(self.end))


class Buffer:
    def __init__(self, name: Name, scope: str, shape: Shape, dtype: object) -> None:
        self.name = name
        self.scope = scope
        self.shape = _as_shape(shape)
        self.dtype = as_type(dtype)

    @property
    def declaration(self) -> Text:
        sizes = commas(map(text_of, self.shape))
        return (f"{self.scope} ", self.name, ": ", *text_of(self.dtype), "[", *sizes, "]")

    def __getitem__(self, key: object) -> Any:
        """An `Element`, or a `Region` if any index is a slice."""
        indices = tuple(key) if isinstance(key, tuple | list) else (key,)
        if len(indices) != len(self.shape):
            raise TraceError(
                f"`{self}` has {len(self.shape)} dimensions, but the subscript {list(indices)} "
                f"has {len(indices)}. Give an index or a slice for each."
            )
        spans = [self._span(index, size) for index, size in zip(indices, self.shape, strict=True)]
        if any(isinstance(index, slice) for index in indices):
            return Region(self, spans)
        return Element(self, [span.start for span in spans])

    def __setitem__(self, key: object, value: Scalar) -> None:
        target = self[key]
        if isinstance(target, Region):
            raise TraceError(f"`{target}` is a slice, and is assigned to. Use T.copy or T.fill.")
        target.store(value)

    def __iter__(self) -> Any:
        raise TraceError(f"Python cannot iterate over `{self}`. Loop over its indices.")

    def __repr__(self) -> str:
        return sketch((self.name,))

    def _span(self, index: object, size: Integer) -> Span:
        role = f"an index of `{self}`"
        if not isinstance(index, slice):
            return Span(as_integer(index, role))
        if index.step is not None and not is_literal(index.step, 1):
            raise not_built(f"a slice of `{self}` with step {index.step}", "Use T.Parallel.")
        start = 0 if index.start is None else as_integer(index.start, role)
        stop = size if index.stop is None else as_integer(index.stop, role)
        extent = stop if is_literal(start, 0) else stop - start
        if isinstance(extent, Expr):
            return Span(start, extent.without_lets())
        if extent <= 0:
            raise TraceError(f"`{self}[{start}:{stop}]` is empty. Put its stop after its start.")
        return Span(start, extent)


class Region:
    """A box of a buffer; by default, all of it."""

    def __init__(self, buffer: Buffer, spans: Sequence[Span] | None = None) -> None:
        self.buffer = buffer
        self.spans = [Span(0, size) for size in buffer.shape] if spans is None else list(spans)
        self.text: Text = (buffer.name,)
        if spans is not None:
            self.text += ("[", *commas(span.text for span in spans), "]")

    @property
    def shape(self) -> tuple[Integer, ...]:
        return tuple(span.extent for span in self.spans if span.extent is not None)

    def __repr__(self) -> str:
        return sketch(self.text)


class Element(Expr):
    """A load, which can also be a store's target or the first element of a region."""

    def __init__(self, buffer: Buffer, indices: Sequence[Integer]) -> None:
        super().__init__((buffer.name, "[", *commas(map(text_of, indices)), "]"))
        self.buffer = buffer
        self.indices = indices

    def store(self, value: object, operator: str = "=") -> None:
        current().emit(f"a store to `{self}`", (*self.text, f" {operator} ", *text_of(value)))


class Variable(Element):
    """A mutable scalar: assigning to the Python variable that holds it is a store."""


@dataclass
class TensorType:
    """A parameter's annotation. A stride of None is read from the argument."""

    shape: tuple[Integer, ...]
    strides: "Sequence[Integer | None]"
    dtype: ElementType

    def declare(self, parameter: str) -> tuple[Buffer, Text]:
        buffer = Buffer(Name(parameter), "tensor", self.shape, self.dtype)
        strides = commas(
            (Symbol(f"{parameter}_stride_{dimension}", keyword="dynamic", dtype="int64"),)
            if stride is None
            else text_of(stride)
            for dimension, stride in enumerate(self.strides)
        )
        return buffer, (*buffer.declaration, " strides [", *strides, "]")


class Tensor(TensorType):
    """A contiguous, row-major global tensor."""

    def __init__(
        self, shape: Shape, dtype: object = "float32", data: object = None, scope: object = None
    ) -> None:
        if data is not None or scope not in (None, "global"):
            raise not_built("T.Tensor with `data` or `scope`", "Pass the tensor as a parameter.")
        sizes = _as_shape(shape)
        strides: list[Integer] = [1]
        for size in reversed(sizes[1:]):
            if isinstance(size, Expr) or isinstance(strides[0], Expr):
                size = size if isinstance(strides[0], Expr) else call("cast", size, "int64")
            strides.insert(0, size if is_literal(strides[0], 1) else strides[0] * size)
        super().__init__(sizes, strides, as_type(dtype))

    def __class_getitem__(cls, key: Any) -> "Tensor":
        has_dtype = isinstance(key, tuple) and len(key) == 2 and not isinstance(key[1], int)
        return cls(*key) if has_dtype else cls(key)


class StridedTensor(TensorType):
    """A global tensor with the given strides, in elements; with none given, any strides."""

    def __init__(
        self,
        shape: Shape,
        strides: "Sequence[Integer | None] | None" = None,
        dtype: object = "float32",
    ) -> None:
        sizes = _as_shape(shape)
        if strides is not None and len(strides) != len(sizes):
            raise TraceError(f"shape {sizes} has strides {strides}. Give one for each dimension.")
        super().__init__(sizes, strides or [None] * len(sizes), as_type(dtype))


def _as_shape(shape: Shape) -> tuple[Integer, ...]:
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    if not sizes:
        raise TraceError("the shape is (). Use (1,) for a single element.")
    return tuple(as_integer(size, f"a size in shape {shape}") for size in sizes)


def _allocate(user: str, scope: str, shape: Shape, dtype: object) -> Buffer:
    builder = current()
    kernel = builder.kernel(user)
    sizes = [size.without_lets() if isinstance(size, Expr) else size for size in _as_shape(shape)]
    buffer = Buffer(Name(), scope, sizes, dtype)
    kernel.buffers.append(builder.line(2, buffer.declaration))
    kernel.block.names.append(buffer.name)
    return buffer


def alloc_shared(shape: Shape, dtype: object, scope: str = "shared.dyn") -> Buffer:
    """A tile in the block's shared memory."""
    return _allocate("T.alloc_shared", "shared", shape, dtype)


def alloc_fragment(shape: Shape, dtype: object, scope: str = "local.fragment") -> Buffer:
    """A tile spread over the registers of the block's threads."""
    return _allocate("T.alloc_fragment", "fragment", shape, dtype)


def alloc_local(shape: Shape, dtype: object, scope: str = "local") -> Buffer:
    """An array private to each thread."""
    return _allocate("T.alloc_local", "local", shape, dtype)


def alloc_var(dtype: object, *args: Any, scope: str = "local.var", init: Any = None) -> Any:
    """A mutable scalar that starts as `init`, or zero. `args` may hold `init` and `scope`."""
    values = [value for value in (*args, init) if value is not None and not isinstance(value, str)]
    if len(values) > 1:
        raise TraceError(f"T.alloc_var got the initial values {values}. Give at most one.")
    variable = Variable(_allocate("T.alloc_var", "local", 1, dtype), [0])
    variable.store(values[0] if values else 0)
    return variable
