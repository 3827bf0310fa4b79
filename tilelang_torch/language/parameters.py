"""What a program takes: tensors, scalars, and the tensors that each call allocates for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .buffers import Buffer, Shape, allocate, as_shape, space_of
from .builder import Parameter, Role, current
from .coded_tensors import Coded
from .codes import PAIRS
from .errors import TraceError, not_built
from .expressions import (
    DType,
    ElementType,
    Expr,
    Integer,
    TypeConstant,
    as_type,
    call,
    is_coded,
    is_literal,
)
from .text import Name, Symbol
from .views import view


@dataclass
class TensorType:
    """A parameter's annotation. A stride of None is read from the argument."""

    shape: tuple[Integer, ...]
    strides: "Sequence[Integer | None]"
    dtype: ElementType
    is_optional: bool = False
    is_workspace: Expr | bool = False

    def declare(self, name: str | None, role: Role = "argument") -> Buffer:
        if str(self.dtype) in PAIRS:
            raise not_built(f"a tensor of {self.dtype}", "Declare its halves.")
        if is_coded(self.dtype):
            return self._declare_bytes(name, role)
        buffer = Buffer(Name(name), "tensor", self.shape, self.dtype)
        if self.is_workspace is not False:
            role, buffer.presence = "workspace", self.is_workspace
        elif self.is_optional and current().constants is None:
            buffer.presence = Expr((Symbol(f"has_{name}", dtype="bool"),), dtype="bool")
        strides = tuple(
            Expr((Symbol(f"{name}_stride_{dimension}", keyword="dynamic", dtype="int64"),))
            if stride is None
            else stride
            for dimension, stride in enumerate(self.strides)
        )
        parameter = Parameter(buffer.name, self.dtype, self.shape, strides, role, buffer.presence)
        current().parameters.append(parameter)
        return buffer

    def _declare_bytes(self, name: str | None, role: Role) -> Buffer:
        dtype, in_bytes = DType(self.dtype), replace(_changed(self), dtype=DType("uint8"))
        in_bytes.is_optional, in_bytes.is_workspace = self.is_optional, self.is_workspace
        if dtype.bits < 8:
            *outer, width = self.shape
            if (isinstance(width, int) and width % 2) or not is_literal(self.strides[-1], 1):
                raise not_built(
                    f"a tensor of {dtype} whose rows are not whole bytes",
                    "Give its last dimension an even size and the stride 1.",
                )
            in_bytes.shape = (*outer, width // 2)
            halves = (x // 2 if isinstance(x, int) else None for x in self.strides[:-1])
            is_packed = isinstance(self, Tensor)
            in_bytes.strides = Tensor(in_bytes.shape).strides if is_packed else [*halves, 1]
        base, parameters = in_bytes.declare(name, role), current().parameters
        parameters[-1] = replace(parameters[-1], coded=dtype)
        buffer = Buffer(base.name, "tensor", self.shape, dtype)
        buffer.alias, buffer.presence = Coded(dtype, base), base.presence
        return buffer


class Tensor(TensorType):
    """A contiguous, row-major global tensor. Given a buffer's `data`, it is a view of that."""

    def __new__(
        cls, shape: Shape = (), dtype: object = "float32", data: Any = None, scope: object = None
    ) -> Any:
        return super().__new__(cls) if data is None else view(data, shape, dtype)

    def __init__(
        self, shape: Shape, dtype: object = "float32", data: object = None, scope: object = None
    ) -> None:
        if scope not in (None, "global"):
            raise not_built("A parameter on chip", "Use T.alloc_shared or its kin in the kernel.")
        sizes = as_shape(shape)
        strides: list[Integer] = [1]
        for size in reversed(sizes[1:]):
            if isinstance(size, Expr) or isinstance(strides[0], Expr):
                size = size if isinstance(strides[0], Expr) else call("cast", size, "int64")
            strides.insert(0, size if is_literal(strides[0], 1) else strides[0] * size)
        super().__init__(sizes, strides, as_type(dtype))

    def __class_getitem__(cls, key: Any) -> "Tensor":
        has_dtype = isinstance(key, tuple) and len(key) == 2 and _is_type(key[1])
        return cls(*key) if has_dtype else cls(key)


class StridedTensor(TensorType):
    """A global tensor with the given strides, in elements; with none given, any strides."""

    def __init__(
        self,
        shape: Shape,
        strides: "Sequence[Integer | None] | None" = None,
        dtype: object = "float32",
    ) -> None:
        sizes = as_shape(shape)
        if strides is not None and len(strides) != len(sizes):
            raise TraceError(f"shape {sizes} has strides {strides}. Give one for each dimension.")
        super().__init__(sizes, strides or [None] * len(sizes), as_type(dtype))

    def __class_getitem__(cls, key: Any) -> "StridedTensor":
        return cls(*key)


class _Optional:
    """`T.Optional[type]` annotates a tensor that a call may leave out."""

    def __getitem__(self, tensor: TensorType) -> Any:
        return _changed(tensor, is_optional=True)


class _Workspace:
    """`T.Workspace[type]` annotates a tensor that each call allocates for its kernels.

    With `T.Workspace[type, flag]`, a call whose constant `flag` is false has none.
    """

    def __getitem__(self, key: Any) -> Any:
        tensor, flag = key if isinstance(key, tuple) else (key, True)
        return _changed(tensor, is_workspace=flag if isinstance(flag, Expr) else True)


Optional: Any = _Optional()
Workspace: Any = _Workspace()


def _changed(tensor: object, **fields: Any) -> TensorType:
    if not isinstance(tensor, TensorType):
        raise TraceError(f"{tensor!r} is no tensor's type. Give T.Tensor or T.StridedTensor.")
    return TensorType(tensor.shape, tensor.strides, tensor.dtype, **fields)


def is_parameter_type(annotation: object) -> bool:
    return isinstance(annotation, TensorType | DType | TypeConstant)


def declare_parameter(name: str, annotation: Any) -> Buffer | Expr:
    if isinstance(annotation, TensorType):
        return annotation.declare(name)
    if not is_parameter_type(annotation) and annotation not in (int, float, bool):
        raise TraceError(
            f"parameter `{name}` of `{current().name}` has the annotation {annotation!r}. "
            "Use T.Tensor(shape, dtype), T.StridedTensor or a scalar type such as T.float32."
        )
    dtype = as_type(annotation)
    is_float = isinstance(dtype, DType) and dtype.is_float
    parameter = Parameter(Name(name), DType("float32") if is_float else dtype)
    current().parameters.append(parameter)
    return Expr((parameter.handle,), dtype=parameter.dtype)


def empty(*shape: Any, dtype: object = "float32") -> Any:
    """A tensor that each call of an eager function allocates and returns.

    Give the sizes one by one, or as a sequence that the type may follow.
    """
    if len(shape) == 2 and _is_type(shape[1]):
        dtype, shape = shape[1], shape[:1]
    if current().constants is None:
        raise TraceError("T.empty is in a @T.prim_func. Use a parameter, and name it in out_idx.")
    return _allocated(shape[0] if len(shape) == 1 else shape, dtype, "result")


def alloc_buffer(shape: Shape, dtype: object = "float32", scope: str = "global") -> Buffer:
    """A buffer in the memory that `scope` names.

    In global memory it is a workspace, which lasts for one call and starts as zeros.
    """
    if scope == "global":
        return _allocated(shape, dtype, "workspace")
    return allocate("T.alloc_buffer", space_of("T.alloc_buffer", scope), shape, dtype)


def _allocated(shape: Shape, dtype: object, role: Role) -> Buffer:
    sizes = [size.without_lets() if isinstance(size, Expr) else size for size in as_shape(shape)]
    return Tensor(sizes, dtype).declare(None, role)


def _is_type(value: object) -> bool:
    return isinstance(value, TypeConstant) or not hasattr(value, "__index__")
