"""From a `score_mod` and a `BlockMask`'s parts to a call of the inner operator."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base import autocast
from ..._base.library import Call, in_order
from .operators import LISTS, flex_forward, unit_of_maxima
from .tape import Constant, Input, Tape
from .translation import sample_of, translate

NO_BLOCKS = 2**30  # The size of the one block that PyTorch makes for a call without a mask.


class Blocks(NamedTuple):
    lists: Sequence[Tensor | None]
    """As `LISTS` names them."""
    size: Sequence[int]
    mask_mod: Callable[..., Any]


def _fitted(given: Tensor | None, q: Tensor) -> Tensor | None:
    """PyTorch's kernels take an item or a head modulo the number that a list has."""
    if given is None:
        return None
    for axis in range(min(given.dim(), 2)):
        if 1 < given.shape[axis] < q.shape[axis]:
            places = torch.arange(q.shape[axis], device=given.device) % given.shape[axis]
            given = given.index_select(axis, places)
    return given.int() if given.dtype is torch.int64 else given


def bind(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Any] | None = None,
    blocks: Blocks | None = None,
    scale: float | None = None,
    exact_maxima: bool = False,
) -> Call:
    """Raises `Untranslatable` for a function that has no expression in the IR."""
    tape = Tape(q.device, sample_of)
    score = Input("score", torch.float32) if score_mod is None else tape.run(score_mod, True)
    mask = Constant(bool, True) if blocks is None else tape.run(blocks.mask_mod, False)
    kinds = tuple((each.dtype, each.dim()) for each in tape.tensors)
    texts = translate(tuple(tape.steps), score, mask, kinds, (len(tape.integers), len(tape.reals)))
    if blocks is None or (texts[1] == "true" and tuple(blocks.size) == (NO_BLOCKS, NO_BLOCKS)):
        blocks = Blocks([None] * len(LISTS), (1, 1), lambda: None)
    q, k, v = map(autocast.cast, (q, k, v))
    if k.shape[0] == 1:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    return {
        "q": q,
        "k": k,
        "v": v,
        "score": texts[0],
        "mask": texts[1],
        "captured": [q.detach(), *tape.tensors],
        "integers": [*blocks.size, *tape.integers],
        "reals": [
            1 / math.sqrt(max(q.shape[3], 1)) if scale is None else float(scale),
            *tape.reals,
        ],
        "exact_maxima": exact_maxima,
        **dict(zip(LISTS, (_fitted(each, q) for each in blocks.lists), strict=True)),
    }


def attend(call: Call, with_lse: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The result, and in natural units each row's log-sum-exp and largest score, if wanted."""
    out, maxima, sums = flex_forward(*in_order(flex_forward, call))
    if not (with_lse or call["exact_maxima"]):
        return out, None, None
    maxima = maxima * unit_of_maxima(call)
    largest = maxima.where(sums != 0, -math.inf) if call["exact_maxima"] else None
    return out, sums.log() + maxima if with_lse else None, largest
