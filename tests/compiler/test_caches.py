"""How often we compile, and how much memory a call takes."""

import random
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import stand_ins
import tilelang_torch as tlt
from support.helpers import check_attention, each, flash_attn, gemm, on, output_of, start_script
from support.processes import run_alone
from support.programs import attention_program
from tilelang_torch import _compiler

MOST_TRAINING_PROGRAMS = 10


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
    _, key = attention_program(target, q, k, k)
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


def training_steps(device):
    """Batches of 1 to 16, padded to each length from 1 to 512."""
    for length in range(1, 513):
        shape = 3, 1 + length * 7 % 16, 4, length, 40
        inputs = [
            x.requires_grad_() for x in torch.empty(shape, dtype=torch.bfloat16, device=device)
        ]
        out = flash_attn(*inputs, is_causal=True)
        torch.autograd.grad(out, inputs, torch.empty_like(out))


@each("card", [("gfx942", 304), ("sm_90a", 132), ("avx2", 16)])
def test_training_on_changing_shapes_needs_few_programs(card, tmp_path, lacking):
    stand_ins.require_compiler(card[0], lacking)
    keys = _compiler.Warming(*card, bytes(tmp_path))
    _compiler.exchange_warming(keys)
    try:
        training_steps("cpu")
    finally:
        _compiler.exchange_warming(None)
    assert 2 <= len(keys.programs()) <= MOST_TRAINING_PROGRAMS


@on("gpu")
def test_training_on_changing_shapes_compiles_few_times(place):
    before = tlt.stats()
    training_steps(place.device)
    assert new_kernels(before) <= MOST_TRAINING_PROGRAMS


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


def memory_over_calls(device):
    """The bytes that the process and the device hold after each 20,000 calls."""
    x, size, memory = torch.ones(4, 64, 64, device=device).bfloat16(), random.Random(0).randint, []
    for _ in range(5):
        for _ in range(10_000):
            q, k = x[None, : size(1, 4), : size(1, 16)], x[None, :1, : size(1, 64)]
            flash_attn(q, k, k)
            depth = 8 * size(1, 8)
            gemm(x[: size(1, 4), : size(1, 16), :depth], x[0, : 8 * size(1, 8), :depth].T)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        memory.append(pages * resource.getpagesize() + torch.cuda.memory_allocated())
    return memory


@on("cpu", "gpu")
def test_100000_calls_over_changing_shapes_leave_memory_flat(place):
    first, *_, last = run_alone(memory_over_calls, place.device)
    assert last - first < 8 * 80_000  # Less than any allocation a call.
