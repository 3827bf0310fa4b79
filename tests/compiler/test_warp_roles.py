"""What Hopper's warps do for one another: they take turns, and idle ones start the others' stores.

Also gemms that share their instructions, or are turned. The inputs are small integers, so every
result is exact.
"""

import re

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from examples.kernels.flash_attention_backward import flash_attention_backward
from support.helpers import each, on, unadapted
from tilelang_torch import _compiler

SERVER, TURNS = "arrive_threads<160>", "take turns at the gemms"
LENGTH = 300


def numbers(*shape, device="cpu"):
    return torch.randint(-1, 2, shape).to(device, torch.float16)


@tlt.jit
def exchange(threads, stages=2, wanders=False):
    """Each step's product goes through shared memory, so that all warps can multiply it again."""
    rows, columns = threads // 2, threads // 4

    @T.prim_func
    def main(
        x: T.Tensor((LENGTH, 64), T.float16),
        w: T.Tensor((rows, 64), T.float16),
        y: T.Tensor((rows, columns), T.float16),
        out: T.Tensor((LENGTH, columns), T.float32),
    ):
        with T.Kernel(1, threads=threads):
            x_tile = T.alloc_shared((64, 64), T.float16)
            w_tile, turned = [T.alloc_shared((rows, 64), T.float16) for _ in range(2)]
            y_tile = T.alloc_shared((rows, columns), T.float16)
            first = T.alloc_fragment((rows, 64), T.float32)
            second = T.alloc_fragment((64, columns), T.float32)
            row = T.alloc_var(T.int32, 0)
            T.copy(w, w_tile)
            T.copy(y, y_tile)
            for step in T.Pipelined(T.ceildiv(LENGTH, 64), num_stages=stages):
                T.copy(x[step * 64, 0], x_tile)
                T.gemm(w_tile, x_tile, first, transpose_B=True, clear_accum=True)
                T.copy(first, turned)
                T.gemm(turned, y_tile, second, transpose_A=True, clear_accum=True)
                T.atomic_add(out[T.max(row, 0) if wanders else step * 64, 0], second)
                row += 64

    return main


def operands(threads, device="cpu"):
    shapes = (LENGTH, 64), (threads // 2, 64), (threads // 2, threads // 4)
    out = torch.zeros(LENGTH, threads // 4, device=device)
    return [*(numbers(*shape, device=device) for shape in shapes), out]


@each(("threads", "stages"), [(128, 2), (256, 1), (256, 3), (384, 2)])
@on("sm_90a", "gpu")
def test_a_loop_that_exchanges_and_stores_is_exact(place, threads, stages):
    x, w, y, out = operands(threads, place.device)
    kernel = exchange(threads, stages)
    kernel(x, w, y, out)
    assert torch.equal(out, x.float() @ w.float().T @ y.float())
    assert SERVER in kernel.explain("sm_90a").source


@on("sm_90a", "gpu")
def test_a_store_to_a_computed_place_stays_with_its_warps(place):
    x, w, y, out = operands(256, place.device)
    kernel = exchange(256, wanders=True)
    kernel(x, w, y, out)
    assert torch.equal(out, x.float() @ w.float().T @ y.float())
    assert SERVER not in kernel.explain("sm_90a").source


@each("size", [64, 128])
def test_the_plain_backward_takes_turns_and_has_servers(size):
    kernel = flash_attention_backward(1, 1, 4096, size, True, "bfloat16", 8192 // size, 128)
    explanation = kernel.explain("sm_90a")
    assert TURNS in explanation.report
    assert SERVER in explanation.source


def test_no_turn_and_no_meeting_with_a_server_can_go():
    with unadapted():
        explanation = exchange(256, 1).explain("sm_90a")
    assert TURNS in explanation.report
    program = explanation._ir, explanation._specialization
    (kernel,) = _compiler.build(*program, "sm_90a", binaries=False).kernels
    body, tensors = kernel.body, operands(256)
    kernel.simulate(body, tensors, [], 1)
    # Both sides of a barrier go together, so that the fault is a race and no deadlock.
    for barrier in (r"<256>\(2\)", r"<256>\(3\)", r"<160>\((\(warp >> 2\) \+ 7|warp - 2)\)"):
        edited, count = re.subn(rf"\w+_threads{barrier};", "", body)
        assert count >= 2
        with pytest.raises(RuntimeError, match="simulated kernel"):
            kernel.simulate(edited, tensors, [], 1)


@tlt.jit
def halves(order, width, from_registers):
    """Products of one left operand with several tiles, in the given order."""

    @T.prim_func
    def main(
        x: T.Tensor((64, 256), T.float16),
        y: T.Tensor((3, 256, width), T.float16),
        out: T.Tensor((3, 64, width), T.float32),
    ):
        with T.Kernel(1):
            left = (T.alloc_fragment if from_registers else T.alloc_shared)((64, 64), T.float16)
            tiles = [T.alloc_shared((64, width), T.float16) for _ in range(3)]
            totals = [T.alloc_fragment((64, width), T.float32) for _ in range(3)]
            for total in totals:
                T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(x[0, step * 64], left)
                for part in tuple(sorted(set(order))):
                    T.copy(y[part, step * 64, 0], tiles[part])
                for part in order:
                    T.gemm(left, tiles[part], totals[part])
            for part, total in enumerate(totals):
                T.copy(total, out[part, 0, 0])

    return main


@each(
    ("order", "width", "from_registers"),
    [((0, 1), 64, True), ((1, 0), 32, False), ((0, 1, 2), 64, False), ((0, 1, 1, 2), 16, True)],
)
@on("sm_90a", "gpu")
def test_gemms_of_one_left_operand_share_their_instructions(place, order, width, from_registers):
    x, y = numbers(64, 256, device=place.device), numbers(3, 256, width, device=place.device)
    out = torch.empty(3, 64, width, device=place.device)
    kernel = halves(order, width, from_registers)
    kernel(x, y, out)
    times = torch.tensor([order.count(part) for part in range(3)], device=place.device)
    assert torch.equal(out, x.float() @ y.float() * times[:, None, None])
    is_wide = f"_f16<{2 * width}, " in kernel.explain("sm_90a").source
    assert is_wide == (len(set(order)) == len(order))  # An accumulator has only one partner.


@tlt.jit
def product(rows, columns, threads, n, by_columns, dtype):
    """Tiles of `rows` by `columns`, which overhang the result on both sides."""
    strides = (1, LENGTH + 4) if by_columns else (n, 1)

    @T.prim_func
    def main(
        x: T.Tensor((LENGTH + 4, 64), T.float16),
        y: T.Tensor((64, 136), T.float16),
        out: T.StridedTensor((LENGTH + 4, n), strides, dtype),
    ):
        tiles = T.ceildiv(LENGTH + 4, rows), T.ceildiv(n, columns)
        with T.Kernel(*tiles, threads=threads) as (down, across):
            left = T.alloc_shared((rows, 64), T.float16)
            right = T.alloc_shared((64, columns), T.float16)
            total = T.alloc_fragment((rows, columns), T.float32)
            T.copy(x[down * rows, 0], left)
            T.copy(y[0, across * columns], right)
            T.gemm(left, right, total, clear_accum=True)
            T.copy(total, out[down * rows, across * columns])

    return main


@each(
    ("tile", "n", "by_columns", "dtype"),
    [
        ((176, 128, 256), 136, False, torch.float16),
        ((176, 128, 256), 136, True, torch.float16),
        ((16, 128, 128), 136, False, torch.bfloat16),
        ((96, 64, 128), 131, False, torch.float16),
        ((48, 64, 128), 136, False, torch.float32),
        ((64, 112, 128), 136, True, torch.float16),
    ],
)
@on("sm_90a", "gpu")
def test_wgmma_takes_any_rows_and_stores_them_either_way(place, tile, n, by_columns, dtype):
    x, y = numbers(LENGTH + 4, 64, device=place.device), numbers(64, 136, device=place.device)
    out = torch.empty(n, LENGTH + 4, dtype=dtype, device=place.device)
    out = out.T if by_columns else out.view(LENGTH + 4, n)
    kernel = product(*tile, n, by_columns, dtype)
    kernel(x, y, out)
    assert torch.equal(out.float(), x.float() @ y[:, :n].float())
    report = kernel.explain("sm_90a").report
    assert "uses wgmma" in report and ("as its transpose" in report) == (tile[0] % 64 != 0)
    assert ("TMA stores" in report) == (n % 8 == 0 and dtype != torch.float32)
