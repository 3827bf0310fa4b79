"""The FlexAttention that `selftest` checks: documents, and a learned bias for each distance."""

from typing import Any

import torch
from torch import Tensor

from ..._base.cases import Inputs, Subject, Tensors
from ..._base.library import Call, in_order
from .calls import Blocks, bind
from .operators import flex_backward, flex_forward

_SIZES = "batch,heads,length,head size"
_BLOCK = 64  # Tiles are larger on most targets, and so meet blocks of several kinds.


def _sample(tensor: Tensors, *shape: int) -> Call:
    q, k, v = (tensor(shape) for _ in "qkv")
    length = shape[2]
    table, document = tensor(shape[1], length), torch.arange(length, device=q.device) // 300

    def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + table[h, i - j] * document[j]

    def mask_mod(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (document[i] == document[j]) & (i >= j)

    # Each row of blocks has the first one in full, and those up to the diagonal in part.
    rows = torch.arange(-(-length // _BLOCK), dtype=torch.int32, device=q.device)[None, None]
    indices = rows[:, :, None].expand(-1, -1, rows.shape[2], -1)
    lists = rows, indices + 1, torch.ones_like(rows), indices
    return bind(q, k, v, score_mod, Blocks(lists, (_BLOCK, _BLOCK), mask_mod))


def _backward(**call: Any) -> Inputs:
    out: Tensor
    out, call["maxima"], call["sums"] = flex_forward(*in_order(flex_forward, call))
    call |= {"out": out, "grad_out": torch.randn_like(out), "wanted": 1, "deterministic": False}
    return in_order(flex_backward, call)


FORWARD = Subject("flex_attention", flex_forward, _SIZES, _sample)
BACKWARD = Subject("flex_attention_backward", flex_backward, _SIZES, _sample, translate=_backward)
