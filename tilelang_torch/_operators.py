"""What the operators need beside their C++ kernels: fake kernels for tracing, and autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _extension

_extension.load()

flash_attn = torch.ops.tilelang.flash_attn.default
flash_attn_forward = torch.ops.tilelang.flash_attn_forward.default
gemm = torch.ops.tilelang.gemm.default

_library = torch.library.Library("tilelang", "IMPL")


def _require_one_device(operator: str, **tensors: Tensor | None) -> None:
    """A single meta tensor brings a call to the fake kernel, which must not accept the mixture."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise RuntimeError(f"{operator}: {places}. Move them to one device.")


def _empty_in_order_of(q: Tensor) -> Tensor:
    """Predicts the strides of `layout_like` in csrc/ops/attention.cpp."""
    order, q_strides = [0, 1, 2], q.stride()
    if all(q_strides[dimension] != 0 for dimension in order):
        order.sort(key=lambda dimension: -q_strides[dimension])
    packed = q.new_empty([q.shape[dimension] for dimension in (*order, 3)])
    strides = [packed.stride(order.index(dimension)) for dimension in range(3)]
    return q.new_empty_strided(q.shape, (*strides, 1))


def _fake_flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, *options: object
) -> tuple[Tensor, Tensor, Tensor]:
    _require_one_device("flash_attn", q=q, k=k, v=v)
    if q.dim() != 4:
        raise RuntimeError(
            f"flash_attn: q has shape {tuple(q.shape)}. "
            "Give it 4 dimensions: (batch, heads, length, head size)."
        )
    maxima = q.new_empty(q.shape[:3], dtype=torch.float32)
    return _empty_in_order_of(q), maxima, torch.empty_like(maxima)


def _fake_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_one_device("gemm", a=a, b=b, bias=bias)
    if min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"gemm: a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}. "
            "Give them the shapes (..., M, K) and (..., K, N)."
        )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]))


def _composite_flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    out: Tensor = flash_attn_forward(q, k, v, attn_mask, dropout_p, None, is_causal, scale)[0]
    return out


class _WithoutGradient(torch.autograd.Function):
    """Runs an operator so that its backward raises. PyTorch's default gives None and goes on."""

    @staticmethod
    def forward(ctx: Any, operator: Any, *arguments: object) -> Any:
        ctx.name = operator.name()
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.name} has no gradient yet. "
            "Detach its inputs, or use PyTorch's operator where you need one."
        )

    jvp = backward


def _register_autograd(operator: Any, recorded: Callable[..., Any]) -> None:
    """Sends calls that need a gradient to `recorded`, and the others straight on."""
    below_autograd = torch._C._after_autograd_keyset

    def kernel(keys: Any, *arguments: object, **options: object) -> Any:
        backward = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if backward or forward_ad._current_level >= 0:
            return recorded(*arguments, **options)
        return operator.redispatch(keys & below_autograd, *arguments, **options)

    _library.impl(operator, kernel, "Autograd", with_keyset=True)


torch.library.register_fake(flash_attn_forward, _fake_flash_attn_forward, lib=_library)
torch.library.register_fake(gemm, _fake_gemm, lib=_library)
_library.impl(flash_attn, _composite_flash_attn, "CompositeImplicitAutograd")
_register_autograd(flash_attn, _composite_flash_attn)
_register_autograd(flash_attn_forward, partial(_WithoutGradient.apply, flash_attn_forward))
_register_autograd(gemm, partial(_WithoutGradient.apply, gemm))
