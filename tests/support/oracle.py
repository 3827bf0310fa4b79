"""Checks attention and its gradients against PyTorch's math backend in float64."""

import contextlib
import math
import warnings

import torch
from torch.overrides import TorchFunctionMode

import tilelang_torch as tlt
from support.helpers import deterministic_algorithms, our_kernels
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention


def with_gradients(function, inputs, grad_out):
    """The result, and then the gradient of each input that is a float tensor."""
    inputs = [x.detach().requires_grad_() if is_float(x) else x for x in inputs]
    out = function(*inputs)
    leaves = list(filter(is_float, inputs))
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out, materialize_grads=True)


def is_float(tensor):
    return type(tensor) is torch.Tensor and tensor.is_floating_point()


def check_with_gradients(results, plain_function, exact_function, inputs, grad_out):
    """Holds what `with_gradients` gave to the accuracy rule."""
    plain = with_gradients(plain_function, inputs, grad_out)
    wide_inputs = list(map(accuracy.in_float64, inputs))
    exact = with_gradients(exact_function, wide_inputs, grad_out.double())
    accuracy.check_result(results[0], plain[0], exact[0])
    try:
        accuracy.check_gradients(results[1:], plain[1:], exact[1:])
    except AssertionError:  # The terms only add to the allowance, and are slow to find.
        terms = rounding_terms(plain_function, wide_inputs, grad_out.double())
        accuracy.check_gradients(results[1:], plain[1:], exact[1:], terms)


class Attentions(TorchFunctionMode):
    """Notes the scores of each softmax, and the product that follows it."""

    def __init__(self):
        super().__init__()
        self.scores, self.outs = [], []

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is torch._safe_softmax:
            self.scores.append(arguments[0])
        elif function is torch.Tensor.matmul and len(self.outs) < len(self.scores):
            self.outs.append(result)
        return result


def rounding_terms(function, inputs, grad_out, draws=8):
    """The rule's terms by their definition, for any function of `plain_attention` or its like.

    Each is a row's norm in the gradient of `sum(r * lse)`, over some draws of signs on `r`.
    """
    inputs = [x.detach().requires_grad_() if is_float(x) else x for x in inputs]
    with Attentions() as found:
        result = function(*inputs)
    if not found.scores:
        return None
    grad_outs = torch.autograd.grad(result, found.outs, grad_out, retain_graph=True)
    sizes = [
        (out * grad).detach().norm(dim=-1) for out, grad in zip(found.outs, grad_outs, strict=True)
    ]
    leaves, generator = list(filter(is_float, inputs)), torch.Generator().manual_seed(0)

    def squares():
        total = 0
        for scores, r in zip(found.scores, sizes, strict=True):
            signed = r * torch.randn(r.shape, generator=generator).sign().to(r)
            # The weights are the gradient of lse.
            total += (scores * torch._safe_softmax(scores.detach(), -1) * signed[..., None]).sum()
        gradients = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
        return [gradient.square().sum(-1) for gradient in gradients]

    each_draw = [squares() for _ in range(draws)]
    return [torch.stack(each).mean(0).sqrt() for each in zip(*each_draw, strict=True)]


def math_attention(q, k, v, mask=None, *, dropout_p=0.0, keep=None, is_causal=False, **options):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    if keep is not None:  # Where only the values have a batch, each still has its own dropout.
        q = q.expand(*keep.shape[:-1], -1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dropout mask should only be used for testing")
        return torch._scaled_dot_product_attention_math(
            q, k, v, mask, dropout_p, is_causal, keep, **options
        )[0]


def kept_weights(attention, q, k, v, mask=None):
    """The weights that a call keeps, read off its results for columns of the identity as values."""
    length, width = v.shape[-2:]
    identity = torch.eye(length, length + width, device=v.device)
    parts = [
        attention(torch.zeros_like(q), k, torch.empty_like(v).copy_(columns), mask) != 0
        for columns in identity.unfold(1, width, width).unbind(1)[: -(-length // width)]
    ]
    return torch.cat(parts, -1)[..., :length]


def check_training(q, k, v, mask=None, *, bias=None, deterministic=False, **options):
    """Checks one call of the drop-in, and returns its result and gradients.

    `bias` is a CausalBias, which takes the mask's place.
    """
    seed = int(torch.randint(2**31, ()))

    def ours(q, k, v, mask):
        torch.manual_seed(seed)
        return tlt.scaled_dot_product_attention(q, k, v, mask if bias is None else bias, **options)

    reference = dict(options)
    if 0 < options.get("dropout_p", 0) < 1:
        if min(v.shape[-2:]) == 0:
            del reference["dropout_p"]
        else:
            reference["keep"] = kept_weights(ours, q, k, v, mask)

    def plain(q, k, v, mask):
        known = {name: value for name, value in reference.items() if name != "enable_gqa"}
        return plain_attention(q, k, v, mask, **known)

    def exact(q, k, v, mask):
        return math_attention(q, k, v, mask, **reference)

    inputs = q, k, v, mask if bias is None else bias._materialize(q.device)
    like = plain(*inputs)
    grad_out = torch.randn(like.shape).to(like)
    launching = our_kernels() if like.numel() else contextlib.nullcontext()
    with launching, deterministic_algorithms(deterministic):
        results = with_gradients(ours, (q, k, v, mask), grad_out)
    check_with_gradients(results, plain, exact, inputs, grad_out)
    return results
