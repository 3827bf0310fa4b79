"""The operators under autograd, fake tensors, torch.compile and torch.export."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

import tilelang_torch as tlt
from helpers import check_attention, each, flash_attn, gemm, on

flash_attn_forward = torch.ops.tilelang.flash_attn_forward


def test_the_schemas_keep_their_beginnings():
    """Exported programs hold them, so they may only grow at their ends."""
    beginnings = {
        flash_attn: "(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, float dropout_p=0., "
        "bool is_causal=False, *, float? scale=None",
        flash_attn_forward: "(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float dropout_p, "
        "Tensor? seed, bool is_causal, float? scale",
        gemm: "(Tensor a, Tensor b, Tensor? bias=None",
    }
    for operator, beginning in beginnings.items():
        assert beginning in str(operator.default._schema)


@on("cpu", "gpu")
def test_opcheck(place):
    q, k = place.randn(2, 9, 4, 64).transpose(1, 2), place.randn(2, 2, 12, 64)
    torch.library.opcheck(flash_attn, (q, k, k), {"is_causal": True, "scale": 0.3})
    torch.library.opcheck(flash_attn_forward, (q, k, k, None, 0.0, None, False, None))
    torch.library.opcheck(gemm, (q, place.randn(64, 16), place.randn(16)))


@each("sizes", [(2, 3, 5), (1, 3, 1), (2, 1, 5), (2, 0, 5)])
@on("cpu")
def test_the_fake_kernel_predicts_the_strides(place, sizes):
    for order in itertools.permutations(range(3)):
        packed = place.randn(*(sizes[dimension] for dimension in order), 64)
        permuted = packed.permute(*(order.index(dimension) for dimension in range(3)), 3)
        for q in (permuted, permuted[:1].expand_as(permuted)):
            meta = torch.empty_strided(q.shape, q.stride(), dtype=q.dtype, device="meta")
            real, fake = (
                flash_attn_forward(x, x, x, None, 0.0, None, False, None) for x in (q, meta)
            )
            assert [x.stride() for x in real] == [x.stride() for x in fake]


class Block(torch.nn.Module):
    def forward(self, x, weight):
        q, k, v = gemm(x, weight).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        out = tlt.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out.transpose(1, 2).view(*x.shape[:2], 128)


@on("cpu", "gpu")
def test_one_compiled_graph_serves_every_length(place):
    compiled = torch.compile(Block(), backend="aot_eager", fullgraph=True, dynamic=True)
    weight = place.randn(32, 384)
    for length, stance in [(9, "default"), (20, "fail_on_recompile")]:
        x = place.randn(2, length, 32)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x, weight), Block()(x, weight))


@on("cpu")
def test_export(place):
    inputs = place.randn(2, 9, 32), place.randn(32, 384)
    program = torch.export.export(Block(), inputs).run_decompositions()
    assert "tilelang.flash_attn" in program.graph_module.code
    assert torch.equal(program.module()(*inputs), Block()(*inputs))


@each("name", ["flash_attn", "gemm"])
@on("cpu")
def test_a_gradient_raises_and_is_never_silently_absent(place, name):
    def operator(x):
        return flash_attn(x, x, x) if name == "flash_attn" else gemm(x, x.mT)

    x = place.randn(1, 2, 8, 64)
    out = operator(x.clone().requires_grad_())
    assert torch.equal(out, operator(x))
    with pytest.raises(NotImplementedError, match=f"{name}.* has no gradient yet"):
        out.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no gradient yet"):
        operator(forward_ad.make_dual(x, x))


@on("cpu")
def test_parameters_need_no_gradient_for_inference(place):
    q = place.randn(1, 2, 8, 64).requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not check_attention(q, q, q).requires_grad
