"""Attention on huge scores, empty loops, and the shapes that decoding packs and splits."""

import math
from functools import partial

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import tilelang_torch as tlt
from support.helpers import check_attention, deterministic_algorithms, each, flash_attn, on
from support.oracle import check_training, with_gradients
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention

attention = tlt.scaled_dot_product_attention


@pytest.mark.sweep(keep=1, per=["place"])
@each("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_equal_scores_of_any_size_give_equal_weights(place, dtype):
    v = place.randn(1, 1, 60, 64, dtype=dtype)
    for size in (10, 1000, 2e4, 6e4):
        q, value = torch.full_like(v, size), v.clone().requires_grad_()
        out = attention(q, q, value)
        out.backward(torch.ones_like(out))
        torch.testing.assert_close(out, v.float().mean(2, keepdim=True).expand_as(v).to(dtype))
        torch.testing.assert_close(value.grad, torch.ones_like(v))


def test_rows_with_large_and_small_shifts_side_by_side(place):
    q, k, v = place.randn(3, 1, 1, 300, 64)
    q[:, :, ::7] *= 512
    check_attention(q, k, v)


def test_scores_far_below_zero_that_keep_rising(place):
    q, k, v = place.randn(3, 1, 1, 600, 64)
    q[..., 0], k[..., 0] = 16, torch.linspace(-60, -20, 600)
    check_attention(q[:, :, :70], k, v)


@on("cpu", "gpu")
def test_gradients_of_rows_that_are_almost_one_hot(place):
    """A shift that lagged 24 bits behind its row's largest score would fail one call in three."""
    for _ in range(8):
        q, k, v = place.randn(3, 1, 2, 400, 64, dtype=torch.bfloat16)
        check_training(q * 32, k, v)


def test_an_infinite_key_spoils_no_gradient_of_the_values(place):
    q, k, v = place.randn(3, 1, 1, 70, 64)
    k[0, 0, 5, 0] = -math.inf
    v.requires_grad_()
    attention(q.abs() + 1, k, v).backward(torch.ones_like(v))
    assert v.grad.isfinite().all()
    assert not v.grad[0, 0, 5].any()


def test_key_blocks_that_no_query_sees(place):
    k, v = place.randn(2, 1, 2, 400, 64)
    check_training(place.randn(1, 2, 65, 64), k, v, is_causal=True)


@on("gfx942", "sm_90a", "gpu")
def test_the_unused_end_of_a_route_is_never_followed(place):
    q, k, v = place.randn(3, 2, 1, 200, 64)
    mask = torch.ones(2, 1, 1, 200, dtype=torch.bool, device=place.device)
    mask[0], mask[1, ..., 60:] = False, False
    with deterministic_algorithms():  # New integer tensors then hold their largest value.
        out, *gradients = with_gradients(attention, (q, k, v, mask), torch.ones_like(q))
    assert all(each.isfinite().all() and not each[0].any() for each in (out, *gradients))


@on("cpu", "sm_90a", "gpu")
def test_a_causal_call_with_an_expanded_mask(place):
    q, k, v = place.randn(3, 1, 2, 400, 64)
    padding = torch.ones(400, dtype=torch.bool, device=place.device)
    padding[130:260] = False
    both = padding & torch.ones(400, 400, dtype=torch.bool, device=place.device).tril()
    gradient = place.randn(1, 2, 400, 64)
    expanded = padding.expand(1, 2, 400, 400)
    ours = with_gradients(partial(flash_attn, is_causal=True), (q, k, v, expanded), gradient)
    torch.testing.assert_close(ours, with_gradients(flash_attn, (q, k, v, both), gradient))


@each("keys", [1, 130, 1500])
def test_decoding_with_grouped_heads(place, keys):
    q, (k, v) = place.randn(1, 8, 1, 64), place.randn(2, 1, 2, keys, 64)
    out = check_attention(q, k, v)
    assert torch.equal(attention(q, k, v, causal_lower_right(1, keys), enable_gqa=True), out)


def test_decoding_with_a_mask_for_each_head(place):
    q, (k, v) = place.randn(2, 4, 1, 64), place.randn(2, 2, 2, 700, 64)
    mask = place.random_mask(2, 4, 1, 700)
    mask[0, 1], mask[1, :, :, :400] = False, False
    accuracy.check(flash_attn(q, k, v, mask), plain_attention, q, k, v, mask)
