"""Multi-head latent attention: all heads share one cache, whose rows are keys and values."""

import math

from ..._base.cases import Sample
from ..._base.family import Family
from ..._base.flops import Count
from ..._base.library import Call
from .operators import mla_append, mla_decode, mla_sparse_prefill
from .references import REFERENCES
from .samples import DECODE, PREFILL


def _products(call: Call, keys: Count, value_size: int) -> Count:
    *rows, head_size = call["q"].shape
    return 2 * math.prod(rows) * keys * (head_size + value_size)


def _decode_flops(call: Call) -> Count:
    """As if every sequence filled its pages, since only the device knows the lengths."""
    if call["indices"] is not None:
        return _products(call, call["indices"].shape[2], call["head_dim_v"])
    capacity = call["block_table"].shape[1] * call["k_cache"].shape[1]
    return _products(call, capacity, call["head_dim_v"])


FAMILY = Family(
    references=REFERENCES,
    flops={
        mla_decode: _decode_flops,
        mla_sparse_prefill: lambda call: _products(call, call["indices"].shape[2], call["d_v"]),
        mla_append: lambda call: 0,
    },
    subjects=[DECODE, PREFILL],
    quick=[Sample(DECODE, (2, 2, 5, 150, 96, 64), causal=True)],
    large=[
        Sample(DECODE, (5, 2, 128, 1000, 576, 512), causal=True),
        Sample(DECODE, (5, 1, 16, 1000, 576, 512)),
        Sample(DECODE, (3, 2, 64, 500, 576, 512), sparse=True, float8=True),
        Sample(PREFILL, (40, 128, 200, 576, 512)),
    ],
)
