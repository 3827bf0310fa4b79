"""`flash_attn_with_lse`, and the backward from merged results."""

import math
from functools import partial

import pytest
import torch

from support.helpers import each, flash_attn, on, our_kernels
from support.oracle import check_with_gradients, with_gradients
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention, plain_log_sum_exp

with_lse = torch.ops.tilelang.flash_attn_with_lse
backward_from_lse = torch.ops.tilelang.flash_attn_backward_from_lse


@pytest.mark.sweep(keep=2, per=[])
@each("masked", [False, True])
def test_the_log_sum_exp_has_a_gradient(place, masked):
    q, k, v = (place.randn(1, 2, length, 32) for length in (40, 70, 70))
    inputs = q, k, v, place.randn(40, 70) if masked else None

    def ours(q, k, v, mask):
        out, lse = with_lse(q, k, v, mask, scale=0.3)
        return torch.cat([out, lse[..., None]], -1)

    def plain(q, k, v, mask):
        out = plain_attention(q, k, v, mask, scale=0.3)
        return torch.cat([out, plain_log_sum_exp(q, k, mask, scale=0.3)[..., None]], -1)

    grad = place.randn(1, 2, 40, 33).float()
    with our_kernels():
        results = with_gradients(ours, inputs, grad)
    exact = with_gradients(plain, list(map(accuracy.in_float64, inputs)), grad.double())
    torch.testing.assert_close(results[0][..., -1], exact[0][..., -1].float())
    accuracy.check_gradients(results[1:], with_gradients(plain, inputs, grad)[1:], exact[1:])


@pytest.mark.sweep(keep=2, per=[])
@each("shape", [(2, 40, 1), (2, 1, 1), (1,)])
def test_a_mask_with_one_column_has_a_gradient_through_it_and_beside_sinks(place, shape):
    q, k, v = (place.randn(1, 2, length, 32) for length in (40, 150, 150))
    inputs = q, k, v.abs(), place.randn(*shape), 4 + place.randn(2)

    def ours(q, k, v, mask, sinks):
        out, lse = with_lse(q, k, v, mask, sinks=sinks)
        return out + lse[..., None].to(out.dtype)

    def plain(q, k, v, mask, sinks):
        out = plain_attention(q, k, v, mask, sinks=sinks)
        return out + plain_log_sum_exp(q, k, mask, sinks=sinks)[..., None].to(out.dtype)

    grad_out = place.randn(*q.shape).abs()  # So that no sum cancels.
    with our_kernels():
        results = with_gradients(ours, inputs, grad_out)
    check_with_gradients(results, plain, plain, inputs, grad_out)


@each("dropout_p", [0.0, 0.5])
@on("cpu", "gpu")
def test_without_either_its_gradient_is_zero_to_float32_rounding(place, dropout_p):
    q, k, v, grad_out = place.randn(4, 1, 2, 150, 32)
    attention = partial(flash_attn, dropout_p=dropout_p, is_causal=True)
    out, *_, dmask = with_gradients(attention, (q, k, v, place.randn(2, 150, 1)), grad_out)
    assert (dmask[..., 0].abs() <= 1e-5 * (out * grad_out).float().norm(dim=-1)).all()


@on("cpu", "gpu")
@each("scale", [0.3, 0.0, -0.3])
def test_a_row_that_sees_no_key_has_minus_infinity(place, scale):
    q, k, v = (place.randn(1, 2, length, 32).requires_grad_() for length in (6, 4, 4))
    _, lse = with_lse(q, k, v, is_causal=True, lower_right=True, scale=scale)
    mask = torch.full((6, 4), -math.inf, device=place.device).triu(-1)
    exact = plain_log_sum_exp(q.double(), k.double(), mask, scale=scale)
    torch.testing.assert_close(lse, exact.float())
    lse.sum().backward()
    assert lse[..., :2].isneginf().all() and not q.grad[..., :2, :].any() and not v.grad.any()
    assert k.grad.isfinite().all()


@on("cpu", "gpu")
def test_parts_of_the_keys_merge_in_both_directions(place):
    q, k, v, grad_out = (place.randn(1, 2, length, 32) for length in (40, 70, 70, 40))
    parts = list(zip(k.split(30, 2), v.split(30, 2), strict=True))
    outs, lses = map(torch.stack, zip(*(with_lse(q, *part) for part in parts), strict=True))
    lse = lses.logsumexp(0)
    out = (outs * (lses - lse).exp()[..., None]).sum(0).to(q.dtype)
    shares = [backward_from_lse(grad_out, q, *part, out, lse) for part in parts]
    dq, dk, dv = zip(*shares, strict=True)

    plain = with_gradients(plain_attention, (q, k, v), grad_out)
    wide = q.double(), k.double(), v.double()
    exact = with_gradients(plain_attention, wide, grad_out.double())
    accuracy.check_result(out, plain[0], exact[0])
    accuracy.check_gradients([sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)], plain[1:], exact[1:])


@on("cpu", "gpu")
def test_it_follows_autocast_and_tracing(place):
    q = place.randn(1, 2, 40, 32, dtype=torch.float32).requires_grad_()
    with torch.autocast(place.device.type, torch.bfloat16):
        out, lse = with_lse(q, q, q)
        assert torch.equal(out, flash_attn(q, q, q))
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)

    def loss(q):
        return with_lse(q, q, q)[1].sum()

    q = q.bfloat16()
    traced = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(q), q) for each in (traced, loss)))


def test_beside_a_heavy_sink_a_mask_with_one_column_is_clear_of_the_outputs_rounding(place):
    q, k, v, grad_out = place.randn(4, 1, 1, 80, 32)
    mask = torch.zeros(80, 1, device=place.device, requires_grad=True)
    sinks = torch.full((1,), 8.0, device=place.device)
    (found,) = torch.autograd.grad(flash_attn(q, k, v, mask, sinks=sinks), mask, grad_out)
    exact = plain_attention(*(x.double() for x in (q, k, v, mask)), sinks=sinks.double())
    (wanted,) = torch.autograd.grad(exact, mask, grad_out.double())
    assert (found - wanted).norm() < 1e-4 * wanted.norm()
