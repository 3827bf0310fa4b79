"""What the products with quantised weights share: whose tile a block takes, and how it leaves.

Rows meet the matrix of their item of the batch or, given `offs`, that of their run.
"""

from dataclasses import dataclass
from operator import add
from typing import Any

from epilogue import bias_form, combine
from runs import Offsets, Tiles, has_group, plan_runs, slots, tile_at
from splits import MERGED, add_up, is_split, merged_tiles, pieces, share_of, splits

import tilelang_torch.language as T

bias_dtype, out_dtype = T.const("bias_dtype, out_dtype", "type")
is_grouped, has_few_rows = T.const("has_offs, has_few_rows", "bool")
batch, matrices, m, n, k = T.dynamic("batch, matrices, m, n, k")

Ends = T.Optional[Offsets]
Bias = T.Optional[T.StridedTensor((matrices, m, n), dtype=bias_dtype)]
Result = T.StridedTensor((batch, m, n), dtype=out_dtype)
Partials = T.Workspace[T.StridedTensor((batch, splits, m, n), dtype=T.float32), is_split]
Plan = T.Workspace[Tiles, is_grouped]


@dataclass
class Share:
    """One block's part of the product."""

    item: Any
    matrix: Any
    row: Any
    rows: Any  # From there to its run's end.
    split: Any
    first_step: Any
    end_step: Any


@T.macro
def plan_if_grouped(offs: Any, plan: Any, block_m: Any) -> None:
    if is_grouped:
        plan_runs(offs, plan, m, block_m)


def grid_of(block_m: Any, block_n: Any) -> tuple[Any, Any, Any]:
    down = T.if_then_else(is_grouped, slots, T.ceildiv(m, block_m))
    return T.ceildiv(n, block_n), down, batch * pieces


@T.macro
def share_at(plan: Any, tile_m: Any, item_split: Any, block_m: Any, block_k: Any) -> Share:
    planned = tile_at(plan, tile_m)
    item, split = item_split // pieces, item_split % pieces
    matrix = planned[0] if is_grouped else item
    row = planned[1] if is_grouped else 0 if has_few_rows else tile_m * block_m
    rows = planned[2] if is_grouped else block_m
    has_work = has_group(plan, tile_m) if is_grouped else True
    steps = T.ceildiv(k, block_k) if has_work else 0
    return Share(item, matrix, row, rows, split, *share_of(0, steps, split, pieces))


@T.macro
def store(total: Any, bias: Any, out: Any, partials: Any, share: Share, column: Any) -> None:
    if is_split:
        T.copy(total, partials[share.item, share.split, share.row, column])
    else:
        combine(total, add, bias, bias_form, (share.matrix, share.row, column))
        if is_grouped:
            T.copy(total, out[share.item, share.row, column], rows=share.rows)
        else:
            T.copy(total, out[share.item, share.row, column])


@T.macro
def merge_if_split(bias: Any, out: Any, partials: Any) -> None:
    if is_split:
        with T.Kernel(*merged_tiles(m, n), batch, threads=256, name="merge") as (x, y, item):
            total = T.alloc_fragment(MERGED, T.float32)
            corner = item, y * MERGED[0], x * MERGED[1]
            add_up(partials, total, *corner)
            combine(total, add, bias, bias_form, corner)
            T.copy(total, out[corner])
