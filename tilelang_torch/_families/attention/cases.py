"""`selftest`'s cases of attention, and the results that they should give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, bfloat16

from ..._base import accuracy
from ..._base.cases import Case, Inputs, Judge, by_formula, describe, random_tensors
from ..._base.references import judge_of
from .formulas import plain_attention, rounding_terms
from .operators import flash_attn_backward, flash_attn_forward, keep_mask


@dataclass(frozen=True)
class Attention(Case):
    """The forward, and then the backward if there is one.

    The batch repeats its first two items, so that a shape large enough to get the large tiles has
    a cheap reference. Every repeat is checked. Dropout and a mask's gradient allow no repeats.
    """

    shape: tuple[int, int, int, int]
    """Of q."""
    dtype: torch.dtype = bfloat16
    keys: int | None = None
    group: int = 1
    causal: bool = False
    mask: Literal["bool", "float", None] = None
    dropout: float = 0.0
    backward: Literal["atomic", "deterministic", None] = None
    """A float mask gets a gradient too."""

    def __str__(self) -> str:
        flags = {
            f"{self.keys} keys": self.keys is not None,
            "grouped heads": self.group > 1,
            "causal": self.causal,
            f"{self.mask} mask": self.mask is not None,
            "dropout": self.dropout > 0,
            f"{self.backward} backward": self.backward is not None,
            "mask gradient": self._has_mask_gradient,
        }
        return describe("attention", self.shape, self.dtype, flags)

    @property
    def flop(self) -> float:
        products = 7 if self.backward else 2
        product = 2 * math.prod(self.shape) * (self.keys or self.shape[2])
        return products * product / (2 if self.causal else 1)

    @property
    def _has_mask_gradient(self) -> bool:
        return self.mask == "float" and self.backward is not None

    def inputs(self, device: torch.device) -> Inputs:
        """q, k, v, the mask, the seed and the result's gradient."""
        batch, heads, length, size = self.shape
        keys, distinct = self.keys or length, min(batch, 2)
        randn = random_tensors(self.dtype, device)

        def repeated(*shape: int) -> Tensor:
            return randn(distinct, *shape).repeat(batch // distinct, 1, 1, 1)

        q, grad_out = (repeated(heads, length, size) for _ in range(2))
        k, v = (repeated(heads // self.group, keys, size) for _ in range(2))
        mask = randn(length, keys) if self.mask else None
        if mask is not None and self.mask == "bool":
            mask = mask > -0.5
            mask[: length // 2, keys // 3 :] = False  # Whole tiles, which the kernels skip.
        seed = torch.tensor([0x1234_5678_9ABC], device=device) if self.dropout else None
        return q, k, v, mask, seed, grad_out

    def run(self, inputs: Inputs) -> Sequence[Tensor]:
        q, k, v, mask, seed, grad_out = inputs
        options = mask, self.dropout, seed, self.causal, None, False
        out, maxima, sums = flash_attn_forward(q, k, v, *options)
        if self.backward is None:
            return [out]
        how = self._has_mask_gradient, self.backward == "deterministic"
        gradients = flash_attn_backward(grad_out, q, k, v, out, maxima, sums, *options, *how)
        return [out, *gradients[: 4 if self._has_mask_gradient else 3]]

    def run_pytorch(self, inputs: Inputs) -> object:
        q, k, v, mask, _, grad_out = inputs
        q, k, v = (x.detach().requires_grad_(self.backward is not None) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, self.causal, enable_gqa=self.group > 1
        )
        return torch.autograd.grad(out, (q, k, v), grad_out) if self.backward else out

    def judge(self, inputs: Inputs) -> Judge:
        q, k, v, mask, seed, grad_out = inputs
        keep = keep_mask(q, k, self.dropout, seed)  # Launches a kernel.
        if keep is not None:
            self._check_dropout_rate(keep)
        tensors = [q[:2], k[:2], v[:2], mask, grad_out[:2]]
        plain = self._formula(tensors, keep)
        wide = list(map(accuracy.in_float64, tensors))
        exact, terms = self._formula(wide, keep), None
        if self.backward:
            q, k, _, mask, grad_out = wide
            terms = rounding_terms(grad_out, exact[0], q, k, mask, is_causal=self.causal)

        def check(results: Sequence[Tensor]) -> list[accuracy.Accuracy]:
            out, *gradients = (_worst_repeat(*pair) for pair in zip(results, exact, strict=True))
            accuracies = [accuracy.check_result(out, plain[0], exact[0])]
            if gradients:
                accuracies += accuracy.check_gradients(gradients, plain[1:], exact[1:], terms)
            return accuracies

        return check

    def _formula(self, tensors: Inputs, keep: Tensor | None) -> list[Tensor]:
        *arguments, grad_out = tensors
        count = 0 if self.backward is None else 4 if self._has_mask_gradient else 3
        leaves = [x.detach().requires_grad_() for x in arguments[:count]]
        out = plain_attention(
            *leaves, *arguments[count:], keep=keep, dropout_p=self.dropout, is_causal=self.causal
        )
        return [out.detach(), *(torch.autograd.grad(out, leaves, grad_out) if leaves else ())]

    def _check_dropout_rate(self, keep: Tensor) -> None:
        dropped = 1 - keep.double().mean().item()
        deviation = math.sqrt(self.dropout * (1 - self.dropout) / keep.numel())
        if not abs(dropped - self.dropout) < 5 * deviation:
            raise AssertionError(f"{dropped:.3f} of the weights are dropped, not {self.dropout}")


def _worst_repeat(result: Tensor, exact: Tensor) -> Tensor:
    """Of each element."""
    repeats = result.reshape(-1, *exact.shape)
    least, most = repeats.amin(0), repeats.amax(0)
    return least.where(exact - least > most - exact, most)


@dataclass(frozen=True)
class Packed(Case):
    """A causal packed batch with a window, a cap, ALiBi and sinks. Pages have no backward."""

    lengths: tuple[int, ...]
    page_size: int | None = None

    def __str__(self) -> str:
        flags = {f"pages of {self.page_size}": bool(self.page_size), "backward": not self.page_size}
        return describe("packed attention", self.lengths, bfloat16, flags)

    @property
    def flop(self) -> float:
        return (2 if self.page_size else 7) * 4 * 128 * sum(length**2 for length in self.lengths)

    def inputs(self, device: torch.device) -> Inputs:
        """q, k, v, the slopes, the offsets, the pages' numbers, the sinks and the gradient."""
        randn, tokens, count = (
            random_tensors(bfloat16, device),
            sum(self.lengths),
            len(self.lengths),
        )
        offsets = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=device)
        shape, pages = (1, 2, tokens, 128), None
        if self.page_size:
            shape = count * math.ceil(max(self.lengths) / self.page_size), 2, self.page_size, 128
            pages = torch.arange(shape[0], device=device).flip(0).view(count, -1).int()
        q, grad_out = randn(2, 1, 4, tokens, 128)
        slopes = randn(4).float().abs() / 64
        return q, randn(*shape), randn(*shape), slopes, offsets, pages, randn(4), grad_out

    def run(self, inputs: Inputs) -> Sequence[Tensor]:
        saved = flash_attn_forward(*self._forward(inputs))
        if self.page_size:
            return [*saved]
        return [*saved, *flash_attn_backward(*self._backward(inputs, saved))[:3]]

    def run_pytorch(self, inputs: Inputs) -> object:
        return by_formula(flash_attn_forward, self._forward(inputs))

    def judge(self, inputs: Inputs) -> Judge:
        def check(results: Sequence[Tensor]) -> list[accuracy.Accuracy]:
            saved, gradients = results[:3], results[3:]
            forward = judge_of(flash_attn_forward, self._forward(inputs))(saved)
            accuracies = [max(forward, key=lambda each: each.share)]
            if gradients:
                arguments = self._backward(inputs, saved)
                accuracies += judge_of(flash_attn_backward, arguments, sinks=inputs[6])(gradients)
            return accuracies

        return check

    def _rules(self, inputs: Inputs) -> list[Any]:
        slopes, offsets = inputs[3:5]
        return [[300, 0], 20.0, slopes, offsets, offsets, max(self.lengths)]

    def _forward(self, inputs: Inputs) -> list[Any]:
        return [*inputs[:3], None, 0.0, None, True, None, True, *self._rules(inputs), *inputs[5:7]]

    def _backward(self, inputs: Inputs, saved: Sequence[Tensor]) -> list[Any]:
        options = None, 0.0, None, True, None, True, False, False, None
        return [inputs[7], *inputs[:3], *saved, *options, *self._rules(inputs)]
