"""Programs on which an optimisation, ours or ptxas's, could change the result."""

import pytest
import torch
import torch.nn.functional as F

import tilelang_torch as tlt
import tilelang_torch.language as T
from support import wgmma_operands
from support.helpers import check_attention, each, flash_attn, on, unadapted
from support.programs import build_flash_attn
from tilelang_torch import _compiler
from tilelang_torch._base import ranking

BY_ROWS = T.GemmWarpPolicy.FullRow


@pytest.mark.parametrize(("blocks", "length"), [(1, 128), (4, 64), (2, 256)])
def test_the_quotient_of_an_integer_with_one_value(place, blocks, length):
    @tlt.jit
    def count_steps():
        out = T.empty((blocks,), T.int32)
        with T.Kernel(blocks) as block:
            end = T.min((block + 1) * 128, length)
            out[block] = T.ceildiv(end, 64)
        return out

    found = count_steps().tolist()
    assert found == [min((block + 1) * 128, length) // 64 for block in range(blocks)]


def test_a_quotient_is_rounded_up_at_the_end_of_its_type(place):
    @tlt.jit
    def quotients(x):
        x: T.Tensor((2,), T.int32)
        out = T.empty((2,), T.int32)
        with T.Kernel(1):
            out[0], out[1] = T.ceildiv(x[0], 64), T.ceildiv(7, x[1])
        return out

    x = torch.tensor([2**31 - 1, -2], dtype=torch.int32, device=place.device)
    assert quotients(x).tolist() == [2**25, -3]


@each("reads_back", [False, True])
@on("cpu", "gfx942", "sm_90a", "sm_80", "gpu")
def test_a_running_maximum_that_only_some_warps_pass(place, reads_back):
    @tlt.jit
    def best_step(x):
        x: T.Tensor((4, 256, 8), T.float32)
        out = T.empty((256,), T.int32)
        with T.Kernel(1, threads=256):
            scores, when = T.alloc_fragment((256, 8), T.float32), T.alloc_shared((256,), T.int32)
            top, best = T.alloc_fragment((256,), T.float32), T.alloc_fragment((256,), T.float32)
            seen = T.alloc_fragment((256,), T.int32)
            T.fill(best, -1)
            for step in T.serial(4):
                T.copy(x[step, :, :], scores)
                T.reduce_max(scores, top, dim=1)
                for i in T.Parallel(256):
                    if top[i] > best[i]:
                        when[i] = step
                for i in T.Parallel(256):
                    if top[i] > best[i]:
                        best[i] = top[i]
                        if reads_back:
                            seen[i] = when[i]
            T.copy(seen if reads_back else when, out)
        return out

    x = torch.rand(4, 256, 8)
    x[0, :64] = 2  # These rows' warps never find a larger value.
    assert best_step(x.to(place.device)).tolist() == x.amax(2).argmax(0).tolist()


# ---- A gemm's left operand in registers ----


def chained_gemms(stages, operand):
    """`operand` says how the first gemm's left operand lasts from step to step."""

    @T.prim_func
    def chain(
        q: T.Tensor((3, 64, 64), T.float16),
        k: T.Tensor((3, 256, 64), T.float16),
        out: T.Tensor((3, 64, 64), T.float32),
    ):
        with T.Kernel(3) as block:
            held, left, weights = (T.alloc_fragment((64, 64), T.float16) for _ in range(3))
            scores, total = (T.alloc_fragment((64, 64), T.float32) for _ in range(2))
            keys, values = (T.alloc_shared((64, 64), T.float16) for _ in range(2))
            T.copy(q[block, 0, 0], held)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=stages):
                T.copy(k[block, step * 64, 0], keys)
                if operand == "copied":
                    T.copy(held, left)
                if operand == "replaced" and step == 2:
                    T.copy(q[(block + 1) % 3, 0, 0], held)
                first = left if operand == "copied" else held
                T.gemm(first, keys, scores, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                for i, j in T.Parallel(64, 64):
                    weights[i, j] = T.max(scores[i, j], 0)
                T.copy(k[block, step * 64, 0], values)
                T.gemm(weights, values, total, policy=BY_ROWS)
            T.copy(total, out[block, 0, 0])

    return tlt.compile(chain, -1)


OPERANDS = each("operand", ["held", "copied", "replaced"])


@OPERANDS
@each("stages", [0, 2])
def test_an_operand_outlasts_a_step(place, stages, operand):
    q, k = (torch.randint(-2, 3, (3, rows, 64)).double() for rows in (64, 256))
    later = q.roll(-1, 0) if operand == "replaced" else q
    expected = sum(
        (left @ keys.mT).relu() @ keys for left, keys in zip((q, later), k.chunk(2, 1), strict=True)
    )
    out = chained_gemms(stages, operand)(*(x.to(place.device, torch.float16) for x in (q, k)))
    assert torch.equal(out.cpu().double(), expected)


@on("sm_90a", "gpu")
def test_a_tile_is_not_refilled_while_a_load_from_it_is_under_way(place):
    @tlt.jit
    def sums(x):
        x: T.Tensor((8, 64, 64), T.float32)
        out = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=512):
            tile, total = T.alloc_shared((64, 64), "float"), T.alloc_fragment((64, 64), "float")
            T.clear(total)
            for step in T.Pipelined(8, num_stages=1):
                T.copy(x[step, 0, 0], tile)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += tile[j, i]
            T.copy(total, out)
        return out

    x = torch.randint(9, (8, 64, 64)).float().to(place.device)
    with unadapted():
        assert "tma_load(tile" in sums.compile(x).get_kernel_source(target="sm_90a")
        assert torch.equal(sums(x), x.sum(0).T)


def held_queries(call):
    task = ranking.task_of(call)
    return ranking.trial(_compiler.Trial(task, task.chosen() | {"stages": 1, "held_operands": 1}))


@on("sm_90a", "gpu")
def test_attention_that_holds_its_queries_in_a_loop_of_one_stage(place):
    q, k, v = place.randn(1, 2, 4, 128), place.randn(1, 2, 1100, 128), place.randn(1, 2, 1100, 128)
    with held_queries(lambda: flash_attn(q, k, v)):
        check_attention(q, k, v)


@OPERANDS
@each("stages", [0, 2])
def test_the_machine_code_keeps_that_operand(nvrtc, stages, operand):
    source = chained_gemms(stages, operand).explain("sm_90a").source
    assert wgmma_operands.faults_in(source) == []


def test_the_machine_code_keeps_those_queries(nvrtc):
    q, k = (torch.empty(1, 2, n, 128, dtype=torch.bfloat16, device="meta") for n in (4, 1100))
    with tlt.simulate("sm_90a"):
        trial = held_queries(
            lambda: flash_attn(*(torch.empty_like(x, device="cpu") for x in (q, k, k)))
        )
    with trial:
        kernel = build_flash_attn("sm_90a", q, k, k).kernels[0]
    assert "wgmma_rs_bf16" in kernel.source and "q_tile_held" in kernel.source
    assert wgmma_operands.faults_in(kernel.source) == []


def test_the_check_of_machine_code_sees_what_ptxas_does_unaided(nvrtc):
    if nvrtc not in ("NVRTC 12.8", "NVRTC 12.9", "NVRTC 13.0"):
        pytest.skip(f"{nvrtc} keeps operands by itself")
    with unadapted():
        lines = chained_gemms(0, "held").explain("sm_90a").source.splitlines()
    unaided = [line for line in lines if not line.strip().startswith("keep_operand<")]
    assert "a loop overwrites the operand" in wgmma_operands.faults_in("\n".join(unaided))[0]


@on("gfx942", "sm_90a", "gpu")
def test_what_follows_one_side_of_a_tile_moves_only_if_it_is_harmless(place):
    @tlt.jit
    def compare(labels, divisor: T.int32):
        labels: T.Tensor((100,), T.int32)
        out = T.empty((64, 128), T.int32)
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((64, 128), T.int32)
            for i, j in T.Parallel(64, 128):
                tile[i, j] = labels[i] == labels[j] and j // T.max(divisor, 1) > i
                if divisor != 0:
                    tile[i, j] += j // divisor
            T.copy(tile, out)
        return out

    labels = torch.randint(3, (100,), dtype=torch.int32, device=place.device)
    padded, j = torch.cat([labels, labels.new_zeros(28)]), torch.arange(128, device=place.device)
    for divisor in (0, 3):
        kept = (padded[:64, None] == padded) & (j // max(divisor, 1) > j[:64, None])
        assert torch.equal(compare(labels, divisor), (kept + (j // 3 if divisor else 0)).int())
    assert "of_column" in compare.compile(labels, 3).explain("sm_90a").source


@each("stages", [1, 2])
@on("sm_90a", "gpu")
def test_a_loop_loads_an_addend_through_a_ring(place, stages):
    @tlt.jit
    def biased(x, w, bias):
        x: T.Tensor((64, 64), T.float16)
        w: T.Tensor((300, 64), T.float16)
        bias: T.Tensor((300, 64), T.float16)
        out = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=128):
            x_tile, w_tile = [T.alloc_shared((64, 64), T.float16) for _ in range(2)]
            product, total = [T.alloc_fragment((64, 64), T.float32) for _ in range(2)]
            added = T.alloc_fragment((64, 64), T.float16)
            T.copy(x, x_tile)
            T.clear(total)
            for step in T.Pipelined(5, num_stages=stages):
                T.copy(w[step * 64, 0], w_tile)
                T.gemm(x_tile, w_tile, product, transpose_B=True, clear_accum=True)
                T.copy(bias[step * 64, 0], added)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += T.max(product[i, j] + added[j, i], 0)
            T.copy(total, out)
        return out

    x, w, bias = (torch.randint(-2, 3, (n, 64)).to(place.device).half() for n in (64, 300, 300))
    w_steps, bias_steps = (F.pad(each, (0, 0, 0, 20)).float().view(5, 64, 64) for each in (w, bias))
    expected = (w_steps @ x.float().T + bias_steps).relu().sum(0).T
    assert torch.equal(biased(x, w, bias), expected)
    assert "fills `bias_ring` by TMA" in biased.compile(x, w, bias).explain("sm_90a").report
    with unadapted():
        report = biased.compile(x, w, bias).explain("sm_90a").report
    assert ("`w_tile` has a second slot" in report) == (stages == 1)
