"""TileLang's and TVM's other ways to say what the language has."""

import pytest
import torch
import torch.nn.functional as F

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on
from support.user_kernels import make_add


def make_lengths(has_scale):
    batch, step = T.dynamic("batch"), T.dynamic("step")

    @T.prim_func
    def lengths(
        offsets: T.StridedTensor[(batch + 1,), (step,), T.int32],
        scale: T.Tensor[(T.dynamic("unused"),), T.int32],
        out: T.Tensor[(batch,), T.int32],
    ):
        with T.Kernel(batch) as i:
            T.pdl_sync()
            length = offsets[i + 1] - offsets[i]
            with T.If(T.And(length > 0, T.Not(T.bitwise_and(length, 1)))):
                with T.Then():
                    out[i] = length * (scale[0] if has_scale else 1)
                with T.Else():
                    out[i] = -1

    return tlt.compile(lengths, -1)


def test_a_size_follows_from_one_more_and_none_stands_for_an_unused_tensor():
    offsets = torch.tensor([0, 9, 4, 9, 7, 9, 7, 9, 9], dtype=torch.int32)[::2]
    assert make_lengths(False)(offsets, None).tolist() == [4, -1, -1, 2]
    with pytest.raises(TypeError, match="lengths uses `scale`, but got None"):
        make_lengths(True)(offsets, None)


def test_im2col_transpose_and_dp4a():
    @T.prim_func
    def convolve(
        x: T.Tensor((2, 7, 6, 4), T.int8),
        w: T.Tensor((36, 2), T.int8),
        y: T.Tensor((12, 2), T.int32),
    ):
        with T.Kernel(2) as half:
            windows, weights = T.alloc_shared((6, 36), T.int8), T.alloc_shared((2, 36), T.int8)
            T.im2col(x, windows, half, 0, 3, 2, 2, 1)
            T.transpose(w, weights)
            for i, j in T.Parallel(6, 2):
                for k in T.serial(9):
                    T.dp4a(windows[i, 4 * k], weights[j, 4 * k], y[half * 6 + i, j])

    x, w = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((2, 7, 6, 4), (3, 3, 4, 2)))
    expected = F.conv2d(x.permute(0, 3, 1, 2).float(), w.permute(3, 2, 0, 1).float(), None, 2, 1, 2)
    found = tlt.compile(convolve, -1)(x, w.view(36, 2))
    assert torch.equal(found, expected.permute(0, 2, 3, 1).reshape(12, 2))


def test_a_scalar_may_take_a_tensors_name_in_a_loop():
    @T.prim_func
    def doubles(x: T.Tensor((4,)), y: T.Tensor((4,))):
        with T.Kernel(1):
            for i in T.serial(4):
                x = x[i] * 2
                y[i] = x

    assert tlt.compile(doubles, -1)(torch.arange(4.0)).tolist() == [0, 2, 4, 6]


def test_running_maxima_and_tests_of_whole_tiles():
    @T.prim_func
    def scans(x: T.Tensor((2, 5)), y: T.Tensor((2, 5)), flags: T.Tensor((2, 2), T.bool)):
        with T.Kernel(2) as row:
            T.cummax(x[row, :], y[row, :])
            flags[row, 0], flags[row, 1] = T.any_of(x[row, :2]), T.all_of(x[row, :])

    x = torch.tensor([[0.0, 0, 3, -1, 4], [-2, -5, -1, 7, 1]])
    y, flags = tlt.compile(scans, [1, 2])(x)
    assert torch.equal(y, x.cummax(1).values) and flags.tolist() == [[False] * 2, [True] * 2]


def has_statements_beside_then(x):
    with T.If(x[0] > 0):
        x[0] = 1
        with T.Then():
            x[1] = 1


def waits_for_the_grid_in_a_loop(x):
    for _ in T.serial(2):
        T.sync_grid()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (has_statements_beside_then, "Put them under T.Then"),
        (waits_for_the_grid_in_a_loop, "Launch a T.Kernel for each step"),
        (lambda x: T.call_extern("handle", "decode", T.access_ptr(x)), "as a @T.macro"),
        (lambda x: T.make_tensor(x[0], (4,)), "Give a T.ptr"),
        (lambda x: T.thread_binding(0, 64, "threadIdx.x"), "Give T.Kernel those `threads`"),
        (lambda x: T.shfl_xor(x[0], 32, width=64), "up to 32"),
        (lambda x: T.ieee_add(x[0], 1, "rz"), 'Use "rn"'),
        (lambda x: T.attr(0, "pragma_unroll", 1).__enter__(), "Leave it out"),
    ],
)
def test_what_has_no_meaning_here_is_refused_with_its_line(body, message):
    with pytest.raises(T.TraceError, match=rf"test_spellings.py:\d+: .*{message}"):

        @T.prim_func
        def faulty(x: T.Tensor((4,))):
            with T.Kernel(1):
                (body if body.__name__ == "<lambda>" else T.macro(body))(x)


def test_a_call_may_seed_the_values_that_are_tuned():
    tuned = tlt.autotune(configs=[{"block": 32}], do_not_specialize=["block"], warmup=0, rep=0)
    assert tuned(make_add)(128, block=64).config == {"block": 32}


def test_a_pointer_may_ignore_its_last_indices():
    @T.prim_func
    def row_start(x: T.Tensor((2, 8)), y: T.Tensor((4,))):
        with T.Kernel(1):
            T.ptx_cp_async(T.access_ptr(y, "w"), T.access_ptr(x[1, 4], ignore_last_ndim=1), 4)

    assert tlt.compile(row_start, 1)(torch.arange(16.0).view(2, 8)).tolist() == [8, 9, 10, 11]


def test_a_transpose_into_a_view_of_its_source_is_refused():
    def in_place(x: T.Tensor((8, 4))):
        with T.Kernel(1):
            T.transpose(x, T.reshape(x, (4, 8)))

    with pytest.raises(T.TraceError, match="Give it another buffer"):
        T.prim_func(in_place)


def test_one_side_of_a_branch_may_reuse_a_name_that_the_other_reads():
    @T.prim_func
    def picks(x: T.Tensor((4,)), y: T.Tensor((4,))):
        with T.Kernel(1):
            pivot = x[0]
            for i in T.serial(4):
                if i % 2 == 0:
                    y[i] = pivot
                else:
                    pivot = x[i]
                    y[i] = -pivot

    assert tlt.compile(picks, 1)(torch.tensor([1.0, 2, 3, 4])).tolist() == [1, -2, 1, -4]


@tlt.jit
def add_through_a_narrow_fragment(x, is_copied):
    x: T.Tensor((128,), T.float32)
    y = T.empty((128,), T.float32)
    with T.Kernel(1):
        narrow = T.alloc_fragment(2, T.float32)
        if is_copied:
            T.copy(x[0], narrow)
        else:
            for i in T.Parallel(128):
                narrow[i] = x[i]
        for i in T.Parallel(128):
            y[i] = x[i] + narrow[i]
    return y


@on("cpu", "gfx942", "gpu")
def test_a_fragment_grows_to_the_loops_that_store_and_read_it(place):
    x = torch.randn(128, device=place.device)
    assert torch.equal(add_through_a_narrow_fragment(x, False), 2 * x)


def test_a_loop_cannot_read_past_a_fragment_that_a_copy_fills():
    with pytest.raises(T.TraceError, match=r"py:\d+ reads `narrow` as if it had shape \(128,\)"):
        add_through_a_narrow_fragment(torch.randn(128), True)
