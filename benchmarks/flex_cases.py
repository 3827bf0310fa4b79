"""FlexAttention as a case: a mask and a score function, on our kernels and on PyTorch's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import attention_entrants
import torch
from attention_cases import AttentionCase, check_last_head, comparable
from attention_entrants import Attention, by_head
from attention_shapes import Inputs, random_inputs
from contest import FIXED, FLASH, OURS, TRITON, Contest, Entry, Setting
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import tilelang_torch as tlt

VARIANTS = "causal", "documents", "prefix", "neighbours", "ALiBi", "table"
DOCUMENT_ENDS = 0.11, 0.36, 0.43, 0.62, 0.9  # Shares of the length. None is at a block's edge.
REACH = 6  # A token sees 13 x 13 neighbours.

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class FlexCase(AttentionCase):
    """Its `name` is one of `VARIANTS`."""

    prefix: int = 2000
    grid_width: int = 128

    @property
    def label(self) -> str:
        shape = self.shape
        return f"{self.name} {(shape.batch, shape.heads, shape.length, shape.size)}"

    def tiny(self) -> "FlexCase":
        """Still long enough for hidden, partial and full blocks."""
        small = replace(
            self.shape, batch=2, heads=2, kv_heads=2, length=384, size=16, value_size=16
        )
        return replace(self, shape=small, prefix=150, grid_width=16)

    def functions(self, device: torch.device) -> tuple[Function | None, Function]:
        """The `score_mod`, which only adds to a score, and the `mask_mod`."""
        heads, length = self.shape.heads, self.shape.length
        prefix, width = self.prefix, self.grid_width
        tokens = torch.arange(length, device=device)
        ends = torch.tensor(DOCUMENT_ENDS, device=device) * length
        document = (tokens[:, None] >= ends).sum(1, dtype=torch.int32)
        slopes = torch.exp2(torch.arange(1, heads + 1, device=device) * (-8 / heads))
        # PyTorch's kernels check no index, and also load for a partial block's hidden scores.
        biases = torch.randn(heads, 2 * length, device=device)

        def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return i >= j

        def documents(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i >= j) & (document[i] == document[j])

        def with_prefix(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i >= j) | (j < prefix)

        def neighbours(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            down, across = i // width - j // width, i % width - j % width
            return (down.abs() <= REACH) & (across.abs() <= REACH)

        def alibi(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + slopes[h] * (j - i)

        def table(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + biases[h, i - j + length]

        variants: dict[str, tuple[Function | None, Function]] = {
            "causal": (None, causal),
            "documents": (None, documents),
            "prefix": (None, with_prefix),
            "neighbours": (None, neighbours),
            "ALiBi": (alibi, causal),
            "table": (table, causal),
        }
        return variants[self.name]

    def contest(self, setting: Setting) -> Contest:
        shape, device, length = self.shape, setting.device, self.shape.length
        score_mod, mask_mod = self.functions(device)
        blocks = create_block_mask(mask_mod, None, None, length, length, device)

        # Each head's rows lie together, or a compiled backward would first copy its gradient.
        sizes = shape.batch, shape.heads, length, shape.size
        q, k, v, grad_out = (setting.randn(*sizes).transpose(1, 2) for _ in range(4))
        inputs = random_inputs(shape, setting)._replace(q=q, k=k, v=v)

        def with_dense_mask(first_head: int) -> Inputs:
            h = torch.arange(first_head, shape.heads, device=device)[:, None, None]
            j = torch.arange(length, device=device)
            indices = j[0], h, j[:, None], j
            added = torch.zeros(1, len(h), length, length, device=device)
            added = score_mod(added, *indices) if score_mod else added
            return inputs._replace(mask=added.where(mask_mod(*indices), -torch.inf))

        def flex(function: Callable[..., Any]) -> Attention:
            return by_head(partial(function, score_mod=score_mod, block_mask=blocks), inputs)

        entrants: dict[str, Callable[[], Attention]] = {OURS: partial(flex, tlt.flex_attention)}
        for name, compiled in self.compiled_rivals(setting).items():
            entrants[name] = partial(flex, compiled)
        if not setting.on_gpu:  # Nothing else there confirms our gradients.
            entrants["SDPA"] = lambda: attention_entrants.sdpa(shape, with_dense_mask(0))
        if self.name == "causal":
            entrants[FIXED] = partial(attention_entrants.ours, replace(shape, causal=True), inputs)

        def enter(entrant: Callable[[], Attention]) -> Entry:
            timed = self.step(entrant(), grad_out)
            if self.work == "forward":
                timed = torch.no_grad()(timed)  # Or Triton's kernel would store the log-sum-exp.
            return Entry(timed, lambda: comparable(*timed()))

        torch.compiler.reset()  # Or a few cases would use up the recompilations.
        return Contest(
            {name: partial(enter, entrant) for name, entrant in entrants.items()},
            lambda results: check_last_head(
                shape, with_dense_mask(shape.heads - 1), grad_out, results
            ),
            self.operations() * listed_share(blocks),
            counts_memory=self.work == "training",
            only_shown=[FIXED],
            has_each_ratio=True,
        )

    def compiled_rivals(self, setting: Setting) -> dict[str, Callable[..., Any]]:
        """With `fullgraph`, what does not compile is an error, and never runs the dense formula."""

        def compiled(backend: Any, mode: str | None = None) -> Callable[..., Any]:
            function: Any = torch.compile(flex_attention, fullgraph=True, dynamic=False, mode=mode)
            return partial(function, kernel_options={"BACKEND": backend})

        if not setting.on_gpu:
            return {"Inductor": compiled("AUTO")} if self.work == "forward" else {}
        rivals = {
            TRITON: compiled("TRITON"),
            "autotuned": compiled("TRITON", "max-autotune-no-cudagraphs"),
        }
        return rivals | ({FLASH: compiled("FLASH")} if setting.flash_attention_4 else {})


def listed_share(blocks: BlockMask) -> float:
    """Of all blocks. A partial one counts whole."""
    return float(blocks.to_dense().float().mean())
