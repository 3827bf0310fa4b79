"""flash_attn meets the accuracy rule in every place."""

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import HALF_DTYPES, amid_nan, check_attention, each, flash_attn, on

LENGTHS = [(1, 1), (63, 63), (65, 65), (1000, 1000), (1, 1000), (65, 300), (300, 63)]


def random_qkv(place, q_length, kv_length=None, size=64, batch=1, heads=2, kv_heads=None, **kind):
    kv_shape = batch, kv_heads or heads, q_length if kv_length is None else kv_length, size
    q = place.randn(batch, heads, q_length, size, **kind)
    return q, place.randn(*kv_shape, **kind), place.randn(*kv_shape, **kind)


def check_lengths(place, size, dtype, causal):
    for q_length, kv_length in LENGTHS:
        heads = 1 if place.simulated and q_length == 1000 else 3
        qkv = random_qkv(place, q_length, kv_length, size, heads=heads, dtype=dtype)
        check_attention(*qkv, is_causal=causal)


@pytest.mark.sweep(keep=1, per=["size"])
@each("causal", [False, True])
@each("dtype", HALF_DTYPES)
@each("size", [40, 64, 80, 128, 256])
def test_lengths_and_head_sizes(place, size, dtype, causal):
    check_lengths(place, size, dtype, causal)


@pytest.mark.sweep(keep=1, per=["place"])
@each("causal", [False, True])
@each("size", [40, 64, 80, 128, 256])
def test_float32(place, size, causal):
    check_lengths(place, size, torch.float32, causal)


@pytest.mark.sweep(keep=1, per=["place"])
@each("size", [1, 2, 7, 8, 16, 33, 96, 100, 160, 192, 255])
def test_unusual_head_sizes(place, size):
    check_attention(*random_qkv(place, 70, 150, size), is_causal=size % 2 == 1)


@each("causal", [False, True])
def test_batches_of_grouped_heads(place, causal):
    for kv_heads in (1, 2, 6):
        qkv = random_qkv(place, 130, batch=2, heads=6, kv_heads=kv_heads)
        check_attention(*qkv, is_causal=causal)


@each("causal", [False, True])
@each("size", [64, 128, 256])
@on("gpu")
def test_more_tiles_than_processors(place, size, causal):
    check_attention(*random_qkv(place, 2100, size=size, batch=3, heads=7), is_causal=causal)


def test_any_scale(place):
    for scale in (0.0, -0.3, 1e-60, 2.0):
        check_attention(*random_qkv(place, 70, 200), is_causal=True, scale=scale)


def test_maxima_that_keep_rising(place):
    q, k, v = random_qkv(place, 70, 600)
    ramp = torch.linspace(0.1, 12, 600, device=place.device)[:, None]
    check_attention(q, (k * ramp).to(k.dtype), v)


def test_one_key_gives_its_value(place):
    q, _, v = (3 * tensor for tensor in random_qkv(place, 1, size=16, heads=1, dtype=torch.float16))
    assert torch.equal(flash_attn(q, -q, v), v)


def test_maxima_and_sums_give_the_log_sum_exp(place):
    q, k, v = random_qkv(place, 130, 200)
    _, maxima, sums = torch.ops.tilelang.flash_attn_forward(q, k, v, None, 0.0, None, False, None)
    expected = (q.double() @ k.double().mT / 8).logsumexp(-1)
    log_sum_exp = maxima / 8 + sums.log()  # Without a float mask, maxima are not yet scaled.
    torch.testing.assert_close(log_sum_exp, expected.float(), rtol=0, atol=1e-4)


def test_a_nan_spoils_only_its_own_row(place):
    q, k, v = random_qkv(place, 70, 200)
    q[0, 1, 5, 3] = torch.nan
    assert torch.equal(flash_attn(q, k, v).isnan(), q.isnan().any(-1, keepdim=True).expand_as(q))


# Ways to hold the same values in memory.
LAYOUTS = {
    "packed": lambda tensor: tensor,
    "heads_inside": lambda tensor: tensor.transpose(1, 2).contiguous().transpose(1, 2),
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "transposed_padded": lambda tensor: amid_nan(tensor.mT, padding=-tensor.shape[2] % 8).mT,
    "padded": lambda tensor: amid_nan(tensor, padding=8),
    "odd_rows": lambda tensor: amid_nan(tensor, padding=1),
    "every_other": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    **{f"offset_{n}": lambda tensor, n=n: amid_nan(tensor, offset=n) for n in (1, 2, 3)},
}


def check_layouts(qkv, layouts, **options):
    tensors = (LAYOUTS[name](tensor) for name, tensor in zip(layouts, qkv, strict=True))
    check_attention(*tensors, **options)


def test_transposed_values(place):
    check_layouts(random_qkv(place, 62, size=128), ["packed", "packed", "transposed"])


def test_misaligned_pointers(place):
    check_layouts(random_qkv(place, 64, batch=2), ["offset_1", "offset_2", "offset_3"])


def test_nothing_outside_a_view_is_read(place):
    check_layouts(random_qkv(place, 70, 150, batch=2), ["padded"] * 3)


@pytest.mark.sweep(keep=2, per=["place"])
@each("size", [36, 64])
@each("layout", ["transposed", "transposed_padded", "odd_rows", "every_other"])
@each("operand", ["q", "k", "v"])
def test_other_strides(place, operand, layout, size):
    layouts = [layout if name == operand else "heads_inside" for name in "qkv"]
    check_layouts(random_qkv(place, 70, 150, size), layouts, is_causal=True)


def test_rows_that_end_inside_a_vector(place):
    check_attention(*(amid_nan(tensor, padding=4) for tensor in random_qkv(place, 70, 150, 36)))


def test_expanded_inputs(place):
    q, k, v = random_qkv(place, 70, 150, heads=1)
    out = check_attention(*(tensor.expand(2, 3, -1, -1) for tensor in (q, k, v)))
    assert out.is_contiguous()
    check_attention(q[:, :, :1].expand_as(q), k[:, :, :1].expand_as(k), v)


def test_the_result_has_the_order_of_q(place):
    q, k, v = place.randn(2, 70, 3, 4, 64).permute(2, 0, 3, 1, 4)  # One fused projection.
    assert check_attention(q, k, v).transpose(1, 2).is_contiguous()


@each("shape", [(65536, 8, 4, 64), (1, 65536, 10, 16)])
@on("gpu")
def test_more_blocks_than_a_grid_dimension_holds(place, shape):
    check_attention(*(torch.randn(shape, device="cuda", dtype=torch.float16) for _ in range(3)))


def test_no_keys_give_zeros(place):
    q, k, v = random_qkv(place, 70, 0)
    assert torch.equal(flash_attn(q, k, v), torch.zeros_like(q))


@each("shape", [(0, 2, 5, 64), (1, 0, 5, 64), (1, 2, 0, 64)])
@on("cpu", "gpu")
def test_an_empty_result_launches_nothing(place, shape):
    q, before = place.randn(*shape), tlt.stats()
    assert flash_attn(q, q, q).shape == shape
    assert tlt.stats() == before


@on("cpu")
def test_any_number_of_threads_gives_the_same_bits(place):
    qkv, threads = random_qkv(place, 300, heads=5), torch.get_num_threads()
    try:
        results = []
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(check_attention(*qkv, is_causal=True))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
