"""Attention as a case: the forward, the backward, or the two together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch._functorch.config
import torch.utils.deterministic
from attention_entrants import Attention, Entrant, entrants
from attention_shapes import AttentionShape, Inputs, random_inputs
from contest import CallCase, Contest, Entry, Setting
from torch import Tensor

from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention, rounding_terms

Work = Literal["forward", "backward", "training"]


@dataclass(frozen=True)
class AttentionCase(CallCase):
    shape: AttentionShape
    work: Work = "forward"
    name: str = ""

    @property
    def label(self) -> str:
        shape = self.shape
        heads = f"{shape.heads}" + f"/{shape.kv_heads}" * (shape.kv_heads != shape.heads)
        size = f"{shape.size}" + f"/{shape.value_size}" * (shape.value_size != shape.size)
        length = f"{min(shape.lengths)}-{shape.length}" if shape.lengths else shape.length
        words = {
            self.name: self.name,
            f"({shape.batch}, {heads}, {length}, {size})": True,
            f"{shape.queries} {'query' if shape.queries == 1 else 'queries'}": shape.queries,
            f"pages of {shape.page}": shape.page,
            "packed": shape.lengths and not shape.page,
            "causal": shape.causal,
            shape.mask: shape.mask,
            "dropout": shape.dropout,
            "deterministic": shape.deterministic,
            f"Q times {shape.spread}": shape.spread != 1,
            "float32": shape.float32,
        }
        return " ".join(word for word, holds in words.items() if holds)

    def tiny(self) -> "AttentionCase":
        shape = self.shape
        kv_heads = min(shape.kv_heads, 2)
        small = replace(
            shape,
            batch=2,
            heads=kv_heads * min(shape.heads // shape.kv_heads, 2),
            kv_heads=kv_heads,
            length=40,
            size=16,
            value_size=16 if shape.value_size == shape.size else 8,
            queries=min(shape.queries, 4),
            lengths=(7, 40) if shape.lengths else (),
            page=min(shape.page, 16),
        )
        return replace(self, shape=small)

    def contest(self, setting: Setting) -> Contest:
        shape = self.shape
        setting = replace(setting, dtype=torch.float32) if shape.float32 else setting
        inputs = random_inputs(shape, setting)
        grad_out = setting.randn(*inputs.q.shape[:-1], shape.value_size)

        def enter(entrant: Entrant) -> Entry:
            timed = self.step(entrant(shape, inputs), grad_out)
            if not shape.dropout:
                return Entry(timed, lambda: comparable(*timed()))
            # No two libraries drop the same weights.
            repeatable = self.step(entrant(replace(shape, dropout=0.0), inputs), grad_out)
            return Entry(timed, lambda: comparable(*repeatable()))

        reads_a_cache = bool(shape.page) or shape.queries == 1
        return Contest(
            {name: partial(enter, each) for name, each in entrants(shape, setting).items()},
            partial(check_last_head, shape, inputs, grad_out),
            inputs.k.nbytes + inputs.v.nbytes if reads_a_cache else self.operations(),
            counts_bytes=reads_a_cache,
            counts_memory=self.work == "training",
        )

    def step(self, attention: Attention, grad_out: Tensor) -> Any:
        """A function that gives the result, and then any gradients."""
        function, tensors = attention
        if self.work == "forward":
            return lambda: (function(*tensors),)
        leaves = [each.detach().requires_grad_() for each in tensors]

        def train() -> tuple[Tensor, ...]:
            out = function(*leaves)
            return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

        if self.work == "training":
            return deterministic_algorithms()(train) if self.shape.deterministic else train
        with torch._functorch.config.patch(donated_buffer=False):  # Or Triton's runs only once.
            out = function(*leaves)
        return lambda: (out.detach(), *torch.autograd.grad(out, leaves, grad_out, True))

    def operations(self) -> float:
        """Of the matrix products, over the scores that causality leaves."""
        shape = self.shape
        is_causal = shape.causal or shape.mask == "causal mask"
        pairs = zip(shape.query_lengths, shape.key_lengths, strict=True)
        scores = sum(queries * (keys - is_causal * queries / 2) for queries, keys in pairs)
        forward, backward = shape.size + shape.value_size, 3 * shape.size + 2 * shape.value_size
        sizes = forward * (self.work != "backward") + backward * (self.work != "forward")
        return 2 * shape.heads * scores * sizes


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Without the filling of new tensors, which would be timed too."""
    settings: Any = torch.utils.deterministic
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = True
        torch.use_deterministic_algorithms(False)


def comparable(out: Tensor, *gradients: Tensor) -> list[Tensor]:
    """A gradient gets one row for each head, since a token's alone may be all rounding error."""
    of_tokens = [each.transpose(-2, -3) for each in gradients[:3]]
    return [out, *(each.flatten(-2) for each in (*of_tokens, *gradients[3:]))]


def check_last_head(
    shape: AttentionShape, inputs: Inputs, grad_out: Tensor, results: Sequence[Tensor]
) -> None:
    """Of the last sequence, by the rule. Its keys' and values' gradients count unless shared."""
    queries, keys = shape.query_lengths[-1], shape.key_lengths[-1]

    def last(tensor: Tensor, rows: int) -> Tensor:
        return tensor[..., -1, :].flatten(0, -2)[None, None, -rows:]

    q, k, v = last(inputs.q, queries), last(inputs.k, keys), last(inputs.v, keys)
    mask = None if inputs.mask is None else inputs.mask[-1:, -1:]
    options: Any = {"is_causal": shape.causal, "diagonal": keys - queries}
    accuracy.check(last(results[0], queries), plain_attention, q, k, v, mask, **options)
    if len(results) == 1:
        return

    def gradients(change: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        leaves = [each.detach().requires_grad_() for each in tensors[:3]]
        arguments = *leaves, tensors[3]
        return torch.autograd.grad(plain_attention(*arguments, **options), leaves, change)

    given = last(grad_out, queries), q, k, v, mask
    change, q, k, v, mask = wide = [accuracy.in_float64(each) for each in given]
    terms = rounding_terms(change, plain_attention(q, k, v, mask, **options), q, k, mask, **options)
    found = [
        each.flatten()[-like.numel() :].view(like.shape)
        for each, like in zip(results[1:4], (q, k, v), strict=True)
    ]
    count = 3 if shape.heads == shape.kv_heads else 1
    lists = found, gradients(*given), gradients(*wide), terms
    accuracy.check_gradients(*(each[:count] for each in lists))
