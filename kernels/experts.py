"""What an expert layer needs beside its sort and its grouped products.

    hidden = activation(gate) * change_up(up)          gate and up are the first product's halves
    out[token] = sum over its choices of weight * (hidden @ down + bias)

The backward multiplies the output's gradient by `down.T` before any weight. A weight's gradient is
that row's product with `hidden`, so the second product's results need not be kept.
"""

from typing import Any

from runs import Offsets, groups, run_of
from sort_choices import ChoiceWeights, Index, Places, chosen, rows, tokens

import tilelang_torch.language as T

ROWS, COLUMNS = 8, 256  # Of a step over rows in the experts' order.
TOKEN_COLUMNS = 1024  # Of a step over one token's rows,
CHOICES = 8  # of which so many are loaded at once.
SUMMED_ROWS, SUMMED_COLUMNS = 64, 64

dtype = T.const("dtype", "type")
width, size, source_rows = T.dynamic("width, size, source_rows")

Hidden = T.StridedTensor((rows, width), dtype=dtype)
Tokens = T.StridedTensor((tokens, size), dtype=dtype)
Bias = T.StridedTensor((groups, size), dtype=dtype)
RowValues = T.Tensor((rows,), T.float32)


def new_tiles(count: int) -> list[Any]:
    return [T.alloc_fragment((ROWS, COLUMNS), T.float32) for _ in range(count)]


@T.prim_func
def apply_gates(
    gate: Hidden,
    up: Hidden,
    offs: Offsets,
    hidden: Hidden,
    activation: T.Function,
    change_up: T.Function,
) -> None:
    """For interleaved columns, which a product's tiles cannot take apart."""
    with T.Kernel(T.ceildiv(width, COLUMNS), T.ceildiv(rows, ROWS), threads=128) as (x, y):
        gates, ups = new_tiles(2)
        corner, left = (y * ROWS, x * COLUMNS), offs[groups - 1] - y * ROWS
        T.copy(gate[corner], gates, rows=left)
        T.copy(up[corner], ups, rows=left)
        for i, j in T.Parallel(ROWS, COLUMNS):
            gates[i, j] = activation(gates[i, j]) * change_up(ups[i, j])
        T.copy(gates, hidden[corner], rows=left)


@T.prim_func
def sum_choices(
    results: T.StridedTensor((rows, size), dtype=dtype),
    places: Places,
    out: Tokens,
    weights: T.Optional[ChoiceWeights],
    index: Index,
    bias: T.Optional[Bias],
) -> None:
    """Each token adds up its own rows, in the order of its choices."""
    with T.Kernel(T.ceildiv(size, TOKEN_COLUMNS), tokens, threads=128) as (x, token):
        total = T.alloc_fragment((TOKEN_COLUMNS,), T.float32)
        result = T.alloc_fragment((TOKEN_COLUMNS,), dtype)
        added = T.alloc_fragment((TOKEN_COLUMNS,), dtype)
        column = x * TOKEN_COLUMNS
        T.clear(total)
        for step in T.serial(T.ceildiv(chosen, CHOICES)):
            for part in T.unroll(CHOICES):
                choice = step * CHOICES + part
                row = places[token, choice] if choice < chosen else -1
                given = T.float32(weights[token, choice]) if T.is_given(weights) else 1.0
                weight = given if row >= 0 else 0.0
                T.copy(results[row, column], result)
                for j in T.Parallel(TOKEN_COLUMNS):
                    total[j] += weight * result[j]
                if T.is_given(bias):
                    T.copy(bias[index[token, choice] if row >= 0 else -1, column], added)
                    for j in T.Parallel(TOKEN_COLUMNS):
                        total[j] += weight * added[j]
        T.copy(total, out[token, column])


@T.prim_func
def gate_gradients(
    gate: Hidden,
    up: T.Optional[Hidden],
    offs: Offsets,
    row_weights: RowValues,
    d_hidden: Hidden,
    d_gate: Hidden,
    d_up: T.Optional[Hidden],
    weighted: Hidden,
    d_row_weights: RowValues,
    activation: T.Function,
    change_up: T.Function,
) -> None:
    """`d_hidden` lacks the rows' weights. `weighted` gets `hidden` times those."""
    with T.Kernel(T.ceildiv(rows, ROWS), threads=128) as block:
        gates, ups, changes, products = new_tiles(4)
        weights = T.alloc_fragment((ROWS,), T.float32)
        sums = T.alloc_fragment((ROWS,), T.float32)
        row = block * ROWS
        left = offs[groups - 1] - row
        T.copy(row_weights[row], weights, rows=left)
        T.clear(products)
        for step in T.serial(T.ceildiv(width, COLUMNS)):
            corner = row, step * COLUMNS
            T.copy(gate[corner], gates, rows=left)
            if T.is_given(up):
                T.copy(up[corner], ups, rows=left)
            T.copy(d_hidden[corner], changes, rows=left)
            for i, j in T.Parallel(ROWS, COLUMNS):
                opened = activation(gates[i, j])
                passed = change_up(ups[i, j]) if T.is_given(up) else 1.0
                products[i, j] += changes[i, j] * (opened * passed)
                change = changes[i, j] * weights[i]
                gates[i, j] = change * passed * T.derivative(activation)(gates[i, j])
                if T.is_given(up):
                    ups[i, j] = change * opened * T.derivative(change_up)(ups[i, j])
                changes[i, j] = opened * passed * weights[i]
            T.copy(gates, d_gate[corner], rows=left)
            if T.is_given(up):
                T.copy(ups, d_up[corner], rows=left)
            T.copy(changes, weighted[corner], rows=left)
        T.reduce_sum(products, sums, dim=1)
        T.copy(sums, d_row_weights[row])


@T.prim_func
def weight_gradients(
    d_row_weights: RowValues,
    places: Places,
    d_weights: ChoiceWeights,
    d_out: Tokens,
    index: Index,
    bias: T.Optional[Bias],
) -> None:
    """Back in the tokens' order. A weight also multiplies its expert's bias."""
    if not T.is_given(bias):
        with T.Kernel(T.ceildiv(tokens, COLUMNS), chosen, threads=COLUMNS) as (x, choice):
            for i in T.Parallel(COLUMNS):
                token = x * COLUMNS + i
                d_weights[token, choice] = d_row_weights[places[token, choice]]
    else:
        with T.Kernel(chosen, tokens, threads=128, name="with_bias") as (choice, token):
            products = T.alloc_fragment((TOKEN_COLUMNS,), T.float32)
            changes = T.alloc_fragment((TOKEN_COLUMNS,), dtype)
            added = T.alloc_fragment((TOKEN_COLUMNS,), dtype)
            total = T.alloc_fragment((1,), T.float32)
            row = places[token, choice]
            T.clear(products)
            for step in T.serial(T.ceildiv(size, TOKEN_COLUMNS) if row >= 0 else 0):
                T.copy(d_out[token, step * TOKEN_COLUMNS], changes)
                T.copy(bias[index[token, choice], step * TOKEN_COLUMNS], added)
                for j in T.Parallel(TOKEN_COLUMNS):
                    products[j] += T.float32(changes[j]) * added[j]
            T.reduce_sum(products, total, dim=0)
            for i in T.Parallel(1):
                d_weights[token, choice] = total[i] + d_row_weights[row]


@T.prim_func
def bias_gradient(
    changes: T.StridedTensor((source_rows, size), dtype=dtype),
    offs: Offsets,
    d_bias: Bias,
    row_weights: RowValues,
    sources: T.Optional[T.Tensor((rows,), T.int32)],
) -> None:
    """The sum of each run. With `sources` its rows are the tokens', times their weights."""
    with T.Kernel(T.ceildiv(size, SUMMED_COLUMNS), groups, threads=128) as (x, group):
        values = T.alloc_fragment((SUMMED_ROWS, SUMMED_COLUMNS), dtype)
        sums = T.alloc_fragment((SUMMED_ROWS, SUMMED_COLUMNS), T.float32)
        weights = T.alloc_fragment((SUMMED_ROWS,), T.float32)
        total = T.alloc_fragment((SUMMED_COLUMNS,), T.float32)
        start, length = run_of(offs, group, rows)
        column = x * SUMMED_COLUMNS
        T.clear(sums)
        for step in T.serial(T.ceildiv(length, SUMMED_ROWS)):
            row, left = start + step * SUMMED_ROWS, length - step * SUMMED_ROWS
            if T.is_given(sources):
                for i, j in T.Parallel(SUMMED_ROWS, SUMMED_COLUMNS):
                    values[i, j] = changes[sources[row + i] if i < left else -1, column + j]
                T.copy(row_weights[row], weights, rows=left)
            else:
                T.copy(changes[row, column], values, rows=left)
                T.fill(weights, 1.0)
            for i, j in T.Parallel(SUMMED_ROWS, SUMMED_COLUMNS):
                sums[i, j] += weights[i] * values[i, j]
        T.reduce_sum(sums, total, dim=0)
        T.copy(total, d_bias[group, column])
