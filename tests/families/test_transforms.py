"""`torch.func`'s transforms over the drop-in and the operators."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, vjp, vmap

import tilelang_torch as tlt
from support.helpers import deterministic_algorithms, each, flash_attn, gemm, on, our_kernels
from support.oracle import with_gradients
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import plain_gemm

ROUTES = {
    "function": tlt.scaled_dot_product_attention,
    "operator": flash_attn,
    "enabled": tlt.enabled()(F.scaled_dot_product_attention),
}
pytestmark = on("cpu", "gpu")


@pytest.fixture(autouse=True)
def repeatable():
    with deterministic_algorithms():
        yield


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def launches(function, *inputs):
    before = tlt.stats().launches
    function(*inputs)
    return tlt.stats().launches - before


def by_transform(function, grad_out, *inputs):
    out, pull_back = vjp(function, *inputs)
    return out, *pull_back(grad_out)


def one_by_one(function, in_dims, *inputs, count=3):
    calls = (
        [x if dim is None else x.select(dim, index) for x, dim in zip(inputs, in_dims, strict=True)]
        for index in range(count)
    )
    return tuple(map(torch.stack, zip(*(function(*call) for call in calls), strict=True)))


def random_inputs(place, shapes, in_dims):
    return [
        place.randn(*shape) if dim is None else place.randn(3, *shape).movedim(0, dim)
        for shape, dim in zip(shapes, in_dims, strict=True)
    ]


@each("route", list(ROUTES))
def test_grad_equals_autograd(place, route):
    attention, (*qkv, grad_out) = ROUTES[route], place.randn(4, 2, 2, 9, 64)
    with our_kernels():
        results = grad(lambda *qkv: (attention(*qkv) * grad_out).sum(), (0, 1, 2))(*qkv)
    assert_same(results, with_gradients(attention, qkv, grad_out)[1:])


@each("route", list(ROUTES))
@each("mask_shape", [(9, 12), (2, 1, 9, 12)])
@each("in_dims", [(0, 0, 0, 0), (1, None, None, None), (None, 2, 0, None), (None, None, None, 0)])
def test_per_sample_gradients_equal_a_loop(place, in_dims, mask_shape, route):
    shapes = [(2, 2, 9, 64), (2, 2, 12, 64), (2, 2, 12, 64), mask_shape]
    inputs, grad_out = random_inputs(place, shapes, in_dims), place.randn(2, 2, 9, 64)
    attention = ROUTES[route]
    with our_kernels():
        results = vmap(partial(by_transform, attention, grad_out), in_dims)(*inputs)
    expected = one_by_one(lambda *x: with_gradients(attention, x, grad_out), in_dims, *inputs)
    assert_same(results, expected)


@each("route", list(ROUTES))
def test_vmap_is_one_call_and_autograd_sees_through_it(place, route):
    attention, (*qkv, grad_out) = ROUTES[route], place.randn(4, 3, 2, 2, 9, 64)
    assert launches(vmap(attention), *qkv) == launches(attention, *(each[0] for each in qkv))
    expected = with_gradients(tlt.scaled_dot_product_attention, qkv, grad_out)
    assert_same(with_gradients(vmap(attention), qkv, grad_out), expected)


def test_per_sample_gradients_use_their_own_dropout(place):
    def attention(v):
        return tlt.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    q = place.randn(1, 2, 64, 64) / 4
    identity = torch.eye(64).to(q).repeat(1, 2, 1, 1)
    mapped = vmap(partial(by_transform, attention, identity), randomness="different")
    weights, dv = mapped(identity.expand(3, *identity.shape))
    assert not torch.equal(weights[0], weights[1])
    assert torch.equal(dv != 0, weights.mT != 0)


@each("in_dims", [(0, 0, 0), (1, None, None), (None, 0, None), (None, None, 0)])
def test_gemm_under_vmap_and_grad(place, in_dims):
    inputs = random_inputs(place, [(2, 16, 24), (24, 40), (40,)], in_dims)
    grad_out = place.randn(2, 16, 40)
    results = vmap(partial(by_transform, gemm, grad_out), in_dims)(*inputs)
    assert_same(results, one_by_one(lambda *x: with_gradients(gemm, x, grad_out), in_dims, *inputs))


def test_gemm_has_every_derivative_on_our_kernels(place):
    def second_derivatives(product, x):
        loss = lambda x: product(x, x, x).square().sum()  # noqa: E731
        return torch.stack([hessian(loss)(x), torch.func.jacrev(grad(loss))(x)])

    x = place.randn(8, 8, dtype=torch.float32)
    with our_kernels():
        results = second_derivatives(gemm, x)
    accuracy.check(results, partial(second_derivatives, plain_gemm), x)
