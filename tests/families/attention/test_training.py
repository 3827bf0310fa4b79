"""The backward pass and masks, on the inputs where attention kernels tend to fail."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import tilelang_torch as tlt
from support.helpers import DTYPES, amid_nan, deterministic_algorithms, each, on
from support.oracle import check_training, with_gradients
from tilelang_torch import _compiler
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention, rounding_terms

attention = tlt.scaled_dot_product_attention


def test_a_row_that_sees_no_key(place):
    q, (k, v) = place.randn(1, 2, 6, 8), place.randn(2, 1, 2, 10, 8)
    mask = place.random_mask(6, 10)
    mask[-1] = False
    out, dq, *_ = check_training(q, k, v, mask)
    assert not out[:, :, -1].any()
    assert not dq[:, :, -1].any()


@pytest.mark.sweep(keep=1, per=[])
def test_a_row_of_the_lowest_float(place):
    q, k, v = place.randn(3, 1, 1, 3, 4, dtype=torch.float32)
    mask = torch.zeros(3, 3, device=place.device)
    mask[0] = torch.finfo(torch.float32).min
    out, *_ = check_training(q, k, v, mask)
    torch.testing.assert_close(out[:, :, 0], v.mean(2))


@pytest.mark.sweep(keep=1, per=[])
def test_leading_key_blocks_that_are_all_hidden(place):
    behind = torch.arange(600)[:, None] - torch.arange(600)
    mask = torch.where((behind >= 0) & (behind < 10), 0, -math.inf).to(place.device)
    check_training(*place.randn(3, 1, 1, 600, 2, dtype=torch.float32), mask)


def test_values_that_are_a_transposed_view(place):
    q, k, v = place.randn(3, 1, 2 if place.simulated else 16, 62, 128)
    check_training(q, k, v.mT.contiguous().mT)


def test_misaligned_pointers(place):
    qkv = place.randn(3, 1 if place.simulated else 6, 4, 64, 64)
    check_training(*(amid_nan(tensor, offset) for offset, tensor in enumerate(qkv, 1)))


@pytest.mark.sweep(keep=1, per=["place"])
@each("value_size", [40, 72, 80, 96])
def test_a_value_size_unlike_the_key_size(place, value_size):
    q, k = place.randn(2, 1, 2, 130, 128)
    check_training(q, k, place.randn(1, 2, 130, value_size), deterministic=True)


@pytest.mark.sweep(keep=2, per=[])
@each("deterministic", [False, True])
def test_gradients_of_one_element_whose_sums_cancel(place, deterministic):
    q, k = (
        place.randn(1, 1, 400, 1, dtype=torch.float16),
        place.randn(1, 1, 4, 1, dtype=torch.float16),
    )
    k[:, :, :2] = 64 * torch.tensor([[1.0], [-1.0]])
    v = place.randn(1, 1, 4, 8, dtype=torch.float16)
    v[:, :, 1] = v[:, :, 0]
    check_training(q / 16384, k, v, deterministic=deterministic)


def test_one_key(place):
    q, k, v = 3 * place.randn(3, 1, 1, 1, 16, dtype=torch.float16)
    for key in (k, -q):
        assert torch.equal(check_training(q, key, v)[0], v)


@each("shape", [(65536, 8, 4, 64), (1, 65536, 10, 16)])
@on("gpu")
def test_more_blocks_than_a_grid_dimension_holds(place, shape):
    check_training(*torch.randn(3, *shape, device="cuda", dtype=torch.float16))


@pytest.mark.sweep(keep=1, per=["place"])
@each("many", ["batches", "heads"])
@on("cpu", "gfx942", "sm_90a")
def test_many_short_sequences(place, many):
    """The simulator gets only more of them than an H100 has processors."""
    count = 133 if place.simulated else 65537
    leading = (count, 1) if many == "batches" else (1, count)
    q, k, v = (place.randn(1, 1, 2, 64).repeat(*leading, 1, 1) for _ in range(3))
    results = with_gradients(attention, (q, k, v), v)
    first = with_gradients(attention, (q[:1, :1], k[:1, :1], v[:1, :1]), v[:1, :1])
    assert all(torch.equal(x, one.expand_as(x)) for x, one in zip(results, first, strict=True))


@pytest.mark.sweep(keep=2, per=[])
@each("causal", [False, True])
def test_grouped_heads_over_several_blocks(place, causal):
    for q_length, kv_length in [(300, 300), (65, 400), (400, 63)]:
        q, (k, v) = place.randn(1, 4, q_length, 64), place.randn(2, 1, 2, kv_length, 64)
        check_training(q, k, v, is_causal=causal, enable_gqa=True)


@pytest.mark.sweep(keep=1, per=["place"])
@each("size", [64, 128, 256])
def test_float32(place, size):
    check_training(*place.randn(3, 1, 2, 150, size, dtype=torch.float32), is_causal=True)


@pytest.mark.sweep(keep=1, per=[])
def test_float32_with_steep_weights(place):
    """The gradient of a weight near 1 is a small difference, which shows a biased product."""
    for _ in range(4 if place.simulated else 30):
        q, k, v = (18 * torch.rand(4, 4, length, 8).to(place.device) - 9 for length in (3, 6, 6))
        check_training(q, k, v, is_causal=True, dropout_p=0.5)


@each("dtype", DTYPES)
@each("size", [64, 128, 256])
@on("gpu")
def test_more_tiles_than_processors(place, size, dtype):
    check_training(*place.randn(3, 3, 7, 2100, size, dtype=dtype), is_causal=True)


def test_a_nan_in_a_hidden_block_is_not_read(place):
    q, (k, v) = place.randn(1, 2, 70, 64), place.randn(2, 1, 2, 1024, 64)
    mask = (torch.arange(1024, device=place.device) >= 600).expand(70, -1).contiguous()
    out, *_ = check_training(q, k, v, mask)
    k[:, :, :512] = v[:, :, :512] = torch.nan
    results = with_gradients(lambda *qkv: attention(*qkv, mask), (q, k, v), q)
    assert torch.equal(results[0], out)
    assert all(gradient.isfinite().all() for gradient in results[1:])


@on("gfx942", "sm_90a")
def test_hidden_blocks_cost_no_matrix_instructions(place):
    def instructions(visible_keys):
        mask = (torch.arange(1024) < visible_keys).expand(128, -1).contiguous()
        _compiler.take_simulator_statistics()
        with_gradients(lambda *qkv: attention(*qkv, mask), (q, k, v), q)
        return _compiler.take_simulator_statistics()["matrix_instructions"]

    q, (k, v) = place.randn(1, 1, 128, 64), place.randn(2, 1, 1, 1024, 64)
    assert 0 < instructions(256) <= instructions(1024) / 4


@pytest.mark.sweep(keep=1, per=[])
def test_deterministic_results_repeat_bit_for_bit(place):
    def run(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        return with_gradients(lambda *x: attention(*x, 0.25, enable_gqa=True), inputs, inputs[0])

    length, threads = 3000 if place.name == "gpu" else 260, torch.get_num_threads()
    q, (k, v) = place.randn(2, 2, length, 64), place.randn(2, 2, 1, length, 64)
    inputs = q, k, v, place.randn(length, length)  # Each gradient is a sum over several blocks.
    try:
        with deterministic_algorithms():
            first, *others = (run(count) for count in ([1, 3] if place.simulated else [1, 2, 3, 3]))
    finally:
        torch.set_num_threads(threads)
    for results in others:
        torch.testing.assert_close(results, first, rtol=0, atol=0)


@on("cpu", "gpu")
def test_changing_shapes_compile_little(place):
    before = tlt.stats()
    for length in [*range(1, 20), 63, 64, 65, 127, 200, 511, 512]:
        batch = 1 + length % 3
        qkv = place.randn(batch, length, 3, 2, 64).permute(2, 0, 3, 1, 4)
        mask = place.random_mask(batch, 1, length, length)
        with_gradients(attention, (*qkv, mask), qkv[0])
    after = tlt.stats()
    assert after.compiles + after.disk_hits - before.compiles - before.disk_hits <= 10


@on("gpu")
def test_memory_at_length_131072(place):
    def peak_and_results(function):
        torch.cuda.reset_peak_memory_stats()
        results = with_gradients(lambda *qkv: function(*qkv, is_causal=True), (q, k, v), grad_out)
        return torch.cuda.max_memory_allocated(), [x[:, :, -256:].clone() for x in results]

    q, k, v, grad_out = torch.randn(4, 1, 8, 131072, 128, device="cuda", dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs, _ = peak_and_results(torch.nn.functional.scaled_dot_product_attention)
    ours, results = peak_and_results(attention)
    print(f"peak memory: {ours / 2**20:.0f} MiB, and PyTorch's flash {theirs / 2**20:.0f} MiB")
    assert ours <= 1.25 * theirs

    # The last keys are seen only by the last queries, so a few rows give a whole reference.
    def tail(precision):
        def formula(*qkv):
            return plain_attention(*qkv, is_causal=True, diagonal=131072 - 256)

        inputs = [precision(tensor) for tensor in (q[:, :, -256:], k, v, grad_out[:, :, -256:])]
        return [x[:, :, -256:] for x in with_gradients(formula, inputs[:3], inputs[3])]

    plain, exact = tail(torch.clone), tail(accuracy.in_float64)
    accuracy.check_result(results[0], plain[0], exact[0])
    wide = (tensor.double() for tensor in (grad_out[:, :, -256:], exact[0], q[:, :, -256:], k))
    terms = rounding_terms(*wide, is_causal=True, diagonal=131072 - 256)
    accuracy.check_gradients(results[1:], plain[1:], exact[1:], [x[..., -256:] for x in terms])


@pytest.mark.sanitizer
@each("case", ["plain", "causal", "bool mask", "float mask and dropout", "odd sizes", "float32"])
@on("gpu")
def test_ragged_shapes(place, case):
    sizes = {"odd sizes": (33, 7), "causal": (128, 128)}.get(case, (64, 64))
    dtype = torch.float32 if case == "float32" else torch.bfloat16
    for q_length, kv_length, deterministic in [(1, 1, False), (67, 131, False), (131, 197, True)]:
        q = place.randn(2, 4, q_length, sizes[0], dtype=dtype)
        k, v = (place.randn(2, 2, kv_length, size, dtype=dtype) for size in sizes)
        options = {
            "causal": {"bias": causal_lower_right(q_length, kv_length)},
            "bool mask": {"mask": place.random_mask(2, 1, q_length, kv_length)},
            "float mask and dropout": {"mask": place.randn(q_length, kv_length), "dropout_p": 0.3},
        }.get(case, {})
        check_training(q, k, v, enable_gqa=True, deterministic=deterministic, **options)
