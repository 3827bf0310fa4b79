"""A user's kernel as a torch.library operator."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from ..language.builder import Parameter
from ..language.expressions import DType
from . import no_derivative
from .function import JITFunction
from .kernel import JITKernel


def custom_op(
    name: str,
    kernel: Callable[..., Any],
    *,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    mutates_args: Sequence[str] = (),
    **settings: Any,
) -> CustomOpDef:
    """Defines the operator `name`, such as "mine::softmax", with its fake kernel.

    `kernel` is a kernel; an eager function, whose compile-time values are `settings`; or a function
    with type annotations that launches kernels. The last two name what they write in
    `mutates_args`.

    `backward(ctx, *gradients)` and `setup_context` are as for `torch.library.register_autograd`.
    Without the second, `ctx.saved_tensors` has the tensor inputs and then the results, and
    `ctx.scalars` has the other inputs. Gradients arrive contiguous.
    """
    if isinstance(kernel, JITFunction):
        schema, kernel = _from_eager(kernel, settings, mutates_args)
    elif settings:
        raise TypeError(
            f"{name} got the settings {list(settings)}. Only an eager function has any."
        )
    elif isinstance(kernel, JITKernel):
        mutates_args = [each.name for each in kernel.mutated]
        schema = _schema(kernel.inputs, mutates_args, len(kernel.out_idx), {})
        kernel = kernel.__call__
    else:
        schema = torch.library.infer_schema(kernel, mutates_args=mutates_args)
        kernel = _with_writes_checked(name, kernel, mutates_args)

    operator = torch.library.custom_op(name, kernel, mutates_args=mutates_args, schema=schema)
    operator.register_fake(kernel)  # On fake tensors a kernel only allocates its results.
    if backward is not None:
        operator.register_autograd(
            lambda ctx, *gradients: backward(ctx, *map(_packed, gradients)),
            setup_context=setup_context or _save_everything,
        )
    _tell_autograd_of_writes(name, operator)
    return operator


def _tell_autograd_of_writes(name: str, operator: CustomOpDef) -> None:
    """PyTorch's own kernel for autograd drops tangents, and the gradient of what is written."""
    positions = [n for n, x in enumerate(operator._opoverload._schema.arguments) if x.is_write]

    def kernel(inner: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        written = _tensors([args[n] for n in positions if n < len(args)])
        sources = no_derivative.sources(_tensors(args), written)
        result = inner.call_boxed(keys, *args, **kwargs)
        if sources:
            no_derivative.mark(written, sources, name)
        return result

    for key in ("AutogradCPU", "AutogradCUDA"):
        inner = torch.library.get_kernel(name, key)
        operator._lib.impl(operator._name, functools.partial(kernel, inner), key, with_keyset=True)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    items = (x for each in values for x in (each if isinstance(each, list) else [each]))
    return [item for item in items if isinstance(item, Tensor)]


def _from_eager(
    function: JITFunction, settings: dict[str, Any], mutates_args: Sequence[str]
) -> tuple[str, Callable[..., Any]]:
    if function.eager is None:
        raise TypeError(
            "custom_op got a function in the nested style. Call it first, and pass its kernel."
        )
    parameters, _ = function.eager.probe(function.complete(settings))
    names = [each.name for each in parameters]

    def run(*arguments: Any) -> Any:
        kernel, operands = function.specialize(
            (), dict(zip(names, arguments, strict=False)) | settings
        )
        unlisted = [each.name for each in kernel.mutated if each.name not in mutates_args]
        _refuse_writes(kernel.prim_func.name, unlisted)
        return kernel(*operands)

    return _schema(parameters, mutates_args, function.eager.result_count(), function.defaults), run


def _with_writes_checked(
    name: str, function: Callable[..., Any], mutated: Sequence[str]
) -> Callable[..., Any]:
    """A compiled graph would lose a write that the schema does not declare."""
    names = list(inspect.signature(function).parameters)

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = [
            (key, x) for key, value in zip(names, args, strict=False) for x in _tensors([value])
        ]
        declared = [x.untyped_storage() for key, x in tensors if key in mutated]
        versions = [
            (key, x, x._version)
            for key, x in tensors
            if not x.is_inference() and not (declared and x.untyped_storage() in declared)
        ]
        result = function(*args, **kwargs)
        _refuse_writes(name, [key for key, x, version in versions if x._version != version])
        return result

    return function if mutated == "unknown" else run


def _refuse_writes(name: str, names: list[str]) -> None:
    if names:
        raise RuntimeError(f"{name} writes to {names}. Give custom_op those names as mutates_args.")


def _schema(
    inputs: Sequence[Parameter], mutated: Sequence[str], results: int, defaults: Mapping[str, Any]
) -> str:
    def argument(number: int, parameter: Parameter) -> str:
        name, dtype = parameter.name, DType(parameter.dtype)
        if parameter.shape:
            kind = f"Tensor(a{number}!)" if name in mutated else "Tensor"
        else:
            kind = "float" if dtype.is_float else "bool" if dtype == "bool" else "SymInt"
        if name not in defaults:
            return f"{kind} {name}"
        return f"{kind}{'?' * (defaults[name] is None)} {name}={defaults[name]!r}"

    arguments = ", ".join(argument(number, each) for number, each in enumerate(inputs))
    returns = ", ".join(["Tensor"] * results)
    return f"({arguments}) -> {returns if results == 1 else f'({returns})'}"


def _packed(gradient: Any) -> Any:
    return gradient.contiguous() if isinstance(gradient, Tensor) else gradient


def _save_everything(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    values = [*inputs, *(output if isinstance(output, tuple) else [output])]
    ctx.save_for_backward(*(value for value in values if isinstance(value, Tensor)))
    ctx.scalars = tuple(value for value in inputs if not isinstance(value, Tensor))
