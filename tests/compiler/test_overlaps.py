"""Memory that a kernel reaches twice: under two names, in one copy, or in two steps of a loop."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on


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


def reverse_in_a_branch(x, out, n):
    with T.Kernel(4) as block:
        for i in T.Parallel(250):
            if block * 250 + i == 0:
                out[0] = x[999]
            else:
                out[block * 250 + i] = x[999 - block * 250 - i]


def reverse_at_run_time(x, out, n):
    with T.Kernel(1):
        for i in T.Parallel(n):
            out[i] = x[n - 1 - i]


def reverse_both_halves(x, out, n):
    with T.Kernel(1):
        for i in T.Parallel(250):
            for v in T.vectorized(2):
                out[2 * i + v] = x[999 - 2 * i - v]
                out[500 + 2 * i + v] = x[499 - 2 * i - v]


def reverse_persistently(x, out, n):
    with T.Kernel(2) as block:
        for tile in T.Persistent([8], 2, block):
            for i in T.Parallel(125):
                out[tile * 125 + i] = x[999 - tile * 125 - i]


def reverse_by_a_variable(x, out, n):
    with T.Kernel(4) as block:
        start, held = T.alloc_var("int32", init=block * 250), T.alloc_fragment(250, "float")
        for i in T.Parallel(250):
            held[249 - i] = x[start + i]
        start = 750 - block * 250
        for i in T.Parallel(250):
            out[start + i] = held[i]


REVERSALS = [
    *(reverse_in_a_branch, reverse_at_run_time, reverse_both_halves),
    *(reverse_persistently, reverse_by_a_variable),
]


@each("body", REVERSALS)
def test_an_input_is_read_first_however_the_program_is_spelt(place, body):
    traced = T.macro(body)

    @tlt.jit
    def reverse(x, out, n: T.int32):
        x: T.Tensor((1000,), T.float32)
        out: T.Tensor((1000,), T.float32)
        traced(x, out, n)

    x = torch.arange(1000.0, device=place.device)
    reverse(x, x, 1000)
    assert x.tolist() == list(range(999, -1, -1))


def test_a_loops_condition_sees_its_body_under_another_name(place):
    @tlt.jit
    def count_up(x, out):
        x: T.Tensor((2,), T.int32)
        out: T.Tensor((2,), T.int32)
        with T.Kernel(1):
            count = T.alloc_var("int32")
            while x[0] < 5 and count < 100:
                count += 1
                out[0] = out[1] = count

    x = torch.zeros(2, dtype=torch.int32, device=place.device)
    count_up(x, x)
    assert x.tolist() == [5, 5]


def test_loads_that_cannot_go_first_are_refused():
    @tlt.jit
    def smooth(x, out):
        x: T.Tensor((3, 200), T.float32)
        out: T.Tensor((3, 200), T.float32)
        with T.Kernel(1):
            for row in T.serial(3):
                for i in T.Parallel(200):
                    total = T.alloc_var("float32")
                    for k in T.serial(3):
                        total += x[row, i + k - 1]
                    out[row, i] = total

    x = torch.ones(3, 200)
    with pytest.raises(RuntimeError, match="such as a clone of `x`"):
        smooth(x, x)
    assert x.sum() == 600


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


def test_a_run_time_copy_reads_its_bounds_and_a_fill_its_value_first(place):
    @tlt.jit
    def strip(queue):
        queue: T.Tensor((2, 400), T.int32)
        with T.Kernel(1):
            T.copy(queue[0, 1 : 1 + queue[0, 0]], queue[0, 0 : queue[0, 0]])
            T.fill(queue[1, 0 : queue[1, 0]], queue[1, 3] + 1)

    queue = torch.arange(300, 700, dtype=torch.int32, device=place.device).repeat(2, 1)
    strip(queue)
    rest = [*range(600, 700)]
    assert queue.tolist() == [[*range(301, 601), *rest], [304] * 300 + rest]


@each("through", ["a slice", "a view", "a local"])
def test_each_thread_copies_all_of_its_own_row(place, through):
    @tlt.jit
    def rows(x, n: T.int32):
        x: T.Tensor((128, 16), T.float32)
        out = T.empty((128, 16), T.float32)
        with T.Kernel(1):
            thread, own = T.get_thread_binding(), T.alloc_local(16, "float")
            if through == "a local":
                T.copy(x[thread, 0:n], own[0:n])
                T.copy(own, out[thread, :])
            else:
                T.copy((T.view(x) if through == "a view" else x)[thread, :], out[thread, :])
        return out

    x = torch.randn(128, 16).to(place.device)
    assert torch.equal(rows(x, 16), x)


# ---- Two steps, or two threads ----


def test_the_last_step_that_matches_has_the_last_word(place):
    @tlt.jit
    def last_match(x):
        x: T.Tensor((4, 256), T.int32)
        out = T.empty((1,), T.int32)
        with T.Kernel(1, threads=256):
            for step in T.serial(4):
                for i in T.Parallel(256):
                    if x[step, i] == 1:
                        out[0] = step
        return out

    x = torch.nn.functional.one_hot(torch.tensor([255, 130, 70, 0]), 256)
    assert last_match(x.to(place.device, torch.int32)).item() == 3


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


def test_an_atomic_add_that_may_be_meant_for_each_thread_is_refused():
    @tlt.jit
    def tickets(counter):
        counter: T.Tensor((1,), T.int32)
        out = T.empty((128,), T.int32)
        with T.Kernel(1):
            out[T.get_thread_binding()] = T.atomic_add(counter[0], 1, return_prev=True)
        return out

    with pytest.raises(RuntimeError, match="runs once for the block"):
        tickets(torch.zeros(1, dtype=torch.int32))
