"""What a matrix product's sums go through on their way out:

gate(activation(sums * scale_a * scale_b + bias), up_sums + up_bias) + residual
"""

from dataclasses import dataclass
from operator import add, mul
from typing import Any

import tilelang_torch.language as T

# How an operand varies over the result. A constant one counts as varying by row.
ABSENT, BY_ROW, BY_COLUMN, BY_ELEMENT = range(4)

bias_form, up_bias_form, residual_form = T.const("bias_form, up_bias_form, residual_form")
scale_a_form, scale_b_form = T.const("scale_a_form, scale_b_form")


@dataclass
class Epilogue:
    """The tensors, each of the result's shape, and the functions."""

    scale_a: Any
    scale_b: Any
    bias: Any
    up_bias: Any
    residual: Any
    product: Any
    up_product: Any
    out: Any
    activation: Any
    gate: Any


@T.function
def multiply(x: Any, up: Any) -> Any:
    return x * up


@T.macro
def combine(total: Any, operation: Any, operand: Any, form: Any, corner: Any) -> None:
    """Loads no more of a broadcast operand than differs."""
    (item, row, column), (rows, columns) = corner, total.shape
    if form == BY_ROW:
        by_row = T.alloc_fragment((rows,), operand.dtype)
        T.copy(operand[item, row : row + rows, 0], by_row)
        for i, j in T.Parallel(rows, columns):
            total[i, j] = operation(total[i, j], by_row[i])
    if form == BY_COLUMN:
        by_column = T.alloc_fragment((columns,), operand.dtype)
        T.copy(operand[item, 0, column], by_column)
        for i, j in T.Parallel(rows, columns):
            total[i, j] = operation(total[i, j], by_column[j])
    if form == BY_ELEMENT:
        by_element = T.alloc_fragment((rows, columns), operand.dtype)
        T.copy(operand[corner], by_element)
        for i, j in T.Parallel(rows, columns):
            total[i, j] = operation(total[i, j], by_element[i, j])


@T.macro
def finish(total: Any, up_total: Any, tensors: Epilogue, corner: Any) -> None:
    # A thread holds many columns' scales. Next to the bias, they would spill on Hopper.
    combine(total, mul, tensors.scale_b, scale_b_form, corner)
    combine(total, mul, tensors.scale_a, scale_a_form, corner)
    combine(total, add, tensors.bias, bias_form, corner)
    if T.is_given(tensors.product):
        T.copy(total, tensors.product[corner])
    if T.is_given(tensors.activation):
        for i, j in T.Parallel(*total.shape):
            total[i, j] = tensors.activation(total[i, j])
    if T.is_given(tensors.gate):
        combine(up_total, add, tensors.up_bias, up_bias_form, corner)
        if T.is_given(tensors.up_product):
            T.copy(up_total, tensors.up_product[corner])
        for i, j in T.Parallel(*total.shape):
            total[i, j] = tensors.gate(total[i, j], up_total[i, j])
    combine(total, add, tensors.residual, residual_form, corner)
    T.copy(total, tensors.out[corner])
