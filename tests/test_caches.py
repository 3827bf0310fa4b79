"""How often we compile, and how much memory a call takes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import tilelang_torch as tlt
from helpers import CACHE_VARIABLE, check_attention, each, flash_attn, on, output_of, start_script
from tilelang_torch import _compiler


def new_kernels(before):
    """Another test's process may have left a kernel on disk. It counts all the same."""
    after = tlt.stats()
    return after.compiles + after.disk_hits - before.compiles - before.disk_hits


@on("cpu", "gpu")
def test_decoding_4096_tokens_compiles_at_most_four_times(place):
    # No other test has this head size, so none of its kernels is loaded yet.
    q, k, v = place.randn(1, 2, 1, 48), place.randn(1, 2, 4096, 48), place.randn(1, 2, 4096, 48)
    before = tlt.stats()
    for length in range(1, 4097):
        keys, values = k[:, :, :length], v[:, :, :length]
        if length % 2 == 0:  # As from a cache that grows by concatenation.
            keys, values = keys.contiguous(), values.contiguous()
        (check_attention if length % 511 == 0 else flash_attn)(q, keys, values)
    assert 1 <= new_kernels(before) <= 4


def attention_key(target, q, k):
    rows = q.new_empty(q.shape[:3], dtype=torch.float32)
    key = _compiler.attention_specialization((q, k, k, q, rows, rows), 1.0, False, target)
    classes = [(each.unit_dimension, each.aligned, each.whole_vectors) for each in key.tensors]
    return str((key.constants, classes))


@each("size", [20, 128])
@each("target", ["gfx942", "sm_90a", "avx2"])
def test_lengths_up_to_4096_share_few_keys(target, size):
    def tensor(length):
        return torch.empty(1, 8, length, size, dtype=torch.bfloat16, device="meta")

    tensors = [tensor(length) for length in range(1, 4097)]
    assert len({attention_key(target, tensors[0], k) for k in tensors}) == 1
    assert len({attention_key(target, q, q) for q in tensors}) <= 4


@on("cpu")
def test_threads_that_miss_together_compile_once(place):
    q, start, before = place.randn(1, 2, 30, 56), threading.Barrier(4), tlt.stats()

    def call(_):
        start.wait()
        return flash_attn(q, q, q)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(4)))
    assert new_kernels(before) == 1
    assert all(torch.equal(result, check_attention(q, q, q)) for result in results)


@on("cpu")
def test_the_simulator_is_on_for_one_thread_and_one_block(place):
    def simulated():
        _compiler.take_simulator_statistics()
        flash_attn(q, q, q)
        return _compiler.take_simulator_statistics()["matrix_instructions"] > 0

    q = place.randn(1, 2, 70, 64)
    with tlt.simulate("gfx942"), ThreadPoolExecutor(1) as pool:
        assert simulated()
        assert not pool.submit(simulated).result()
    assert not simulated()


# ---- The disk cache ----


def start_product(cache, device="cpu", **environment):
    script = f"""
        import json
        x = torch.ones(8, 64, device="{device}", dtype=torch.float16)
        assert torch.ops.tilelang.gemm(x, x.T).eq(64).all()
        print(json.dumps([tlt.stats().compiles, tlt.stats().disk_hits]))
    """
    return start_script(script, **{CACHE_VARIABLE: cache}, **environment)


def outcome(process):
    return {(1, 0): "compiled", (0, 1): "hit"}[tuple(json.loads(output_of(process)))]


@on("cpu", "gpu")
def test_a_second_process_compiles_nothing(place, tmp_path):
    cache = tmp_path / "a cache" / "für kernels"
    rivals = [start_product(cache, place.device) for _ in range(2)]
    assert "compiled" in [outcome(process) for process in rivals]
    assert outcome(start_product(cache, place.device)) == "hit"

    (entry,) = cache.iterdir()
    assert cache.stat().st_mode & 0o077 == 0
    assert {"build", "report", "gemm.log"} < {file.name for file in entry.iterdir()}


def test_a_hit_runs_no_compiler_and_another_compiler_misses(tmp_path):
    compiler, runs, cache = tmp_path / "compiler", tmp_path / "runs", tmp_path / "cache"
    script = f'#!/bin/sh\necho run >> "{runs}"\nexec "{_compiler.toolchain("generic").name}" "$@"\n'
    compiler.write_text(script)
    compiler.chmod(0o700)
    outcomes = [outcome(start_product(cache, TILELANG_TORCH_CXX=compiler)) for _ in range(2)]
    assert (outcomes, runs.read_text()) == (["compiled", "hit"], "run\n")
    compiler.write_text(script + "# A new release.\n")
    assert outcome(start_product(cache, TILELANG_TORCH_CXX=compiler)) == "compiled"


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert outcome(start_product(tmp_path / "file" / "cache")) == "compiled"


# ---- Memory ----


@on("cpu", "gpu")
def test_extra_memory_does_not_grow_with_the_product_of_the_lengths(place):
    script = f"""
        import resource
        def peak():
            if q.is_cuda:
                return torch.cuda.max_memory_allocated()
            return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        torch.set_num_threads(2)
        q = torch.randn(1, 1, 16384, 16, device="{place.device}").bfloat16()
        torch.ops.tilelang.flash_attn(q, q[:, :, :64], q[:, :, :64])
        before = peak()
        torch.ops.tilelang.flash_attn(q, q, q)
        print(peak() - before)
    """
    score_bytes = 2 * 16384**2
    assert int(output_of(start_script(script))) < score_bytes / 100
