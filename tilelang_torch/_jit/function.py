"""`jit` and `compile`: from a Python function and its arguments to a kernel.

    call -> settings -> variant -> sizes of the constants -> kernel

The nested style has no constants to read, and returns the kernel. The eager style calls it.
"""

import functools
import inspect
import operator
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from ..language import PrimFunc
from ..language.eager import EagerFunc, is_eager
from .capture import Request, captured, enrol
from .kernel import JITKernel
from .sizes import Reading, sizes_in
from .variants import MOST_KERNELS, Variant, Variants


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


class JITFunction:
    """A function under `@jit`."""

    def __init__(
        self,
        func: Callable[..., Any],
        out_idx: Sequence[int] | int | None = None,
        target: object = None,
        debug_root_path: str | None = None,
        watched: Sequence[object] = (),
    ) -> None:
        """`watched` has whatever else a trace may run or read, beside `func` and its settings."""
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
        self.variants = Variants(self.eager.function if self.eager else func, *watched)
        self.requests = deque[Request](maxlen=2 * MOST_KERNELS)  # Those of compiled graphs.
        self._name = getattr(self, "__name__", repr(func))
        self._label = enrol(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.eager is None:
            return self._kernel_for(args, kwargs)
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
            sizes = self._read(captured(self._label, None, (), settings), settings, operands)
            return captured(self._label, sizes, (), settings), operands
        variant = self.variants.find((), settings)
        sizes = self._read(self.readings(variant, settings), settings, operands)
        return self.kernel(variant, sizes, (), settings, operands), operands

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. In the eager style, keywords may stand in for tensors."""
        if self.eager is None:
            return self._kernel_for(args, kwargs)
        settings, operands = self._split(args, kwargs)
        if any(isinstance(operand, Tensor) for operand in operands):
            return self.specialize(args, kwargs)[0]
        absent = {name: None for name in self._operands if self.defaults.get(name, 0) is None}
        return self._kernel_for((), {**absent, **settings})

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

    def _kernel_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> JITKernel:
        if torch.compiler.is_compiling():
            kernel: JITKernel = captured(self._label, (), args, kwargs)
            return kernel
        return self.kernel(self.variants.find(args, kwargs), (), args, kwargs)

    def readings(self, variant: Variant, settings: dict[str, Any]) -> list[Reading]:
        if variant.readings is None:
            operands, names = self.eager.probe(self.complete(settings)) if self.eager else ([], {})
            found = sizes_in(operands, lambda x: names.get(x) if isinstance(x, int) else None)
            variant.readings = list(found.values())
        return variant.readings

    def _read(
        self, readings: list[Reading], settings: dict[str, Any], operands: list[Any]
    ) -> tuple[int, ...]:
        for key, position, dimension, *_ in readings:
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

    def kernel(
        self,
        variant: Variant,
        sizes: tuple[int, ...],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        operands: Sequence[Any] = (),
    ) -> JITKernel:
        """`variant` is that of the settings `args` and `kwargs`."""
        kernel = variant.use(sizes)
        if kernel is None:
            readings = self.readings(variant, kwargs) if sizes else []
            constants = {reading.key: size for reading, size in zip(readings, sizes, strict=True)}
            kernel = variant.kernels[sizes] = self.build(args, kwargs | constants, operands)
            variant.use(sizes)
            self.variants.trim()
        return kernel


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

    A call of the first returns a kernel; a call of the second runs one. Each is traced for each
    choice of its compile-time values, and again when a value that it reads has changed.
    `debug_root_path` receives every kernel's dumps.
    """
    if func is None:
        return functools.partial(
            jit, out_idx=out_idx, target=target, debug_root_path=debug_root_path
        )
    if isinstance(func, PrimFunc):
        return JITKernel(func, out_idx, target)
    return JITFunction(func, out_idx, target, debug_root_path)
