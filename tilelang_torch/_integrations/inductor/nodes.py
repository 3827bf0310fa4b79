"""Questions about a traced graph's nodes. None of them adds a guard on a dynamic size."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten

CAST = torch.ops.prims.convert_element_type.default
RESHAPES = aten.reshape.default, aten.view.default, aten._unsafe_view.default
_CHEAP = {
    *(*RESHAPES, CAST, aten.permute.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.select.int, aten.slice.Tensor),
}

_UNKNOWN_SIZE = 4096  # Stands for one that depends on data.


def value(node: Node) -> Tensor:
    """The fake tensor that the node gave when it was traced."""
    result: Tensor = node.meta["val"]
    return result


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def hint(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled."""
    known = size if isinstance(size, int) else size.node.hint
    return _UNKNOWN_SIZE if known is None else int(known)


def same_shape(first: Node, second: Node) -> bool:
    return statically_known_true(sym_eq(tuple(value(first).shape), tuple(value(second).shape)))


def broadcasts_to(node: Node, whole: Node) -> bool:
    sizes, wanted = value(node).shape, value(whole).shape
    return len(sizes) <= len(wanted) and all(
        statically_known_true(size == 1) or statically_known_true(size == other)
        for size, other in zip(sizes[::-1], wanted[::-1], strict=False)
    )


def is_row_of(node: Node, matrix: Node) -> bool:
    *outer, columns = value(node).shape or [1]
    fits = (statically_known_true(columns == each) for each in (1, value(matrix).shape[-1]))
    return any(fits) and all(statically_known_true(size == 1) for size in outer)


def is_contiguous(node: Node) -> bool:
    tensor, expected = value(node), 1
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == expected)):
            return False
        expected *= size
    return True


def is_pointwise(node: Node) -> bool:
    """Whether Inductor computes it inside a neighbour's kernel, at next to no cost."""
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def after_reshapes(node: Node) -> Node:
    """The last of the reshapes that have the node to themselves."""
    while (user := sole_user(node)) is not None and user.target in RESHAPES:
        node = user
    return node


def before_reshapes(node: Node) -> Node:
    while node.target in RESHAPES:
        node = node.all_input_nodes[0]
    return node


def same_value(first: Any, second: Any) -> bool:
    """Each `linear` has its own reshape of an input, and under autocast its own cast."""
    if first is second:
        return True
    return (
        first.target is second.target
        and first.target in _CHEAP
        and (first.target in RESHAPES or first.args[1:] == second.args[1:])
        and same_shape(first, second)
        and same_value(first.args[0], second.args[0])
    )


def can_precede(node: Node, place: Node) -> bool:
    """Whether the node is computed before `place`, or is a mere view or cast that could be."""
    if node < place or node.op == "get_attr":
        return True
    is_movable = node.target in _CHEAP or isinstance(node.meta.get("val"), torch.SymInt)
    return is_movable and all(
        can_precede(each, place) and not _is_written_before(each, node)
        for each in node.all_input_nodes
    )


def move_before(node: Node, place: Node) -> None:
    if place < node:
        for each in node.all_input_nodes:
            move_before(each, place)
        place.prepend(node)


def _is_written_before(node: Node, place: Node) -> bool:
    return any(user < place and user.op != "output" and user.is_impure() for user in node.users)
