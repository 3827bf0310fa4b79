"""Shuffles, votes, and barriers that not every thread reaches."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on


@tlt.jit
def exchanges(x, threads):
    x: T.Tensor((threads,), T.int32)
    out = T.empty((11, threads), T.int64)
    with T.Kernel(1, threads=threads):
        t = T.thread_binding(0, threads, thread="threadIdx.x")
        own = x[t]
        out[0, t] = T.shfl_xor(own, 5)
        out[1, t] = T.shfl_down(own, 3, width=8)
        out[2, t] = T.shfl_up(own, 2)
        out[3, t] = T.shfl_sync(own, own, width=16)
        out[4, t] = T.warp_reduce_sum(T.float16(own))
        out[5, t] = T.ballot(own > 3)
        out[6, t] = T.popcount(T.call_extern(T.uint32, "__match_any_sync", 0xFFFFFFFF, own))
        if T.get_lane_idx() < 8:
            out[7, t] = T.all_sync(own < 7, mask=0xFF) + 2 * T.any_sync(own == 0, mask=0xFF)
        total = T.alloc_var(T.int32)
        for step in T.serial(T.get_warp_idx() + 1):  # Each warp has its own count.
            total += T.shfl_sync(own, step)
        out[8, t] = total
        if T.get_warp_idx() == 1:
            T.thread_return()
        out[9, t] = T.warp_reduce_max(own)
        T.sync_threads()
        out[10, t] = 1
    return out


def test_lanes_exchange_values_in_warps_of_32(place):
    threads = 128 if place.name == "gfx942" else 96
    x = torch.randint(0, 8, (threads,), dtype=torch.int32)
    out = exchanges(x.to(place.device), threads).cpu().view(11, -1, 32)
    x, lane = x.view(-1, 32).long(), torch.arange(32)
    warp = torch.arange(len(x))[:, None]
    eight = x[:, :8]
    expected = [
        x[:, lane ^ 5],
        x[:, torch.where(lane % 8 < 5, lane + 3, lane)],
        x[:, torch.where(lane >= 2, lane - 2, lane)],
        x.gather(1, lane // 16 * 16 + x),
        x.sum(1, True),
        ((x > 3) << lane).sum(1, True),
        (x[:, :, None] == x[:, None]).sum(2),
        ((eight < 7).all(1, True) + 2 * (eight == 0).any(1, True)) * (lane < 8),
        x.cumsum(1).gather(1, warp),
        x.amax(1, True) * (warp != 1),
        (warp != 1).long(),
    ]
    for row, (found, wanted) in enumerate(zip(out, expected, strict=True)):
        assert torch.equal(found, wanted.expand_as(found)), row


@tlt.jit
def rotate_and_sum(x):
    x: T.Tensor((3, 16), T.float32)
    out = T.empty((2, 3, 16), T.float32)
    with T.Kernel(1, threads=(16, 3)):
        column, row = T.get_thread_binding(0), T.get_thread_binding(1)
        tile = T.alloc_shared((3, 16), T.float32)
        total = T.alloc_local((2,), T.float32)
        tile[row, column] = x[row, column]
        for _ in T.serial(row):
            T.sync_warp()
            neighbour = tile[row, (column + 1) % 16]
            T.sync_warp()
            tile[row, column] = neighbour
        with T.attr(T.comm_reducer(lambda a, b: a + b, [0.0]), "reduce_scope", 0):
            T.tvm_thread_allreduce(1, x[row, column], True, total[0], column, dtype="handle")
            T.tvm_thread_allreduce(1, x[row, column], row > 0, total[1], row, dtype="handle")
        out[0, row, column] = tile[row, column]
        out[1, row, column] = total[0] + 100 * total[1]
    return out


@on("cpu", "gfx942", "gpu")
def test_a_warp_waits_in_a_loop_of_its_own_and_threads_reduce_along_either_dimension(place):
    x = torch.arange(48.0).view(3, 16)
    rotated, sums = rotate_and_sum(x.to(place.device)).cpu()
    assert torch.equal(rotated, torch.stack([x[row].roll(-row) for row in range(3)]))
    assert torch.equal(sums, x.sum(1, True) + 100 * x[1:].sum(0))


@on("cpu", "sm_90a", "gpu")
def test_statements_in_a_branch_on_the_thread_see_each_other(place):
    @T.prim_func
    def reverses(x: T.Tensor((96,))):
        with T.Kernel(1):
            t, tile = T.get_thread_binding(), T.alloc_shared((96,), T.float32)
            if t < 96:
                tile[t] = x[t]
                other = tile[95 - t]
                tile[t] = other
            T.copy(tile, x)

    x = torch.arange(96.0, device=place.device)
    tlt.compile(reverses)(x)
    assert x.tolist() == list(range(95, -1, -1))


def test_threads_that_store_their_own_values_to_a_fragments_element_each_keep_theirs():
    def make(reduces):
        @T.prim_func
        def keeps(x: T.Tensor((128,))):
            with T.Kernel(1):
                t = T.get_thread_binding()
                own, sign, total = (T.alloc_fragment((1,), T.float32) for _ in range(3))
                own[0], sign[0] = x[t], 1
                if t % 2 == 1:
                    sign[0] = -1
                if reduces:
                    T.reduce_sum(own, total)
                x[t] = own[0] * sign[0]

        return tlt.compile(keeps)

    x = torch.arange(128.0)
    make(False)(x)
    assert x.tolist() == [t * (-1) ** t for t in range(128)]
    with pytest.raises(RuntimeError, match=r"test_warps.py:\d+: each thread stores a value"):
        make(True)(x)


def test_a_shuffle_in_a_parallel_loop_is_refused_with_its_line():
    @T.prim_func
    def shuffles(x: T.Tensor((64,))):
        with T.Kernel(1):
            for i in T.Parallel(64):
                x[i] = T.shfl_xor(x[i], 1)

    with pytest.raises(RuntimeError, match=r"test_warps.py:\d+: this T.Parallel loop holds a shu"):
        tlt.compile(shuffles).explain("sm_90a")


@tlt.jit
def shares_of_the_total(x):
    blocks = T.dynamic("blocks")
    x: T.Tensor((blocks, 64), T.int32)
    out = T.empty((blocks, 64), T.int32)
    total = T.alloc_global((2,), T.int32)
    with T.Kernel(blocks, threads=64) as block:
        t = T.get_thread_binding()
        mirror = 63 - t
        tile = T.alloc_shared((64,), T.int32)
        own = T.alloc_var(T.int32, x[block, t])
        tile[t] = own
        T.atomic_add(total[0], own)
        T.sync_grid()
        T.atomic_add(total[1], total[0] - own)
        T.sync_grid()
        out[block, t] = total[1] + tile[mirror] * own
    return out


@on("cpu", "gpu")
def test_tiles_and_variables_outlive_a_barrier_of_the_grid(place):
    x = torch.randint(0, 9, (3, 64), dtype=torch.int32)
    assert torch.equal(shares_of_the_total(x.to(place.device)).cpu(), 191 * x.sum() + x.flip(1) * x)


@on("cpu", "gpu")
def test_a_variable_of_the_whole_block_stays_one_after_a_barrier_of_the_grid(place):
    @T.prim_func
    def repeats(x: T.Tensor((2,), T.int32), y: T.Tensor((2, 64))):
        with T.Kernel(2, threads=64) as block:
            t, steps, odd = T.get_thread_binding(), T.alloc_var(T.int32), T.alloc_var(T.int32)
            steps = x[block]
            if t % 2 == 1:
                odd = 10
            T.sync_grid()
            for _ in range(steps):
                for i in T.Parallel(64):
                    y[block, i] += 1
            y[block, t] += odd

    x = torch.tensor([3, 0], dtype=torch.int32, device=place.device)
    assert tlt.compile(repeats, 1)(x).tolist() == [[3, 13] * 32, [0, 10] * 32]


def test_a_fragment_of_single_threads_cannot_cross_a_barrier_of_the_grid():
    def crosses(x: T.Tensor((128,))):
        with T.Kernel(1):
            t, own = T.get_thread_binding(), T.alloc_fragment((1,), T.float32)
            own[0] = x[t]
            T.sync_grid()
            x[t] = own[0]

    with pytest.raises(T.TraceError, match="`own`, to which single threads store"):
        T.prim_func(crosses)


def test_a_threads_own_value_stays_its_own_through_variables_and_fragments():
    @T.prim_func
    def passes_on(y: T.Tensor((4, 64))):
        with T.Kernel(1, threads=64):
            t, odd = T.get_thread_binding(), T.alloc_var(T.float32)
            first, second, third, common = (T.alloc_fragment((1,), T.float32) for _ in range(4))
            second[0], common[0] = 0, 0
            if t % 2 == 1:
                odd, second[0] = 1, 2
            first[0], third[0] = odd, second[0] + 1
            lane = t % 32
            if t < 32 and lane == 0:
                common[0] = 7 + t  # A single thread stores for the block.
            y[0, t], y[2, t], y[3, t] = first[0], third[0], common[0]
            T.copy(second, y[1, t])

    assert tlt.compile(passes_on, 0)().tolist() == [[0, 1] * 32, [0, 2] * 32, [1, 3] * 32, [7] * 64]


@on("cpu", "sm_90a", "gpu")
def test_a_short_warp_votes_and_both_sides_of_a_branch_meet(place):
    @T.prim_func
    def meets(y: T.Tensor((3, 2, 28), T.int64)):
        with T.Kernel(1, threads=(28, 2)):
            column, row = T.get_thread_binding(0), T.get_thread_binding(1)
            tile, total = T.alloc_shared((2, 28), T.int32), T.alloc_local((1,), T.int32)
            y[0, row, column] = T.ballot(True)
            if row == 0:
                tile[0, column] = 1
                T.sync_threads()
                y[1, 0, column] = tile[1, column]
            else:
                tile[1, column] = 2
                T.sync_threads()
                y[1, 1, column] = tile[0, column]
            for step in range(row + 1):
                with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", 0):
                    T.tvm_thread_allreduce(1, step + 1, True, total[0], column)
                y[2, row, column] += total[0]

    y = torch.zeros(3, 2, 28, dtype=torch.int64, device=place.device)
    tlt.compile(meets)(y)
    votes, others, sums = y.flatten(1).tolist()
    assert votes == [2**32 - 1] * 32 + [2**24 - 1] * 24
    assert others == [2] * 28 + [1] * 28 and sums == [28] * 28 + [84] * 28


def test_a_thread_that_data_chooses_stores_to_a_fragment_that_the_block_copies():
    @T.prim_func
    def finds(x: T.Tensor((128,)), y: T.Tensor((1,))):
        with T.Kernel(1):
            t, place = T.get_thread_binding(), T.alloc_fragment((1,), T.float32)
            if x[t] > 0:
                place[0] = t
            T.copy(place, y)

    assert tlt.compile(finds, 1)(torch.eye(128)[77]).item() == 77


@tlt.jit
def sums_if_told(told, x, first):
    """The threads from `first` on share the tile operations."""
    told: T.Tensor((128,), T.int32)
    x: T.Tensor((4, 64), T.float32)
    sums, counts = T.empty((4,), T.float32), T.empty((2, 256), T.int32)
    with T.Kernel(1):
        t = T.get_thread_binding()
        values, total = T.alloc_fragment((4, 64), T.float32), T.alloc_fragment((4,), T.float32)
        if t >= first and told[t] > 0:
            T.copy(x, values)
            T.reduce_sum(values, total)
            T.atomic_add(sums, total)
            for _ in T.serial(told[t]):
                for i in T.Parallel(256):
                    counts[0, i] += 1
            step = told[t]
            for i in T.Parallel(256):
                counts[1, i] += step + counts[0, 255 - i]
    return sums, counts


@pytest.mark.parametrize("first", [0, 64])
def test_tile_operations_under_a_branch_on_each_threads_data_run_once(place, first):
    x = torch.arange(256.0, device=place.device).view(4, 64)
    for steps in (3, 0):
        told = torch.full((128,), steps, dtype=torch.int32, device=place.device)
        sums, counts = sums_if_told(told, x, first)
        assert torch.equal(sums, x.sum(1) * bool(steps))
        assert counts.tolist() == [[steps] * 256, [2 * steps] * 256]


def test_a_tile_operation_that_only_some_of_its_threads_reach_raises():
    told = torch.arange(128, dtype=torch.int32) % 2
    with pytest.raises(RuntimeError, match=r"test_warps.py:\d+: only some of the threads"):
        sums_if_told(told, torch.zeros(4, 64), 0)


@on("cpu", "sm_90a", "gpu")
def test_each_thread_runs_all_of_a_parallel_loop_that_stores_only_to_local_arrays(place):
    @T.prim_func
    def sums(x: T.Tensor((64, 4)), y: T.Tensor((64,))):
        with T.Kernel(1, threads=64):
            t, row = T.get_thread_binding(), T.alloc_local((4,), T.float32)
            for i in T.Parallel(4):
                row[i] = x[t, i]
            if x[t, 0] > 100:
                for i in T.Parallel(4):
                    row[i] *= 2
            y[t] = row[0] + row[1] + row[2] + row[3]

    x = torch.arange(256.0, device=place.device).view(64, 4)
    assert torch.equal(tlt.compile(sums, 1)(x), x.sum(1) * (1 + (x[:, 0] > 100)))


@tlt.jit
def halves_exchange(sources, masks):
    sources: T.Tensor((32,), T.int32)
    masks: T.Tensor((32,), T.int64)
    out = T.empty((32,), T.int32)
    with T.Kernel(1, threads=32):
        lane = T.get_thread_binding()
        if lane < 16:
            out[lane] = T.shfl_sync(100 + lane, sources[lane], mask=masks[lane])
        else:
            out[lane] = T.shfl_sync(200 + lane, sources[lane], mask=masks[lane])
    return out


def test_the_sides_of_a_branch_shuffle_within_themselves_and_raise_across_it():
    lane = torch.arange(32, dtype=torch.int32)
    whole, half = torch.full((32,), 2**32 - 1), 0xFFFF << lane.long() // 16 * 16
    own_side = 100 + lane // 16 * 100
    assert torch.equal(halves_exchange(lane ^ 1, whole), own_side + (lane ^ 1))
    defined = lane % 16 < 15  # The others name a lane outside their mask.
    assert torch.equal(halves_exchange(lane + 1, half)[defined], (own_side + lane + 1)[defined])
    for source in (3, 20):
        with pytest.raises(RuntimeError, match=r"test_warps.py:\d+: lanes of a warp shuffle or"):
            halves_exchange(torch.full_like(lane, source), whole)


def test_a_vote_across_the_sides_of_a_branch_raises():
    @T.prim_func
    def votes(y: T.Tensor((32,), T.int64)):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            for side in T.serial(2):
                if lane % 2 == side:
                    y[lane] = T.ballot(True)

    with pytest.raises(RuntimeError, match=r"test_warps.py:\d+: lanes of a warp shuffle or vote"):
        tlt.compile(votes, 0)()


@on("cpu", "sm_90a", "gpu")
def test_an_asynchronous_copy_runs_on_into_the_next_row(place):
    @tlt.jit
    def flattens(x):
        width = T.dynamic("width")
        x: T.Tensor((2, 4, width), T.float32)
        out = T.empty((24,), T.float32)
        with T.Kernel(1, threads=32):
            t, tile = T.get_thread_binding(), T.alloc_shared((24,), T.float32)
            if t < 6:
                row, column = 4 * t // width, 4 * t % width
                source = T.access_ptr(x[row // 4, row % 4, column], "r", 4)
                T.ptx_cp_async(T.access_ptr(tile[4 * t], "w", 4), source, 4)
            T.copy(tile, out)
        return out

    for width in (3, 16):
        x = place.randn(2, 4, width, dtype=torch.float32)
        assert torch.equal(flattens(x), x.flatten()[:24])


def test_a_parallel_loop_draws_the_same_random_numbers_everywhere(place):
    @T.prim_func
    def draws(in_order: T.Tensor((4,), T.int64), y: T.Tensor((4, 64), T.int64)):
        with T.Kernel(1, threads=64):
            T.rng_init(7, 0)
            for i in T.serial(4):
                in_order[i] = T.rng_rand()
        with T.Kernel(1, threads=64):
            T.rng_init(7, 0)  # Each thread has its own copy of this stream.
            for i, j in T.Parallel(4, 64):
                y[i, j] = T.rng_rand()

    in_order, y = (
        torch.zeros(shape, dtype=torch.int64, device=place.device) for shape in (4, (4, 64))
    )
    tlt.compile(draws)(in_order, y)
    assert len(set(in_order.tolist())) == 4 and torch.equal(y, in_order[:, None].expand(4, 64))


@on("cpu", "sm_90a", "gfx942", "gpu")
def test_a_block_votes_at_a_barrier_and_a_warp_on_a_match(place):
    @tlt.jit
    def vote(x):
        x: T.Tensor((3, 96), T.int32)
        found = T.empty((3, 96, 4), T.int32)
        with T.Kernel(1, threads=96):
            thread = T.get_thread_binding()
            for row in T.serial(3):
                found[row, thread, 0] = T.syncthreads_count(x[row, thread])
                found[row, thread, 1] = T.syncthreads_and(x[row, thread])
                found[row, thread, 2] = T.syncthreads_or(x[row, thread])
                found[row, thread, 3] = T.match_all_sync(x[row, thread]) != 0
        return found

    x = (torch.arange(96) < torch.tensor([[0], [40], [96]])).int() * 6
    count = x.count_nonzero(1)[:, None].expand(3, 96)
    same = (x.view(3, 3, 32).float().std(2) == 0).repeat_interleave(32, 1)
    expected = torch.stack([count, count == 96, count > 0, same], 2)
    assert torch.equal(vote(x.to(place.device)).cpu(), expected.int())
