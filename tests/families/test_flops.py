"""`FlopCounterMode` counts for our operators what it counts for PyTorch's."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import tilelang_torch as tlt
from support.helpers import each, flash_attn, gemm, on

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def flops(function, *inputs):
    """With the backward's, if gradients are on."""
    inputs = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in inputs]
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        if torch.is_grad_enabled():
            out.sum().backward()
    assert counter.get_total_flops() > 0
    return counter.get_total_flops()


def pytorchs_attention(batch, heads, queries, keys, head_size, value_size):
    """By its fused operator for GPUs, on tensors without data."""
    empty = partial(torch.empty, batch, heads, device="meta")
    inputs = empty(queries, head_size), empty(keys, head_size), empty(keys, value_size)
    fused = torch.ops.aten._scaled_dot_product_efficient_attention
    return flops(lambda *qkv: fused(*qkv, None, True)[0], *inputs)


ATTENTIONS = {
    "operator": partial(flash_attn, is_causal=True),
    "with_lse": lambda *qkv: torch.ops.tilelang.flash_attn_with_lse(*qkv)[0],
    "drop_in": partial(F.scaled_dot_product_attention, dropout_p=0.1, enable_gqa=True),
    "flash_attn_func": lambda *qkv: tlt.flash_attn_func(*(x.transpose(1, 2) for x in qkv)),
}


@each("mode", MODES)
@each("name", list(ATTENTIONS))
@on("cpu", "gpu")
def test_attention(place, name, mode):
    inputs = place.randn(2, 4, 9, 64), place.randn(2, 2, 12, 64), place.randn(2, 2, 12, 32)
    with mode():
        expected = pytorchs_attention(2, 4, 9, 12, 64, 32)
        with tlt.enabled():
            assert flops(ATTENTIONS[name], *inputs) == expected


@on("cpu", "gpu")
def test_a_packed_batch_counts_each_sequence(place):
    def offsets(lengths):
        return torch.tensor([0, *itertools.accumulate(lengths)], device=place.device).int()

    def attention(q, k, v):
        return tlt.flash_attn_varlen_func(q, k, v, *bounds, 7, 9)

    bounds = offsets([3, 7]), offsets([9, 5])
    inputs = place.randn(10, 2, 64), *place.randn(2, 14, 2, 64)
    expected = pytorchs_attention(1, 2, 3, 9, 64, 64) + pytorchs_attention(1, 2, 7, 5, 64, 64)
    assert flops(attention, *inputs) == expected
    bounds = [each.to("meta") for each in bounds]
    assert flops(attention, *(x.to("meta") for x in inputs)) >= expected


@each("paged", [False, True])
@on("cpu", "gpu")
@torch.no_grad()
def test_decoding_counts_the_slots_in_use(place, paged):
    int32 = partial(torch.tensor, dtype=torch.int32, device=place.device)
    q, caches, new = (
        place.randn(2, 1, 4, 64),
        place.randn(2, 2, 32, 2, 64),
        place.randn(2, 1, 2, 64),
    )
    step = partial(tlt.flash_attn_with_kvcache, block_table=int32([[1], [0]]) if paged else None)
    expected = sum(pytorchs_attention(1, 4, 1, keys, 64, 64) for keys in (6, 21))
    assert flops(partial(step, cache_seqlens=int32([5, 20])), q, *caches, new, new) == expected
    assert flops(step, q, *caches) == pytorchs_attention(2, 4, 1, 32, 64, 64)


@each("mode", MODES)
@pytest.mark.parametrize(
    ("a", "b"), [((9, 16), (16, 24)), ((3, 9, 16), (16, 24)), ((2, 1, 9, 16), (3, 16, 24))]
)
@on("cpu", "gpu")
def test_products(place, a, b, mode):
    def gated(a, b, up):
        return gemm(a, b, None, "silu", None, up)

    a, b, up = place.randn(*a), place.randn(*b), place.randn(*b)
    with mode():
        assert flops(gemm, a, b) == flops(torch.matmul, a, b)
        assert flops(gated, a, b, up) == flops(lambda a, b, up: F.silu(a @ b) * (a @ up), a, b, up)


@on("cpu")
@torch.no_grad()
def test_a_product_in_float8(place):
    a, b, scale = place.randn(16, 32), place.randn(32, 48), torch.tensor(1.0)
    narrow = (x.to(torch.float8_e4m3fn) for x in (a, b))
    product = partial(torch.ops.tilelang.scaled_gemm, out_dtype=torch.float32)
    assert flops(product, *narrow, scale, scale) == flops(torch.matmul, a, b)
