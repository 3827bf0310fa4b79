"""The ways in which DTensor may divide our operators' work. It picks the one that moves least.

A split gives the placement, on one dimension of the mesh, of each tensor by its name in the schema.
A lone result has the empty name. A call never uses a split that leaves out one of its tensors.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from .._base.library import named
from .._families.attention.options import PER_HEAD
from .._families.attention.seeds import BATCH, HEADS, keeps_groups_whole, shards_along
from .._families.gemm.formulas import BLOCK
from .._families.gemm.operators import are_block_scales

Split = dict[str, Placement]
Arguments = dict[str, Any]
"""A call's arguments by name, with an OpStrategy, which has a shape, for each tensor."""

_LIKE_QUERIES = "q", "out", "maxima", "sums", "grad_out", "grad_sums", "dq"
_ONE_FOR_EACH_HEAD = *PER_HEAD, "sinks"


def _register() -> None:
    operators = torch.ops.tilelang
    rules = {
        operators.flash_attn_forward.default: _attention_splits,
        operators.flash_attn_backward.default: _attention_splits,
        operators.flash_attn_sinks_backward.default: _sinks_splits,
        operators.gemm.default: _product_splits,
        operators.gemm_forward.default: _product_splits,
        operators.scaled_gemm.default: _scaled_splits,
        operators.grouped_gemm.default: _grouped_splits,
    }
    for operator, splits in rules.items():
        # Every argument joins the key of DTensor's cache, since flags and absent tensors matter.
        DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
            operator, partial(_strategy, splits), RuntimeSchemaInfo(static_argnum=0)
        )
    for name in ("flash_attn", "flash_attn_with_lse", "flash_attn_backward_from_lse"):
        decompose_on_dtensors(getattr(operators, name).default)


def decompose_on_dtensors(composite: Any) -> Callable[[], object]:
    """Gives a function that undoes this.

    Without autograd a composite reaches DTensor whole, which would guess rules for it from its
    parts. That can take minutes, and the guesses cut groups of heads.
    """
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    handlers[composite] = _decomposed
    return lambda: handlers.pop(composite, None)


def _decomposed(operator: Any, arguments: Any, options: Any) -> Any:
    return operator.decompose(*arguments, **options)


def _attention_splits(call: Arguments) -> Iterator[Split]:
    for dimension in (BATCH, HEADS):
        split: Split = dict.fromkeys(_LIKE_QUERIES, Shard(dimension))
        if call.get("seed") is not None and call["seed"].ndim == 2:  # One would repeat in each.
            split["seed"] = Shard(dimension)
        split |= {name: _lined_up(call.get(name), dimension - 2) for name in _ONE_FOR_EACH_HEAD}
        # Every shard of the queries reads what is broadcast, and adds a part to its gradient.
        for name, gradient in {"k": "dk", "v": "dv", "attn_mask": "dmask"}.items():
            split[name] = _lined_up(call.get(name), dimension - 4)
            split[gradient] = split[name] if split[name].is_shard() else Partial()
        if not call.get("mask_grad"):
            split["dmask"] = Replicate()
        if call["q"].shape[dimension] != 1:
            yield split


def _sinks_splits(call: Arguments) -> Iterator[Split]:
    yield {**dict.fromkeys(_LIKE_QUERIES, Shard(BATCH)), "sinks": Replicate(), "": Partial()}
    yield {**dict.fromkeys(_LIKE_QUERIES, Shard(HEADS)), "sinks": Shard(0), "": Shard(0)}


def _suits_attention(call: Arguments, placements: dict[str, Any], mesh: Any) -> bool:
    if "seed" in placements and call["seed"].ndim == 2:
        (given,) = call["seed"].strategies
        if placements["seed"] != given.output_spec.placements:
            return False
    shards = shards_along(HEADS, placements["q"], mesh)
    return keeps_groups_whole(call["q"].shape[HEADS], call["k"].shape[HEADS], shards)


def _product_splits(call: Arguments) -> Iterator[Split]:
    a, b = call["a"], call["b"]
    rank = max(a.ndim, b.ndim)
    addends, scales = ("bias", "up_bias", "residual"), ("scale_a", "scale_b")

    def with_results(split: Split, placement: Placement) -> Split:
        results = ["", "out", "product", *(["up_product"] if call.get("up") is not None else [])]
        return {**split, "up": split["b"], **dict.fromkeys(results, placement)}

    for place in range(-rank, 0):
        split = {name: _lined_up(call.get(name), place) for name in ("a", "b", *addends, *scales)}
        if place >= -2:  # The rows are a's alone, and the columns are b's.
            split["b" if place == -2 else "a"] = Replicate()
        if split["a"].is_shard() or split["b"].is_shard():
            yield with_results(split, Shard(rank + place))
    # Shards of K give partial sums, which can be neither activated nor rounded to 8 bits.
    is_coarse = "scale_a" in call and getattr(call.get("out_dtype"), "itemsize", 1) == 1
    if call.get("activation") is None and call.get("up") is None and not is_coarse:
        split = {
            "a": Shard(a.ndim - 1),
            "b": Shard(b.ndim - 2),
            **dict.fromkeys(scales, Replicate()),
        }
        yield with_results({**split, **dict.fromkeys(addends, Partial())}, Partial())


def _scaled_splits(call: Arguments) -> Iterator[Split]:
    """Block scales are divided with their operands, and no shard may end inside a block."""
    a, b, of_a, of_b = (call[name] for name in ("a", "b", "scale_a", "scale_b"))
    has_blocks = are_block_scales(of_a.shape, of_b.shape, b.shape[-1])
    for split in _product_splits(call):
        cuts_a, cuts_b = split["a"] == Shard(a.ndim - 1), split["b"] == Shard(b.ndim - 1)
        if not has_blocks:
            yield split
        elif not (cuts_a or cuts_b):
            yield split if split["a"] != Shard(a.ndim - 2) else {**split, "scale_b": Replicate()}
        elif (a if cuts_a else b).shape[-1] % (BLOCK * a.mesh.size()) == 0:
            along_k = {"scale_a": _lined_up(of_a, -1), "scale_b": _lined_up(of_b, -2)}
            yield split | (along_k if cuts_a else {"scale_a": Replicate()})


def _grouped_splits(call: Arguments) -> Iterator[Split]:
    """Along M, N or K, but never along the one that the offsets cut."""
    if call.get("offs") is None:
        yield from _product_splits(call)
        return
    a, b = call["a"].ndim, call["b"].ndim
    rank, whole = 3 if a == b else 2, dict.fromkeys(("a", "b", "offs"), Replicate())
    if b == 2:
        yield {**whole, "a": Shard(a - 2), "": Shard(rank - 2)}
    if a == 2:
        yield {**whole, "b": Shard(b - 1), "": Shard(rank - 1)}
    if a != b:
        yield {**whole, "a": Shard(a - 1), "b": Shard(b - 2), "": Partial()}


def _lined_up(tensor: OpStrategy | None, place: int) -> Placement:
    """For a shard of dimension `place`, counted from the end, of what `tensor` broadcasts to."""
    if tensor is None or tensor.ndim < -place or tensor.shape[place] == 1:
        return Replicate()
    return Shard(tensor.ndim + place)


def _strategy(splits: Callable[[Arguments], Iterator[Split]], traced: OpSchema) -> OpStrategy:
    schema, mesh = traced.op._schema, traced.get_mesh_from_args()
    call = dict(zip(named(traced.op), traced.args_schema, strict=False))
    inputs = [name for name, argument in call.items() if isinstance(argument, OpStrategy)]
    names = [*(result.name for result in schema.returns), *inputs]
    usable = [split for split in splits(call) if split.keys() >= set(inputs)]
    rows: Any = [[split.get(name, Replicate()) for name in names] for split in ({}, *usable)]

    def is_valid(specs: Any) -> bool:
        placements = {name: spec.placements for name, spec in zip(inputs, specs, strict=True)}
        return "q" not in call or _suits_attention(call, placements, mesh)

    # PyTorch can filter these too, but the option's name differs between its releases.
    every = expand_to_full_mesh_op_strategy(mesh, traced, rows, input_index=len(schema.returns))
    return OpStrategy([each for each in every.strategies if is_valid(each.input_specs)])


_register()
