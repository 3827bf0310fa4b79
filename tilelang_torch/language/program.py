"""Programs, macros, and the symbols that programs are written in."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

from .buffers import TensorType
from .builder import Builder, Line, building
from .errors import TraceError, not_built
from .expressions import DType, Expr, TypeConstant, as_type, text_of
from .frame import Frame
from .rewrite import rewrite
from .text import KEYWORDS, MODIFIERS, Name, Symbol


@dataclass(frozen=True)
class PrimFunc:
    """A traced tile program."""

    name: str
    ir: str

    def __str__(self) -> str:
        return self.ir


class Ref:
    """Annotates a macro's parameter that stands for the caller's variable or element."""


@overload
def prim_func(func: Callable[..., object]) -> PrimFunc: ...
@overload
def prim_func(*, eager_jit: bool = False) -> Callable[[Callable[..., object]], PrimFunc]: ...
def prim_func(func: Callable[..., object] | None = None, *, eager_jit: bool = False) -> Any:
    """Traces a function whose parameters are annotated as tensors and scalars."""
    if eager_jit:
        raise not_built("the eager style", "Annotate the parameters of a @T.prim_func.")
    if func is None:
        return prim_func
    body = rewrite(func)
    annotations = _annotations(func)
    with building(func.__name__) as builder:
        frame = Frame()
        arguments = [
            frame.bind(name, _declare_parameter(builder, name, annotations.get(name)))
            for name in inspect.signature(func).parameters
        ]
        if body(frame, *arguments) is not None:
            raise not_built(f"returning a value from `{builder.name}`", "Write to a parameter.")
        if not builder.kernels:
            raise TraceError(f"`{builder.name}` launches nothing. Add `with T.Kernel(...)`.")
        return PrimFunc(builder.name, builder.program_text())


def macro(func: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a helper whose statements are traced into each caller. Scalars pass by value."""
    body = rewrite(func)
    signature = inspect.signature(func)
    references = {
        name
        for name, annotation in func.__annotations__.items()
        if annotation is Ref or str(annotation).rpartition(".")[2] == "Ref"
    }

    @functools.wraps(func)
    def expand(*args: object, **kwargs: object) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        frame = Frame()
        arguments = [
            frame.bind(name, value, is_reference=True)
            if name in references
            else frame.argument(name, value)
            for name, value in bound.arguments.items()
        ]
        return body(frame, *arguments)

    return expand


def const(name: str, dtype: object = "int32") -> Any:
    """Values fixed when the program is compiled, one for each word of `name`.

    `dtype` is "int32", "bool", or "type" for a constant that stands for an element type.
    """
    return _symbols("const", name, dtype, ("int32", "bool", "type"))


def dynamic(name: str, dtype: object = "int32") -> Any:
    """Sizes or strides that each call reads from its tensors, one for each word of `name`."""
    return _symbols("dynamic", name, dtype, ("int32", "int64"))


def _symbols(keyword: str, names: str, dtype: object, allowed: tuple[str, ...]) -> Any:
    if dtype not in allowed:
        raise TraceError(f"T.{keyword} got dtype={dtype!r}. Use one of {', '.join(allowed)}.")
    words = names.replace(",", " ").split()
    for word in words or [names]:
        if not (word.isidentifier() and word.isascii()) or word in KEYWORDS | MODIFIERS:
            raise TraceError(f"T.{keyword} got {word!r}, which the IR cannot use. Rename it.")
    kind = TypeConstant if dtype == "type" else Expr
    symbols = tuple(kind((Symbol(word, keyword=keyword, dtype=str(dtype)),)) for word in words)
    return symbols[0] if len(symbols) == 1 else symbols


def _annotations(function: Callable[..., object]) -> dict[str, object]:
    """Evaluates postponed annotations in the scope that holds the `def`."""
    frame = inspect.currentframe()
    while frame is not None and function.__code__ not in frame.f_code.co_consts:
        frame = frame.f_back
    scope = frame.f_locals if frame else {}
    return {
        name: eval(annotation, function.__globals__, scope)
        if type(annotation) is str  # A DType is a string too.
        else annotation
        for name, annotation in function.__annotations__.items()
    }


def _declare_parameter(builder: Builder, parameter: str, annotation: object) -> object:
    if isinstance(annotation, TensorType):
        buffer, declaration = annotation.declare(parameter)
        builder.parameters.append(Line(1, declaration))
        return buffer
    if isinstance(annotation, DType | TypeConstant) or annotation in (int, float, bool):
        name = Name(parameter)
        builder.parameters.append(Line(1, ("scalar ", name, ": ", *text_of(as_type(annotation)))))
        return Expr((name,))
    raise TraceError(
        f"parameter `{parameter}` of `{builder.name}` has the annotation {annotation!r}. "
        "Use T.Tensor(shape, dtype), T.StridedTensor or a scalar type such as T.float32."
    )
