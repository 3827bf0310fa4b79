"""What the tracer expands into plainer IR, checked by its results in every place.

Each test packs several constructs into one kernel, since compiling is what costs.
"""

import math

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on
from tilelang_torch.carver.arch import driver


def whole_numbers(place, *shape, dtype=torch.float32):
    """Small enough that every sum and product here is exact."""
    return torch.randint(-3, 4, shape).to(place.device, dtype)


def test_while_break_and_continue(place):
    @tlt.jit
    def walk(x):
        n = T.const("n")
        x: T.Tensor((n,), "int32")
        out = T.empty((4, n), "int32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                value, steps = T.alloc_var("int32", x[i]), T.alloc_var("int32")
                while value != 1:
                    value = 3 * value + 1 if value % 2 == 1 else value // 2
                    steps += 1
                out[0, i] = steps

                total = T.alloc_var("int32")
                for j in range(i, n):
                    if x[j] % 3 == 0:
                        continue
                    elif x[j] > 20:
                        if j > i:
                            break
                        total -= 100
                    total += x[j]
                out[1, i] = total

                root = T.alloc_var("int32")
                while True:
                    if (root + 1) ** 2 > x[i]:
                        break
                    root += 1
                out[2, i] = root

                with T.While(root < 100):
                    if root % 4 == 3:
                        T.loop_break()
                    root += 1
                out[3, i] = root
        return out

    def collatz(value):
        return 0 if value == 1 else 1 + collatz(3 * value + 1 if value % 2 else value // 2)

    def total(i):
        kept = [(j, value) for j, value in enumerate(x) if j >= i and value % 3]
        end = next((j for j, value in kept if value > 20 and j > i), len(x))
        return sum(value - 100 * (value > 20) for j, value in kept if j < end)

    x = [7, 27, 1, 22, 6, 5, 9, 25, 4, 16]
    roots = [math.isqrt(value) for value in x]
    expected = [list(map(collatz, x)), list(map(total, range(10))), roots, [r | 3 for r in roots]]
    assert walk(torch.tensor(x, dtype=torch.int32, device=place.device)).tolist() == expected


def test_a_pipelined_loop_that_breaks_and_a_symbolic_clear(place):
    @tlt.jit
    def products(x, last: T.int32):
        x: T.Tensor((4, 64, 64), "float16")
        out = T.empty((64, 64))
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            for step in T.Pipelined(4, num_stages=2):
                T.copy(x[step, :, :], tile)
                T.gemm(tile, tile, total, clear_accum=step == 0)
                if step == last:
                    break
            T.copy(total, out)
        return out

    x = whole_numbers(place, 4, 64, 64, dtype=torch.half)
    for last in (0, 2, 7):
        assert torch.equal(products(x, last), (x.float() @ x.float())[: last + 1].sum(0))


def test_single_threads(place):
    @tlt.jit
    def reverse_and_sum(x):
        x: T.Tensor((2, 64, 4))
        out, where = T.empty((2, 64)), T.empty((2, 16, 4), "int32")
        with T.Kernel(2, threads=(4, 16)):
            column, row, _ = T.get_thread_bindings()
            block, thread = T.get_block_binding(), row * 4 + column
            sums = T.alloc_shared(64, "float32")
            mine = T.alloc_local(4, "float32")
            for i in T.vectorized(4):
                mine[i] = x[block, thread, i]
            sums[thread] = mine[0] + mine[1] + mine[2] + mine[3]
            T.sync_threads()
            out[block, thread] = sums[63 - thread]
            where[block, row, column] = 100 * row + column
        return out, where

    x = whole_numbers(place, 2, 64, 4)
    out, where = reverse_and_sum(x)
    assert torch.equal(out, x.sum(2).flip(1))
    assert torch.equal(where[1].cpu(), (100 * torch.arange(16)[:, None] + torch.arange(4)).int())


def test_views(place):
    @tlt.jit
    def views(x):
        x: T.Tensor((16, 64), "float16")
        sums, square = T.empty((16, 4)), T.empty((32, 32))
        words, octets = T.empty((16, 32), "int32"), T.empty((3, 1024), "uint8")
        negated = T.empty((16, 64), "float16")
        with T.Kernel(1):
            held = T.alloc_fragment((16, 64), "float32")
            tile = T.alloc_shared((16, 64), "float16")
            total = T.alloc_fragment((32, 32), "float32")
            T.copy(x, held)
            T.reduce_sum(T.reshape(held, (16, 4, 16)), sums, dim=2)
            T.copy(x, tile)
            T.gemm(
                T.reshape(tile, (32, 32)),
                T.Tensor((32, 32), "float16", x.data),
                total,
                clear_accum=True,
            )
            T.copy(total, square)
            pairs = T.view(tile, (16, 32), "int32")
            T.copy(pairs, words)
            T.copy(T.view(x, (2, 1024), "uint8")[0, 0], octets)  # Its last row is out of range.
            for i, j in T.Parallel(16, 32):
                pairs[i, j] ^= -0x7FFF8000
            T.copy(tile, negated)
        return sums, square, words, octets, negated

    x = whole_numbers(place, 16, 64, dtype=torch.half)
    sums, square, words, octets, negated = views(x)
    assert torch.equal(sums, x.float().view(16, 4, 16).sum(2))
    assert torch.equal(square, x.float().view(32, 32) @ x.float().view(32, 32))
    assert torch.equal(words, x.view(torch.int32))
    assert torch.equal(octets[:2], x.view(torch.uint8).view(2, 1024))
    assert not octets[2].any()
    assert torch.equal(negated, -x)


def test_prefix_sums_and_maxima_that_keep_a_nan(place):
    @tlt.jit
    def scans(x, holed):
        x: T.Tensor((6, 37))
        holed: T.Tensor((6, 37))
        along, back, tops, sizes = T.empty((6, 37)), T.empty((6, 37)), T.empty(6), T.empty(6)
        with T.Kernel(1):
            tile = T.alloc_shared((6, 37), "float32")
            held = T.alloc_fragment((6, 37), "float32")
            row = T.alloc_fragment(6, "float32")
            T.copy(x, held)
            T.reduce_abssum(held, row)
            T.copy(row, sizes)
            T.cumsum(held, tile, dim=1)
            T.copy(tile, along)
            T.cumsum(held, reverse=True)
            T.copy(held, back)
            T.copy(holed, held)
            T.reduce_max(held, row, nan_propagate=True)
            T.copy(row, tops)
        return along, back, tops, sizes

    x = whole_numbers(place, 6, 37)
    holed = x.clone()
    holed[2, 30], holed[3, 0] = math.nan, math.inf
    expected = x.cumsum(1), x.flip(0).cumsum(0).flip(0), holed.amax(1), x.abs().sum(1)
    torch.testing.assert_close(scans(x, holed), expected, atol=0, rtol=0, equal_nan=True)


def test_reducers(place):
    @tlt.jit
    def reduced(x):
        x: T.Tensor((3, 16, 24))
        rows, columns, everything = T.empty((16, 24)), T.empty(24), T.empty(2)
        with T.Kernel(1):
            by_row = T.alloc_reducer(16, "float32", replication="all")
            by_column = T.alloc_reducer(24, "float32", op="max")
            by_parity = T.alloc_reducer(2, "float32")
            T.fill(by_row, 1)
            T.reducer_init(by_parity, 5)
            for step in range(3):
                for i, j in T.Parallel(16, 24):
                    by_row[i] += x[step, i, j]
                    T.reducer_update(by_column[j], x[step, i, j] - 9)
                    T.reducer_update(by_parity[j % 2], x[step, i, j])
            T.finalize_reducer(by_row)
            T.finalize_reducer(by_column, columns)
            T.finalize_reducer(by_parity, everything)
            for i, j in T.Parallel(16, 24):
                rows[i, j] = by_row[i] + j
        return rows, columns, everything

    x = whole_numbers(place, 3, 16, 24)
    rows, columns, everything = reduced(x)
    assert torch.equal(rows, x.sum((0, 2))[:, None] + 1 + torch.arange(24, device=x.device))
    assert torch.equal(columns, x.amax((0, 1)) - 9)
    assert torch.equal(everything, x.view(-1, 2).sum(0) + 5)


def test_persistent_blocks_visit_each_tile_once_and_atomics_count(place):
    processors = driver.get_num_sms() + 3

    @tlt.jit
    def visit(visits, tickets, counter):
        m, n = T.dynamic("m, n")
        visits: T.Tensor((2, m, n), "int32")
        tickets: T.Tensor((100,), "int32")
        counter: T.Tensor((1,), "int32")
        with T.Kernel(processors) as block:
            for b, i, j in T.Persistent([2, m, n], processors, block, group_size=4):
                T.atomic_add(visits[b, i, j], 1)
            for _, _ in T.grid(2, 3):
                T.atomic_add(visits[0, 0, 0:2], 10)
        with T.Kernel(2):
            for _ in T.Parallel(50):
                T.atomic_add(tickets[T.atomic_add(counter[0], 1, return_prev=True)], 1)

    visits, tickets, counter = (
        torch.zeros(shape, dtype=torch.int32, device=place.device) for shape in ((2, 3, 10), 100, 1)
    )
    visit(visits, tickets, counter)
    assert visits.flatten().tolist() == [1 + 60 * processors] * 2 + [1] * 58
    assert (tickets.tolist(), counter.item()) == ([1] * 100, 100)


def test_run_time_extents_and_unequal_slices(place):
    @tlt.jit
    def ragged(x, out, stop: T.int32):
        m, n = T.dynamic("m, n")
        x: T.Tensor((m, n))
        out: T.Tensor((4, m, n))
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((8, 128), "float32")
            for i, j in T.Parallel(m, stop):
                out[0, i, j] = x[i, j] + 1
            T.copy(x[0:4, :], tile)
            T.copy(tile, out[1, 0 : stop // 20, :])
            T.copy(tile, out[2, 1:3, 0:5])
            T.fill(out[3, 1:m, 2:stop], 7)

    x = whole_numbers(place, 9, 100)
    out, expected = torch.zeros(2, 4, 9, 100, device=place.device)
    ragged(x, out, 99)
    expected[0, :, :99] = x[:, :99] + 1
    expected[1, :4], expected[2, 1:3, :5], expected[3, 1:, 2:99] = x[:4], x[:2, :5], 7
    ragged(x, out[:], 0)
    assert torch.equal(out, expected)


def test_given_layouts_change_no_result_on_chip_and_permute_a_tensor(place):
    by_columns = T.Fragment((64, 64), forward_thread_fn=lambda i, j: i // 32 * 64 + j)
    swizzled = T.Layout((64, 64), lambda i, j: [i, j ^ (i % 8 * 8)])

    @tlt.jit
    def laid_out(x):
        x: T.Tensor((60, 64), "float16")
        out = T.empty((60, 64))
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            doubled = T.alloc_fragment((64, 64), "float32")
            blocked = T.Layout(out.shape, lambda i, j: [j // 8, i, j % 8])
            T.annotate_layout({tile: swizzled, doubled: by_columns, out: blocked})
            T.copy(x[0, 0], tile)
            T.gemm(tile, tile, total, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64, loop_layout=by_columns):
                doubled[i, j] = 2 * total[i, j]
            T.copy(doubled, out[0, 0])
        return out

    x = whole_numbers(place, 60, 64, dtype=torch.half)
    expected = torch.nn.functional.pad(2 * x.float() @ x.float().T, (0, 4))
    assert torch.equal(laid_out(x).view(8, 60, 8), expected.view(60, 8, 8).transpose(0, 1))
    if place.simulated:
        cells = laid_out.compile(x).explain().layout("doubled").text().splitlines()
        second_half = "w1.L3.r1" if place.name == "gfx942" else "w2.L3.r1"
        assert cells[2 + 33].split()[1 + 3] == second_half


def test_scalar_functions(place):
    functions = [
        *[(getattr(T, name), getattr(torch, name)) for name in ["erf", "sigmoid", "sin", "cos"]],
        *[(getattr(T, name), getattr(torch, name)) for name in ["ceil", "round", "trunc"]],
        (lambda x: 2.5**x, lambda x: 2.5**x),
        (lambda x: T.pow(T.abs(x), -0.5), lambda x: x.abs() ** -0.5),
        (lambda x: T.max(x, -x, 1), lambda x: x.abs().clamp(min=1)),
        (lambda x: T.isinf(1 / x), lambda x: x == 0),
        (lambda x: T.isfinite(T.log(x)), lambda x: x > 0),
        (lambda x: T.reinterpret("float16", T.int32(x > 0) * 15 << 10), lambda x: x > 0),
    ]

    @tlt.jit
    def apply(x):
        x: T.Tensor((17,))
        out = T.empty((len(functions), 17))
        with T.Kernel(1):
            for number, (function, _) in enumerate(functions):
                for i in T.Parallel(17):
                    out[number, i] = function(x[i])
        return out

    x = torch.linspace(-4, 4, 17, device=place.device)
    expected = torch.stack([reference(x).float() for _, reference in functions])
    torch.testing.assert_close(apply(x), expected, atol=1e-5, rtol=1e-5)


@on("cpu", "gfx942", "sm_90a")  # A failed assertion would end a real GPU's context.
def test_print_and_assert(place, capfd):
    @tlt.jit
    def noisy(x):
        n = T.dynamic("n")
        x: T.Tensor((n, 2), "int32")
        assert n % 2 == 0 and not n > 6, "rows come in a few pairs"
        with T.Kernel(1):
            tile = T.alloc_fragment((2, 2), "float32")
            T.copy(x[0, 0], tile)
            T.print(tile)
            T.print(n * 3, msg='a "quoted" {} 100%')
            assert x[0, 0] >= 0

    noisy(torch.tensor([[1, 2], [3, 4]], dtype=torch.int32))
    printed = sorted(capfd.readouterr().out.splitlines())
    assert printed[0] == 'a "quoted" { } 100% = 6'
    assert [(line[:10], float(line[12:])) for line in printed[1:]] == [
        (f"tile[{i}, {j}]", 2 * i + j + 1) for i in (0, 1) for j in (0, 1)
    ]
    with pytest.raises(RuntimeError, match=r"test_language\.py:\d+: `x\[0, 0\] >= 0` is false"):
        noisy(torch.full((2, 2), -1, dtype=torch.int32))
    for rows in (3, 8):
        with pytest.raises(AssertionError, match=rf"py:\d+: rows come in a few pairs.*{rows}"):
            noisy(torch.zeros(rows, 2, dtype=torch.int32))
