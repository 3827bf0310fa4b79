"""The gradient of attention's sinks.

A sink is a score whose value is zero. So, as for any score in attention_backward.py but with no dP,
each row adds -weight * rowsum(dO * O) to its head's, in a fixed order.
"""

from scores import Outputs, RowValues, sink_dtype, value_size
from sequences import batch, heads, q_length

import tilelang_torch.language as T

ROWS = 32
CHUNK = 256  # The shares that a block adds up in a step.

share_count = T.dynamic("share_count")
Sinks = T.StridedTensor((heads,), dtype=sink_dtype)


@T.prim_func
def sinks_backward(
    out: Outputs,
    d_out: Outputs,
    maxima: RowValues,
    sums: RowValues,
    d_sums: T.Optional[RowValues],
    sinks: Sinks,
    d_sinks: Sinks,
    shares: T.Workspace[T.Tensor((heads, share_count), T.float32)],
    unit: T.float32,
) -> None:
    """`unit` is what the maxima lack of their scale."""
    blocks, columns = T.ceildiv(q_length, ROWS), T.ceildiv(T.max(value_size, 1), 32) * 32
    with T.Kernel(blocks, heads, batch, threads=128, name="shares") as (block, head, item):
        outputs = T.alloc_fragment((ROWS, columns), T.float32)
        products = T.alloc_fragment((ROWS, columns), T.float32)
        delta = T.alloc_fragment((ROWS,), T.float32)
        total = T.alloc_fragment((1,), T.float32)
        T.copy(out[item, head, block * ROWS, 0], outputs)
        T.copy(d_out[item, head, block * ROWS, 0], products)
        for i, j in T.Parallel(ROWS, columns):
            products[i, j] *= outputs[i, j]
        T.reduce_sum(products, delta, dim=1)
        for i in T.Parallel(ROWS):
            row = item, head, block * ROWS + i
            weight = T.exp((sinks[head] / unit - maxima[row]) * unit) / sums[row]
            d_log_sum = d_sums[row] * sums[row] if T.is_given(d_sums) else 0.0
            delta[i] = 0.0 if sums[row] == 0 else weight * (d_log_sum - delta[i])
        T.reduce_sum(delta, total, dim=0)
        T.copy(total, shares[head, item * blocks + block])

    with T.Kernel(heads, threads=CHUNK, name="total") as head:
        parts = T.alloc_fragment((CHUNK,), T.float32)
        total = T.alloc_fragment((1,), T.float32)
        T.clear(parts)
        for chunk in T.serial(T.ceildiv(share_count, CHUNK)):
            for i in T.Parallel(CHUNK):
                parts[i] += shares[head, chunk * CHUNK + i]
        T.reduce_sum(parts, total, dim=0)
        T.copy(total, d_sinks[head])
