"""How the operators' derivatives are recorded.

Each is recorded as PyTorch's own operators record theirs: by a kernel on the Autograd key, for
one level of `torch.func` at a time. An ordinary `autograd.Function` cannot be applied there under
a transform, and costs more for each call.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import has_torch_function

from .library import library, named


def below_autograd(operator: Any, *arguments: object) -> Any:
    if not torch._C._are_functorch_transforms_active():
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)
    # A Function turns both modes off, but the transforms further out have yet to record the call.
    with (
        torch.enable_grad(),
        forward_ad._set_fwd_grad_enabled(True),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        return operator(*arguments)


def in_backward(operator: Any, *arguments: object) -> Any:
    """Calls it past autograd's kernel, which is Python, unless a second derivative may be taken."""
    is_watched = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    if is_watched or torch.is_grad_enabled():
        return operator(*arguments)
    return below_autograd(operator, *arguments)


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether a call would come straight to autograd: no tracer, transform or subclass sees it."""
    return not (
        type(tensors[0]) is not Tensor
        or has_torch_function(tensors)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def with_packed_rows(gradient: Tensor) -> Tensor:
    """That of a sum has no stride at all, and would get a slow kernel of its own."""
    return gradient if gradient.stride(-1) == 1 else gradient.contiguous()


def lies_by_columns(matrices: Tensor) -> bool:
    """A symbolic stride does not count, since a tracer may be unable to compare it."""
    down, across = (isinstance(stride, int) and stride == 1 for stride in matrices.stride()[-2:])
    return down and not across


def apply(function: Any, *arguments: object) -> Any:
    if not torch._C._are_functorch_transforms_active():
        return function.apply(*arguments)
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def recorder(function: Any, operator: Any) -> Callable[..., Any]:
    # The dispatcher leaves out trailing arguments that have their defaults.
    defaults = list(named(operator).values())
    return lambda *arguments: apply(function, *arguments, *defaults[len(arguments) :])


def register(operator: Any, recorded: Callable[..., Any]) -> None:
    """Sends calls that need a derivative to `recorded`, and the others straight on."""
    after_autograd = torch._C._after_autograd_keyset
    redispatch = operator._handle.redispatch_boxed
    remaining_keys: dict[int, Any] = {}  # Making a key set costs more than finding one.

    def kernel(keys: Any, *arguments: object, **options: object) -> Any:
        backward = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments, **options)
        if backward or forward_ad._current_level >= 0:
            return recorded(*arguments, **options)
        bits = keys.raw_repr()
        if bits not in remaining_keys:
            remaining_keys[bits] = keys & after_autograd
        return redispatch(remaining_keys[bits], *arguments, **options)

    library.impl(operator, kernel, "Autograd", with_keyset=True)


def refuse_derivatives(operator: Any, message: str) -> None:
    """The operator may run where gradients are on, but one that is asked for is not dropped."""

    class NoDerivative(_SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            return below_autograd(operator, *arguments)

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> NoReturn:
            raise NotImplementedError(message)

        jvp = backward

    register(operator, recorder(NoDerivative, operator))
