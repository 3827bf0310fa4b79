"""Loops that load each row of a tile from a place of its own.

The inputs are small integers, so every result is exact.
"""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on

GATHERS, RING = "gathers whole rows into `keys`", "the producer fills `keys` by cp.async"
STEPS = 5


@tlt.jit
def chosen_scores(rows, size, page, stages, threads, by_columns=False, padding=0):
    """Sums the products of queries and the keys that `index` names, a tile of them at a time."""
    width = size + padding
    strides = (page * size, 1, page) if by_columns else (page * width, width, 1)

    @T.prim_func
    def main(
        q: T.Tensor((threads // 2, size), T.float16),
        pool: T.StridedTensor((24, page, size), strides, T.float16),
        index: T.Tensor((2, STEPS * rows), T.int64),
        out: T.Tensor((2, threads // 2, rows), T.float32),
    ):
        with T.Kernel(2, threads=threads) as item:
            queries = T.alloc_shared((threads // 2, size), T.float16)
            keys = T.alloc_shared((rows, size), T.float16)
            total = T.alloc_fragment((threads // 2, rows), T.float32)
            T.copy(q, queries)
            T.clear(total)
            for step in T.Pipelined(STEPS, num_stages=stages):
                first = step * rows
                for i, j in T.Parallel(rows, size):
                    slot = index[item, first + i]
                    keys[i, j] = pool[slot // page, slot % page, j]
                T.gemm(queries, keys, total, transpose_B=True)
            T.copy(total, out[item, 0, 0])

    return main


def check(place, rows, size, page, stages, threads, by_columns=False, padding=0):
    q = torch.randint(-1, 2, (threads // 2, size)).half()
    pool = torch.randint(-1, 2, (24, page, size + padding)).half().to(place.device)[..., :size]
    if by_columns:
        pool = pool.mT.contiguous().mT
    index = torch.randint(-3, 24 * page + 3, (2, STEPS * rows))
    out = torch.empty(2, threads // 2, rows, device=place.device)
    kernel = chosen_scores(rows, size, page, stages, threads, by_columns, padding)
    kernel(q.to(place.device), pool, index.to(place.device), out)
    is_inside = (index >= 0) & (index < 24 * page)
    keys = pool.cpu().flatten(0, 1)[index * is_inside].float() * is_inside[..., None]
    assert torch.equal(out.cpu(), q.float() @ keys.view(2, STEPS, rows, size).sum(1).mT)
    return kernel


@pytest.mark.sweep(keep=2, per=["place"])
@each("stages", [1, 3])
@each("threads", [128, 256])
@each("tile", [(64, 64), (24, 32), (16, 16), (32, 192), (128, 48)])
@on("cpu", "gfx942", "sm_90a", "sm_80", "gpu")
def test_rows_outside_the_tensor_are_zero(place, tile, threads, stages):
    report = check(place, *tile, 4, stages, threads).explain("sm_90a").report
    assert GATHERS in report
    assert RING in report


@pytest.mark.sweep(keep=1, per=["place"])
@each("layout", [{"by_columns": True}, {"padding": 3}, {"padding": 4}])
def test_rows_that_are_not_aligned_vectors(place, layout):
    report = check(place, 32, 32, 8, 2, 128, **layout).explain("sm_90a").report
    assert GATHERS in report
    assert RING not in report


def test_an_index_that_the_kernel_writes_is_read_in_order(place):
    @tlt.jit
    def chase():
        @T.prim_func
        def main(
            x: T.Tensor((16, 32), T.float32),
            index: T.Tensor((16,), T.int32),
            out: T.Tensor((3, 16, 32), T.float32),
        ):
            with T.Kernel(1):
                keys = T.alloc_shared((16, 32), T.float32)
                for step in T.Pipelined(3, num_stages=2):
                    for i, j in T.Parallel(16, 32):
                        keys[i, j] = x[index[i], j]
                    T.copy(keys, out[step, 0, 0])
                    for i in T.Parallel(16):
                        index[i] = (index[i] + 5) % 16

        return main

    x, index = place.randn(16, 32, dtype=torch.float32), torch.randperm(16).to(place.device)
    out = x.new_empty(3, 16, 32)
    chase()(x, index.int(), out)
    assert torch.equal(out, torch.stack([x[(index + 5 * step) % 16] for step in range(3)]))


@tlt.jit
def in_two_halves(shift):
    """The second half of each key comes from the row that `index` names `shift` places later."""

    @T.prim_func
    def main(
        q: T.Tensor((64, 64), T.float16),
        pool: T.Tensor((50, 128), T.float16),
        index: T.Tensor((STEPS * 32 + 1,), T.int32),
        out: T.Tensor((64, 32), T.float32),
    ):
        with T.Kernel(1):
            queries = T.alloc_shared((64, 64), T.float16)
            left, right = (T.alloc_shared((32, 64), T.float16) for _ in range(2))
            total = T.alloc_fragment((64, 32), T.float32)
            T.copy(q, queries)
            T.clear(total)
            for step in T.Pipelined(STEPS, num_stages=2):
                for i, j in T.Parallel(32, 64):
                    left[i, j] = pool[index[step * 32 + i], j]
                for i, j in T.Parallel(32, 64):
                    right[i, j] = pool[index[step * 32 + i + shift], 64 + j]
                T.gemm(queries, left, total, transpose_B=True)
                T.gemm(queries, right, total, transpose_B=True)
            T.copy(total, out)

    return main


@each("shift", [0, 1])
def test_two_gathers_share_their_places_only_if_those_are_the_same(place, shift):
    q, pool = (torch.randint(-1, 2, shape).half() for shape in [(64, 64), (50, 128)])
    index, kernel = torch.randint(50, (STEPS * 32 + 1,)), in_two_halves(shift)
    out = torch.empty(64, 32, device=place.device)
    kernel(*(each.to(place.device) for each in (q, pool, index.int())), out)
    keys = pool[index[:-1], :64] + pool[index[shift:][: STEPS * 32], 64:]
    assert torch.equal(out.cpu(), q.float() @ keys.float().view(STEPS, 32, 64).sum(0).T)
    assert kernel.explain("sm_90a").source.count("i32 pool_places") == 1 + shift
