"""Buffers: their elements, their regions, and the allocation of those on chip."""

import functools
from collections.abc import Sequence
from operator import is_not
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias, runtime_checkable

from .blocks import Line, Store
from .builder import current
from .codes import CODES, PAIRS
from .errors import TraceError, not_built
from .expressions import (
    DType,
    ElementType,
    Expr,
    Integer,
    Scalar,
    all_of,
    as_expr,
    as_integer,
    as_type,
    call,
    is_coded,
    is_literal,
    simplified,
    text_of,
)
from .text import Name, Text, commas, sketch
from .wide_loops import Overreach

Shape: TypeAlias = "Sequence[Integer] | Integer"
Indices: TypeAlias = Sequence[Integer]

_SPACES = {
    **{"shared": "shared", "shared.dyn": "shared", "local.fragment": "fragment"},
    **{"local": "local", "local.var": "local"},
}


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


class Alias(Protocol):
    """Where the elements of a buffer lie, if the IR does not declare it as Python sees it."""

    base: "Buffer"

    def load(self, indices: Indices) -> Expr: ...
    def store(self, indices: Indices, value: object, operator: str) -> None: ...


@runtime_checkable
class BoxedAlias(Alias, Protocol):
    """One whose every region is a region of its base."""

    def box(self, region: "Region") -> "Region": ...


def update_text(operator: str, value: object, dtype: ElementType) -> Text:
    """What follows a store's target. `operator` is "=", or names an atomic, as "add" does."""
    if operator in ("=", "add"):
        return (" = " if operator == "=" else " += ", *text_of(value))
    operand = call("cast", value, dtype).text
    return (" += ", f"$atomic_{operator}(", *operand, "): ", *text_of(dtype))


class Buffer:
    def __init__(self, name: Name, scope: str, shape: Shape, dtype: object) -> None:
        self.name = name
        self.scope = scope
        self.shape = as_shape(shape)
        self.dtype = as_type(dtype)
        self.alias: Alias | None = None
        self.declared: Line | None = None  # Of one on chip.
        self.presence: Expr | bool = True  # Whether a call has it.

    @property
    def is_global(self) -> bool:
        return self.scope == "tensor"

    @property
    def data(self) -> "Buffer":
        """For `T.Tensor(shape, dtype, buffer.data)`."""
        return self

    @property
    def declaration(self) -> Text:
        sizes = commas(map(text_of, self.shape))
        held = CODES[str(self.dtype)].holder if is_coded(self.dtype) else self.dtype
        held = DType("uint32") if str(held) in PAIRS else held
        return (f"{self.scope} ", self.name, ": ", *text_of(held), "[", *sizes, "]")

    @property
    def memory(self) -> Name:
        """The same for a buffer and for each view of it."""
        return self.alias.base.memory if self.alias else self.name

    def load(self, indices: Indices) -> Expr:
        if self.alias:
            return self.alias.load(indices)
        text, reach = (self.name, "[", *commas(map(text_of, indices)), "]"), self._reach(indices)
        if any(map(is_not, reach, self.shape)):
            self._overreach.loads.append((text, current().parallel_loops[-1], reach))
        return Expr(text, dtype=self.dtype)

    def store(self, indices: Indices, value: object, operator: str = "=") -> None:
        if self.alias:
            self.alias.store(indices, value, operator)
        else:
            if is_coded(self.dtype):
                if operator != "=":
                    raise not_built(
                        f"T.atomic_{operator} on a tile of {self.dtype}", "Use float32."
                    )
                value = self.dtype(current().let(as_expr(value)))
            elif str(self.dtype) in PAIRS:
                value = Expr(self.dtype(as_expr(value)).text)
            text = (*self.load(indices).text, *update_text(operator, value, self.dtype))
            store = Store(self.name, [(index, 1) for index in indices])
            reach = self._reach(indices)
            limits = [
                i < n for i, n, m in zip(indices, self.shape, reach, strict=True) if m is not n
            ]
            with current().branch(all_of(limits)):
                if limits:
                    current().parallel_loops[-1].is_cut_short = True
                    self._overreach.guards.append((current().blocks[-1], indices))
                current().emit(f"a store to `{self}`", text, store if operator == "=" else None)

    def _reach(self, indices: Indices) -> tuple[Any, ...]:
        """The shape, but with the extent of each parallel loop that is wider than this fragment."""
        loops = current().parallel_loops if self.scope == "fragment" else []
        extents: dict[object, Integer] = {name: n for loop in loops for name, n in loop.indices}
        wanted = (extents.get(index.name) if isinstance(index, Expr) else None for index in indices)
        return tuple(
            extent if isinstance(extent, int) and isinstance(size, int) and extent > size else size
            for extent, size in zip(wanted, self.shape, strict=True)
        )

    @functools.cached_property
    def _overreach(self) -> Overreach:
        kernel, found = current().kernels[-1], Overreach(self)
        kernel.afterwards.append(lambda: found.settle(kernel))
        return found

    def note_fill(self) -> None:
        """Every element has just been set."""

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

    def _refuse_arithmetic(self, other: object) -> NoReturn:
        raise TraceError(
            f"`{self}` is a whole buffer, and is used as a number. Work on its elements in a "
            "T.Parallel loop, or multiply tiles with T.gemm."
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse_arithmetic

    def __repr__(self) -> str:
        return sketch((self.name,))

    def _from_the_start(self, index: Integer) -> Integer:
        if isinstance(index, int) and index < 0:
            raise TraceError(
                f"`{self}` has the index {index}, but indices do not count from the end. "
                f"Subtract {-index} from the size."
            )
        return index

    def _span(self, index: object, size: Integer) -> Span:
        role = f"an index of `{self}`"
        if not isinstance(index, slice):
            at = as_integer(index, role)
            if not self.is_global and type(at) is type(size) is int and not 0 <= at < size:
                raise TraceError(
                    f"the index {at} leaves `{self}`, which has shape {self.shape}. "
                    f"Use 0 to {size - 1} in that dimension."
                )
            return Span(self._from_the_start(at))
        if index.step is not None and not is_literal(index.step, 1):
            raise not_built(f"a slice of `{self}` with step {index.step}", "Use T.Parallel.")
        start: Any = 0 if index.start is None else as_integer(index.start, role)
        stop: Any = size if index.stop is None else as_integer(index.stop, role)
        self._from_the_start(stop)
        # A halo starts before its tensor. Counted from the end, that slice would be empty.
        overlap = simplified(stop - start - size)
        if index.stop is None or (isinstance(overlap, int) and overlap > 0):
            self._from_the_start(start)
        extent = stop if is_literal(start, 0) else stop - start
        if isinstance(length := simplified(extent), int) and length <= 0:
            raise TraceError(f"`{self}[{start}:{stop}]` is empty. Put its stop after its start.")
        return Span(start, extent.without_lets() if isinstance(extent, Expr) else extent)


class Region:
    """A box of a buffer; by default, all of it."""

    def __init__(self, buffer: Buffer, spans: Sequence[Span] | None = None) -> None:
        self.buffer = buffer
        self.spans = [
            span if span.extent is None else span._replace(extent=simplified(span.extent))
            for span in spans or [Span(0, size) for size in buffer.shape]
        ]
        self.is_whole = spans is None
        self.text: Text = (buffer.name,)
        if spans is not None:
            self.text += ("[", *commas(span.text for span in spans), "]")

    @property
    def shape(self) -> tuple[Integer, ...]:
        return tuple(span.extent for span in self.spans if span.extent is not None)

    @property
    def store(self) -> Store:
        """Of a statement that sets the region. A range that may end early counts as empty."""
        ranges = [
            (start, 0 if end is not None else 1 if extent is None else extent)
            for start, extent, end in self.spans
        ]
        return Store(self.buffer.name, ranges)

    def element(self, within: Indices) -> "Element":
        """`within` has an index for each dimension of the region's shape."""
        offsets = iter(within)
        indices = (
            span.start if span.extent is None else _plus(span.start, next(offsets))
            for span in self.spans
        )
        return Element(self.buffer, list(indices))

    def __repr__(self) -> str:
        return sketch(self.text)


def _plus(a: Integer, b: Integer) -> Integer:
    return b if is_literal(a, 0) else a if is_literal(b, 0) else a + b


class Element(Expr):
    """A load, which can also be a store's target or the first element of a region."""

    def __init__(self, buffer: Buffer, indices: Indices) -> None:
        value = buffer.load(indices)
        super().__init__(value.text, value.precedence, buffer.dtype)
        self.buffer = buffer
        self.indices = indices

    def store(self, value: object, operator: str = "=") -> None:
        self.buffer.store(self.indices, value, operator)


class Variable(Element):
    """A mutable scalar: assigning to the Python variable that holds it is a store."""

    def __getitem__(self, key: object) -> Any:
        return self.buffer[key]

    def __setitem__(self, key: object, value: Scalar) -> None:
        self.buffer[key] = value

    __iter__ = None


Tile: TypeAlias = Buffer | Region


def as_region(user: str, tile: object) -> Region:
    if isinstance(tile, Variable):
        tile = tile.buffer
    region = Region(tile) if isinstance(tile, Buffer) else tile
    if not isinstance(region, Region):
        raise TraceError(f"{user} got `{tile!r}`. Pass a buffer or a slice of one.")
    if str(region.buffer.dtype) in PAIRS:
        raise not_built(f"{user} on a buffer of pairs", "Pass a T.view of its halves.")
    return region


def as_shape(shape: Shape) -> tuple[Integer, ...]:
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    if not sizes:
        raise TraceError("the shape is (). Use (1,) for a single element.")
    return tuple(as_integer(size, f"a size in shape {shape}") for size in sizes)


def allocate(user: str, scope: str, shape: Shape, dtype: object, hint: str | None = None) -> Buffer:
    sizes = [simplified(size) for size in as_shape(shape)]
    sizes = [size.without_lets() if isinstance(size, Expr) else size for size in sizes]
    buffer = Buffer(Name(hint), scope, sizes, dtype)
    declare(user, buffer)
    return buffer


def declare(user: str, buffer: Buffer) -> None:
    """Adds a buffer on chip to the kernel."""
    builder = current()
    kernel = builder.kernel(user)
    buffer.declared = builder.line(buffer.declaration)
    kernel.buffers.add(buffer.declared)
    kernel.shapes[buffer.name] = buffer.shape
    kernel.tiles.append(buffer)
    kernel.names.append(buffer.name)


def space_of(user: str, scope: str) -> str:
    """The IR's word for one of TileLang's scopes on chip."""
    if scope not in _SPACES:
        raise TraceError(f"{user} got scope={scope!r}. On chip, use {', '.join(_SPACES)}.")
    return _SPACES[scope]


def alloc_shared(shape: Shape, dtype: object, scope: str = "shared.dyn") -> Buffer:
    """A tile in the block's shared memory."""
    return allocate("T.alloc_shared", space_of("T.alloc_shared", scope), shape, dtype)


def alloc_fragment(shape: Shape, dtype: object, scope: str = "local.fragment") -> Buffer:
    """A tile spread over the registers of the block's threads."""
    return allocate("T.alloc_fragment", space_of("T.alloc_fragment", scope), shape, dtype)


def alloc_local(shape: Shape, dtype: object, scope: str = "local") -> Buffer:
    """An array private to each thread."""
    return allocate("T.alloc_local", space_of("T.alloc_local", scope), shape, dtype)


def alloc_var(dtype: object, *args: Any, scope: str = "local.var", init: Any = None) -> Any:
    """A mutable scalar that starts as `init`, or zero. `args` may hold `init` and `scope`."""
    values = [value for value in (*args, init) if value is not None and not isinstance(value, str)]
    if len(values) > 1:
        raise TraceError(f"T.alloc_var got the initial values {values}. Give at most one.")
    for name in (scope, *(value for value in args if isinstance(value, str))):
        if space_of("T.alloc_var", name) != "local":
            raise not_built(f"T.alloc_var with scope={name!r}", "Allocate a tile of one element.")
    variable = Variable(allocate("T.alloc_var", "local", 1, dtype), [0])
    current().kernels[-1].variables.add(variable.buffer.name)
    variable.store(values[0] if values else 0)
    return variable
