"""Tile programs unlike the shipped ones, through both GPU back ends and the simulator.

They reach what attention and GEMM never do: padded layouts, reductions across warps, layout
conflicts, irregular indices, and gemms with other operands and partitions.
"""

import pytest
import torch

import tilelang_torch.language as T
from support.helpers import each
from tilelang_torch import _compiler

pytestmark = each("target", ["gfx942", "sm_90a"])


def run(program, target, *tensors):
    classes = [_compiler.TensorClass(aligned=True) for _ in tensors]
    (kernel,) = _compiler.build(
        program.ir, _compiler.Specialization([], classes), target, binaries=False
    ).kernels
    kernel.simulate(kernel.body, tensors, [], 2)


def whole_numbers(*shape, dtype=torch.float32):
    """Small enough that every sum and product here is exact."""
    return torch.randint(-3, 4, shape).to(dtype)


def nans(*shape):
    return torch.full(shape, torch.nan)


@pytest.mark.sweep(keep=3, per=["target"])
@each("threads", [64, 128, 192, 512])
@each("shape", [(1, 192), (3, 229), (2, 257), (64, 64), (33, 7), (128, 24)])
def test_reductions_along_both_dimensions(target, shape, threads):
    rows, columns = shape

    @T.prim_func
    def centre(x: T.Tensor((2 * rows - 1, columns)), y: T.Tensor((2 * rows - 1, columns))):
        with T.Kernel(2, threads=threads) as block:
            tile = T.alloc_fragment(shape, T.float32)
            top = T.alloc_fragment((rows,), T.float32)
            total = T.alloc_shared((1, columns), T.float32)
            T.copy(x[block * rows, 0], tile)
            T.reduce_max(tile, top, dim=1)
            T.fill(total, 5)
            T.reduce_sum(tile, total, dim=0, clear=False)
            for i, j in T.Parallel(rows, columns):
                tile[i, j] = tile[i, j] - top[i] + total[0, j]
            T.copy(tile, y[block * rows, 0])

    x, y = whole_numbers(2 * rows - 1, columns) - 9, nans(2 * rows - 1, columns)
    run(centre, target, x, y)
    parts = [part - part.amax(1, keepdim=True) + part.sum(0) + 5 for part in x.split(rows)]
    assert torch.equal(y, torch.cat(parts))


def test_irregular_indices_slices_and_scalars(target):
    @T.prim_func
    def shuffle(x: T.Tensor((48, 48)), y: T.Tensor((48, 48))):
        with T.Kernel(1, threads=128):
            a = T.alloc_fragment((48, 48), T.float32)
            b = T.alloc_fragment((48, 48), T.float32)
            rows = T.alloc_fragment((48,), T.float32)
            largest = T.alloc_fragment((1,), T.float32)
            T.copy(x, a)
            for i, j in T.Parallel(48, 48):
                b[i, j] = a[j, i] + a[i, j // 2]
            for i, j in T.Parallel(10, 48):  # A smaller loop must not fix the layout.
                b[i, j] += 100
            T.copy(a[0:8, 0:16], b[40:48, 32:48])
            T.reduce_absmax(a, rows, dim=1)
            T.reduce_max(rows, largest, dim=0)
            if largest[0] > 2:
                T.copy(b, y)

    x, y = whole_numbers(48, 48), nans(48, 48)
    run(shuffle, target, x, y)
    expected = x.T + x[:, torch.arange(48) // 2]
    expected[:10] += 100
    expected[40:, 32:] = x[:8, :16]
    assert torch.equal(y, expected)


def test_parts_of_fragments_larger_than_shared_memory(target):
    @T.prim_func
    def parts(x: T.Tensor((256, 256)), y: T.Tensor((256, 256)), row: T.Tensor((100,))):
        with T.Kernel(1, threads=512):
            a = T.alloc_fragment((256, 256), T.float32)
            T.copy(x, a)
            T.copy(a[0:20, 3:40], a[5:25, 9:46])  # They overlap.
            T.copy(x[0:7, 0:9], a[100:107, 200:209])
            T.fill(a[250:256, 0:3], 9)
            for step in T.serial(3):
                for i, j in T.Parallel(10, 30):
                    a[40 + 16 * step + j, i] += i + 2 * j
            T.copy(a[5, 20:120], row)
            if a[255, 2] == 9:
                T.copy(a, y)

    x, y, row = whole_numbers(256, 256), nans(256, 256), nans(100)
    run(parts, target, x, y, row)
    expected = x.clone()
    expected[5:25, 9:46] = x[:20, 3:40]
    expected[100:107, 200:209] = x[:7, :9]
    expected[250:, :3] = 9
    for first in (40, 56, 72):
        expected[first : first + 30, :10] += torch.arange(10) + 2 * torch.arange(30)[:, None]
    assert torch.equal(y, expected)
    assert torch.equal(row, expected[5, 20:120])


@each("shift", [-3, 3])
def test_iterations_whose_guarded_index_is_outside_a_fragment(target, shift):
    @T.prim_func
    def shifted(x: T.Tensor((64,)), y: T.Tensor((64,))):
        with T.Kernel(1, threads=64):
            a = T.alloc_fragment((64,), T.float32)
            T.copy(x, a)
            for i in T.Parallel(64):
                y[i] = 7
                if i + shift >= 0 and i + shift < 64:
                    y[i] = a[i + shift]

    x, y = whole_numbers(64), nans(64)
    run(shifted, target, x, y)
    assert torch.equal(y, torch.nn.functional.pad(x, (-shift, shift), value=7))


@pytest.mark.sweep(keep=3, per=["target"])
@each("spaces", ["shared shared", "fragment shared", "shared fragment"])
@each("transposed", ["", "a", "b", "ab"])
@each(
    "tiling",
    [(64, 48, 16, 128, 1), (128, 64, 96, 128, 3), (64, 128, 32, 256, 2), (48, 16, 48, 192, 2)],
)
def test_gemms(target, tiling, transposed, spaces):
    m, n, k, threads, stages = tiling
    flip_a, flip_b = "a" in transposed, "b" in transposed
    a_shape, b_shape = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n)
    alloc_a, alloc_b = (getattr(T, f"alloc_{space}") for space in spaces.split())

    @T.prim_func
    def product(
        a: T.Tensor((4, *a_shape), T.float16),
        b: T.Tensor((4, *b_shape), T.float16),
        c: T.Tensor((m, n)),
    ):
        with T.Kernel(3, threads=threads) as block:
            a_tile = alloc_a(a_shape, T.float16)
            b_tile = alloc_b(b_shape, T.float16)
            total = T.alloc_fragment((m, n), T.float32)
            T.clear(total)
            for step in T.Pipelined(2 * block, num_stages=stages):  # The first block has none.
                T.copy(a[step, 0, 0], a_tile)
                T.copy(b[step, 0, 0], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_A=flip_a, transpose_B=flip_b)
            T.atomic_add(c, total)

    a, b = (
        whole_numbers(4, *a_shape, dtype=torch.half),
        whole_numbers(4, *b_shape, dtype=torch.half),
    )
    c = torch.zeros(m, n)
    run(product, target, a, b, c)
    products = (a.mT if flip_a else a).float() @ (b.mT if flip_b else b).float()
    assert torch.equal(c, products[:2].sum(0) + products.sum(0))


def test_a_pipelined_loop_that_reads_a_tile_and_then_overwrites_it(target):
    @T.prim_func
    def delay(x: T.Tensor((256, 64)), y: T.Tensor((256, 64))):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), T.float32)
            T.clear(tile)
            for step in T.Pipelined(4, num_stages=3):
                T.copy(tile, y[step * 64, 0])
                T.copy(x[step * 64, 0], tile)

    x, y = whole_numbers(256, 64), nans(256, 64)
    run(delay, target, x, y)
    assert torch.equal(y, torch.cat([torch.zeros(64, 64), x[:192]]))


def test_a_pipelined_loop_with_a_condition_and_an_offset_from_data(target):
    @T.prim_func
    def gather(
        x: T.Tensor((256, 64), T.float16), picks: T.Tensor((7,), T.int32), y: T.Tensor((64, 64))
    ):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), T.float16)
            total = T.alloc_fragment((64, 64), T.float32)
            T.clear(total)
            for step in T.Pipelined(7, num_stages=2):
                if picks[step] != 1:
                    T.copy(x[picks[step], 0], tile)
                    T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, y)

    picks = [64, 1, -10, 1, 1, 230, 7]  # Two reach outside the tensor, and read zeros there.
    x, y = whole_numbers(256, 64, dtype=torch.half), nans(64, 64)
    run(gather, target, x, torch.tensor(picks, dtype=torch.int32), y)
    padded = torch.nn.functional.pad(x.float(), (0, 0, 64, 64))
    tiles = [padded[pick + 64 : pick + 128] for pick in picks if pick != 1]
    assert torch.equal(y, sum(tile @ tile.T for tile in tiles))


@each("piece", [16, 64])
def test_rows_that_are_gathered_and_end_early(target, piece):
    Table, Rows = T.Tensor((3, 4), T.int32), T.Tensor((3, 64, 64), T.float16)

    @T.prim_func
    def gather(x: T.Tensor((256, 64), T.float16), table: Table, y: Rows, z: Rows):
        with T.Kernel(3, threads=128) as block:
            tile = T.alloc_shared((64, 64), T.float16)
            product = T.alloc_fragment((64, 64), T.float32)
            count = block * 45 - 8
            for number in T.unroll(64 // piece):
                row = number * piece
                T.copy(x[table[block, number], 0], tile[row : row + piece, :], rows=count - row)
            T.gemm(tile, tile, product, transpose_A=True, clear_accum=True)
            T.copy(product, y[block, 0, 0])
            T.copy(product, z[block, 0, 0], rows=count)

    x = whole_numbers(256, 64, dtype=torch.float16)
    table = torch.randint(192, (3, 4), dtype=torch.int32)
    y, z = nans(2, 3, 64, 64).half()
    run(gather, target, x, table, y, z)
    for block, count in enumerate([0, 37, 64]):
        rows = torch.cat([x[start : start + piece] for start in table[block]])[:count].float()
        assert torch.equal(y[block].float(), rows.T @ rows)
        assert torch.equal(z[block, :count], y[block, :count]) and z[block, count:].isnan().all()
