"""A user's kernel as a torch.library operator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from ..language.expressions import DType
from ..language.parameters import Parameter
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
    schema = None
    if isinstance(kernel, JITFunction):
        schema, kernel = _from_eager(kernel, settings, mutates_args)
    elif settings:
        raise TypeError(
            f"{name} got the settings {list(settings)}. Only an eager function has any."
        )
    elif isinstance(kernel, JITKernel):
        mutates_args = [each.name for each in kernel.mutated]
        schema, kernel = (
            _schema(kernel.inputs, mutates_args, len(kernel.out_idx), {}),
            kernel.__call__,
        )

    operator = torch.library.custom_op(name, kernel, mutates_args=mutates_args, schema=schema)
    operator.register_fake(kernel)  # On fake tensors a kernel only allocates its results.
    if backward is not None:
        operator.register_autograd(
            lambda ctx, *gradients: backward(ctx, *map(_packed, gradients)),
            setup_context=setup_context or _save_everything,
        )
    return operator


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
        if unlisted := [each.name for each in kernel.mutated if each.name not in mutates_args]:
            raise RuntimeError(
                f"{kernel.prim_func.name} writes to {unlisted}. Give custom_op those names as "
                "mutates_args."
            )
        return kernel(*operands)

    return _schema(parameters, mutates_args, function.eager.result_count(), function.defaults), run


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
