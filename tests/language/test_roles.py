"""Hand-written warp roles, mbarriers and named barriers."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on


@tlt.jit
def consumers_first(a, b):
    """The consumers stand before their producer, and hand a row's maximum from one to the other."""
    k = T.dynamic("k")
    a: T.Tensor((64, k), T.float16)
    b: T.Tensor((k, 64), T.float16)
    out = T.empty((64, 64), T.float32)
    with T.Kernel(1, threads=384):
        a_ring = T.alloc_shared((2, 64, 32), T.float16)
        b_ring = T.alloc_shared((2, 32, 64), T.float16)
        peaks = T.alloc_shared((64,), T.float32)
        left, right = (T.alloc_fragment((64, 32), T.float32) for _ in range(2))
        peak = T.alloc_fragment((64,), T.float32)
        full, free = T.alloc_barrier([129, 129]), T.alloc_barrier([256, 256])
        turn = T.alloc_var(T.int32)  # Each role counts for itself.
        t = T.get_thread_binding()
        group = t // 128
        if group == 0:
            T.clear(left)
            for _ in T.serial(k // 32):
                T.barrier_wait(full[turn % 2], turn // 2 % 2)
                T.wgmma_gemm(a_ring[turn % 2, :, :], b_ring[turn % 2, :, :32], left)
                T.wait_wgmma(0)
                T.barrier_arrive(free[turn % 2])
                turn += 1
            T.sync_threads(1, 256)
            for i, j in T.Parallel(64, 32):
                out[i, j] = left[i, j] - peaks[i]
        elif group == 1:
            for step in T.serial(k // 32):
                T.barrier_wait(full[step % 2], step // 2 % 2)
                T.gemm(
                    a_ring[step % 2, :, :], b_ring[step % 2, :, 32:], right, clear_accum=step == 0
                )
                T.barrier_arrive(free[step % 2])
            T.reduce_max(right, peak)
            T.copy(peak, peaks)
            T.named_barrier_arrive(1, 256)
            T.copy(right, out[0, 32])
        else:
            for _ in T.serial(k // 32):
                if turn >= 2:
                    T.barrier_wait(free[turn % 2], (turn // 2 - 1) % 2)
                if t == 256:
                    T.tma_copy(a[0, turn * 32], a_ring[turn % 2, :, :], barrier=full[turn % 2])
                    T.barrier_arrive(full[turn % 2])
                for part in T.unroll(2):
                    row, column = (t - 256) // 4, (t % 4 * 2 + part) * 8
                    T.ptx_cp_async(
                        T.access_ptr(b_ring[turn % 2, row, column], "w", 8),
                        T.access_ptr(b[turn * 32 + row, column], "r", 8),
                        8,
                    )
                T.cp_async_barrier_noinc(full[turn % 2])
                turn += 1
    return out


def test_roles_take_turns_at_their_barriers(place):
    a, b = place.randn(64, 160, dtype=torch.float16), place.randn(160, 64, dtype=torch.float16)
    expected = a.float() @ b.float()
    expected[:, :32] -= expected[:, 32:].amax(1, True)
    torch.testing.assert_close(consumers_first(a, b), expected, atol=1e-3, rtol=1e-3)


@tlt.jit
def gathers(a, x, rows, slots=2, gap=0, peeks=False, zeroes=False, threads=384):
    """A producer loads the rows that are not negative. The others keep what their slot held."""
    a: T.Tensor((64, 64), T.float16)
    x: T.Tensor((50, 64), T.float16)
    rows: T.Tensor((5, 2 * slots, 32), T.int32)
    out = T.empty((5, 2, 64, 32), T.float32)
    with T.Kernel(5, threads=threads) as block:
        left, keys = T.alloc_shared((64, 64), T.float16), T.alloc_shared((slots, 32, 64), T.float16)
        seen, handed = T.alloc_shared((slots, 32), "bool"), T.alloc_shared((64,), T.float32)
        first, second = (T.alloc_fragment((64, 32), T.float32) for _ in range(2))
        peak, row = T.alloc_fragment((64,), T.float32), T.alloc_var(T.int32)
        full, free = T.alloc_barrier([128] * slots), T.alloc_barrier([128] * slots)
        t = T.get_thread_binding()
        if t < 128:
            T.copy(a, left)
            T.clear(first)
            for lap in T.serial(2):
                for slot in T.unroll(slots):
                    T.barrier_wait(full[slot], lap % 2)
                    T.gemm(left, keys[slot, :, :], first, transpose_B=True)
                    for i, j in T.Parallel(64, 32):
                        first[i, j] += T.if_then_else(seen[slot, j], 1, 0)
                    T.barrier_arrive(free[slot])
            if peeks:
                T.gemm(left, keys[0, :, :], first, transpose_B=True)
            T.reduce_max(first, peak)
            T.copy(peak, handed)
            T.named_barrier_arrive(1, 256)
            T.copy(first, out[block, 0, :, :])
        elif t < 256:
            T.sync_threads(1, 256)
            for i, j in T.Parallel(64, 32):
                second[i, j] = handed[i] + j
            T.copy(second, out[block, 1, :, :])
        elif t < 384:
            for lap in T.serial(2):
                for slot in T.unroll(slots):
                    T.barrier_wait(free[slot], lap % 2 ^ 1)
                    for turn in T.serial(2):
                        i, j = turn * 16 + (t - 256) // 8, t % 8 * 8
                        row = rows[block, lap * slots + slot, i]
                        seen[slot, i] = row >= 0
                        if zeroes:
                            target = T.access_ptr(keys[slot, i, j], "w", 8)
                            T.ptx_cp_async(
                                target, T.access_ptr(x[row % 64, j], "r", 8), 8, row >= 0
                            )
                        elif seen[slot, i]:
                            for e in T.vectorized(8 - gap):
                                keys[slot, i, j + e] = x[row, j + e]
                    T.barrier_arrive(full[slot])
    return out


def check_gathers(place, slots=2, gap=0, peeks=False, zeroes=False, threads=384):
    """Returns the report for Hopper."""
    a, x = (torch.randint(-2, 3, (size, 64)).float() for size in (64, 50))
    rows = torch.randint(-40, 60, (5, 2 * slots, 32), dtype=torch.int32)
    loaded = torch.cat([x, torch.zeros(10, 64)]) * (torch.arange(64) % 8 < 8 - gap)
    keys, first = torch.zeros(slots, 5, 32, 64), torch.zeros(5, 64, 32)
    for step, each in enumerate(rows.unbind(1)):
        keys[step % slots] *= not zeroes
        keys[step % slots][each >= 0] = loaded[each[each >= 0]]
        first += a @ keys[step % slots].mT + (each >= 0)[:, None]
    first += peeks * a @ keys[0].mT
    expected = torch.stack([first, first.amax(2, True) + torch.arange(32)], 1)
    given = [each.to(place.device) for each in (a.half(), x.half(), rows)]
    kernel = gathers.compile(*given, slots, gap, peeks, zeroes, threads)
    assert torch.equal(kernel(*given).cpu(), expected)
    return kernel.explain("sm_90a").report


def test_a_producers_elements_become_a_gather_whose_skipped_rows_stay(place):
    report = check_gathers(place)
    assert "the producer fills `keys` by cp.async" in report
    assert "`seen` passes between the roles" in report and "`handed` passes between" in report


@on("sm_90a", "gpu")
def test_skipped_rows_come_from_as_many_steps_ago_as_there_are_slots(place):
    assert "the producer fills `keys` by cp.async" in check_gathers(place, slots=3)


@on("sm_90a", "gpu")
def test_a_tile_that_is_read_after_its_loop_stays_the_authors(place):
    report = check_gathers(place, peeks=True)
    assert "shares these threads' stores" in report and "keeps the others" not in report


@on("cpu", "gpu")
def test_threads_that_leave_gaps_keep_their_own_stores(place):
    assert "shares these threads' stores" not in check_gathers(place, gap=1)


@on("sm_90a", "gfx942", "gpu")
def test_rows_that_a_predicate_zeroes_are_gathered_from_outside_the_tensor(place):
    report = check_gathers(place, zeroes=True)
    assert "the producer fills `keys` by cp.async" in report and "keeps the others" not in report


@on("sm_90a", "gpu")
def test_skipped_rows_stay_where_no_producer_fits(place):
    assert "no producer can gather these rows" in check_gathers(place, threads=1024)


@tlt.jit
def one_warp_reduces(x):
    x: T.Tensor((4, 24), T.float32)
    out = T.empty((4,), T.float32)
    marks = T.empty((96,), T.int32)
    with T.Kernel(1, threads=96):
        t = T.get_thread_binding()
        values, sums = T.alloc_fragment((4, 24), T.float32), T.alloc_fragment((4,), T.float32)
        seen = T.alloc_var(T.int32, 7)
        if t < 32:
            T.copy(x, values)
            T.reduce_sum(values, sums)
            for i in T.Parallel(4):
                T.atomic_add(out[i], sums[i])  # Once, though 32 threads share the loop.
            seen = 1
        else:
            T.atomic_add(marks[0], 10)  # Once in each thread.
        T.sync_threads()
        marks[t] += seen
    return out, marks


@on("cpu", "sm_90a", "gpu")
def test_a_range_of_threads_shares_tile_operations_and_keeps_its_own_variables(place):
    x = torch.arange(96.0).view(4, 24)
    out, marks = one_warp_reduces(x.to(place.device))
    assert torch.equal(out.cpu(), x.sum(1))
    assert marks.tolist() == [641] + [1] * 31 + [7] * 64


def test_a_wait_that_nothing_ends_raises():
    @T.prim_func
    def stuck(x: T.Tensor((8,))):
        with T.Kernel(1, threads=256):
            ready = T.alloc_barrier(256)
            with T.ws(0):
                T.barrier_wait(ready, 0)
                T.fill(x, 1)
            with T.ws(1):
                T.barrier_arrive(ready)

    with pytest.raises(RuntimeError, match=r"test_roles.py:\d+: deadlock"):
        tlt.compile(stuck)(torch.zeros(8))


def test_an_arrival_that_depends_on_a_threads_data_is_refused():
    @T.prim_func
    def arrives(x: T.Tensor((128,))):
        with T.Kernel(1):
            ready = T.alloc_barrier(64)
            if x[T.get_thread_binding()] > 0:
                T.barrier_arrive(ready)

    with pytest.raises(
        RuntimeError, match=r"test_roles.py:\d+: the threads of a role may disagree"
    ):
        tlt.compile(arrives).explain("gfx942")


@on("cpu", "gfx942", "gpu")
def test_each_role_has_its_own_registers(place):
    @T.prim_func
    def sums(x: T.Tensor((2, 8)), y: T.Tensor((3, 8)), counts: T.Tensor((256,), T.int32)):
        with T.Kernel(1, threads=256):
            total, count = T.alloc_fragment((8,), T.float32), T.alloc_var(T.int32)
            T.fill(total, 1)
            for role in (0, 1):
                with T.ws(role):
                    while count < role + 1:
                        for i in T.Parallel(8):
                            total[i] += x[role, i]
                        count += 1
                    T.atomic_add(y[count, :], total)
            counts[T.get_thread_binding()] = count

    x = place.randn(2, 8, dtype=torch.float32)
    y, counts = tlt.compile(sums, [1, 2])(x)
    torch.testing.assert_close(y, torch.stack([0 * x[0], 1 + x[0], 1 + 2 * x[1]]))
    assert counts.tolist() == [1] * 128 + [2] * 128


def test_a_fragment_that_roles_fill_for_themselves_and_all_read_is_refused():
    @T.prim_func
    def mixes(x: T.Tensor((8,))):
        with T.Kernel(1, threads=256):
            total = T.alloc_fragment((8,), T.float32)
            for role in (0, 1):
                with T.ws(role):
                    for i in T.Parallel(8):
                        total[i] += x[i]
            T.copy(total, x)

    with pytest.raises(RuntimeError, match=r"test_roles.py:\d+: several roles keep values"):
        tlt.compile(mixes).explain("gfx942")


def test_the_threads_that_have_not_returned_share_a_parallel_loop():
    @T.prim_func
    def counts(y: T.Tensor((8,))):
        with T.Kernel(1, threads=64):
            if T.get_thread_binding() >= 32:
                T.thread_return()
            for i in T.Parallel(8):
                y[i] += 1

    assert tlt.compile(counts, 0)().tolist() == [1] * 8
