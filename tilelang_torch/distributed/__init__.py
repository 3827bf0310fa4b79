"""Attention over a sequence that is spread across processes, and our rules for DTensor."""

from importlib import import_module

from .._base.imports import after_import
from ._ring import ring_attention
from ._sequences import gather_sequence, shard_sequence

__all__ = ["gather_sequence", "ring_attention", "shard_sequence"]

after_import("torch.distributed.tensor", lambda _: import_module("._sharding", __name__))
