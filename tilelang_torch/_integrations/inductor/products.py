"""Replaces the matrix products of a forward or backward graph, and their epilogues, by ours."""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg

from ..._base.library import named
from . import nodes, policy, report
from .epilogues import PRODUCTS, Chain, Product, is_scaled, longest_chain, product_at
from .nodes import aten, same_shape, value

tilelang = torch.ops.tilelang


def lower_products(graph: Graph, force: bool, reports: bool) -> None:
    judge = policy.ProductJudge(force)
    # Gated pairs go first, or the product that is gated might already be lowered by itself.
    settled: set[Node] = set()
    for only_pairs in (True, False):
        for node in [node for node in graph.nodes if node.target in PRODUCTS]:
            if node in settled:
                continue
            chain = _chain_at(node)
            if only_pairs and chain.up is None:
                continue
            settled.update([node, chain.up.node] if chain.up else [node])
            a, b = value(chain.product.a), value(chain.product.b)
            reason = "alpha or beta is not 1" if is_scaled(node) else judge(a, b, chain.fuses)
            if reports:
                report.add(report.place_of(node), _described(chain), reason)
            if reason is None:
                _lower(graph, chain)
    for node in graph.find_nodes(op="call_function", target=aten._scaled_mm.default):
        _lower_scaled(graph, node, judge, reports)
    for node in graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
        _lower_grouped(graph, node, judge, reports)
    report.finish()


def _chain_at(node: Node) -> Chain:
    product = product_at(node)
    # That option asks for eager's rounding between operators, and an epilogue stays in float32.
    if is_scaled(node) or config.emulate_precision_casts:
        return Chain(product, product.result)
    return longest_chain(product)


def _lower(graph: Graph, chain: Chain) -> None:
    first, gate, up = chain.first, chain.product, chain.up
    for operand in chain.operands:
        nodes.move_before(operand, first.node)
    with graph.inserting_before(first.node):
        addend = partial(_lined_up, graph, first)
        arguments = [first.a, gate.b, addend(gate.bias), chain.activation, addend(chain.residual)]
        arguments += [up.b, addend(up.bias)] if up else []
        if chain.keeps_products:
            results = _call(graph, tilelang.gemm_forward.default, *arguments)
            replaced = [chain.result, gate.result, *([up.result] if up else [])]
            tensors = [_call(graph, operator.getitem, results, i) for i in range(len(replaced))]
        else:
            replaced, tensors = [chain.result], [_call(graph, tilelang.gemm.default, *arguments)]
    for node, tensor in zip(replaced, tensors, strict=True):
        tensor.stack_trace = first.node.stack_trace
        node.replace_all_uses_with(_reshaped_like(graph, node, tensor))
    for node in replaced:
        _erase_if_unused(graph, node)


def _lower_scaled(graph: Graph, node: Node, judge: policy.ProductJudge, reports: bool) -> None:
    call = {**named(node.target, node.args), **node.kwargs}
    operands = [call[name] for name in ("self", "mat2", "scale_a", "scale_b")]
    a, b, *scales = map(value, operands)
    reason = "it scales its result" if call["scale_result"] else judge.scaled(a, b, *scales)
    if reports:
        report.add(report.place_of(node), f"scaled_gemm {_operands_described(a, b)}", reason)
    if reason is None:
        options = call["bias"], value(node).dtype, call["use_fast_accum"]
        _replace(graph, node, tilelang.scaled_gemm.default, *operands, *options)


def _lower_grouped(graph: Graph, node: Node, judge: policy.ProductJudge, reports: bool) -> None:
    call = {**named(node.target, node.args), **node.kwargs}
    values: Any = map_arg(call, value)
    reason = judge.grouped(values, value(node))
    if reports:
        operands = _operands_described(values["self"], values["mat2"])
        report.add(report.place_of(node), f"grouped_gemm {operands}", reason)
    if reason is None:
        _replace(
            graph, node, tilelang.grouped_gemm.default, call["self"], call["mat2"], call["offs"]
        )


def _replace(graph: Graph, node: Node, operator: Any, *arguments: Any) -> None:
    with graph.inserting_before(node):
        ours = _call(graph, operator, *arguments)
    node.replace_all_uses_with(ours)
    graph.erase_node(node)


def _lined_up(graph: Graph, product: Product, addend: Node | None) -> Node | None:
    """Brings a row, or a whole tensor, from the shape that it was added in to the product's."""
    if addend is None or nodes.broadcasts_to(addend, product.node):
        return addend
    outer = [] if nodes.is_row_of(addend, product.node) else range(value(product.a).dim() - 1)
    sizes = [_size(graph, product.a, dimension) for dimension in outer]
    return _call(graph, aten.reshape.default, addend, [*sizes, -1])


def _reshaped_like(graph: Graph, model: Node, tensor: Node) -> Node:
    """Dynamic sizes are nodes, so this borrows those of the reshape that gave `model` its shape."""
    if same_shape(model, tensor):
        return tensor
    step = model
    while step.target not in nodes.RESHAPES:  # A chain's own steps come after its operands.
        step = max(each for each in step.all_input_nodes if same_shape(each, model))
    with graph.inserting_before(model):
        return _call(graph, aten.reshape.default, tensor, step.args[1])


def _size(graph: Graph, node: Node, dimension: int) -> int | Node:
    size = value(node).shape[dimension]
    return size if isinstance(size, int) else _call(graph, aten.sym_size.int, node, dimension)


def _call(graph: Graph, target: Any, *arguments: Any) -> Node:
    node = graph.call_function(target, arguments)
    with V.fake_mode:
        node.meta["val"] = target(*map_arg(arguments, value))
    return node


def _erase_if_unused(graph: Graph, node: Node) -> None:
    if not (node.users or node._erased or node.is_impure()):
        inputs = node.all_input_nodes
        graph.erase_node(node)
        for each in inputs:
            _erase_if_unused(graph, each)


def _described(chain: Chain) -> str:
    product = chain.product
    parts = {
        "bias": product.bias,
        chain.activation: chain.activation,
        "up": chain.up,
        "residual": chain.residual,
    }
    epilogue = "".join(f" + {name}" for name, part in parts.items() if part is not None)
    return f"gemm {_operands_described(value(product.a), value(product.b))}{epilogue}"


def _operands_described(a: Tensor, b: Tensor) -> str:
    return f"{report.described(a)} @ {tuple(b.shape)}"
