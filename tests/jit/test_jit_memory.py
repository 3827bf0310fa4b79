"""A user's kernel touches only what it names, and shows nothing that memory held before."""

import re

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import deterministic_algorithms, each, on
from support.user_kernels import make_add, matmul, scale


def counting(place, *shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel(), device=place.device).view(shape)


# ---- Copies whose extents differ ----


def test_a_copy_stays_inside_its_slices(place):
    @tlt.jit
    def copies(x, out, stop: T.int32):
        x: T.Tensor((16, 64))
        out: T.Tensor((8, 16, 64))
        with T.Kernel(1):
            tile, held = T.alloc_shared((16, 64), "float"), T.alloc_fragment((16, 64), "float")
            T.copy(x[2:6, 8:24], tile)
            T.copy(tile, out[0, :, :])
            T.copy(x[2:6, :], held)
            T.copy(held, out[1, :, :])
            T.copy(x[2:6, :], tile, rows=stop)
            T.copy(tile, out[2, :, :])
            T.copy(x, tile)
            T.copy(tile, out[3, 1:3, 0:5])
            T.atomic_add(out[4, 1:3, :], tile)
            T.copy(x[0:2, :], tile[0:stop, :])
            T.copy(tile, out[5, :, :])
            T.copy(x, held)
            T.copy(held, tile[8:12, :])
            T.copy(tile, out[6, :, :])
            T.copy(x, out[7, 0:3, :])

    x = counting(place, 16, 64)
    out, expected = torch.full((2, 8, 16, 64), -1.0, device=place.device)
    copies(x, out, 7)
    expected[:3] = 0
    expected[0, :4, :16], expected[1, :4], expected[2, :4] = x[2:6, 8:24], x[2:6], x[2:6]
    expected[3, 1:3, :5], expected[4, 1:3], expected[7, :3] = x[:2, :5], x[:2] - 1, x[:3]
    expected[5:7] = x
    expected[5:7, 2:7], expected[6, 8:12] = 0, x[:4]
    assert torch.equal(out, expected)


def test_a_pipelined_product_of_fewer_heads_than_its_tile_has(place):
    """TileLang's decoding kernels do this. The rows after a block's own hold NaN."""

    @tlt.jit
    def products(q, k):
        q: T.Tensor((64, 128), T.float16)
        k: T.Tensor((64, 128), T.float16)
        out = T.empty((2, 64, 64))
        with T.Kernel(2) as group:
            q_tile, k_tile = (T.alloc_shared((64, 64), T.float16) for _ in "qk")
            total = T.alloc_fragment((64, 64), T.float32)
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(q[group * 8 : (group + 1) * 8, step * 64 : (step + 1) * 64], q_tile)
                T.copy(k[0, step * 64], k_tile)
                T.gemm(q_tile, k_tile, total, transpose_B=True)
            T.copy(total, out[group, :, :])
        return out

    q, k = torch.randint(-3, 4, (2, 64, 128)).to(place.device, torch.half)
    q[16:] = torch.nan
    expected = torch.zeros(2, 64, 64, device=place.device)
    expected[:, :8] = (q[:16].float() @ k.float().T).view(2, 8, 64)
    assert torch.equal(products(q, k), expected)


def test_a_smaller_source_fills_the_start_of_its_target_and_a_halo_reads_zeros(place):
    @tlt.jit
    def copies(x, out):
        x: T.Tensor((64,))
        out: T.Tensor((3, 16))
        with T.Kernel(1):
            tile = T.alloc_shared(8, "float")
            T.copy(x[-1:7], tile)
            T.copy(tile, out[0, 2:])
            T.copy(x[0:4], out[1, :])
            T.atomic_add(out[2, :], tile)

    out = torch.full((3, 16), 9.0, device=place.device)
    copies(counting(place, 64), out)
    expected = [9, 9, *range(8)], [1, 2, 3, 4], range(9, 17)
    assert out.tolist() == [[*row, *[9] * (16 - len(row))] for row in expected]


@tlt.jit
def traced(x, y, body):
    x: T.Tensor((64,))
    y: T.Tensor((64,))
    with T.Kernel(1):
        tile, other = T.alloc_shared(32, "float"), T.alloc_fragment(32, "float")
        body(x, y, tile, other)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, y, tile, other: T.copy(x[0:48], tile), r"\(48,\), but `tile` has \(32,\)"),
        (lambda x, y, tile, other: T.copy(x, tile[0:16]), "Make the two agree"),
        (lambda x, y, tile, other: T.copy(x[0:16], y[0:8]), "Make the two agree"),
        (lambda x, y, tile, other: T.copy(tile[0:16], other[0:8]), "Make the two agree"),
        (lambda x, y, tile, other: T.fill(tile, x[-1]), "do not count from the end"),
        (lambda x, y, tile, other: T.copy(x[-32:], tile), "do not count from the end"),
        (lambda x, *_: T.cast(x[0], "float8_e4m3fn", sat=False), "sat=False is not supported"),
        (lambda *_: T.alloc_var("int32", scope="shared"), "scope='shared' is not supported"),
        (lambda *_: T.alloc_shared(4, "int32", scope="shared.tmem"), "got scope='shared.tmem'"),
    ],
)
def test_what_would_lose_or_invent_data_is_refused(body, message):
    with pytest.raises(T.TraceError, match=message):
        traced.compile(body=body)


def test_a_scope_says_where_a_buffer_lives():
    def body(*_):
        T.alloc_local(5, "int32", scope="shared")
        T.alloc_shared(6, "int32", scope="local")

    ir = traced.get_tir(body=body).ir
    assert re.findall(r"(\w+) \w+: int32\[(\d)\]", ir) == [("shared", "5"), ("local", "6")]


# ---- Memory that a kernel leaves unwritten ----


@tlt.jit
def writes(x, body, shape=(4, 8)):
    x: T.Tensor((4, 8))
    out = T.empty(shape)
    with T.Kernel(4) as row:
        body(x, out, row)
    return out


def some_columns(x, out, row):
    for j in T.Parallel(7):
        out[row, j] = 1


def every_other(x, out, row):
    for j in T.Parallel(4):
        out[row, 2 * j] = 1


def shifted(x, out, row):
    for j in T.Parallel(8):
        out[row, j + 1] = 1


def diagonal(x, out, row):
    for j in T.Parallel(5):
        out[row, row + j] = 1


@T.macro
def conditional(x, out, row):
    for j in T.Parallel(8):
        if x[row, j] < 0:
            out[row, j] = 1


@T.macro
def bounded(x, out, row):
    for j in T.Parallel(8):
        if row < 4 and j < 6:
            out[row, j] = 1


@T.macro
def otherwise(x, out, row):
    for j in T.Parallel(8):
        if j < 8:
            pass
        else:
            out[row, j] = 1


@T.macro
def breaks(x, out, row):
    for j in range(8):
        out[row, j] = 1
        if j == 3:
            break


@T.macro
def continues(x, out, row):
    for j in range(8):
        if j == 3:
            continue
        out[row, j] = 1


def never(x, out, row):
    for _ in T.serial(row):
        T.fill(out[row, :], 1)


def starts_late(x, out, row):
    for j in T.serial(1, 8):
        out[row, j] = 1


def ends_early(x, out, row):
    tile = T.alloc_fragment(8, "float")
    T.fill(tile, 1)
    T.copy(tile, out[row, 0:row])


def adds(x, out, row):
    for j in T.Parallel(8):
        out[row, j] += 1


def adds_atomically(x, out, row):
    T.atomic_add(out[row, :], x[row, :])


@T.macro
def reads_first(x, out, row):
    for j in T.Parallel(8):
        seen = T.alloc_var("float")
        if out[row, j] != 0:
            seen = 2
        out[row, j] = seen


def never_cleared(x, out, row):
    total = T.alloc_shared(8, "float")
    for j in T.Parallel(8):
        total[j] += 1
    T.copy(total, out[row, :])


def in_pieces(*columns):
    def body(x, out, row):
        for first, end in columns:
            T.copy(x[row, first:end], out[row, first:end])

    return body


ONES = {
    **{in_pieces((0, 3), (4, 8)): 28, in_pieces((0, 4), (0, 4)): 16, in_pieces((4, 7), (0, 4)): 28},
    **{some_columns: 28, every_other: 16, shifted: 28, diagonal: 20, conditional: 0, otherwise: 0},
    **{breaks: 16, continues: 28, never: 24, starts_late: 28, ends_early: 6, adds: 32},
    **{adds_atomically: 32, reads_first: 0, never_cleared: 32, bounded: 24},
}


@each("body", list(ONES))
@on("cpu", "gpu")
def test_an_unwritten_element_is_zero(body, place):
    with deterministic_algorithms():
        out = writes(torch.ones(4, 8, device=place.device), body)
    assert ((out == 1).sum(), (out == 0).sum()) == (ONES[body], 32 - ONES[body])


def test_a_tile_that_is_read_first_is_zero(place):
    assert (writes(counting(place, 4, 8), never_cleared) == 1).all()


@T.macro
def summed_under_a_condition(tile, x, count):
    if count == 0:
        for j in T.Parallel(64):
            tile[j] += x[j]


@T.macro
def set_in_part(tile, x, count):
    T.copy(x[0:16], tile[0:16])


@T.macro
def set_by_a_short_loop(tile, x, count):
    for j in T.Parallel(16):
        tile[j] = x[j]


@T.macro
def set_under_a_condition(tile, x, count):
    for j in T.Parallel(64):
        if j < count + 16:
            tile[j] = x[j]


@T.macro
def set_in_a_loop_that_never_runs(tile, x, count):
    for _ in T.serial(count):
        T.copy(x, tile)


@T.macro
def set_by_halves(tile, x, count):
    T.copy(x[0:32], tile[0:32])
    T.copy(x[32:64], tile[32:64])


@T.macro
def set_by_either_branch(tile, x, count):
    if count == 0:
        T.copy(x, tile)
    else:
        T.fill(tile, 2)


@tlt.jit
def through_a_tile(x, count: T.int32, body):
    x: T.Tensor((64,))
    out = T.empty((64,))
    with T.Kernel(1, threads=64):
        tile = T.alloc_shared((64,), "float")
        body(tile, x, count)
        T.copy(tile, out)
    return out


SET_ELEMENTS = {
    **{summed_under_a_condition: 64, set_in_part: 16, set_by_a_short_loop: 16},
    **{set_under_a_condition: 16, set_in_a_loop_that_never_runs: 0},
}


@each("body", list(SET_ELEMENTS))
def test_what_a_tile_was_not_given_is_zero(body, place):
    x = torch.ones(64, device=place.device)
    through_a_tile(7 * x, 0, set_by_halves)  # Leaves its values in the memory.
    ones = SET_ELEMENTS[body]
    assert through_a_tile(x, 0, body).tolist() == [1] * ones + [0] * (64 - ones)


@each("body", [set_by_halves, set_by_either_branch])
def test_a_tile_that_is_set_whole_is_not_cleared_first(body):
    assert "fill tile, (0)" not in through_a_tile.get_tir(torch.ones(64), 0, body).ir


@each("is_compiled", [False, True])
@on("cpu", "gpu")
def test_a_workspace_and_the_gaps_in_a_result_are_zero(is_compiled, place):
    @T.prim_func
    def spread(x: T.Tensor((4,)), out: T.StridedTensor((2, 4), (8, 1))):
        parts = T.alloc_global((2, 4), "float")
        with T.Kernel(1):
            T.copy(x, parts[0, :])
        with T.Kernel(1):
            T.copy(parts, out)

    kernel = tlt.compile(spread, out_idx=1)
    run = torch.compile(lambda x: kernel(x), fullgraph=True) if is_compiled else kernel
    with deterministic_algorithms():
        out = run(counting(place, 4))
    assert out.as_strided((12,), (1,)).tolist() == [1, 2, 3, 4] + [0] * 8


def test_a_result_that_is_surely_overwritten_is_not_cleared_first():
    @tlt.jit
    def ragged(x):
        m, n = T.dynamic("m, n")
        x: T.Tensor((m, n))
        out, parts = T.empty((m, n)), T.alloc_global((m,), "float")
        with T.Kernel((m + 63) // 64) as tile:
            for i in T.Parallel(64):
                if tile * 64 + i < m:
                    parts[tile * 64 + i] = 1
        with T.Kernel(m) as row:
            for j in T.Parallel(n):
                out[row, j] = x[row, j] + parts[row]
        return out

    x, a, rows = torch.ones(3, 12), torch.ones(100), torch.ones(4, 8)
    half = torch.ones(100, 100).half()
    with torch.profiler.profile() as profile:
        ragged(x), scale(x), make_add(100)(a, a), matmul(half, half)
        writes(rows, in_pieces((2, 5), (0, 2), (5, 8)))
    names = [event.name for event in profile.events()]
    assert names.count("tilelang::_run_program") == 5
    assert "aten::zero_" not in names


def test_a_result_is_zero_where_warming_runs_no_kernel(tmp_path):
    with deterministic_algorithms(), tlt.warm(tmp_path / "bundle", "cpu"):
        x = torch.ones(3, 12)
        out = scale(x)
    assert not out.any() and x.all()


# ---- Layouts of tensors ----

BLOCKED = T.Layout((4, 8), lambda i, j: [j // 4, i, j % 4])
RESPELT = T.Layout((4, 8), lambda i, j: [j >> 2, i, j & 3])
TRANSPOSED = T.Layout((4, 8), lambda i, j: [j, i])


@tlt.jit
def moved(x, read=None, written=None):
    x: T.Tensor((4, 8))
    out = T.empty((4, 8))
    with T.Kernel(1):
        T.annotate_layout({x: read, out: written})
        T.copy(x, out)
    return out


@on("cpu", "gpu")
def test_kernels_must_agree_on_the_layout_of_a_tensor(place):
    x = counting(place, 4, 8)
    blocked = moved(x, written=BLOCKED)
    assert torch.equal(moved(blocked, read=RESPELT), x)
    for layout, what in ((None, "none"), (TRANSPOSED, "another")):
        with pytest.raises(RuntimeError, match=f"wrote x under a T.Layout, .* has {what} for it"):
            moved(blocked, read=layout)
    assert torch.equal(moved(blocked[:]).view(2, 4, 4), x.view(4, 2, 4).transpose(0, 1))
    assert torch.equal(moved(blocked.copy_(x)), x)


@each("first", [None, TRANSPOSED, RESPELT])
def test_a_program_gives_a_tensor_one_layout(first):
    @tlt.jit
    def twice(x):
        x: T.Tensor((4, 8))
        out, between = T.empty((4, 8)), T.alloc_global((4, 8), "float")
        with T.Kernel(1):
            T.annotate_layout({between: first})
            T.copy(x, between)
        with T.Kernel(1):
            T.annotate_layout({between: BLOCKED})
            T.copy(between, out)
        return out

    x = torch.randn(4, 8)
    if first is RESPELT:
        assert torch.equal(twice(x), x)
    else:
        with pytest.raises(T.TraceError, match="`between` has already been used"):
            twice(x)
