"""The profiler and the autotuner of users' kernels."""

import random
import time

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on
from support.user_kernels import accumulate, make_add, matmul, scale
from tilelang_torch.autotuner import AutoTuner, set_autotune_inputs
from tilelang_torch.profiler import do_bench

QUICKLY = {"warmup": 0, "rep": 1}


def test_do_bench_gives_milliseconds():
    calls = []

    def nap():
        calls.append(time.sleep(0.002))

    assert 2 <= do_bench(nap, _n_warmup=2, _n_repeat=5, return_mode="min", device="cpu") < 100
    assert len(calls) == 2 + 2 + 5
    low, high = do_bench(nap, rep=20, quantiles=[0.2, 0.8], device="cpu")
    assert 2 <= low <= high


def test_the_profiler_compares_with_a_reference():
    profiler = make_add(100).get_profiler(tlt.TensorSupplyType.Randn)
    profiler.assert_allclose(torch.add)
    profiler.assert_consistent(2)
    assert profiler.do_bench(**QUICKLY) > 0
    with pytest.raises(AssertionError, match=r"error of result 0 is .* the rule allows"):
        profiler.assert_allclose(torch.sub)


def test_tolerances_replace_the_rule_only_where_they_are_given():
    profiler = make_add(100).get_profiler()

    def one_wrong(a, b, value=99):
        return (a + b).index_fill(0, torch.tensor([7], device=a.device), value)

    def slightly_wrong(a, b):
        return a + b + 0.005

    for reference in (one_wrong, slightly_wrong):
        with pytest.raises(AssertionError, match="the rule allows"):
            profiler.assert_allclose(reference)
    profiler.assert_allclose(slightly_wrong, atol=0.01)
    profiler.assert_allclose(one_wrong, max_mismatched_ratio=0.01)
    for tolerances in ({"max_mismatched_ratio": 0}, {"atol": 0.01}):
        with pytest.raises(AssertionError, match=r"At \(7,\) it has .*, against 99"):
            profiler.assert_allclose(one_wrong, **tolerances)
    with pytest.raises(AssertionError, match="a NaN or an infinity"):
        profiler.assert_allclose(lambda a, b: one_wrong(a, b, torch.nan), max_mismatched_ratio=0.5)


def only_in_float32(a, b):
    if a.dtype == torch.float64:
        raise NotImplementedError
    return a.float() @ b.float()


def in_other_bits(a, b):
    return a.view(torch.int16)[:, : a.shape[1]].view(torch.float16).float() @ b.float()


@each(
    "reference",
    [
        torch.matmul,
        lambda a, b: a.double() @ b.double(),
        lambda a, b: (a.bfloat16() @ b.bfloat16()).float(),
        lambda a, b: a.cpu().float() @ b.cpu().float(),
        only_in_float32,
        in_other_bits,
    ],
)
@on("cpu", "gpu")
def test_the_rule_passes_a_right_kernel_whatever_the_reference_computes_in(reference, place):
    a, b = place.randn(200, 256, dtype=torch.half), place.randn(256, 64, dtype=torch.half)
    profiler = matmul.compile(a, b).get_profiler()
    profiler.assert_allclose(reference, [a, b])

    def lacks_a_part_of_one_row(a, b):
        a[-1, :32] = 0
        return reference(a, b)

    with pytest.raises(AssertionError, match=r"in row \[199\]"):
        profiler.assert_allclose(lacks_a_part_of_one_row, [a, b])
    assert a[-1, :32].all()


@tlt.jit
def column_sums(x, block=4, columns=8):
    """Adds atomically, and leaves the result's other columns unwritten."""
    x: T.Tensor((256, 8), T.bfloat16)
    out = T.empty((1, 12), T.bfloat16)
    with T.Kernel(256 // block) as tile:
        for j in T.Parallel(columns):
            for i in range(block):
                T.atomic_add(out[0, j], x[tile + i * (256 // block), j])
    return out


@on("cpu", "gpu")
def test_the_order_of_atomics_and_unwritten_padding_are_no_faults(place):
    def reference(x):
        out = x.new_empty(1, 12)
        out[0, :8] = x.sum(0)
        return out

    x, configs = place.randn(256, 8), [{"block": 4}, {"block": 64}]
    for options in ({}, {"ref_prog": reference}):
        out = tlt.autotune(column_sums, configs=configs, **options, **QUICKLY)(x)
        assert out[0, :8].all() and not out[0, 8:].any()
    for config in configs:
        column_sums.compile(**config).get_profiler().assert_allclose(reference, [x])
    with pytest.raises(AssertionError, match="the rule allows"):
        column_sums.compile(columns=4).get_profiler().assert_allclose(reference, [x])


@tlt.jit
def double(x, total, rows=128, last=0.0, step=1):
    x: T.Tensor((128, 128))
    total: T.Tensor((1,))
    out = T.empty((128, 128))
    with T.Kernel(rows) as row:
        for j in T.Parallel(128):
            out[row, j] = 2 * x[row, j] + T.if_then_else(row * j == 127 * 127, last, 0.0)
        if row == 0:
            total[0] += step
    return out


def doubled(x, total):
    total += 1
    return 2 * x


FAULTS = [{"rows": 127}, {"last": torch.nan}, {"last": torch.inf}, {"last": 0.01}, {"step": 2}]


@each("fault", FAULTS)
def test_a_wrong_candidate_never_wins(fault):
    x, total = torch.randn(128, 128), torch.zeros(1)
    with pytest.raises(RuntimeError, match="none of the 1 configurations works"):
        tlt.autotune(double, configs=[fault], ref_prog=doubled, **QUICKLY)(x, total)
    for configs in ([fault, {"rows": 128}], [{"rows": 128}, fault]):
        with pytest.raises(RuntimeError, match="give different results"):
            tlt.autotune(double, configs=configs, **QUICKLY)(x, total)
        tuned = tlt.autotune(double, configs=configs, ref_prog=doubled, **QUICKLY)
        assert tuned.compile(x, total).config == {"rows": 128}
    assert total == 0


@each("options", [{"atol": 0.1}, {"skip_check": True}])
def test_candidates_may_differ_where_the_user_allows_it(options):
    tuned = tlt.autotune(double, configs=[{"last": 0.0}, {"last": 0.05}], **options, **QUICKLY)
    assert tuned(torch.ones(128, 128), torch.zeros(1))[0, 0] == 2


@on("cpu", "gpu")
def test_a_search_and_the_profiler_move_no_generator(place):
    def supply(parameters):
        return [torch.rand(100, device=place.device) + random.random() for _ in parameters]

    def reference(a, b):
        return a + b + 0 * torch.rand_like(a)

    def states():
        gpu = torch.cuda.get_rng_state().tolist() if place.name == "gpu" else None
        return torch.get_rng_state().tolist(), gpu, random.getstate()

    before, configs = states(), [{"block": 64}, {"block": 32}]
    for options in ({}, {"supply_prog": supply, "ref_prog": reference}):
        tlt.autotune(make_add, configs=configs, **options, **QUICKLY)(100)
    make_add(100).get_profiler().assert_allclose(reference)
    make_add(100).get_profiler().do_bench(**QUICKLY)
    assert states() == before


def test_timing_writes_to_no_tensor_of_the_caller():
    total, x = torch.zeros(8, 24)[:, ::2], torch.ones(8, 12)
    accumulate.compile(total, x, 1).get_profiler().do_bench(input_tensors=[total, x, 1], **QUICKLY)
    assert not total.any()


def test_an_option_is_obeyed_or_refused():
    inner = tlt.jit(lambda work: dawdle(64, work))
    tuner = AutoTuner.from_kernel(inner, [{"work": 2}]).set_compile_args(out_idx=1)
    assert tuner.run(**QUICKLY).kernel(torch.ones(64)).sum() == 64
    with pytest.raises(TypeError, match="out_index"):
        tuner.set_compile_args(out_index=1)
    with pytest.raises(TypeError, match="no ref_prog"):
        tuner.run(manual_check_prog=print)


ONES = torch.ones(100, 100)


def with_one(value):
    return ONES.flatten().index_fill(0, torch.tensor([7]), value).view(100, 100)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (ONES.half(), {"check_dtype": True}, "has the dtype torch.float32, but .* torch.float16"),
        (ONES.T, {"check_stride": True}, r"has the strides \(100, 1\)"),
        (ONES.to("meta"), {"check_device": True}, "has the device cpu"),
        (ONES.to_sparse(), {"check_layout": True}, "has the layout"),
        (with_one(torch.nan), {}, "a NaN or an infinity"),
        (with_one(-1), {}, "a row as a whole"),
        (with_one(1.02), {"max_mismatched_ratio": 0}, r"1 of 10000 .* At \(0, 7\)"),
        (ONES * (1 + 1j), {}, "10000 of 10000"),
    ],
)
def test_torch_assert_close_fails(other, options, message):
    with pytest.raises(AssertionError, match=message):
        tlt.testing.torch_assert_close(ONES, other, **options)


def test_torch_assert_close_passes_narrow_misses_and_knows_its_keywords():
    tlt.testing.torch_assert_close(ONES, with_one(1.02).half(), verbose=True)
    tlt.testing.torch_assert_close(ONES, with_one(-1), max_mismatched_ratio=0.001)
    tlt.testing.torch_assert_close(with_one(torch.nan), with_one(torch.nan))
    with pytest.raises(ValueError, match="rtoll"):
        tlt.testing.torch_assert_close(ONES, ONES, rtoll=0)


def test_the_profiler_needs_a_value_for_each_dynamic_size():
    profiler = scale.compile(width=12).get_profiler()
    with pytest.raises(ValueError, match="dynamic size `rows`"):
        profiler.do_bench()
    assert profiler.do_bench(**QUICKLY, dynamic_symbolic_constraints={"rows": 3}) > 0


def dawdle(size, work=1, offset=0):
    """Copies, more slowly for more `work`, and wrongly for an `offset`."""
    assert work > 0

    @T.prim_func
    def main(x: T.Tensor((size,)), out: T.Tensor((size,))):
        with T.Kernel(1):
            for i in T.Parallel(size):
                value = T.alloc_var("float32", x[i])
                for _ in range(work):
                    value = T.sqrt(value * value)
                out[i] = value + offset

    return main


CONFIGS = [{"work": 0}, {"work": 100_000}, {"work": 1, "offset": 1}, {"work": 2}]


@on("cpu", "gpu")
def test_the_fastest_right_configuration_wins_and_is_kept(place):
    def supply(parameters):
        return [torch.randn(p.shape, dtype=p.dtype.as_torch()).to(place.device) for p in parameters]

    options = {"ref_prog": torch.abs, "supply_prog": supply, "early_stop": True, **QUICKLY}
    tuned = tlt.autotune(configs=CONFIGS, **options)(tlt.jit(out_idx=1)(dawdle))
    kernel = tuned(64)
    assert kernel.config == {"work": 2}
    assert kernel.latency > 0 and kernel.ref_latency > 0
    assert tuned(64) is kernel

    launches = tlt.stats().launches
    assert tuned(64, work=1, offset=1).latency is None  # Nothing is left to choose.
    assert tlt.stats().launches == launches


def test_a_search_with_no_winner_gives_its_reasons():
    tuner = AutoTuner.from_kernel(lambda **config: dawdle(64, **config), CONFIGS[::2])
    tuner.set_compile_args(out_idx=[1]).set_profile_args(ref_prog=torch.abs)
    with pytest.raises(RuntimeError, match=r"(?s)none of the 2.*'work': 0.*'offset': 1}: the err"):
        tuner.run(**QUICKLY)
    with set_autotune_inputs(torch.ones(64)):
        result = tuner.set_profile_args(ref_prog=lambda x: 2 * x).run(**QUICKLY)
    assert result.config == {"work": 1, "offset": 1}
    assert result.kernel(torch.ones(64))[0] == 2


def test_tuning_an_eager_call_writes_to_its_tensors_once():
    tuned = tlt.autotune(accumulate, configs=[{"pass_configs": {}}], **QUICKLY)
    total, x = torch.zeros(8, 12), torch.ones(8, 12)
    tuned(total, x, 3)
    assert torch.equal(total, 3 * x)

    @tlt.autotune(configs=lambda **_: [{"block": 4}, {"block": 8}], do_not_specialize=["n"], rep=1)
    @tlt.jit
    def increment(x, block):
        n = T.const("n")
        x: T.Tensor((n,))
        with T.Kernel(T.ceildiv(n, block)) as tile:
            for i in T.Parallel(block):
                x[tile * block + i] += 1

    x = torch.zeros(20)
    increment(x)
    launches = tlt.stats().launches
    increment(x[:10])
    assert tlt.stats().launches == launches + 1
    assert x.tolist() == [2] * 10 + [1] * 10


@pytest.mark.parametrize(("kind", "mean"), [("Normal", -1), ("Randn", 0)])
def test_made_up_inputs_have_tilelangs_means(kind, mean):
    profiler = make_add(10_000).get_profiler(tlt.TensorSupplyType[kind])
    assert abs(profiler.run_once(lambda first, *_: first.float().mean()) - mean) < 0.1
