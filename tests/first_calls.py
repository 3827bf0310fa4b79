"""A few calls on the CPU, which CI makes under other releases of PyTorch. It needs no pytest."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit
def scale(x, gain: T.float32):
    rows = T.dynamic("rows")
    x: T.Tensor((rows, 16), T.float32)
    out = T.empty((rows, 16), T.float32)
    with T.Kernel(rows) as row:
        for j in T.Parallel(16):
            out[row, j] = gain * x[row, j]
    return out


def drop_in(*inputs, **options):
    with tlt.enabled(strict=True):
        return F.scaled_dot_product_attention(*inputs, **options)


def packed(*inputs):
    """The same attention, as a packed batch of one sequence."""
    length = inputs[0].shape[2]
    offsets = torch.tensor([0, length], dtype=torch.int32)
    with tlt.enabled(strict=True):
        out = varlen_attn(*(x[0].transpose(0, 1) for x in inputs), offsets, offsets, length, length)
    return out.transpose(0, 1)[None]


def causal_flex(*inputs):
    length = inputs[0].shape[2]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, "cpu")
    return tlt.flex_attention(*inputs, block_mask=mask)


def pytorchs_flex(*inputs):
    with tlt.enabled(strict=True):
        return flex_attention(*inputs, lambda s, b, h, i, j: s.where(i >= j, -torch.inf))


def check(ours, pytorchs, *inputs, **options):
    def results(function):
        out = function(*inputs, **options)
        return [out, *(torch.autograd.grad(out.sin().sum(), inputs) if out.requires_grad else ())]

    before = tlt.stats().launches
    actual = results(ours)
    assert tlt.stats().launches > before
    torch.testing.assert_close(actual, results(pytorchs), atol=1e-4, rtol=1e-4)


def check_joint_cache():
    """Inductor copies one of two written views of a tensor."""
    (q, k, v), joint = torch.randn(3, 2, 1, 2, 16), torch.randn(2, 2, 8, 2, 16)
    step = partial(tlt.flash_attn_with_kvcache, cache_seqlens=torch.tensor([3, 5]).int())
    expected = joint.clone()
    out = torch.compile(step, fullgraph=True)(q, *joint, k, v)
    torch.testing.assert_close((out, joint), (step(q, *expected, k, v), expected), atol=0, rtol=0)


if __name__ == "__main__":
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 40, 16, requires_grad=True)
    for attention in (torch.ops.tilelang.flash_attn, drop_in):
        check(attention, F.scaled_dot_product_attention, q, k, v, is_causal=True)
    for attention in (causal_flex, pytorchs_flex):
        check(attention, partial(F.scaled_dot_product_attention, is_causal=True), q, k, v)
    check(packed, F.scaled_dot_product_attention, q, k, v)
    check(torch.ops.tilelang.gemm, torch.matmul, *torch.randn(2, 32, 32, requires_grad=True))
    check(scale, torch.mul, torch.randn(5, 16), 2.0)
    check_joint_cache()
    print(f"PyTorch {torch.__version__}: {tlt.stats()}")
