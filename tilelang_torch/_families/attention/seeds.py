"""Dropout's seeds for DTensors: one for each shard, which its replicas share.

A kernel numbers heads and batch items within its own shard, so one seed would drop the same weights
in each. The seeds form a DTensor of (shards of the batch, shards of the heads). Its placements are
the only ones that the call may take, so that the backward meets the forward's seeds.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

BATCH, HEADS = 0, 1


def spread(seed: Tensor, q: Any, k: Tensor | None) -> Tensor:
    """From this process's own draw, which may or may not equal the others'."""
    mesh, placements = q.device_mesh, _placements_for(q, k)
    # Replicas agree on the largest of their draws.
    drawn = [each if each.is_shard() else Partial("max") for each in placements]
    seeds = DTensor.from_local(seed.view(1, 1), mesh, drawn).redistribute(mesh, placements)
    numbers = torch.arange(seeds.numel(), device=seed.device).view(seeds.shape)
    everywhere = DTensor.from_local(numbers, mesh, [Replicate()] * mesh.ndim)
    return seeds + everywhere.redistribute(mesh, placements)


def shards_along(dimension: int, placements: Sequence[Placement], mesh: Any) -> int:
    return math.prod(mesh.size(i) for i, each in enumerate(placements) if each.is_shard(dimension))


def keeps_groups_whole(heads: int, kv_heads: int, shards: int) -> bool:
    """A shard's query heads must find their KV heads in the same shard."""
    return kv_heads in (1, heads) or kv_heads % shards == 0


def _placements_for(q: DTensor, k: Tensor | None) -> Sequence[Placement]:
    """Those of `q`, as far as attention can be divided so. Without `k`, heads stay together."""
    divisible = [Shard(each) for each in (HEADS, BATCH) if q.shape[each] != 1]

    def choices(given: Placement) -> list[Placement]:
        if given.is_replicate():
            return [given]
        return [*sorted(divisible, key=lambda each: each != given), Replicate()]

    def is_possible(placements: Sequence[Placement]) -> bool:
        shards = shards_along(HEADS, placements, q.device_mesh)
        if k is None:
            return Shard(HEADS) not in placements
        return keeps_groups_whole(q.shape[HEADS], k.shape[HEADS], shards)

    return next(filter(is_possible, itertools.product(*map(choices, q.placements))))
