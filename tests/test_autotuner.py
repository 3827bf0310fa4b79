"""The profiler and the autotuner of users' kernels."""

import time

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from helpers import on
from tilelang_torch.autotuner import AutoTuner, set_autotune_inputs
from tilelang_torch.profiler import do_bench
from user_kernels import accumulate, make_add, scale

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
    with pytest.raises(AssertionError, match=r"differs from the reference in \d+ of 100"):
        profiler.assert_allclose(torch.sub)

    def one_wrong(a, b):
        return (a + b).index_fill(0, torch.tensor([7], device=a.device), 99)

    profiler.assert_allclose(one_wrong)
    with pytest.raises(AssertionError, match=r"At \(7,\) it has .*, against 99"):
        profiler.assert_allclose(one_wrong, max_mismatched_ratio=0)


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
    with pytest.raises(RuntimeError, match=r"(?s)none of the 2.*'work': 0.*'offset': 1}: result 0"):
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
