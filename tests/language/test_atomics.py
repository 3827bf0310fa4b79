"""Atomics other than addition."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on
from tilelang_torch import _compiler


@T.macro
def find_ends(x, ends, block):
    """The greatest of each column by tiles, and the least by elements, through shared memory."""
    row, least = T.alloc_fragment((1, 8), x.dtype), T.alloc_shared(8, x.dtype)
    T.fill(least, 99)
    for i in T.serial(16):
        T.copy(x[block * 16 + i, 0], row)
        T.atomic_max(ends[0:1, :], row)
    for i, j in T.Parallel(16, 8):
        T.atomic_min(least[j], x[block * 16 + i, j])
    T.atomic_min(ends[1, :], least)


@tlt.jit
def column_ends(single, half, long, single_ends, half_ends, long_ends):
    single: T.Tensor((48, 8), T.float32)
    half: T.Tensor((48, 8), T.bfloat16)
    long: T.Tensor((48, 8), T.int64)
    single_ends: T.Tensor((2, 8), T.float32)
    half_ends: T.Tensor((2, 8), T.bfloat16)
    long_ends: T.Tensor((2, 8), T.int64)
    with T.Kernel(3) as block:
        find_ends(single, single_ends, block)
        find_ends(half, half_ends, block)
        find_ends(long, long_ends, block)


@on("cpu", "sm_90a", "gfx942", "gpu")
def test_blocks_agree_on_the_ends_of_columns(place):
    single = torch.randn(48, 8, device=place.device) + torch.arange(-4, 4, device=place.device) * 2
    inputs = single, single.bfloat16(), (single * 2**40).long() - 2**44
    ends = [x[5].repeat(2, 1) for x in inputs]
    expected = [torch.stack([x.amax(0), x.amin(0)]) for x in inputs]
    single[5], ends[1][:] = torch.nan, torch.nan  # Each is ignored.
    column_ends(*inputs, *ends)
    for found, wanted in zip(ends, expected, strict=True):
        assert torch.equal(found, wanted)


@tlt.jit
def raise_and_mark(x, state):
    x: T.Tensor((64,), T.int32)
    state: T.Tensor((68,), T.int32)
    found = T.empty(64, T.int32)
    with T.Kernel(1):
        for i in T.Parallel(64):
            found[i] = T.atomic_max(state[i], x[i], return_prev=True)
            T.atomic_or(state[64], 1 << x[i] % 4 * 3)
            T.atomic_min(state[65], -7)
            T.atomic_min(state[66], -7)
            T.atomic_max(state[68 + i], 1000)  # Out of range.
        T.atomic_max(state[67], 9)
    return found


@on("cpu", "sm_90a", "gfx942", "gpu")
def test_an_atomic_returns_what_it_found_and_repeats_harmlessly(place):
    x = torch.arange(-32, 32, dtype=torch.int32, device=place.device)
    state = torch.full((68,), 2, dtype=torch.int32, device=place.device)
    assert raise_and_mark(x, state).tolist() == [2] * 64
    assert state.tolist() == [*x.clamp(min=2).tolist(), 0o1113, -7, -7, 9]


@tlt.jit
def mark_in_a_role(x, marks):
    x: T.Tensor((128,), T.int32)
    marks: T.Tensor((2,), T.uint32)
    with T.Kernel(1, threads=384):
        tile, full = T.alloc_shared(128, T.int32), T.alloc_barrier(128)
        t = T.get_thread_binding()
        if t >= 256:
            T.mbarrier_expect_tx(full, 512)
            T.tma_copy(x, tile, barrier=full)
            T.mbarrier_arrive(full)
        elif t < 128:
            T.mbarrier_wait_parity(full, 0)
            T.atomic_or(marks[0], T.uint32(1) << tile[t] % 2 * 31)
            T.atomic_max(marks[1], T.uint32(tile[t]) << 25)


@on("sm_90a", "gpu")
def test_unsigned_atomics_of_one_role_leave_the_others_threads_out(place):
    x = torch.arange(128, dtype=torch.int32, device=place.device)
    marks = torch.zeros_like(x[:2]).view(torch.uint32)
    mark_in_a_role(x, marks)
    assert marks.tolist() == [2**31 + 1, 127 << 25]
    assert "KERNEL(256)" in mark_in_a_role.compile(x, marks).get_kernel_source(target="gfx942")


@each("target", ["sm_90a", "gfx942"])
def test_the_vendors_compile_them(target, lacking):
    try:
        _compiler.toolchain(target)
    except RuntimeError as error:
        lacking(str(error))
    report = column_ends.compile().explain(target).compile()
    assert "registers" in report


def test_floats_have_no_bits_to_set():
    @T.prim_func
    def mark(x: T.Tensor((4,), T.float32)):
        with T.Kernel(1):
            T.atomic_or(x[0], 1)

    with pytest.raises(RuntimeError, match=r"py:\d+: atomic_or: `x` is float32"):
        tlt.compile(mark)
