"""Tensors of more than 2**31 elements, and running out of memory."""

import mmap
import resource
from functools import partial
from pathlib import Path

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import check_attention, check_gemm, each, flash_attn, gemm, on
from support.oracle import check_with_gradients
from support.processes import run_alone
from support.user_kernels import scale
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._families.gemm.formulas import plain_gemm

GIGABYTE = 2**30


def far_apart(place, shape, dimension):
    """Random numbers whose last index along `dimension` lies more than 2**32 elements in."""
    strides = list(torch.empty(shape).stride())
    strides[dimension] = (2**32 // (shape[dimension] - 1) // 8 + 1) * 8
    count = 2**32 + 2**20
    if place.name == "gpu":
        memory = torch.empty(count, dtype=torch.bfloat16, device=place.device)
    else:  # Only the pages that are touched take memory.
        unreserved = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
        pages = mmap.mmap(-1, 2 * count, unreserved)
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        memory = torch.frombuffer(pages, dtype=torch.bfloat16)
    return memory.as_strided(shape, strides).copy_(place.randn(*shape))


@pytest.mark.sweep(keep=1, per=["place"])
@each("dimension", [0, 1])
def test_gemm_reaches_past_32_bits(place, dimension):
    a, b = (far_apart(place, (2, 70, 64), dimension) for _ in "ab")
    check_gemm(a, b.mT)


@pytest.mark.sweep(keep=1, per=["place"])
@each("dimension", [0, 1, 2])
def test_attention_reaches_past_32_bits(place, dimension):
    x = far_apart(place, (2, 2, 70, 64), dimension)
    check_attention(x, x, x)


# ---- Whole tensors. On the CPU they take minutes, so only --whole-sweeps runs them there. ----

whole = pytest.mark.sweep(keep=0, per=[])


def need(place, gigabytes):
    if place.name == "gpu":
        free, _ = torch.cuda.mem_get_info()
    else:
        lines = Path("/proc/meminfo").read_text().splitlines()
        free = 1024 * next(int(line.split()[1]) for line in lines if "MemAvailable" in line)
    if free < gigabytes * GIGABYTE:
        pytest.skip(f"it needs {gigabytes} GB of free memory")


def huge(place, *shape):
    """Repeats a run of random numbers, whose prime length no wrapped offset is a multiple of."""
    run, count = place.randn(1_000_003), torch.Size(shape).numel()
    assert count > 2**31
    return run.repeat(count // len(run) + 1)[:count].view(shape)


@whole
@on("cpu", "gpu")
@each("transposed", [False, True])
def test_gemm_is_right_in_the_last_rows_of_a_huge_operand_and_result(place, transposed):
    need(place, 9)
    x, weight = huge(place, 2**25 + 200, 64), place.randn(64, 64)
    out = gemm(weight, x.T).T if transposed else gemm(x, weight.T)
    for rows in (slice(300), slice(-300, None)):
        accuracy.check(out[rows], plain_gemm, x[rows], weight.T)


@whole
@on("cpu", "gpu")
@each("shape", [(2**14 + 1, 16, 64, 128), (1, 1, 2**24 + 200, 128)])
def test_attention_is_right_in_the_last_rows_of_huge_queries(place, shape):
    need(place, 10)
    q = huge(place, *shape)
    k = q[:, :, -40:]
    out = flash_attn(q, k, k)
    for item in (0, -1):
        last = [x[item][None, -1:, -300:] for x in (out, q, k)]
        accuracy.check(last[0], plain_attention, last[1], last[2], last[2])


@on("gpu")
def test_training_is_right_in_the_last_head_of_huge_tensors(place):
    need(place, 52)
    x, grad_out = huge(place, 257, 64, 1024, 128), huge(place, 257, 64, 1024, 128)

    inputs = [x.detach().requires_grad_() for _ in "qkv"]
    out = flash_attn(*inputs, is_causal=True)
    results = [
        each[-1:, -1:] for each in (out.detach(), *torch.autograd.grad(out, inputs, grad_out))
    ]
    last, plain = x[-1:, -1:], partial(plain_attention, is_causal=True)
    check_with_gradients(results, plain, plain, (last, last, last), grad_out[-1:, -1:])


@on("gpu")
def test_decoding_and_a_mask_are_right_at_the_end_of_huge_tensors(place):
    need(place, 12)
    q, cache = place.randn(65, 8, 1, 128), huge(place, 65, 8, 2**15, 128)
    accuracy.check(flash_attn(q, cache, cache)[-1:], plain_attention, q[-1:], *[cache[-1:]] * 2)
    del cache
    x, mask = place.randn(1, 1, 47000, 64), huge(place, 47000, 47000) > -1
    out = flash_attn(x, x, x, mask)
    accuracy.check(out[:, :, -200:], plain_attention, x[:, :, -200:], x, x, mask[-200:])


# ---- Running out of memory ----


def run_out_of_memory(device):
    x = torch.randn(64, 64, device=device).bfloat16()
    check_gemm(x, x.T)
    if device.type == "cpu":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + 4 * GIGABYTE
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    tall = x[:1].expand(2**20, 64)
    many = tall.expand(2**10, 8, -1, -1)
    rows = x.float()[0, 0].expand(many.shape[:3])
    narrow, one = x.to(torch.float8_e4m3fn)[:1].expand(2**20, 64), x.float()[0, 0]
    operators = torch.ops.tilelang
    for call in (
        lambda: gemm(tall, tall.T),
        lambda: operators.gemm_forward(tall, tall.T),
        lambda: operators.scaled_gemm(narrow, narrow.T, one, one),
        lambda: flash_attn(many, many, many),
        lambda: flash_attn(many.detach().requires_grad_(), many, many),
        lambda: operators.flash_attn_with_lse(many, many, many),
        lambda: tlt.flash_attn_with_kvcache(*[many.transpose(1, 2)] * 3),
        # Its result has one number for each head, so what fails is a workspace.
        lambda: operators.flash_attn_sinks_backward(
            *[many[:1].expand(2**22, -1, -1, -1)] * 2,
            *[rows[:1].expand(2**22, -1, -1)] * 2,
            *(None, x[0, :8], 1.0),
        ),
    ):
        for mode in (torch.enable_grad, torch.inference_mode):
            with pytest.raises(torch.OutOfMemoryError, match=r"^\w+ out of memory\. "), mode():
                call()
    # PyTorch's own function allocates for a user's kernel.
    with pytest.raises(RuntimeError) as pytorchs:
        torch.empty(2**20, 2**20, device=device)
    with pytest.raises(pytorchs.type, match="memory"):
        scale(one.expand(2**20, 2**20))
    check_gemm(x, x.T)


@on("cpu", "gpu")
def test_the_process_outlives_running_out_of_memory(place):
    run_alone(run_out_of_memory, place.device)
