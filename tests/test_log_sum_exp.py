"""`flash_attn_with_lse`, and the backward from merged results."""

import math

import torch

from helpers import each, flash_attn, on, our_kernels
from oracle import with_gradients
from tilelang_torch import _accuracy

with_lse = torch.ops.tilelang.flash_attn_with_lse
backward_from_lse = torch.ops.tilelang.flash_attn_backward_from_lse


def plain_lse(q, k, mask, scale):
    scores = _accuracy.plain_gemm(q, k.mT) * scale
    scores = scores if mask is None else scores + mask
    return scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)


@each("masked", [False, True])
def test_the_log_sum_exp_has_a_gradient(place, masked):
    q, k, v = (place.randn(1, 2, length, 32) for length in (40, 70, 70))
    inputs = q, k, v, place.randn(40, 70) if masked else None

    def ours(q, k, v, mask):
        out, lse = with_lse(q, k, v, mask, scale=0.3)
        return torch.cat([out, lse[..., None]], -1)

    def plain(q, k, v, mask):
        out = _accuracy.plain_attention(q, k, v, mask, scale=0.3)
        return torch.cat([out, plain_lse(q, k, mask, 0.3)[..., None]], -1)

    grad = place.randn(1, 2, 40, 33).float()
    with our_kernels():
        results = with_gradients(ours, inputs, grad)
    exact = with_gradients(plain, list(map(_accuracy.in_float64, inputs)), grad.double())
    torch.testing.assert_close(results[0][..., -1], exact[0][..., -1].float())
    _accuracy.check_gradients(results[1:], with_gradients(plain, inputs, grad)[1:], exact[1:])


@on("cpu", "gpu")
@each("scale", [0.3, 0.0, -0.3])
def test_a_row_that_sees_no_key_has_minus_infinity(place, scale):
    q, k, v = (place.randn(1, 2, length, 32).requires_grad_() for length in (6, 4, 4))
    _, lse = with_lse(q, k, v, is_causal=True, lower_right=True, scale=scale)
    mask = torch.full((6, 4), -math.inf, device=place.device).triu(-1)
    torch.testing.assert_close(lse, plain_lse(q.double(), k.double(), mask, scale).float())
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

    plain = with_gradients(_accuracy.plain_attention, (q, k, v), grad_out)
    wide = q.double(), k.double(), v.double()
    exact = with_gradients(_accuracy.plain_attention, wide, grad_out.double())
    _accuracy.check_result(out, plain[0], exact[0])
    _accuracy.check_gradients([sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)], plain[1:], exact[1:])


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
