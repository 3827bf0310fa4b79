"""`selftest`'s cases of attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, bfloat16

from ..._base.accuracy import Accuracy
from ..._base.cases import Case, Inputs, Judge, by_formula, describe, random_tensors
from ..._base.library import Call, in_order, named
from ..._base.references import judge_of
from .operators import flash_attn_backward, flash_attn_forward, keep_mask

_SAVED = "out", "maxima", "sums"


class _Passes(Case):
    """The forward, and then the backward if there is one. A float mask gets a gradient too.

    The inputs are the forward's arguments, and then the result's gradient. A batch repeats its
    first two items, so that a shape large enough to get the large tiles has a cheap reference.
    Every repeat is checked. Dropout and a mask's gradient allow no repeats.
    """

    backward: Literal["atomic", "deterministic", None]

    def run(self, inputs: Inputs) -> Sequence[Tensor]:
        call = self._after_forward(inputs)
        saved = [call[name] for name in _SAVED]
        if self.backward is None:
            return saved
        gradients = flash_attn_backward(*in_order(flash_attn_backward, call))
        return [*saved, *gradients[: 4 if call["mask_grad"] else 3]]

    def judge(self, inputs: Inputs) -> Judge:
        call = self._after_forward(inputs)
        repeats = max(len(call["q"]) // 2, 1)
        call |= {name: call[name].chunk(repeats)[0] for name in (*"qkv", "grad_out", *_SAVED)}
        operators = [flash_attn_forward, *([flash_attn_backward] if self.backward else [])]
        judges = [judge_of(each, in_order(each, call), sinks=call["sinks"]) for each in operators]

        def check(results: Sequence[Tensor]) -> list[Accuracy]:
            accuracies = []
            for repeat in zip(*(result.chunk(repeats) for result in results), strict=True):
                for judge, own in zip(judges, (repeat[:3], repeat[3:]), strict=False):
                    accuracies += judge(own)
            return accuracies

        return check

    def _after_forward(self, inputs: Inputs) -> Call:
        """The arguments of both operators."""
        *arguments, grad_out = inputs
        call = named(flash_attn_forward, arguments) | {"grad_out": grad_out}
        call |= zip(_SAVED, flash_attn_forward(*arguments), strict=True)
        call["mask_grad"] = call["attn_mask"] is not None and call["attn_mask"].is_floating_point()
        return call | {"deterministic": self.backward == "deterministic"}


@dataclass(frozen=True)
class Attention(_Passes):
    shape: tuple[int, int, int, int]
    """Of q."""
    dtype: torch.dtype = bfloat16
    keys: int | None = None
    group: int = 1
    causal: bool = False
    mask: Literal["bool", "float", None] = None
    dropout: float = 0.0
    backward: Literal["atomic", "deterministic", None] = None

    def __str__(self) -> str:
        flags = {
            f"{self.keys} keys": self.keys is not None,
            "grouped heads": self.group > 1,
            "causal": self.causal,
            f"{self.mask} mask": self.mask is not None,
            "dropout": self.dropout > 0,
            f"{self.backward} backward": self.backward is not None,
            "mask gradient": self.mask == "float" and self.backward is not None,
        }
        return describe("attention", self.shape, self.dtype, flags)

    @property
    def flop(self) -> float:
        products = 7 if self.backward else 2
        product = 2 * math.prod(self.shape) * (self.keys or self.shape[2])
        return products * product / (2 if self.causal else 1)

    def inputs(self, device: torch.device) -> Inputs:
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
        return q, k, v, mask, self.dropout, seed, self.causal, None, grad_out

    def run_pytorch(self, inputs: Inputs) -> object:
        q, k, v, mask, *_, grad_out = inputs
        q, k, v = (x.detach().requires_grad_(self.backward is not None) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, self.causal, enable_gqa=self.group > 1
        )
        return torch.autograd.grad(out, (q, k, v), grad_out) if self.backward else out

    def common_results(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return results[3:6] if self.backward else results[:1]

    def judge(self, inputs: Inputs) -> Judge:
        q, k, _, _, rate, seed, *_ = inputs
        if (keep := keep_mask(q, k, rate, seed)) is not None:
            dropped = 1 - keep.double().mean().item()
            if not abs(dropped - rate) < 5 * math.sqrt(rate * (1 - rate) / keep.numel()):
                raise AssertionError(f"{dropped:.3f} of the weights are dropped, not {rate}")
        return super().judge(inputs)


class Packed(_Passes):
    """A causal packed batch with a window, a cap, ALiBi and sinks. Pages have no backward."""

    def __init__(self, lengths: tuple[int, ...], page_size: int | None = None) -> None:
        self.lengths, self.page_size = lengths, page_size
        self.backward = None if page_size else "atomic"

    def __str__(self) -> str:
        flags = {f"pages of {self.page_size}": bool(self.page_size), "backward": not self.page_size}
        return describe("packed attention", self.lengths, bfloat16, flags)

    @property
    def flop(self) -> float:
        return (2 if self.page_size else 7) * 4 * 128 * sum(length**2 for length in self.lengths)

    def inputs(self, device: torch.device) -> Inputs:
        randn = random_tensors(bfloat16, device)
        tokens, count = sum(self.lengths), len(self.lengths)
        offsets = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=device)
        shape, pages = (1, 2, tokens, 128), None
        if self.page_size:
            shape = count * math.ceil(max(self.lengths) / self.page_size), 2, self.page_size, 128
            pages = torch.arange(shape[0], device=device).flip(0).view(count, -1).int()
        q, grad_out = randn(2, 1, 4, tokens, 128)
        slopes = randn(4).float().abs() / 64
        dense = q, randn(*shape), randn(*shape), None, 0.0, None, True, None, True
        rules = [300, 0], 20.0, slopes
        return *dense, *rules, offsets, offsets, max(self.lengths), pages, randn(4), grad_out

    def run_pytorch(self, inputs: Inputs) -> object:
        return by_formula(flash_attn_forward, inputs[:-1])
