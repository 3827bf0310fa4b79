"""Finds, after a matrix product, the operators that its kernel can take over.

The longest chain is `activation(a @ b + bias) * (a @ up + up_bias) + residual`, with reshapes
anywhere between. The kernel runs where the first product stood, so every operand must exist there.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import nodes
from .activations import activation_of
from .nodes import after_reshapes, aten, before_reshapes, same_shape, sole_user, value

PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default


@dataclass(frozen=True)
class Product:
    """`a @ b + bias`."""

    node: Node
    a: Node
    b: Node
    bias: Node | None
    result: Node


@dataclass(frozen=True)
class Chain:
    product: Product
    result: Node
    activation: str | None = None
    up: Product | None = None
    residual: Node | None = None
    keeps_products: bool = False
    """Whether something outside the chain reads a product, as the backward does."""

    @property
    def first(self) -> Product:
        return self.up if self.up and self.up.node < self.product.node else self.product

    @property
    def operands(self) -> list[Node]:
        """All but the first product's `a`."""
        products = [self.product, *([self.up] if self.up else [])]
        every = [self.residual, *(node for each in products for node in (each.b, each.bias))]
        return [node for node in every if node is not None]

    @property
    def fuses(self) -> bool:
        """A bias does not count, since PyTorch's kernels add one too."""
        return self.activation is not None or self.residual is not None


def is_scaled(node: Node) -> bool:
    """`addmm` and `baddbmm` can multiply the product and the bias by numbers."""
    return any(node.kwargs.get(name, 1) != 1 for name in ("alpha", "beta"))


def product_at(node: Node) -> Product:
    arguments: Any = node.args
    *bias, a, b = arguments
    product = Product(node, a, b, bias[0] if bias else None, result=node)
    if not bias and (found := _operand_after(node, aten.add.Tensor)):
        total, addend = found
        columns = value(total).shape[-1], value(node).shape[-1]
        is_bias = nodes.is_row_of(addend, node) and statically_known_true(columns[0] == columns[1])
        if is_bias and nodes.can_precede(addend, node):
            return replace(product, bias=addend, result=total)
    return product


def longest_chain(product: Product) -> Chain:
    plain = Chain(product, product.result)
    activation = activation_of(product.result)
    if activation is None:
        return _with_residual(plain)
    chain = Chain(product, activation.result, activation.name)
    chain = _with_residual(_with_up(replace(chain, keeps_products=activation.input_is_kept)))
    # Before a pointwise kernel, such as dropout's, this would store one more tensor for no gain.
    if chain.keeps_products and all(map(nodes.is_pointwise, after_reshapes(chain.result).users)):
        return plain
    return chain


def _with_up(chain: Chain) -> Chain:
    found = _operand_after(chain.result, aten.mul.Tensor)
    if found is None or not same_shape(*found) or (up := _product_behind(found[1])) is None:
        return chain
    total, factor = found
    gate = chain.product
    is_kept = after_reshapes(up.result) is not factor or sole_user(factor) is not total
    gated = replace(chain, result=total, up=up, keeps_products=chain.keeps_products or is_kept)
    fits = up.node is not gate.node and nodes.same_value(gate.a, up.a) and same_shape(gate.b, up.b)
    if fits and all(nodes.can_precede(each, gated.first.node) for each in gated.operands):
        return gated
    return chain


def _with_residual(chain: Chain) -> Chain:
    found = _operand_after(chain.result, aten.add.Tensor)
    if found is None:
        return chain
    total, addend = found
    source = before_reshapes(addend)
    # Inductor would never store such an addend, and add it for nothing in the kernel that makes it.
    is_transient = nodes.is_pointwise(source) and sole_user(after_reshapes(source)) is total
    is_whole = same_shape(addend, total) and nodes.is_contiguous(addend)
    if is_transient or not (is_whole or same_shape(total, chain.product.node)):
        return chain
    if not nodes.can_precede(addend, chain.first.node):
        return chain
    return replace(chain, result=total, residual=addend)


def _operand_after(node: Node, operator: Any) -> tuple[Node, Node] | None:
    """The sole user, if it applies `operator` and keeps the layout; and its other operand."""
    last = after_reshapes(node)
    user = sole_user(last)
    if user is None or user.target is not operator or user.kwargs.get("alpha", 1) != 1:
        return None
    others = [each for each in user.all_input_nodes if each is not last]
    if len(others) != 1 or not nodes.is_tensor(others[0]):
        return None
    kinds = [(value(each).dtype, value(each).device) for each in (last, others[0])]
    fits = kinds[0] == kinds[1] and same_shape(user, last) and nodes.is_contiguous(user)
    return (user, others[0]) if fits else None


def _product_behind(node: Node) -> Product | None:
    result = before_reshapes(node)
    candidates = result, *map(before_reshapes, result.all_input_nodes)
    products = (product_at(each) for each in candidates if each.target in PRODUCTS)
    return next((p for p in products if p.result is result and not is_scaled(p.node)), None)
