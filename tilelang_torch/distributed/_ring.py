"""Context-parallel attention: queries stay where they are, and keys and values go round a ring.

Each step attends to one process's keys while the next process's arrive, and the results are merged
by their log-sum-exps. In the backward, the keys' gradients follow them round, and end up at home.
Both directions are operators, so that a compiler takes each for one node.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import autocast, flops
from .._base.library import Call, define, library
from .._families.attention.flops import attention as attention_flops
from .._families.attention.lse import flash_attn_backward_from_lse, flash_attn_with_lse
from ._sequences import rank_in, require_two_chunks


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    group: dist.ProcessGroup | None = None,
    balanced: bool = True,
) -> Tensor:
    """This process's part of the attention over a sequence that `shard_sequence` dealt out.

    The tensors are as for `flash_attn`, and have the same shapes in every process of `group`, each
    of which must make this call and run its backward.
    """
    rank_in(group)
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        if tensor.dim() != 4:
            raise ValueError(
                f"ring_attention: {name} has shape {tuple(tensor.shape)}. "
                "Give it 4 dimensions: (batch, heads, length, head size)."
            )
    if is_causal and q.shape[2] != k.shape[2]:
        raise ValueError(
            f"ring_attention: q has length {q.shape[2]} and k has length {k.shape[2]}. "
            "With is_causal, give them the same."
        )
    if is_causal and balanced:
        require_two_chunks("ring_attention", q.shape[2])
    members: Any = dist.group.WORLD if group is None else group
    q, k, v = map(autocast.cast, (q, k, v))
    out: Tensor = _ring(q, k, v, is_causal, scale, members.group_name, balanced)[0]
    return out


class Block(NamedTuple):
    """The scores that one step computes. Each index picks rows of (batch, heads, length, ...)."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    is_causal: bool


def block_of(rank: int, source: int, length: int, is_causal: bool, balanced: bool) -> Block | None:
    """What the queries of `rank` see of the keys of `source`."""
    whole, early, late = (
        (slice(None), slice(None), rows)
        for rows in (slice(None), slice(length // 2), slice(length // 2, None))
    )
    if not is_causal or source == rank:
        return Block(whole, whole, is_causal)
    if not balanced:
        return Block(whole, whole, False) if source < rank else None
    return Block(whole, early, False) if source < rank else Block(late, whole, False)


class Ring:
    def __init__(self, group_name: Any) -> None:
        self.group = torch._C._distributed_c10d._resolve_process_group(group_name)
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)

    def sources(self) -> list[int]:
        """Whose keys are here at each step. Our own come first."""
        return [(self.rank - step) % self.size for step in range(self.size)]

    @contextmanager
    def passing_on(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Sends during the block. What it gives holds the previous process's tensors after it."""
        sent = [tensor.contiguous() for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        transfers = [
            dist.P2POp(verb, tensor, group=self.group, group_peer=peer % self.size, tag=tag)
            for verb, side, peer in (
                (dist.isend, sent, self.rank + 1),
                (dist.irecv, received, self.rank - 1),
            )
            for tag, tensor in enumerate(side)
        ]
        pending = dist.batch_isend_irecv(transfers) if transfers and self.size > 1 else []
        try:
            yield received if self.size > 1 else sent
        finally:
            for transfer in pending:
                transfer.wait()


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    scale: float | None,
    group: str,
    balanced: bool,
) -> tuple[Tensor, Tensor]:
    ring = Ring(group)
    for step, source in enumerate(ring.sources()):
        with ring.passing_on([k, v] if step < ring.size - 1 else []) as arriving:
            if block := block_of(ring.rank, source, q.shape[2], is_causal, balanced):
                rows, keys, causal = block
                part = flash_attn_with_lse(q[rows], k[keys], v[keys], None, 0, causal, scale=scale)
                if step == 0:
                    out, lse = part[0].float(), part[1]
                else:
                    _merge(out[rows], lse[rows], *part)
        k, v = arriving or (k, v)
    return out.to(q.dtype), lse


def _merge(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    share = torch.sigmoid(other_lse - lse).nan_to_num_(0)  # NaN where neither has seen a key.
    out.lerp_(other_out.float(), share.unsqueeze(-1))
    torch.logaddexp(lse, other_lse, out=lse)


def _backward(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    out, lse, is_causal, scale, group, balanced = rest
    ring = Ring(group)
    sums: list[Tensor] = []  # The gradients of the keys and values that were last here.
    for step, source in enumerate(ring.sources()):
        with ring.passing_on([*sums, k, v] if step < ring.size - 1 else sums) as arriving:
            if block := block_of(ring.rank, source, q.shape[2], is_causal, balanced):
                rows, keys, causal = block
                tensors = grad_out[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]
                parts = flash_attn_backward_from_lse(*tensors, None, causal, scale=scale)
        k, v = arriving[len(sums) :] or (k, v)
        if step == 0:
            dq, *sums = (part.float() for part in parts)
            continue
        sums = arriving[:2]
        if block:
            for total, part in zip((dq[rows], sums[0][keys], sums[1][keys]), parts, strict=True):
                total += part
    with ring.passing_on(sums) as own:
        dq = dq.to(q.dtype)
    return dq, *(total.to(q.dtype) for total in own)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: object) -> Any:
    return flash_attn_with_lse(q, k, v)


def _fake_backward(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    dq = flash_attn_backward_from_lse(grad_out, q, k, v, *rest[:2])[0]
    return dq, k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[3:]


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> Any:
    return *_ring_backward(grad_out, *ctx.saved_tensors, *ctx.options), *(None for _ in ctx.options)


def _flops(call: Call) -> flops.Count:
    """This process's queries, against every process's keys."""
    return Ring(call["group"]).size * attention_flops(call)


_OPTIONS = "bool is_causal, float? scale, str group, bool balanced"
_FORWARD = f"_ring_attention(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor out, Tensor lse)"
_BACKWARD = (
    "_ring_attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor lse, {_OPTIONS}) -> (Tensor dq, Tensor dk, Tensor dv)"
)
_TAGS = torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe
_ring = define(_FORWARD, _forward, _fake_forward, *_TAGS)
_ring_backward = define(_BACKWARD, _backward, _fake_backward, *_TAGS)
torch.library.register_autograd(_ring, _differentiate, setup_context=_save, lib=library)
flops.register({_ring: _flops, _ring_backward: _flops})
