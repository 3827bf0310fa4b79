"""TileLang's `TensorCoreIntrinEmitter`, whose local arrays stand for fragments."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on
from tilelang_torch._switch.emitter import TensorCoreIntrinEmitter, get_swizzle_layout


@tlt.jit
def product_plus_one(a, b, dtype, is_tiled, peeks=False):
    total = T.int32 if dtype == T.int8 else T.float32
    a: T.Tensor((128, 128), dtype)
    b: T.Tensor((128, 128), dtype)
    c = T.empty((128, 128), total)
    emitter = TensorCoreIntrinEmitter(dtype, dtype, total, False, is_tiled, 2, 2, 32, 32, chunk=64)
    with T.Kernel(2, 2, threads=emitter.threads) as (x, y):
        left, right = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
        tiles = T.alloc_shared((4, 4, 16, 16), total)
        own_a = T.alloc_local(emitter.warp_rows * emitter.local_size_a, dtype)
        own_b = T.alloc_local(emitter.warp_cols * emitter.local_size_b, dtype)
        own_c = T.alloc_local(4 * emitter.local_size_out, total)
        T.annotate_layout(
            {left: T.Layout((64, 64), lambda i, j: get_swizzle_layout(i, j, 64, dtype))}
        )
        T.fill(own_c, 1)
        for k in T.Pipelined(2, num_stages=2):
            T.copy(a[y * 64, k * 64], left)
            T.copy(b[x * 64, k * 64] if is_tiled else b[k * 64, x * 64], right)
            for step in T.serial(64 // emitter.micro_size_k):
                emitter.ldmatrix_a(own_a, left, step)
                emitter.ldmatrix_b(own_b, right, step)
                emitter.mma(own_a, own_b, own_c)
        if peeks:
            own_c[0] = 0
        if is_tiled:
            emitter.stmatrix(own_c, tiles)
            for i, j in T.Parallel(64, 64):
                c[y * 64 + i, x * 64 + j] = tiles[i // 16, j // 16, i % 16, j % 16]
        else:
            emitter.stmatrix(own_c, c, pid_m=y, pid_n=x)
    return c


@on("sm_90a", "gfx942", "gpu")
@pytest.mark.parametrize(("dtype", "is_tiled"), [(T.float16, False), (T.int8, True)])
def test_an_emitter_multiplies_and_stores(place, dtype, is_tiled):
    a, b = torch.randint(-4, 5, (2, 128, 128))
    given = (each.to(place.device, dtype.as_torch()) for each in (a, b))
    found = product_plus_one(*given, dtype, is_tiled)
    assert torch.equal(found.cpu().long(), a @ (b.T if is_tiled else b) + 1)


def test_the_elements_of_an_emitters_arrays_cannot_be_used():
    a = torch.zeros(128, 128).half()
    with pytest.raises(T.TraceError, match=r"test_emitter.py:\d+ uses the elements of `own_c`"):
        product_plus_one(a, a, T.float16, False, peeks=True)
