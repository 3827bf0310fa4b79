"""The operators under autograd, fake tensors, torch.compile and torch.export."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.library import opcheck

import tilelang_torch as tlt
from support.helpers import check_attention, deterministic_algorithms, each, flash_attn, gemm, on
from support.oracle import with_gradients

flash_attn_forward = torch.ops.tilelang.flash_attn_forward
flash_attn_backward = torch.ops.tilelang.flash_attn_backward


def test_the_schemas_keep_their_beginnings():
    """Exported programs hold them, so they may only grow at their ends."""
    beginnings = {
        flash_attn: "(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, float dropout_p=0., "
        "bool is_causal=False, *, float? scale=None, bool lower_right=False",
        flash_attn_forward: "(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float dropout_p, "
        "Tensor? seed, bool is_causal, float? scale, bool lower_right=False",
        flash_attn_backward: "(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, "
        "Tensor maxima, Tensor sums, Tensor? attn_mask, float dropout_p, Tensor? seed, "
        "bool is_causal, float? scale, bool lower_right, bool mask_grad, bool deterministic",
        gemm: "(Tensor a, Tensor b, Tensor? bias=None",
    }
    for operator, beginning in beginnings.items():
        assert beginning in str(operator.default._schema)


@on("cpu", "gpu")
def test_opcheck(place):
    q, k = place.randn(2, 9, 4, 64).transpose(1, 2), place.randn(2, 2, 12, 64)
    mask, weight, bias = place.randn(4, 9, 12), place.randn(64, 16), place.randn(16)
    options = 0.25, torch.tensor([7], device=place.device), False, None, False
    results = flash_attn_forward(q, k, k, mask, *options)
    with deterministic_algorithms():
        opcheck(flash_attn_backward, (results[0], q, k, k, *results, mask, *options, True, True))
        for tensor in (q, k, mask, weight, bias):
            tensor.requires_grad_()
        opcheck(flash_attn, (q, k, k), {"is_causal": True, "scale": 0.3, "lower_right": True})
        opcheck(flash_attn, (q, k, k, mask, 0.25))
        opcheck(flash_attn_forward, (q, k, k, mask, *options))
    opcheck(gemm, (q, weight, bias))


@each("sizes", [(2, 3, 5), (1, 3, 1), (2, 1, 5), (2, 0, 5)])
@on("cpu")
def test_the_fake_kernel_predicts_the_strides(place, sizes):
    def strides(x):
        options = None, 0.0, None, False, None, False
        results = flash_attn_forward(x, x, x, *options)
        gradients = flash_attn_backward(results[0], x, x, x, *results, *options, False, False)
        return [tensor.stride() for tensor in (*results, *gradients)]

    for order in itertools.permutations(range(3)):
        packed = place.randn(*(sizes[dimension] for dimension in order), 64)
        permuted = packed.permute(*(order.index(dimension) for dimension in range(3)), 3)
        for q in (permuted, permuted[:1].expand_as(permuted)):
            meta = torch.empty_strided(q.shape, q.stride(), dtype=q.dtype, device="meta")
            assert strides(q) == strides(meta)


class Block(torch.nn.Module):
    def forward(self, x, weight):
        q, k, v = gemm(x, weight).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        out = tlt.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out.transpose(1, 2).view(*x.shape[:2], 128)


@on("cpu", "gpu")
def test_one_compiled_graph_serves_every_length(place):
    compiled = torch.compile(Block(), backend="aot_eager", fullgraph=True, dynamic=True)
    weight = place.randn(32, 384).requires_grad_()
    for length, stance in [(9, "default"), (20, "fail_on_recompile")]:
        x = place.randn(2, length, 32)
        with torch.compiler.set_stance(stance):
            out, expected = compiled(x, weight), Block()(x, weight)
        assert torch.equal(out, expected)
        gradients = (torch.autograd.grad(y, weight, expected.detach()) for y in (out, expected))
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


@on("cpu")
def test_export(place):
    inputs = place.randn(2, 9, 32), place.randn(32, 384)
    program = torch.export.export(Block(), inputs).run_decompositions()
    assert "tilelang.flash_attn" in program.graph_module.code
    assert torch.equal(program.module()(*inputs), Block()(*inputs))


@each("shapes", ["broadcast", "looped"])
@on("cpu")
def test_the_whole_function_compiles_into_one_graph(place, shapes):
    def attention(q, k, mask):
        return tlt.scaled_dot_product_attention(q, k, k, mask, 0.25, scale=0.3, enable_gqa=True)

    batch = (2,) if shapes == "broadcast" else (3, 2)
    inputs = place.randn(*batch, 4, 9, 64), place.randn(2, 12, 64), place.randn(2, 1, 9, 12)
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)
    grad_out = torch.randn_like(inputs[0])
    results = []
    for function in (attention, compiled):
        torch.manual_seed(1)
        results.append(with_gradients(function, inputs, grad_out))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on("cpu")
def test_the_operator_raises_for_a_derivative_that_it_lacks(place):
    x = place.randn(1, 2, 8, 64).requires_grad_()
    (gradient,) = torch.autograd.grad(flash_attn(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        flash_attn(forward_ad.make_dual(x, x), x, x)


@on("cpu", "gpu")
def test_the_operators_follow_autocast(place):
    x = place.randn(1, 2, 8, 64, dtype=torch.float32)
    with torch.autocast(place.device.type, torch.bfloat16):
        results = flash_attn(x, x, x), gemm(x, x.mT)
    x = x.bfloat16()
    torch.testing.assert_close(results, (flash_attn(x, x, x), gemm(x, x.mT)), rtol=0, atol=0)


@on("cpu")
def test_parameters_need_no_gradient_for_inference(place):
    q = place.randn(1, 2, 8, 64).requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not check_attention(q, q, q).requires_grad
