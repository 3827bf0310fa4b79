"""Memory that a kernel reaches twice: under two names, in one copy, or in two steps of a loop."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from helpers import each, on


def numbers(place, *shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(place.device, dtype)


# ---- One tensor as an input and an output ----


@tlt.jit
def recur(x, out, stages):
    """Each step's product is the next step's input, if `out` is the rest of `x`."""
    x: T.Tensor((256, 64), T.float16)
    out: T.Tensor((256, 64), T.float16)
    with T.Kernel(1):
        tile, turn = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
        product = T.alloc_fragment((64, 64), T.float32)
        for i, j in T.Parallel(64, 64):
            turn[i, j] = T.if_then_else(j == (i + 17) % 64, 2, 0)
        for step in T.Pipelined(4, num_stages=stages):
            T.copy(x[step * 64, 0], tile)
            T.gemm(turn, tile, product, clear_accum=True)
            T.copy(product, out[step * 64, 0])


@each("stages", [0, 3])
@on("cpu", "gfx942", "sm_90a", "sm_80", "gpu")
def test_a_step_reads_what_the_last_one_wrote_under_another_name(place, stages):
    memory = numbers(place, 320, 64, dtype=torch.float16)
    expected = torch.cat([memory[:64].roll(-17 * step, 0) * 2**step for step in range(5)])
    recur(memory[:256], memory[64:], stages)
    assert torch.equal(memory, expected)


@tlt.jit
def transpose(x, out):
    x: T.Tensor((128, 128), T.float32)
    out: T.Tensor((128, 128), T.float32)
    with T.Kernel(4, 4) as (down, across):
        for i, j in T.Parallel(32, 32):
            out[across * 32 + j, down * 32 + i] = x[down * 32 + i, across * 32 + j]


@each("compiled", [False, True])
def test_no_block_overwrites_what_another_has_still_to_read(place, compiled):
    x = numbers(place, 128, 128)
    expected = x.T.clone()
    (torch.compile(transpose, backend="aot_eager", fullgraph=True) if compiled else transpose)(x, x)
    assert torch.equal(x, expected)


def test_a_loop_reads_before_it_writes_under_another_name(place):
    @tlt.jit
    def reverse_rows(x, out):
        x: T.Tensor((3, 1000), T.float32)
        out: T.Tensor((3, 1000), T.float32)
        with T.Kernel(1):
            for row in T.serial(3):
                for j in T.Parallel(1000):
                    if j != 5:
                        out[row, j] = x[row, 999 - j]

    x = numbers(place, 3, 1000)
    expected = x.flip(1).index_copy(1, torch.tensor([5], device=x.device), x[:, 5:6])
    reverse_rows(x, x)
    assert torch.equal(x, expected)


@tlt.jit
def double(x, out):
    x: T.StridedTensor((64, 64), (None, 1), T.float32)
    out: T.StridedTensor((64, 64), (None, 1), T.float32)
    with T.Kernel(64) as row:
        for j in T.Parallel(64):
            out[row, j] = 2 * x[row, j]


@pytest.mark.parametrize(("column", "copies"), [(0, 0), (1, 1), (63, 1), (64, 0)])
def test_only_an_input_that_needs_it_is_copied(column, copies):
    matrix = torch.randn(64, 128)
    x, out = matrix[:, :64], matrix[:, column : column + 64]
    expected = 2 * x
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        double(x, out)
    assert torch.equal(out, expected)
    assert sum(event.name == "aten::copy_" for event in profile.events()) == copies


# ---- One copy ----

SPACES = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}


@tlt.jit
def shift(x, down: T.int32, space, through):
    """Moves 90 rows by `down` and 60 columns by 3."""
    x: T.Tensor((100, 64), T.float32)
    with T.Kernel(1):
        tile = x if space == "tensor" else SPACES[space]((100, 64), T.float32)
        if space != "tensor":
            T.copy(x, tile)
        if through == "a thread" and T.get_thread_binding() != 3:
            pass
        else:
            source = tile if through == "a slice" else T.view(tile)
            stop = 95 + down // 100 * (down // 100 + 1) if through == "run-time extents" else 95
            target = source if through == "run-time extents" else tile
            T.copy(source[5:stop, 0:60], target[5 + down : stop + down, 3:63])
        if space != "tensor":
            T.copy(tile, x)


@pytest.mark.sweep(keep=3, per=["place"])
@each("through", ["a slice", "a view", "run-time extents", "a thread"])
@each("space", ["tensor", *SPACES])
def test_a_copy_reads_all_of_its_source_first(place, space, through):
    for down in (-5, 0, 1):
        x = torch.randn(100, 64).to(place.device)
        expected = x.clone()
        expected[5 + down : 95 + down, 3:63] = x[5:95, :60]
        shift(x, down, space, through)
        assert torch.equal(x, expected)


def test_a_copy_between_tensors_keeps_to_its_rows(place):
    @tlt.jit
    def first_rows(x, out, rows: T.int32):
        x: T.Tensor((16, 16), T.float32)
        out: T.Tensor((16, 16), T.float32)
        with T.Kernel(1):
            T.copy(x, out, rows=rows)

    x, out = torch.ones(16, 16, device=place.device), torch.full((16, 16), 7.0, device=place.device)
    first_rows(x, out, 5)
    assert out[:, 0].tolist() == [1] * 5 + [7] * 11


# ---- Two steps, or two threads ----


def test_the_later_of_two_steps_has_the_last_word(place):
    @tlt.jit
    def windows():
        out = T.empty((64 * 32 + 256,), T.int32)
        with T.Kernel(1, threads=256):
            for step in T.serial(65):
                for i in T.Parallel(256):
                    out[step * 32 + i] = step
        return out

    assert windows().tolist() == [min(i // 32, 64) for i in range(64 * 32 + 256)]


def test_threads_that_share_an_iteration_agree_on_what_it_found(place):
    @tlt.jit
    def draw_tickets(counts):
        counts: T.Tensor((4,), T.int32)
        out = T.empty((4, 128), T.int32)
        with T.Kernel(1):
            ticket = T.alloc_fragment((4,), T.int32)
            for i in T.Parallel(4):
                ticket[i] = T.atomic_add(counts[i], 1, return_prev=True)
            for i, j in T.Parallel(4, 128):
                out[i, j] = ticket[i]
        return out

    counts = torch.tensor([5, 6, 7, 8], dtype=torch.int32, device=place.device)
    assert draw_tickets(counts).tolist() == [[n] * 128 for n in (5, 6, 7, 8)]
    assert counts.tolist() == [6, 7, 8, 9]


def test_an_atomic_add_outside_parallel_loops_runs_once_for_the_block(place):
    @tlt.jit
    def take_turns(counter):
        counter: T.Tensor((1,), T.int32)
        out = T.empty((10, 200), T.int32)
        with T.Kernel(5):
            tile = T.alloc_fragment((200,), T.int32)
            for _ in T.serial(2):
                turn = T.atomic_add(counter[0], 1, return_prev=True)
                T.fill(tile, turn)
                T.copy(tile, out[turn, :])
        return out

    counter = torch.zeros(1, dtype=torch.int32, device=place.device)
    assert take_turns(counter).tolist() == [[turn] * 200 for turn in range(10)]
    assert counter.item() == 10
