"""`jit` and `compile`: from a Python function and its arguments to a kernel.

    call -> settings -> variant -> sizes of the constants -> kernel

The nested style has no constants to read, and returns the kernel. The eager style calls it.
"""

import functools
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, overload

import torch
from torch import Tensor

from .._imports import after_import
from ..language import PrimFunc
from ..language.eager import EagerFunc, is_eager
from ..language.expressions import DType, Expr
from .kernel import JITKernel
from .sizes import Reading


def compile(
    func: PrimFunc,
    out_idx: Sequence[int] | int | None = None,
    execution_backend: object = None,
    target: object = None,
    target_host: object = None,
    verbose: object = None,
    pass_configs: object = None,
    compile_flags: object = None,
) -> JITKernel:
    """A program as a function of tensors. `target` is the default of `explain` and its kin."""
    return JITKernel(func, out_idx, target)


@dataclass(eq=False)
class Variant:
    """What one choice of settings has led to."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    readings: list[Reading] | None = None  # Of the constants, once a call has tensors.
    kernels: dict[tuple[int, ...], JITKernel] = field(default_factory=dict)


class JITFunction:
    """A function under `@jit`."""

    def __init__(
        self,
        func: Callable[..., Any],
        out_idx: Sequence[int] | int | None = None,
        target: object = None,
        debug_root_path: str | None = None,
    ) -> None:
        is_open = not isinstance(func, EagerFunc) and is_eager(func)
        self.func = EagerFunc(func) if is_open else func
        self.eager = self.func if isinstance(self.func, EagerFunc) else None
        self.out_idx, self.target, self.debug_root_path = out_idx, target, debug_root_path
        functools.update_wrapper(self, self.eager.function if self.eager else func, updated=())
        self.signature = inspect.signature(self)
        self._names = list(self.signature.parameters)
        self._operands = self.eager.operands if self.eager else ()
        self.defaults = {
            name: default
            for name in self._operands
            if (default := self.signature.parameters[name].default) is not inspect.Parameter.empty
        }
        self._variants: dict[Hashable, Variant] = {}
        self._name = getattr(self, "__name__", repr(func))
        self._label = f"{self._name} {next(_serials)}"
        _functions[self._label] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.eager is None:
            if torch.compiler.is_compiling():
                return getattr(_traced, _trace_kernel(self._label, (), *_flattened(args, kwargs)))
            return self._kernel(self._variant(args, kwargs), ())
        kernel, operands = self.specialize(args, kwargs)
        return kernel(*operands)

    def specialize(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[JITKernel, list[Any]]:
        """An eager call's kernel, and the arguments that it takes."""
        settings, operands = self._split(args, kwargs)
        if len(operands) < len(self._operands) and len(operands) < len(self._present(settings)):
            self.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in self._names})
        if torch.compiler.is_compiling():
            flat = _flattened((), settings)
            sizes = self._read(
                getattr(_traced, _trace_readings(self._label, *flat)), settings, operands
            )
            return getattr(_traced, _trace_kernel(self._label, sizes, *flat)), operands
        variant = self._variant((), settings)
        sizes = self._read(self._readings(variant), settings, operands)
        return self._kernel(variant, sizes, operands), operands

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. In the eager style, keywords may stand in for tensors."""
        if self.eager is None:
            return self._kernel(self._variant(args, kwargs), ())
        settings, operands = self._split(args, kwargs)
        if any(isinstance(operand, Tensor) for operand in operands):
            return self.specialize(args, kwargs)[0]
        absent = {name: None for name in self._operands if self.defaults.get(name, 0) is None}
        return self._kernel(self._variant((), {**absent, **settings}), ())

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        """The traced program."""
        return self.compile(*args, **kwargs).prim_func

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def build(
        self, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Any]
    ) -> JITKernel:
        """Traces a new kernel. `operands` are those of the call that needs it, if it has any."""
        program = self.func(*args, **kwargs)
        if not isinstance(program, PrimFunc):
            raise TypeError(
                f"{self._name} returned {program!r}. Under @jit a function returns a "
                "@T.prim_func, or annotates its tensors and launches a T.Kernel itself."
            )
        kernel = JITKernel(program, None if self.eager else self.out_idx, self.target)
        if self.debug_root_path is not None:
            kernel.explain().save(Path(self.debug_root_path))
        return kernel

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Settings that are enough to learn the eager function's signature."""
        return settings

    def __deepcopy__(self, memo: object) -> "JITFunction":
        return self  # As a plain function's copy is.

    def _split(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], list[Any]]:
        """Settings and operands. An operand that is None is absent, which is a setting."""
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs):
            self.signature.bind_partial(*args, **kwargs)  # Raises.
        given = {**self.defaults, **given}
        operands = [given.pop(name) for name in self._operands if given.get(name) is not None]
        return given, operands

    def _variant(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        values = (*args, *kwargs.values())
        types = tuple(map(type, values))  # 1, 1.0 and True are equal, but trace differently.
        key = (values if _PLAIN_TYPES.issuperset(types) else _frozen(values), types, *kwargs)
        return self._variants.get(key) or self._variants.setdefault(key, Variant(args, kwargs))

    def _readings(self, variant: Variant) -> list[Reading]:
        if variant.readings is None:
            present = self._present(variant.kwargs)
            _, sources = self.eager.probe(self.complete(variant.kwargs)) if self.eager else ((), ())
            variant.readings = [
                Reading(constant, present.index(operand), dimension, is_stride)
                for constant, operand, is_stride, dimension in sources
            ]
        return variant.readings

    def _read(
        self, readings: list[Reading], settings: dict[str, Any], operands: list[Any]
    ) -> tuple[int, ...]:
        for key, position, dimension, _ in readings:
            tensor = operands[position]
            if not isinstance(tensor, Tensor) or tensor.dim() <= dimension:
                found = tuple(tensor.shape) if isinstance(tensor, Tensor) else repr(tensor)
                raise TypeError(
                    f"{self._name} reads `{key}` from dimension {dimension} of "
                    f"{self._present(settings)[position]}, but got {found}. Pass a tensor with the "
                    "annotated shape."
                )
        return tuple([operator.index(reading.read(operands)) for reading in readings])

    def _present(self, settings: dict[str, Any]) -> list[str]:
        return [name for name in self._operands if name not in settings]

    def _kernel(
        self, variant: Variant, sizes: tuple[int, ...], operands: Sequence[Any] = ()
    ) -> JITKernel:
        if sizes not in variant.kernels:
            readings = self._readings(variant) if sizes else []
            constants = {reading.key: size for reading, size in zip(readings, sizes, strict=True)}
            variant.kernels[sizes] = self.build(variant.args, variant.kwargs | constants, operands)
        return variant.kernels[sizes]


@overload
def jit(func: PrimFunc, **options: Any) -> JITKernel: ...
@overload
def jit(func: Callable[..., Any], **options: Any) -> JITFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(  # type: ignore[misc]
    func: Callable[..., Any] | PrimFunc | None = None,
    *,
    out_idx: Sequence[int] | int | None = None,
    target: object = None,
    target_host: object = None,
    execution_backend: object = None,
    verbose: object = None,
    pass_configs: object = None,
    debug_root_path: str | None = None,
    compile_flags: object = None,
) -> Any:
    """Marks a function that makes a tile program (the nested style), or is one (the eager style).

    A call of the first returns a kernel; a call of the second runs one. Each is traced once for
    each choice of its compile-time values. `debug_root_path` receives every kernel's dumps.
    """
    if func is None:
        return functools.partial(
            jit, out_idx=out_idx, target=target, debug_root_path=debug_root_path
        )
    if isinstance(func, PrimFunc):
        return JITKernel(func, out_idx, target)
    return JITFunction(func, out_idx, target, debug_root_path)


_PLAIN_TYPES = frozenset({bool, int, float, str, type(None), DType, torch.dtype})


def _frozen(value: Any) -> object:
    """A key that is equal for equal settings."""
    if isinstance(value, tuple | list):
        return tuple((type(item), _frozen(item)) for item in value)
    if isinstance(value, Mapping):
        return _frozen(list(value.items()))
    if isinstance(value, Expr):
        return repr(value), value.known_type
    if isinstance(value, Tensor) or not isinstance(value, Hashable):
        raise TypeError(
            f"a {type(value).__name__} is passed as a compile-time value. Use numbers, strings, "
            "types and containers of them; annotate a tensor as `x: T.Tensor(shape, dtype)`."
        )
    return value


# ---- Under torch.compile ----
#
# Dynamo runs the `_trace_` functions instead of tracing them, and guards on their arguments, which
# must be constants. It can only use an object that it can find again, so they leave theirs in
# `_traced`, and return its name there.

_traced = ModuleType(f"{__name__}._traced")
_DTYPE_MARK = "<element type>"
_serials = itertools.count()
_functions: weakref.WeakValueDictionary[str, JITFunction] = weakref.WeakValueDictionary()


def _traced_variant(label: str, keywords: tuple[str, ...], *values: Any) -> Variant:
    split, values = len(values) - len(keywords), _restored(values)
    return _functions[label]._variant(
        values[:split], dict(zip(keywords, values[split:], strict=True))
    )


def _published(value: object) -> str:
    name = f"value_{id(value)}"
    setattr(_traced, name, value)
    return name


def _trace_readings(label: str, *flat: Any) -> str:
    return _published(_functions[label]._readings(_traced_variant(label, *flat)))


def _trace_kernel(label: str, sizes: tuple[int, ...], *flat: Any) -> str:
    return _published(_functions[label]._kernel(_traced_variant(label, *flat), sizes))


def _flattened(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return (tuple(kwargs), *[_specialized(value) for value in (*args, *kwargs.values())])


def _specialized(value: Any) -> Any:
    """A size that PyTorch has made symbolic gets its value back, under a guard."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import.

    if type(value) in (tuple, list, torch.Size):
        return tuple([_specialized(item) for item in value])
    if isinstance(value, DType):
        return _DTYPE_MARK, value._name
    is_number = type(value) in (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
    return guard_scalar(value) if is_number else value


def _restored(value: Any) -> Any:
    """The element types that `_specialized` spelt out are objects again."""
    if type(value) is not tuple:
        return value
    if value and isinstance(value[0], str) and value[0] == _DTYPE_MARK:
        return DType(value[1])
    return tuple(map(_restored, value))


def _mark_for_dynamo(dynamo: Any) -> None:
    for function in (_trace_readings, _trace_kernel):
        dynamo.assume_constant_result(function)


after_import("torch._dynamo", _mark_for_dynamo)
