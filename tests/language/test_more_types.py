"""The number types that the IR lacks, and the scalar functions that it derives."""

import math

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@tlt.jit
def narrow_and_widen(x, dtype):
    x: T.Tensor((4, 256), T.float32)
    codes = T.empty((4, 256), dtype)
    back = T.empty((4, 256), T.float32)
    with T.Kernel(2) as half:
        tile = T.alloc_shared((4, 128), dtype)
        T.copy(x[0, half * 128], tile)
        T.copy(tile, codes[0, half * 128])
    with T.Kernel(1):
        T.copy(codes, back)
    return codes, back


@on("cpu", "gpu")
def test_e5m2_rounds_as_pytorch_does_and_saturates(place):
    x = torch.randn(4, 256) * 2.0 ** torch.randint(-20, 18, (4, 256))
    x[0, :6] = torch.tensor([math.nan, -math.inf, -0.0, 1.125, 1.375, 2.0**-17])
    codes, back = narrow_and_widen(x.to(place.device), T.float8_e5m2)
    expected = x.clamp(-57344, 57344).to(torch.float8_e5m2).float()
    assert codes.dtype == torch.float8_e5m2
    for found in codes.float(), back:
        torch.testing.assert_close(found.cpu(), expected, atol=0, rtol=0, equal_nan=True)


def test_e8m0_rounds_up():
    x = torch.rand(4, 256).add(0.5) * 2.0 ** torch.randint(-100, 100, (4, 256))
    x[0, :3] = torch.tensor([0, 4, math.inf])
    codes, back = narrow_and_widen(x, T.float8_e8m0fnu)
    expected = x.double().log2().ceil().clamp(-127, 127).exp2().float()
    assert torch.equal(back, expected) and torch.equal(codes.float(), expected)


@on("cpu", "gfx942", "gpu")
def test_fp4_rounds_ties_to_even_and_packs_the_low_half_first(place):
    x = torch.arange(-512, 512).view(4, 256) / 64
    codes, back = narrow_and_widen(x.to(place.device), T.float4_e2m1fn)
    nearest = ((x.abs()[..., None] - E2M1).abs() + torch.arange(8) % 2 * 1e-4).argmin(-1)
    nibbles = nearest + 8 * (x < 0)
    assert torch.equal(codes.view(torch.uint8).cpu(), nibbles[:, ::2] + 16 * nibbles[:, 1::2])
    assert torch.equal(back.cpu(), E2M1[nearest] * x.sign())


def test_a_gemm_takes_int4_that_a_tensor_of_int8_packs():
    @tlt.jit
    def kernel(a):
        k = T.const("k")
        a: T.Tensor((16, k), T.int4)
        c = T.empty((16, 16), T.int32)
        with T.Kernel(1):
            tile, total = T.alloc_shared((16, k), T.int4), T.alloc_fragment((16, 16), T.int32)
            T.copy(a, tile)
            T.gemm(tile, tile, total, transpose_B=True, clear_accum=True)
            T.copy(total, c)
        return c

    a = torch.randint(-8, 8, (16, 32))
    packed = (a[:, ::2] & 15 | a[:, 1::2] << 4).to(torch.int8)
    assert torch.equal(kernel(packed), a @ a.T)
    with pytest.raises(RuntimeError, match=r"a has dtype torch\.float32"):
        kernel(packed.float())


def test_pairs_of_halves():
    def make(combine):
        @T.prim_func
        def pairs(x: T.Tensor((4,), T.bfloat16), y: T.Tensor((2,), T.bfloat16)):
            with T.Kernel():
                held = T.alloc_local((1,), T.bfloat16x2)
                held[0] = T.abs2(T.bfloat16x2(x[0], x[1]))
                held[0] = combine(held[0], T.bfloat16x2(x[2], x[3]))
                T.copy(T.view(held, (2,), T.bfloat16), y)

        return tlt.compile(pairs, -1)

    assert make(T.max2)(torch.tensor([-3, 1, 2, 1.5]).bfloat16()).tolist() == [3, 1.5]
    with pytest.raises(T.TraceError, match="is a pair"):
        make(T.max)


def test_a_store_to_half_a_byte_is_refused():
    with pytest.raises(T.TraceError, match="half a byte of `y`"):

        @T.prim_func
        def odd(y: T.Tensor((64,), T.float4_e2m1fn)):
            with T.Kernel(1):
                for i in T.Parallel(32):
                    y[i + 1] = 1


def test_derived_functions_agree_with_pytorch():
    reals = {
        T.log1p: torch.log1p,
        T.expm1: torch.expm1,
        T.tan: torch.tan,
        lambda x: T.round(T.trunc(x * 8) / 2, "ties-away-from-zero"): lambda x: (
            (x * 8).trunc() * 0.5001
        ).round(),
        T.exp10: lambda x: 10**x,
        lambda x: T.log10(T.abs(x)): lambda x: x.abs().log10(),
        lambda x: T.copysign(2, x): lambda x: 2 * x.sign(),
        lambda x: T.ieee_add(T.ieee_mul(x, x), -x * x): torch.zeros_like,
        lambda x: T.truncdiv(T.int32(x * 20), -3): lambda x: ((x * 20).trunc() / -3).trunc(),
        lambda x: T.truncmod(T.int32(x * 20), 3): lambda x: (x * 20).trunc().fmod(3),
        lambda x: T.popcount(T.int32(x < 0) * -2): lambda x: (x < 0) * 31.0,
        lambda x: T.call_extern("float16", "__float2half_rz", 1 + T.abs(x) / 2): lambda x: (
            (1024 + x.abs() * 512).floor() / 1024
        ),
    }

    @T.prim_func
    def each(x: T.Tensor((64,)), y: T.Tensor((len(reals), 64))):
        with T.Kernel(1):
            for i in T.Parallel(64):
                for row, function in enumerate(reals):
                    y[row, i] = function(x[i])

    x = torch.cat([torch.linspace(-0.93, 1.41, 60), torch.tensor([1e-3, -1e-5, 1e-9, -1e-20])])
    for row, (found, formula) in enumerate(
        zip(tlt.compile(each, -1)(x), reals.values(), strict=True)
    ):
        torch.testing.assert_close(
            found, formula(x.double()).float(), atol=0, rtol=3e-6, msg=str(row)
        )


def test_a_threads_random_stream_is_philox():
    @T.prim_func
    def draw(y: T.Tensor((2, 5), T.int64)):
        with T.Kernel(1, threads=2):
            T.rng_init(0)
            for i in T.serial(5):
                y[T.get_thread_binding(), i] = T.rng_rand()

    first, second = tlt.compile(draw, -1)().tolist()
    assert first[:4] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's own test.
    assert len({*first, *second}) == 10


@pytest.mark.parametrize("skips", [False, True])
def test_half_bytes_that_a_loop_skips_or_reads_again_are_refused(skips):
    def packs(x: T.Tensor((8,), T.int32), y: T.Tensor((8,), T.int4)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                if skips and x[i] == 0:
                    continue
                y[i] = x[i]
                x[i] = y[i]

    with pytest.raises(T.TraceError, match="half a byte" if skips else "after this loop's store"):
        T.prim_func(packs)


@pytest.mark.parametrize(
    ("dtype", "meta", "turned"), [(T.float16, T.int16, False), (T.float32, T.int8, True)]
)
def test_a_sparse_product_places_its_kept_elements(place, dtype, meta, turned):
    group = 2 if dtype == T.float32 else 4
    chosen = torch.rand(64, 64 // group, group).topk(group // 2).indices.sort().values
    kept, b = (torch.randint(-4, 5, (64, n)).to(dtype.as_torch()) for n in (32, 64))
    a = torch.zeros(64, 64 // group, group).scatter(2, chosen, kept.view(chosen.shape).float())
    nibbles = chosen[..., 0] + 4 * chosen[..., 1] if group == 4 else 4 + 10 * chosen[..., 0]
    shifts = torch.arange(0, meta.bits, 4)
    words = (nibbles.view(64, -1, len(shifts)) << shifts).sum(2).to(meta.as_torch())
    operands = [x.T.contiguous() if turned else x for x in (kept, words)]
    kept_shape, words_shape = (tuple(x.shape) for x in operands)

    @T.prim_func
    def multiplies(
        x: T.Tensor(kept_shape, dtype),
        e: T.Tensor(words_shape, meta),
        y: T.Tensor((64, 64), dtype),
        out: T.Tensor((64, 64)),
    ):
        with T.Kernel(1):
            tiles = [T.alloc_shared(each.shape, each.dtype) for each in (x, e, y)]
            total = T.alloc_fragment((64, 64), T.float32)
            for tensor, tile in tuple(zip((x, e, y), tiles, strict=True)):
                T.copy(tensor, tile)
            T.gemm_sp(*tiles, total, turned, turned, clear_accum=True)
            T.copy(total, out)

    out = tlt.compile(multiplies, 3)(*(x.to(place.device) for x in (*operands, b)))
    assert torch.equal(out.cpu(), a.flatten(1) @ b.float())


@tlt.jit
def count_far(total, step: T.int64):
    total: T.Tensor((2,), T.int64)
    with T.Kernel(3):
        part = T.alloc_shared(1, T.int64)
        T.clear(part)
        for _ in T.Parallel(128):
            T.atomic_add(part[0], step)
            T.atomic_add(total[0], -step)
        T.atomic_add(total[1], part[0])


@on("cpu", "sm_90a", "gfx942", "gpu")
def test_atomic_adds_of_int64_carry_past_32_bits(place):
    total, step = torch.zeros(2, dtype=torch.int64, device=place.device), 2**40 + 2**31 + 1
    count_far(total, step)
    assert total.tolist() == [-384 * step, 384 * step]
