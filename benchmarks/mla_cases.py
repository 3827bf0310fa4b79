"""Multi-head latent attention at DeepSeek's sizes, against FlashMLA and PyTorch's products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from contest import OURS, CallCase, Case, Contest, Entry, Setting
from torch import Tensor

import tilelang_torch as tlt
from tilelang_torch._base.references import judge_of
from tilelang_torch._families.mla.operators import mla_decode, mla_sparse_prefill
from tilelang_torch._families.mla.references import rows_at

SIZE, VALUE_SIZE, SCALES_BYTES = 576, 512, 16
SCALE = SIZE**-0.5
MOST_ROWS_BOUND_BY_MEMORY = 32


def contest_of(
    call_of: Callable[[Any], Callable[[], Sequence[Tensor]]],
    plain: Callable[[], Callable[[], Sequence[Tensor]]],
    check: Callable[[Sequence[Tensor]], object],
    work: float,
    counts_bytes: bool = False,
) -> Contest:
    """`call_of` takes a module that has FlashMLA's functions."""

    def entry_of(call: Callable[[], Sequence[Tensor]]) -> Entry:
        return Entry(call, lambda: call()[:1])

    entrants = {
        OURS: lambda: entry_of(call_of(tlt)),
        "FlashMLA": lambda: entry_of(call_of(import_module("flash_mla"))),
        "matmul": lambda: entry_of(plain()),
    }
    return Contest(entrants, lambda _: check(call_of(tlt)()), work, counts_bytes)


def plain_attention(q: Tensor, rows: Tensor, hidden: Tensor | None = None) -> list[Tensor]:
    """Over rows that were gathered beforehand, which flatters it."""
    scores = (q.flatten(1, -2) @ rows.mT).view(*q.shape[:-1], -1).float() * SCALE
    weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1)
    out = weights.to(q.dtype).flatten(1, -2) @ rows[..., :VALUE_SIZE]
    return [out.view(*q.shape[:-1], VALUE_SIZE)]


@dataclass(frozen=True)
class DecodingCase(CallCase):
    """Pages lie at random. With `chosen`, each token sees that many of its sequence's keys."""

    batch: int
    tokens: int
    heads: int
    keys: int
    chosen: int = 0
    page: int = 64
    float8: bool = False

    @property
    def label(self) -> str:
        notes = f" top {self.chosen}" * (self.chosen > 0) + " fp8" * self.float8
        return f"{self.batch, self.tokens, self.heads, self.keys} pages of {self.page}{notes}"

    def tiny(self) -> "DecodingCase":
        return replace(self, batch=2, heads=4, keys=128, chosen=min(self.chosen, 16))

    def arguments(self, setting: Setting) -> tuple[list[Any], Tensor]:
        """The operator's, and the slots of each run of queries."""
        device, count = setting.device, self.batch * self.keys
        cache = setting.randn(count // self.page, self.page, 1, SIZE)
        if self.float8:
            rows = cache.view(count, SIZE)
            size = VALUE_SIZE + SCALES_BYTES + (SIZE - VALUE_SIZE) * rows.itemsize
            cache = cache.new_empty((*cache.shape[:3], size), dtype=torch.uint8)
            tlt.append_to_mla_cache(cache, rows, torch.arange(count, device=device))
        table = torch.randperm(len(cache), device=device).view(self.batch, -1)
        slots = (table[..., None] * self.page + torch.arange(self.page, device=device)).flatten(1)
        indices = None
        if self.chosen:
            order = torch.rand(self.batch, self.tokens, self.keys, device=device).argsort()
            indices = slots[:, None].expand_as(order).gather(2, order[..., : self.chosen]).int()
            slots = indices.flatten(0, 1)
        q = setting.randn(self.batch, self.tokens, self.heads, SIZE)
        lengths = torch.full((self.batch,), self.keys, dtype=torch.int32, device=device)
        return [q, cache, table.int(), lengths, VALUE_SIZE, SCALE, not self.chosen, indices], slots

    def contest(self, setting: Setting) -> Contest:
        arguments, slots = self.arguments(setting)
        q, cache, *_, causal, indices = arguments

        def call_of(module: Any) -> Callable[[], Sequence[Tensor]]:
            step = *arguments[:5], *module.get_mla_metadata(), SCALE, causal, self.float8, indices
            return partial(module.flash_mla_with_kvcache, *step)

        def plain() -> Callable[[], Sequence[Tensor]]:
            rows = rows_at(cache, slots, VALUE_SIZE, q.dtype).to(q.dtype)
            if self.chosen:
                return lambda: [plain_attention(q.flatten(0, 1), rows)[0].unflatten(0, q.shape[:2])]
            later = torch.ones(self.tokens, self.keys, dtype=torch.bool, device=q.device)
            return partial(
                plain_attention, q, rows, later.triu(self.keys - self.tokens + 1)[:, None]
            )

        def check(results: Sequence[Tensor]) -> object:
            last = [x[-1:] if isinstance(x, Tensor) and x is not cache else x for x in arguments]
            return judge_of(mla_decode, last)([each[-1:] for each in results])

        rows = q.numel() // SIZE
        if rows // len(slots) > MOST_ROWS_BOUND_BY_MEMORY:
            flop = 2 * rows * slots.shape[1] * (SIZE + VALUE_SIZE)
            return contest_of(call_of, plain, check, flop)
        moved = slots.numel() * cache[0, 0].nbytes + rows * (SIZE + VALUE_SIZE) * q.itemsize
        return contest_of(call_of, plain, check, moved, counts_bytes=True)


@dataclass(frozen=True)
class PrefillCase(CallCase):
    tokens: int
    heads: int
    keys: int
    chosen: int

    @property
    def label(self) -> str:
        return f"prefill {self.tokens, self.heads, self.keys} top {self.chosen}"

    def tiny(self) -> "PrefillCase":
        return PrefillCase(3, 4, 50, 16)

    def contest(self, setting: Setting) -> Contest:
        q, kv = setting.randn(self.tokens, self.heads, SIZE), setting.randn(self.keys, 1, SIZE)
        order = torch.rand(self.tokens, 1, self.keys, device=q.device).argsort()
        indices = order[..., : self.chosen].int()

        def check(results: Sequence[Tensor]) -> object:
            last = q[-2:], kv, indices[-2:], SCALE, VALUE_SIZE
            return judge_of(mla_sparse_prefill, last)([each[-2:] for each in results])

        return contest_of(
            lambda module: partial(module.flash_mla_sparse_fwd, q, kv, indices, SCALE),
            lambda: partial(plain_attention, q, kv[indices[:, 0], 0]),
            check,
            2 * self.tokens * self.heads * self.chosen * (SIZE + VALUE_SIZE),
        )


MLA: list[Case] = [
    *(DecodingCase(128, tokens, heads, 8192) for heads in (16, 64, 128) for tokens in (1, 2)),
    DecodingCase(128, 1, 16, 8192, page=1),
    DecodingCase(128, 1, 16, 8192, float8=True),
    DecodingCase(1, 1, 128, 65536),
    DecodingCase(128, 2, 128, 8192, chosen=2048),
    DecodingCase(128, 2, 128, 8192, chosen=2048, float8=True),
    PrefillCase(2048, 128, 8192, 2048),
]
