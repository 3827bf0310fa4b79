"""The options that change attention's scores, in the order in which they apply.

Each function here is an argument of the attention operators, under its own name. Its last
parameter is that argument: a float, which is off at 0, or a float32 for each head. Before that it
takes the first few of these, in this order:

    score             after the scale and the earlier options, and before any mask
    distance          from the key to the query's place among the keys, as a float32
    item, head, row   the query's indices into a `per_head` tensor

The backward derives each one's slope. `verify` runs the same functions on PyTorch's tensors, so
choose with `T.if_then_else`.
"""

from typing import Any

import tilelang_torch.language as T


def per_head(name: str) -> Any:
    return T.StridedTensor(T.dynamic(f"{name}_items, heads, q_length"), dtype=T.float32)


@T.function
def softcap(score: Any, cap: T.float32) -> Any:
    return cap * T.tanh(score * (1 / cap))


@T.function
def alibi_slopes(
    score: Any, distance: Any, item: Any, head: Any, row: Any, slopes: per_head("alibi")
) -> Any:
    return score - slopes[item, head, row] * T.abs(distance)
