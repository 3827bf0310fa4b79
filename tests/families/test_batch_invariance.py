"""Under `set_batch_invariant`, bits do not depend on the batch, the place in it, or the chunks."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tilelang_torch as tlt
from support.helpers import DTYPES, check_gemm, each, gemm
from support.language_models import Kind, check_sequences, integers, offsets_of


@pytest.fixture(autouse=True)
def invariant():
    assert tlt.set_batch_invariant(True) is False
    yield
    assert tlt.set_batch_invariant(False) is True


def assert_same_bits(one, other):
    differ = (one != other).flatten(1).any(1).nonzero().flatten().tolist()
    assert not differ, f"these rows differ: {differ}"


def by_token(out, lse, *_):
    """Both results as rows. The float32 one shows what rounding hides in the other."""
    return torch.cat([out.float(), lse.mT[..., None]], -1)


def check_attention(place, draw, kind, page):
    length, heads = 600 if place.name == "gpu" else 200, draw.choice([(4, 1), (2, 2)])
    q, k, v = kind.tensors(place, (2, length), (2, length), heads)
    options = kind.options(draw, place, 1, heads[0])
    print(kind, page, heads, options)
    if kind.alibi:
        options["alibi_slopes"] = options["alibi_slopes"].flatten()
    dense = partial(tlt.flash_attn_func, **options, return_attn_probs=True)
    packed = partial(tlt.flash_attn_varlen_func, **options, return_attn_probs=True)
    step = partial(tlt.flash_attn_with_kvcache, **options, return_softmax_lse=True)

    alone = dense(q[1:], k[1:], v[1:])
    check_sequences(alone[0], [(q[1], k[1], v[1])], **options)
    whole = by_token(*alone)[0]
    assert_same_bits(by_token(*dense(q, k, v))[1], whole)

    offsets = offsets_of([37, length, 5], place)
    joined = (torch.cat([x[0, :37], x[1], x[0, :5]]) for x in (q, k, v))
    assert_same_bits(by_token(*packed(*joined, offsets, offsets, length, length))[37:-5], whole)

    # In chunks and token by token, alone and beside another, from pages that lie in any order.
    count = -(-length // page)
    order = torch.randperm(2 * count).to(place.device)
    padded = (F.pad(x, (0, 0, 0, 0, 0, count * page - length)) for x in (k, v))
    pools = [x.view(-1, page, *x.shape[2:])[order] for x in padded]
    table = order.argsort().view(2, count).int()
    for tokens, end, items in (1, length, [1]), (1, 129, [0, 1]), (4, 150, [1]), (90, 197, [0, 1]):
        lengths = integers([length] * (len(items) - 1) + [end], place)
        chunk = q[items, end - tokens : end]
        results = step(chunk, *pools, cache_seqlens=lengths, block_table=table[items])
        assert_same_bits(by_token(*results)[-1], whole[end - tokens : end])

    mixed = torch.cat([q[0, :1], q[1, 110:180]])
    layout = offsets_of([1, 70], place), offsets_of([length, 180], place), 70, length
    results = packed(mixed, *pools, *layout, block_table=table)
    assert_same_bits(by_token(*results)[1:], whole[110:180])


@pytest.mark.sweep(keep=1, per=["place"])
@each("number", range(8))
def test_attention(place, number):
    draw = random.Random(number)
    kind = Kind(
        dtype=DTYPES[(number + 1) % 3] if number > 4 else torch.bfloat16,
        head_sizes=[(64, 64), (128, 128), (40, 24), (256, 256)][number % 4],
        causal=True,
        window=draw.choice(["none", "left"]),
        **{name: number > 1 and draw.random() < 0.5 for name in ("softcap", "alibi", "sinks")},
    )
    check_attention(place, draw, kind, draw.choice([1, 16, 64]))


@pytest.mark.sweep(keep=1, per=["place"])
@each("layout", ["rows", "columns", "odd"])
@each("dtype", [torch.bfloat16, torch.float32])
def test_products(place, dtype, layout):
    m, n, k = (3000, 1536, 4096) if place.name == "gpu" else (150, 72, 1056)
    k -= layout == "odd"
    a, bias = place.randn(m, k, dtype=dtype), place.randn(n, dtype=dtype)
    b = place.randn(k, n, dtype=dtype) if layout == "rows" else place.randn(n, k, dtype=dtype).T
    whole = check_gemm(a, b, bias)
    for first, rows in (m - 1, 1), (3, 7), (101, 40), (1, m // 2):
        assert_same_bits(gemm(a[first : first + rows].clone(), b, bias), whole[first:][:rows])


@pytest.mark.sweep(keep=1, per=[])
def test_an_expert_layer(place):
    x, up, down = place.randn(150, 128), place.randn(4, 128, 128), place.randn(4, 64, 128)
    weights, index = place.randn(150, 4, dtype=torch.float32).topk(2)
    whole = torch.ops.tilelang.experts(x, index, weights, up, down)
    for rows in slice(149, 150), slice(20, 60):
        part = torch.ops.tilelang.experts(x[rows], index[rows], weights[rows], up, down)
        assert_same_bits(part, whole[rows])


@pytest.mark.sweep(keep=1, per=["place"])
@each("scales", ["rows", "blocks", "4 bits"])
def test_quantised_products(place, scales):
    ops, m, n, k = torch.ops.tilelang, 150, 128, 1024
    x, w = place.randn(m, k), place.randn(n, k)
    codes = torch.randint(256, (n, k // 32, 16), dtype=torch.uint8)
    packed = tlt.repack_4bit("mxfp4", codes, torch.full((n, k // 32), 120, dtype=torch.uint8))
    narrow = torch.float8_e4m3fnuz if place.name == "gfx942" else torch.float8_e4m3fn
    of_w = torch.rand((k // 128, 1) if scales == "blocks" else (1, n)).to(place.device)

    def product(rows):
        if scales == "4 bits":
            return ops.gemm_4bit(rows.float(), *packed.to(place.device))
        a, of_a = ops.quantize_float8(rows, narrow)
        of_a = of_a if scales == "blocks" else of_a[:, :1]
        return ops.scaled_gemm(a, w.to(narrow).T, of_a, of_w, out_dtype=torch.float32)

    whole = product(x)
    for rows in slice(149, 150), slice(20, 60):
        assert_same_bits(product(x[rows]), whole[rows])


@pytest.mark.sweep(keep=1, per=["place"])
@each("size", [96, 128])
def test_few_queries_still_have_their_gradients(place, size):
    q, k, v = (place.randn(1, 2, length, size).requires_grad_() for length in (5, 150, 150))
    with tlt.enabled(verify=True):
        gradients = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v).sum(), (q, k, v))
    torch.testing.assert_close(
        gradients[2].float().sum(2), q.new_full((1, 2, size), 5).float(), rtol=0.01, atol=0
    )
