"""Small programs that the tests of `jit` and its kin share, so that they compile once."""

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit(out_idx=-1, pass_configs={tlt.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def make_add(size, block=64, dtype=T.float32):
    @T.prim_func
    def main(a: T.Tensor((size,), dtype), b: T.Tensor((size,), dtype), c: T.Tensor((size,), dtype)):
        with T.Kernel(tlt.cdiv(size, block)) as tile:
            for i in T.Parallel(block):
                c[tile * block + i] = a[tile * block + i] + b[tile * block + i]

    return main


@tlt.jit
def scale(x, gain: T.float32 = 2.0, bias=None, dtype=T.float32):
    rows, width = T.dynamic("rows"), T.const("width")
    x: T.Tensor((rows, width), dtype)
    if bias is not None:
        bias: T.Tensor((width,), dtype)
    out = T.empty((rows, width), dtype)
    with T.Kernel(rows) as row:
        for j in T.Parallel(tlt.next_power_of_2(width)):
            out[row, j] = x[row, j] * gain + (0 if bias is None else bias[j])
    return out


@tlt.jit
def accumulate(total, x, times: T.int32):
    """Adds to `total` in place, and returns what it held."""
    m, n = T.dynamic("m, n")
    total: T.StridedTensor((m, n))
    x: T.Tensor((m, n))
    before = T.empty((m, n))
    with T.Kernel(m) as i:
        for j in T.Parallel(n):
            before[i, j] = total[i, j]
            total[i, j] += times * x[i, j]
    return before


@tlt.jit
def matmul(a, b, block=64, stages=2, policy=T.GemmWarpPolicy.Square):
    m, n, k = T.const("m, n, k")
    a: T.Tensor((m, k), T.float16)
    b: T.Tensor((k, n), T.float16)
    c = T.empty((m, n), T.float32)
    with T.Kernel(T.ceildiv(n, block), T.ceildiv(m, block)) as (column, row):
        a_tile = T.alloc_shared((block, 32), T.float16)
        b_tile = T.alloc_shared((32, block), T.float16)
        total = T.alloc_fragment((block, block), T.float32)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, 32), num_stages=stages):
            T.copy(a[row * block, step * 32], a_tile)
            T.copy(b[step * 32, column * block], b_tile)
            T.gemm(a_tile, b_tile, total, policy=policy)
        T.copy(total, c[row * block, column * block])
    return c
