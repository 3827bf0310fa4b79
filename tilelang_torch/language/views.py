"""Other shapes and types for a buffer's memory. The IR sees only index arithmetic."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .buffers import Buffer, Indices, Shape, as_shape
from .builder import current
from .errors import TraceError, not_built
from .expressions import DType, Expr, Integer, all_of, as_expr, as_type
from .layouts import Fragment, Layout, flatten
from .loops import unflatten
from .scalars import cast, if_then_else, reinterpret
from .text import Name


def reshape(src: Buffer, shape: Shape) -> Buffer:
    """The same elements in row-major order, under another shape."""
    return view(src, shape)


def view(src: Buffer, shape: "Shape | None" = None, dtype: object = None) -> Buffer:
    """The same bits under another shape, another type, or both."""
    if not isinstance(src, Buffer):
        raise TraceError(f"T.view got `{src!r}`. Pass a whole buffer.")
    sizes = src.shape if shape is None else as_shape(shape)
    result = Buffer(Name(), src.scope, sizes, src.dtype if dtype is None else as_type(dtype))
    ratio = 1 if result.dtype is src.dtype else _bits(result) / _bits(src)
    ours, theirs = math.prod(sizes), math.prod(src.shape)
    if isinstance(ours, int) and isinstance(theirs, int) and ours * ratio != theirs:
        raise TraceError(
            f"a view of {result.dtype}{list(sizes)} does not have the size of `{src}`, which is "
            f"{src.dtype}{list(src.shape)}. Give it {theirs / ratio:g} elements."
        )
    kind = _Reshaped if ratio == 1 else _Joined if ratio > 1 else _Split
    result.alias = kind(result, src)
    return result


def _bits(buffer: Buffer) -> int:
    return DType(buffer.dtype).bits


def _unsigned(buffer: Buffer) -> str:
    return f"uint{_bits(buffer)}"


def _position(indices: Indices, shape: Indices, base: Buffer) -> Any:
    """An element's number. Out of a global tensor's range it is negative, to stay out of range."""
    if not base.is_global:
        return flatten(indices, shape)
    if not isinstance(math.prod(base.shape), int) or math.prod(base.shape) >= 2**28:
        indices = [cast(indices[0], "int64"), *indices[1:]]
    return _if_inside(indices, shape, flatten(indices, shape))


def _if_inside(indices: Indices, shape: Indices, position: Integer) -> Any:
    pairs = [(as_expr(index), size) for index, size in zip(indices, shape, strict=True)]
    inside = all_of([test for index, size in pairs for test in (index >= 0, index < size)])
    return if_then_else(inside, position, -1)


@dataclass
class _Reshaped:
    """Each element is one of the base's."""

    view: Buffer
    base: Buffer

    def _number(self, indices: Indices) -> Any:
        return _position(indices, self.view.shape, self.base)

    def _at(self, number: Integer) -> Indices:
        return unflatten(number, self.base.shape)

    @property
    def _converts(self) -> bool:
        return str(self.view.dtype) != str(self.base.dtype)

    def load(self, indices: Indices) -> Expr:
        value = self.base.load(self._at(self._number(indices)))
        return reinterpret(value, self.view.dtype) if self._converts else value

    def store(self, indices: Indices, value: Any, operator: str) -> None:
        if self._converts:
            self._refuse_atomic(operator)
            value = reinterpret(cast(value, self.view.dtype), self.base.dtype)
        self.base.store(self._at(self._number(indices)), value, operator)

    def _refuse_atomic(self, operator: str) -> None:
        if operator != "=":
            raise not_built(
                f"T.atomic_{operator} on `{self.view}`, a view of another type,",
                f"Allocate it as {self.view.dtype}.",
            )


class _Joined(_Reshaped):
    """Each element is several of the base's, the least significant first."""

    def _pieces(self, indices: Indices) -> list[tuple[int, Indices]]:
        count, number = _bits(self.view) // _bits(self.base), self._number(indices)
        return [(_bits(self.base) * n, self._at(number * count + n)) for n in range(count)]

    def load(self, indices: Indices) -> Expr:
        wide = _unsigned(self.view)
        bits = sum(
            cast(reinterpret(self.base.load(at), _unsigned(self.base)), wide) << shift
            for shift, at in self._pieces(indices)
        )
        return reinterpret(cast(bits, wide), self.view.dtype)

    def store(self, indices: Indices, value: Any, operator: str) -> None:
        self._refuse_atomic(operator)
        builder = current()
        bits = builder.let(reinterpret(cast(value, self.view.dtype), _unsigned(self.view)), "bits")
        for shift, at in self._pieces(indices):
            piece = cast(bits >> shift, _unsigned(self.base))
            self.base.store(at, reinterpret(piece, self.base.dtype))


class _Split(_Reshaped):
    """Each element is a part of one of the base's."""

    def load(self, indices: Indices) -> Expr:
        count, number = _bits(self.base) // _bits(self.view), self._number(indices)
        whole = reinterpret(self.base.load(self._at(number // count)), _unsigned(self.base))
        piece = cast(whole >> number % count * _bits(self.view), _unsigned(self.view))
        return reinterpret(piece, self.view.dtype)

    def store(self, indices: Indices, value: Any, operator: str) -> None:
        raise not_built(
            f"a store to `{self.view}`, a view with a narrower type than `{self.base}`,",
            f"Allocate {self.view.dtype}, and view that as {self.base.dtype}.",
        )


@dataclass
class _Permuted(_Reshaped):
    """A global tensor whose elements a layout has moved about."""

    layout: Layout

    def _number(self, indices: Indices) -> Any:
        place = _position(self.layout(*indices), self.layout.output_shape, self.base)
        return _if_inside(indices, self.view.shape, place)


def annotate_layout(layout_map: Mapping[Buffer, Layout | Fragment | None]) -> None:
    """Fixes where the elements of each buffer lie. None leaves one to the compiler."""
    for buffer, layout in layout_map.items():
        if layout is None or getattr(buffer, "scope", None) == "local":  # A thread has all of it.
            continue
        wanted = Fragment if getattr(buffer, "scope", None) == "fragment" else Layout
        if not isinstance(buffer, Buffer) or not isinstance(layout, wanted):
            raise TraceError(
                f"T.annotate_layout got {layout!r} for `{buffer}`. Give a T.Fragment for a "
                "fragment, and a T.Layout for a shared tile or a tensor."
            )
        if buffer.is_global and isinstance(layout, Layout):
            _permute(buffer, layout)
        elif buffer.declared:
            buffer.declared.text = buffer.declaration + layout.annotation(
                buffer.shape, f"`{buffer}`"
            )


def _permute(tensor: Buffer, layout: Layout) -> None:
    layout.check_shape(tensor.shape, f"`{tensor}`")
    needed, present = math.prod(layout.output_shape), math.prod(tensor.shape)
    if isinstance(needed, int) and isinstance(present, int) and needed != present:
        raise TraceError(
            f"the layout of `{tensor}` spreads its {present} elements over the shape "
            f"{layout.output_shape}. Make each size a multiple of what the layout divides it by."
        )
    builder = current()
    if builder.layouts.get(tensor.name) == layout.fingerprint:
        return
    if tensor.alias and tensor.name not in builder.layouts:
        raise not_built(f"a layout for `{tensor}`, a view of a tensor,", "Annotate the tensor.")
    if any(tensor.name in line.text for kernel in builder.kernels for line in kernel.lines(0)):
        raise TraceError(
            f"`{tensor}` has already been used with its elements in other places. Give it one "
            "layout, before its first use."
        )
    builder.layouts[tensor.name] = layout.fingerprint
    base = tensor.alias.base if isinstance(tensor.alias, _Permuted) else copy.copy(tensor)
    tensor.alias = _Permuted(tensor, base, layout)
