"""Keeps Inductor from losing the place of a view that an operator writes.

Where two written tensors share their storage, as a cache's keys and values may, Inductor copies one
of them with `as_strided`, whose offset counts from the storage's start.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from .library import TORCH_RELEASE


def pin_offsets(*written: Tensor) -> None:
    """For the fake kernel of such an operator.

    It guards on where each tensor starts, since PyTorch 2.13 takes a symbolic offset for 0.
    """
    for tensor in written:
        offset: Any = tensor.storage_offset()
        for size in offset.node.expr.free_symbols if isinstance(offset, torch.SymInt) else ():
            offset.node.shape_env.evaluate_expr(size)
        if TORCH_RELEASE < (2, 13) and _expression_of(offset) != 0:
            _count_from_storage()


def _expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


@cache
def _count_from_storage() -> None:
    """Earlier releases count that offset from a graph input's first element, and read past it."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    operator = torch.ops.aten.as_strided.default
    usual = lowering.lowerings[operator]

    def as_strided(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        view = usual(x, size, stride, storage_offset)
        base = view.data.data.data
        is_mended = hasattr(V.graph, "graph_input_storage_offsets")
        if storage_offset is None or is_mended or not isinstance(base, ir.InputBuffer):
            return view
        graph: Any = V.graph.module.graph
        for node in graph.find_nodes(op="placeholder"):
            if node.target == base.get_name():
                storage_offset -= _expression_of(node.meta["val"].storage_offset())
        return usual(x, size, stride, storage_offset)

    lowering.lowerings[operator] = as_strided
