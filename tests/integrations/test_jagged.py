"""Jagged nested tensors through the drop-in."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tilelang_torch as tlt
from support.helpers import each, on, our_kernels
from support.language_models import offsets_of
from support.oracle import check_with_gradients, with_gradients
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention

QUERIES, KEYS = [40, 0, 7, 33], [70, 5, 0, 20]


def jagged(values, offsets, lengths=None):
    """From (tokens, heads, head size) to (batch, heads, ragged length, head size)."""
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths).transpose(1, 2)


def check_jagged(place, attention, **options):
    q_offsets, kv_offsets = offsets_of(QUERIES, place).long(), offsets_of(KEYS, place).long()

    def ours(q, k, v):
        query = jagged(q, q_offsets)
        out = attention(
            query, jagged(k, kv_offsets), jagged(v, kv_offsets), enable_gqa=True, **options
        )
        assert out.shape == query.shape
        return out.transpose(1, 2).values()

    def formula(q, k, v):
        parts = (x.transpose(0, 1).split(n, 1) for x, n in ((q, QUERIES), (k, KEYS), (v, KEYS)))
        return torch.cat(list(map(partial(plain_attention, **options), *parts)), 1).transpose(0, 1)

    inputs = place.randn(sum(QUERIES), 4, 64), *place.randn(2, sum(KEYS), 2, 64)
    grad_out = place.randn(*inputs[0].shape)
    with our_kernels():
        results = with_gradients(ours, inputs, grad_out)
    check_with_gradients(results, formula, formula, inputs, grad_out)


def test_causal_is_upper_left_as_in_pytorch(place):
    check_jagged(place, tlt.scaled_dot_product_attention, is_causal=True)


@each("compiled", [False, True])
@each("attention", [tlt.scaled_dot_product_attention, F.scaled_dot_product_attention])
@on("cpu", "gpu")
def test_under_enable(place, attention, compiled):
    def call(*arguments, **options):
        return attention(*arguments, **options)

    with tlt.enabled(strict=True, verify=True):
        traced = torch.compile(call, backend="aot_eager", fullgraph=True)
        check_jagged(place, traced if compiled else call, is_causal=True)


@each("layout", ["holes", "no heads", "ragged batch"])
@on("cpu", "gpu")
def test_other_layouts(place, layout):
    offsets = offsets_of([40, 9, 30], place).long()
    if layout == "holes":
        lengths = torch.tensor([35, 0, 11], device=place.device)
        q = jagged(place.randn(79, 2, 64), offsets, lengths)
    else:
        sizes = (64,) if layout == "no heads" else (2, 40, 64)
        q = torch.nested.nested_tensor_from_jagged(place.randn(79, *sizes), offsets)
    with our_kernels():
        out = tlt.scaled_dot_product_attention(q, q, q, is_causal=True)
    for result, x in zip(out.unbind(), q.unbind(), strict=True):
        accuracy.check(result, plain_attention, x, x, x, is_causal=True)


@on("cpu", "gpu")
def test_whatever_holes_hold_their_gradients_are_zero(place):
    offsets, lengths = offsets_of([40, 9, 30], place).long(), [35, 0, 11]
    sizes = torch.tensor(lengths, device=place.device)
    is_used = torch.cat(
        [torch.arange(room) < n for room, n in zip([40, 9, 30], lengths, strict=True)]
    )

    def attention(*layout):
        def call(*values):
            out = tlt.scaled_dot_product_attention(*(jagged(x, *layout) for x in values))
            return out.transpose(1, 2).values()

        return call

    inputs, grad_out = place.randn(3, 79, 2, 64), place.randn(79, 2, 64)
    inputs[:, ~is_used] = torch.nan
    compact = attention(offsets_of(lengths, place).long())
    expected = with_gradients(compact, inputs[:, is_used], grad_out[is_used])
    results = with_gradients(attention(offsets, sizes), inputs, grad_out)
    for result, part in zip(results, expected, strict=True):
        torch.testing.assert_close(result[is_used], part)
        assert not result[~is_used].any()


def test_sequences_that_disagree_or_overlap_raise():
    values, offsets = torch.zeros(9, 2, 8), torch.tensor([0, 4, 9])
    q = jagged(values, offsets)
    for other in ([torch.tensor([0, 5, 9])], [offsets, torch.tensor([4, 3])]):
        with pytest.raises(RuntimeError, match="key and value have different offsets"):
            tlt.scaled_dot_product_attention(q, q, jagged(values, *other))
    overlapping = jagged(values, offsets, torch.tensor([6, 5]))
    with pytest.raises(RuntimeError, match="cu_seqlens_q decreases"):
        tlt.scaled_dot_product_attention(overlapping, q, q)
    assert (
        not tlt.scaled_dot_product_attention(q, q, jagged(values, offsets.clone())).values().any()
    )


def test_bad_input_raises_as_in_pytorch():
    q = jagged(torch.zeros(9, 4, 8), torch.tensor([0, 4, 9]))
    with pytest.raises(ValueError, match="Masks"):
        tlt.scaled_dot_product_attention(q, q, q, torch.ones(9, 9, dtype=torch.bool))
    for heads, offsets in ((2, [0, 4, 9]), (4, [0, 9])):
        k = jagged(torch.zeros(9, heads, 8), torch.tensor(offsets))
        with pytest.raises(RuntimeError, match="one batch size, and pass enable_gqa"):
            tlt.scaled_dot_product_attention(q, k, k)
