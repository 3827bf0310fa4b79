"""The kernel in launch_by_digest.pt2. That names it by a hash which covers this file's lines."""

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit
def shifted(x, shift: T.float32):
    rows = T.dynamic("rows")
    x: T.Tensor((rows, 16), T.float32)
    out = T.empty((rows, 16), T.float32)
    with T.Kernel(rows) as row:
        for j in T.Parallel(16):
            out[row, j] = x[row, j] + shift
    return out
