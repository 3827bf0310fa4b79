"""The description of an attention call, and random tensors that fit it."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from contest import Setting
from torch import Tensor


@dataclass(frozen=True)
class AttentionShape:
    batch: int
    heads: int
    length: int  # Of the keys. With `lengths`, the longest.
    size: int
    kv_heads: int = 0  # By default, the heads.
    value_size: int = 0  # By default, the size.
    queries: int = 0  # A sequence's latest tokens, over a cache. By default every token is a query.
    lengths: tuple[int, ...] = ()  # Sequences of different lengths, without padding.
    page: int = 0  # The slots in a page, if the cache has pages.
    causal: bool = False  # The last query sees every key.
    mask: Literal["", "learned bias", "padding", "causal mask"] = ""
    dropout: float = 0.0
    deterministic: bool = False
    spread: int = 1  # The queries are this many times as large.
    float32: bool = False

    def __post_init__(self) -> None:
        vars(self).update(
            kv_heads=self.kv_heads or self.heads, value_size=self.value_size or self.size
        )

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return self.lengths or (self.length,) * self.batch

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return (self.queries,) * self.batch if self.queries else self.key_lengths

    @property
    def is_lower_right(self) -> bool:
        """Whether it is causal in a way that SDPA's `is_causal` is not."""
        return self.causal and bool(self.queries)


class Inputs(NamedTuple):
    """A tensor is (batch, length, heads, size), or with `lengths` (tokens, heads, size)."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # Of rank 4, as SDPA takes it.
    query_offsets: Tensor
    key_offsets: Tensor


def random_inputs(shape: AttentionShape, setting: Setting) -> Inputs:
    def tensor(lengths: tuple[int, ...], heads: int, size: int, is_cache: bool = False) -> Tensor:
        if shape.lengths:
            return setting.randn(sum(lengths), heads, size)
        if is_cache:  # transformers keeps each head's keys together.
            return setting.randn(shape.batch, heads, lengths[0], size).transpose(1, 2)
        return setting.randn(shape.batch, lengths[0], heads, size)

    def offsets(lengths: tuple[int, ...]) -> Tensor:
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=setting.device)

    return Inputs(
        tensor(shape.query_lengths, shape.heads, shape.size) * shape.spread,
        tensor(shape.key_lengths, shape.kv_heads, shape.size, bool(shape.queries)),
        tensor(shape.key_lengths, shape.kv_heads, shape.value_size, bool(shape.queries)),
        random_mask(shape, setting),
        offsets(shape.query_lengths),
        offsets(shape.key_lengths),
    )


def random_mask(shape: AttentionShape, setting: Setting) -> Tensor | None:
    length = shape.length
    keys = torch.arange(length, device=setting.device)
    match shape.mask:
        case "learned bias":
            return setting.randn(1, shape.heads, length, length)
        case "padding":
            sizes = shape.batch, 1, 1, 1
            return keys < torch.randint(length // 4 + 1, length + 1, sizes, device=setting.device)
        case "causal mask":
            return (keys <= keys[:, None])[None, None]
    return None


def in_pages(shape: AttentionShape, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and the values as (pages, slots, heads, size) in a random order, and their table."""
    device, page = inputs.k.device, shape.page
    counts = [-(-length // page) for length in shape.key_lengths]
    order = torch.randperm(sum(counts), dtype=torch.int32, device=device).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(order), batch_first=True)
    within = torch.arange(page, device=device)
    pairs = zip(order, shape.key_lengths, strict=True)
    slots = torch.cat([(pages[:, None] * page + within).flatten()[:used] for pages, used in pairs])

    def pool(tensor: Tensor) -> Tensor:
        tokens = tensor.flatten(0, -3)
        empty = tokens.new_zeros(sum(counts) * page, *tokens.shape[1:])
        return empty.index_copy_(0, slots, tokens).view(-1, page, *tokens.shape[1:])

    return pool(inputs.k), pool(inputs.v), table
