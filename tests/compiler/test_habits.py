"""Programs written for TileLang's compiler keep their results when this one adapts them."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from examples.kernels.linear_attention import linear_attention
from support.helpers import each, on
from tilelang_torch import _compiler

HOPPER = on("sm_90a", "gpu")


def numbers(place, *shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape).to(place.device, dtype)


def explained(kernel, *arguments, **sizes):
    return kernel.compile(*arguments, **sizes).explain("sm_90a")


@tlt.jit
def product(a, b, threads=128, stages=0, depth=32):
    m, n, k = T.const("m, n, k")
    a: T.Tensor((m, k), T.float16)
    b: T.Tensor((k, n), T.float16)
    out = T.empty((m, n), T.float32)
    with T.Kernel(n // 64, m // 128, threads=threads) as (x, y):
        left, right = (
            T.alloc_shared((128, depth), "float16"),
            T.alloc_shared((depth, 64), "float16"),
        )
        total = T.alloc_fragment((128, 64), T.float32)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, depth), num_stages=stages):
            for i, j in T.Parallel(128, depth):
                left[i, j] = a[y * 128 + i, step * depth + j]
            T.copy(b[step * depth, x * 64], right)
            T.gemm(left, right, total)
        T.copy(total, out[y * 128, x * 64])
    return out


@HOPPER
@each(("threads", "k"), [(128, 120), (64, 160)])
def test_a_plain_product_gets_copies_stages_and_deeper_steps(place, threads, k):
    a, b = numbers(place, 128, k), numbers(place, k, 64)
    assert torch.equal(product(a, b, threads), a.float() @ b.float())
    report = explained(product, a, b, threads).report
    assert "is a copy into `left`" in report and "this loop has two stages" in report
    assert ("steps are merged" in report) == (k == 120)
    assert ("which has 4 slots" in report) == (threads == 64)


def test_a_large_product_shares_its_processor_and_its_operands():
    report = explained(product, m=4096, n=4096, k=4096, threads=256).report
    assert "the block has 128 threads" in report and "blocks share a processor" in report
    assert "blocks start in bands" in report


def test_a_grid_of_unknown_size_keeps_its_stages():
    kernel = linear_attention.compile(key_size=128, value_size=64, stages=4)
    assert "blocks share a processor" not in kernel.explain("sm_90a").report


@HOPPER
def test_a_loop_keeps_a_rounding_that_a_copy_would_not_make(place):
    @tlt.jit
    def rounded(x, rows):
        x: T.Tensor((16, 64), T.float32)
        rows: T.Tensor((16,), T.int32)
        out = T.empty((2, 16, 64), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared((16, 64), T.float32)
            for i, j in T.Parallel(16, 64):
                out[0, i, j] = T.bfloat16(x[i, j])
            for i, j in T.Parallel(16, 64):
                tile[i, j] = T.bfloat16(x[rows[i], j])
            T.copy(tile, out[1, :, :])
        return out

    x, rows = torch.randn(16, 64).to(place.device), torch.randperm(16).to(place.device, torch.int32)
    assert torch.equal(rounded(x, rows), torch.stack([x, x[rows]]).bfloat16().float())


@HOPPER
def test_a_load_after_a_store_outside_the_tensor_gives_zero(place):
    @T.prim_func
    def relay(short: T.Tensor((40,)), long: T.Tensor((64,))):
        with T.Kernel(1):
            for i in T.Parallel(64):
                short[i] = 3
                long[i] = short[i]

    short, long = (torch.ones(size, device=place.device) for size in (40, 64))
    tlt.compile(relay)(short, long)
    assert long.tolist() == [3] * 40 + [0] * 24


@HOPPER
def test_tiles_that_only_carry_values_go_or_shrink(place):
    @tlt.jit
    def mix(x, gains):
        x: T.Tensor((4, 1024), T.bfloat16)
        gains: T.Tensor((4,), T.float32)
        out = T.empty((1024,), T.float32)
        with T.Kernel(1, threads=64):
            tile, outgoing = T.alloc_shared((4, 256), "float"), T.alloc_shared((256,), "float")
            rows, total = T.alloc_fragment((4, 256), "float"), T.alloc_fragment((256,), "float")
            for step in T.Pipelined(4, num_stages=2):
                T.copy(x[0, step * 256], tile)
                T.copy(tile, rows)
                for j in T.Parallel(256):
                    total[j] = 0
                    for i in T.serial(4):
                        total[j] += gains[i] * rows[i, j]
                T.copy(total, outgoing)
                T.copy(outgoing, out[step * 256])
        return out

    x, gains = numbers(place, 4, 1024, dtype=torch.bfloat16), numbers(place, 4, dtype=torch.float32)
    assert torch.equal(mix(x, gains), gains @ x.float())
    report = explained(mix, x, gains).report
    assert "reads `rows` at its source" in report and "`outgoing` stays in registers" in report
    assert "`tile` stays bfloat16" in report and "cp.async fills `tile`" in report


@HOPPER
def test_a_producer_follows_variables_and_a_tile_with_two_uses(place):
    @tlt.jit
    def from_first(a, b, starts, sums):
        a: T.Tensor((1, 2, 1, 64, 256), T.float16)
        b: T.Tensor((256, 64), T.float16)
        starts: T.Tensor((2,), T.int32)
        sums: T.Tensor((2, 64), T.float32)
        out = T.empty((64, 64), T.float32)
        with T.Kernel(1):
            left, right = (T.alloc_shared((64, 64), T.float16) for _ in "ab")
            total, added = T.alloc_fragment((64, 64), "float"), T.alloc_shared((64,), "float")
            first = T.alloc_var(T.int32, 192)
            for i in T.serial(2):
                first = T.min(first, starts[i] * 64)
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[0, step, 0, :, 0:64], left)
                T.copy(b[first + step * 64, 0], right)
                T.copy(sums[step, :], added)
                T.gemm(left, right, total)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += added[j]
            T.copy(total, left)
            T.copy(b[0, 0], right)
            T.gemm(left, right, total, clear_accum=True)
            T.copy(total, out)
        return out

    a, b = numbers(place, 1, 2, 1, 64, 256), numbers(place, 256, 64)
    starts = torch.tensor([2, 1], dtype=torch.int32, device=place.device)
    sums = numbers(place, 2, 64, dtype=torch.float32)
    total = (a[0, :, 0, :, :64].float() @ b[64:192].view(2, 64, 64).float()).sum(0) + sums.sum(0)
    assert torch.equal(from_first(a, b, starts, sums), total @ b[:64].float())
    report = explained(from_first, a, b, starts, sums).report
    assert "declined TMA" not in report and "`left_2` stays in registers" in report
    assert "fills `added` by TMA" in report


@HOPPER
@each("threads", [32, 128])
def test_loads_under_a_branch_on_data_go_by_cp_async_together(place, threads):
    @tlt.jit
    def chosen(a, b, wanted):
        a: T.Tensor((3, 64, 32), T.float16)
        b: T.Tensor((3, 32, 64), T.float16)
        wanted: T.Tensor((3,), T.int32)
        out = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=threads):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total, flags = T.alloc_fragment((64, 64), "float"), T.alloc_shared((3,), T.int32)
            T.copy(wanted, flags)
            T.clear(total)
            for step in T.serial(3):
                if flags[step] > 0:
                    T.copy(a[step, :, :], left)
                    for i, j in T.Parallel(64, 64):
                        total[i, j] *= 2
                    T.copy(b[step, :, :], right)
                    T.gemm(left, right, total)
            T.copy(total, out)
        return out

    a, b = numbers(place, 3, 64, 32), numbers(place, 3, 32, 64)
    wanted = torch.tensor([1, 0, 1], dtype=torch.int32, device=place.device)
    products = a.float() @ b.float()
    assert torch.equal(chosen(a, b, wanted), 2 * products[0] + products[2])
    passes = explained(chosen, a, b, wanted).passes
    (early,) = (text for name, text in passes.items() if name.endswith("load_early"))
    assert early.index("-> right via") < early.index("* 2.0")


@on("sm_90a", "sm_80")
def test_a_pipelined_loop_leaves_an_inner_loops_first_copy_in_place(place):
    @tlt.jit
    def sums(x):
        x: T.Tensor((3, 3, 8, 64), T.float32)
        out = T.empty((3, 64, 8), T.float32)
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_shared((8, 64), "float"), T.alloc_fragment((64, 8), "float")
            for outer in T.Pipelined(3, num_stages=2):
                for inner in T.Pipelined(3, num_stages=2):
                    T.copy(x[outer, inner, :, :], tile)
                    for i, j in T.Parallel(64, 8):
                        total[i, j] += tile[j, i]
                T.copy(total, out[outer, :, :])
        return out

    x = numbers(place, 3, 3, 8, 64, dtype=torch.float32)
    assert torch.equal(sums(x), x.sum(1).cumsum(0).mT)


@HOPPER
@each("width", [64, 62])
def test_neighbours_are_added_as_one_vector_only_within_a_row(place, width):
    @T.prim_func
    def add(x: T.Tensor((8, 64)), out: T.Tensor((8, width))):
        with T.Kernel(2):
            for i, j in T.Parallel(8, 64):
                T.atomic_add(out[i, j], x[i, j])

    x = numbers(place, 8, 64, dtype=torch.float32)
    out, kernel = torch.ones(8, width, device=place.device), tlt.compile(add)
    kernel(x, out)
    assert torch.equal(out, 1 + 2 * x[:, :width])
    assert ("atomic_add_vector<4>" in kernel.explain("sm_90a").source) == (width == 64)


@tlt.jit
def with_roles(a, b, lead=0, by_threads=False):
    """The producer is `lead` steps ahead, and has a loop of its own."""
    a: T.Tensor((128, 320), T.float16)
    b: T.Tensor((320, 64), T.float16)
    out = T.empty((128, 64), T.float32)
    with T.Kernel(1, threads=384):
        left, right = (
            T.alloc_shared((2, 128, 64), "float16"),
            T.alloc_shared((2, 64, 64), "float16"),
        )
        total = T.alloc_fragment((128, 64), T.float32)
        full, free = T.alloc_barrier([128, 128]), T.alloc_barrier([256, 256])
        t = T.get_thread_binding()
        if t < 256:
            T.clear(total)
            for step in T.serial(5):
                T.barrier_wait(full[step % 2], step // 2 % 2)
                T.gemm(left[step % 2, :, :], right[step % 2, :, :], total)
                T.barrier_arrive(free[step % 2])
            T.copy(total, out)
        else:
            for step in T.serial(-lead, 5 - lead):
                turn = step + lead
                T.barrier_wait(free[turn % 2], turn // 2 % 2 ^ 1)
                T.tma_copy(a[0, turn * 64], left[turn % 2, :, :], barrier=full[turn % 2])
                if by_threads:
                    for j in T.serial(32):
                        row, column = (t - 256) // 2, t % 2 * 32 + j
                        right[turn % 2, row, column] = b[turn * 64 + row, column]
                else:
                    T.tma_copy(b[turn * 64, 0], right[turn % 2, :, :], barrier=full[turn % 2])
                T.barrier_arrive(full[turn % 2])
    return out


@on("cpu", "sm_90a", "gpu")
@each(("lead", "by_threads"), [(0, False), (0, True), (1, False)])
def test_roles_become_one_loop_where_their_steps_match(place, lead, by_threads):
    a, b = numbers(place, 128, 320), numbers(place, 320, 64)
    assert torch.equal(with_roles(a, b, lead, by_threads), a.float() @ b.float())
    report = explained(with_roles, a, b, lead, by_threads).report
    assert "uses wgmma" in report and ("the roles take turns" in report) == (lead > 0)
    assert ("fills `left` by TMA" in report) == (lead == 0)


@pytest.mark.parametrize(
    ("store", "is_whole"),
    [
        ("copy f -> y[both // 2, both % 2 * 64 +: 64]", True),
        ("copy f -> y[both // 2, both // 4 * 64 +: 64]", False),
        ("copy f -> y[both // 2, both % 2 * 64 +: 64] atomic", False),
        ("if both < 7 { copy f -> y[both // 2, both % 2 * 64 +: 64] }", False),
        ("if thread // 32 == 1 { copy f -> y[both // 2, both % 2 * 64 +: 64] }", True),
        ("if thread // 32 == 2 { copy f -> y[both // 2, both % 2 * 64 +: 64] }", False),
        ("y[both // 2, both % 2 * 64 + thread] = 1.0", True),
        ("if thread % 2 == 0 { y[both // 2, both % 2 * 64 + thread] = 1.0 }", False),
    ],
)
def test_only_a_tensor_that_is_surely_set_whole_starts_without_zeros(store, is_whole):
    ir = f"""program p {{
      tensor y: float32[4, 128] strides [128, 1]
      kernel p grid [both < 8] threads 64 as thread {{
        fragment f: float32[64]
        fill f, 1.0
        {store}
      }}
    }}"""
    assert _compiler.overwritten_tensors(ir) == [is_whole]


@tlt.jit
def product_twice(a, b):
    """The second store overwrites half of the first, so neither can go by TMA."""
    a: T.Tensor((64, 16), T.float16)
    b: T.Tensor((16, 64), T.float16)
    out = T.empty((90, 72), T.float16)
    with T.Kernel(1):
        left, right = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 64), "float16")
        total = T.alloc_fragment((64, 64), T.float32)
        T.copy(a, left)
        T.copy(b, right)
        T.gemm(left, right, total, clear_accum=True)
        T.copy(total, out[0, 0])
        T.copy(total, out[32, 16])
    return out


@HOPPER
def test_lanes_exchange_an_unstaged_result_into_vectors(place):
    a, b = numbers(place, 64, 16), numbers(place, 16, 64)
    total = (a.float() @ b.float()).half()
    expected = total.new_zeros(90, 72)
    expected[:64, :64], expected[32:, 16:] = total, total[:58, :56]
    assert torch.equal(product_twice(a, b), expected)
    assert "store_global<8>(out" in explained(product_twice, a, b).source
