"""Attention: dense, packed and cached."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, float16, float32

from ..._base.cases import Sample
from ..._base.family import Family
from ..._base.library import Call
from . import autograd, flops, lse, selective_checkpoints, vmap  # noqa: F401
from .cache import flash_attn_with_kvcache
from .cases import Attention, Packed
from .operators import composite_flash_attn, flash_attn, flash_attn_backward, flash_attn_forward
from .references import REFERENCES
from .samples import BACKWARD, FORWARD

_sinks: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()


def _sinks_of_the_forward(operator: Any, call: Call, results: Any) -> Call:
    """The backward has no argument for them, so they are found by the sums that it is handed."""
    if operator is flash_attn_forward and call["sinks"] is not None:
        _sinks[results[2].untyped_storage()] = call["sinks"].detach()
    return {"sinks": _sinks.get(call["sums"].untyped_storage())} if "sums" in call else {}


FAMILY = Family(
    references=REFERENCES,
    flops={
        flash_attn_forward: flops.attention,
        flash_attn_backward: flops.attention,
        flash_attn_with_kvcache: flops.decoding,
    },
    composites={flash_attn: composite_flash_attn},  # So that dropout's seed is seen.
    unseen=_sinks_of_the_forward,
    subjects=[FORWARD, BACKWARD],
    quick=[
        Attention((2, 2, 70, 64), keys=150, group=2, causal=True, backward="atomic"),
        Attention((1, 1, 70, 32), float16, keys=200, mask="bool"),
        Attention((1, 2, 40, 32), float16, mask="float", dropout=0.25, backward="deterministic"),
        Attention((2, 4, 1, 64), keys=200, group=4),
        Attention((1, 1, 40, 32), float32, keys=70),
    ],
    large=[
        Attention((40, 2, 1100, 128), backward="atomic"),
        Attention((40, 2, 1100, 128), group=2, causal=True, backward="atomic"),
        Attention((40, 2, 1100, 64), float16, causal=True, backward="deterministic"),
        Attention((40, 2, 1100, 128), float16, mask="bool", backward="atomic"),
        Attention((2, 4, 500, 64), causal=True, dropout=0.1, backward="atomic"),
        Attention((2, 2, 500, 128), mask="float", backward="atomic"),
        Attention((2, 2, 500, 256), causal=True, backward="atomic"),
        Attention((2, 8, 1, 128), keys=3000, group=4),
        Attention((2, 2, 500, 64), float32, causal=True, backward="atomic"),
        Packed((700, 0, 33, 1100)),
        Packed((500, 1, 130), page_size=16),
    ],
    timed=[
        Attention((4, 16, 4096, 128)),
        Attention((4, 16, 4096, 128), causal=True),
        Attention((4, 16, 4096, 128), backward="atomic"),
        Attention((4, 16, 4096, 128), causal=True, backward="atomic"),
    ],
    crowded=[Sample(BACKWARD, (2, 16, 4096, 128), causal=causal) for causal in (False, True)],
)
