"""How a sequence is dealt out to the processes of a group.

Under a causal mask, late queries see more keys than early ones. So a balanced layout cuts the
sequence into two chunks for each process, and deals them out and back again:

    chunk      0  1  2  3  4  5
    process    0  1  2  2  1  0
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def shard_sequence(
    tensor: Tensor, dim: int, *, group: dist.ProcessGroup | None = None, balanced: bool = True
) -> Tensor:
    """This process's part of a whole sequence, which runs along `dim`. Nothing is sent."""
    size = dist.get_world_size(group)
    numbers = _chunks_of(rank_in(group), size, balanced)
    count = size * len(numbers)
    if tensor.shape[dim] % count != 0:
        raise ValueError(
            f"shard_sequence: the length is {tensor.shape[dim]}. "
            f"Pad it to a multiple of {count}, for {size} processes."
        )
    length = tensor.shape[dim] // count
    return torch.cat([tensor.narrow(dim, number * length, length) for number in numbers], dim)


def gather_sequence(
    tensor: Tensor, dim: int, *, group: dist.ProcessGroup | None = None, balanced: bool = True
) -> Tensor:
    """The whole sequence, from each process's part.

    A part's gradient is the sum of what every process's backward gives it, so each must run one.
    """
    rank_in(group)
    if balanced:
        require_two_chunks("gather_sequence", tensor.shape[dim])
    whole: Tensor = _Gather.apply(tensor, dim, group, balanced)  # type: ignore[no-untyped-call]
    return whole


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, dim: int, group: dist.ProcessGroup | None, balanced: bool
    ) -> Tensor:
        ctx.dim, ctx.group, ctx.balanced = dim, group, balanced
        own, size = tensor.contiguous(), dist.get_world_size(group)
        parts = [torch.empty_like(own) for _ in range(size)]
        dist.all_gather(parts, own, group)
        chunks: dict[int, Tensor] = {}
        for rank, part in enumerate(parts):
            numbers = _chunks_of(rank, size, balanced)
            chunks.update(zip(numbers, part.tensor_split(len(numbers), dim), strict=True))
        return torch.cat([chunks[number] for number in sorted(chunks)], dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        own = shard_sequence(total, ctx.dim, group=ctx.group, balanced=ctx.balanced)
        return own, None, None, None


def rank_in(group: dist.ProcessGroup | None) -> int:
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("This process is not in `group`. Call only from those that are.")
    return rank


def require_two_chunks(function: str, length: int) -> None:
    if length % 2 != 0:
        raise ValueError(
            f"{function}: this process's length is {length}, and a balanced part has two equal "
            "chunks. Take it with shard_sequence, or pass balanced=False for contiguous parts."
        )


def _chunks_of(rank: int, size: int, balanced: bool) -> list[int]:
    return [rank, 2 * size - 1 - rank] if balanced else [rank]
