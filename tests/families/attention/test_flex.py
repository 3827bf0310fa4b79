"""tilelang_torch.flex_attention, against its functions applied to every score."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

import tilelang_torch as tlt
from support import flex
from support.flex import block_mask, causal, check_flex, plain_scores
from support.helpers import deterministic_algorithms, each, on, our_kernels
from support.oracle import with_gradients
from tilelang_torch import _compiler
from tilelang_torch._base.state import exchanged
from tilelang_torch._families.flex.calls import bind
from tilelang_torch._families.flex.operators import flex_forward
from tilelang_torch._families.flex.references import REFERENCES
from tilelang_torch._families.flex.tape import MOST_NUMBERS
from tilelang_torch._families.flex.translation import translate

LENGTH = 300
SCORES = flex.scores(2, LENGTH)


def inputs(place, batch=1, heads=2, queries=LENGTH, keys=LENGTH, size=32, **options):
    q = place.randn(batch, heads, queries, size, **options)
    return q, *place.randn(2, batch, 1, keys, size, **options)


@pytest.mark.sweep(keep=1, per=["place"])
@each("name", flex.masks(LENGTH, "cpu"))
def test_masks(place, name):
    q, k, v = inputs(place, batch=2, queries=LENGTH - 30)
    mask = block_mask(flex.masks(LENGTH, place.device)[name], q, k, name in ("window", "padding"))
    check_flex(q, k, v, None, mask)


@pytest.mark.sweep(keep=1, per=["place"])
@each("is_masked", [False, True])
@each("name", SCORES)
def test_scores_and_the_gradients_of_what_they_capture(place, name, is_masked):
    q, k, v = inputs(place, keys=LENGTH - 90)
    score_of, shapes = SCORES[name]
    learned = [torch.randn(shape).to(place.device) for shape in shapes]
    check_flex(q, k, v, score_of, block_mask(causal, q, k) if is_masked else None, learned)


@pytest.mark.sweep(keep=1, per=["place"])
@each("has_full", [False, True])
@each("size", [(16, 16), (64, 128), (256, 128), (40, 24)])
def test_lists_decide_where_they_disagree_with_the_function(place, size, has_full):
    """They are unsorted, and hold rubbish past their counts. Tiles meet blocks of every kind."""
    q, k, v = inputs(place, size=16)
    rows, columns = (-(-LENGTH // side) for side in size)
    indices = torch.rand(1, 2, rows, columns).argsort().int()
    counts = torch.randint(columns // 2 + 1, (2, 1, 2, rows), dtype=torch.int32)
    lists = counts[0], indices, *([counts[1], indices.flip(3)] if has_full else [])
    mask = BlockMask.from_kv_blocks(
        *lists,
        BLOCK_SIZE=size,
        mask_mod=lambda b, h, i, j: i % 3 != j % 4,
        seq_lengths=(LENGTH,) * 2,
    )
    mask.kv_indices = indices.where(torch.arange(columns) < counts[0, ..., None], -7)
    check_flex(q, k, v, None, mask.to(place.device))


@pytest.mark.sweep(keep=1, per=["place"])
@each("deterministic", [False, True])
@each("by_item", [False, True])
@on("gfx942", "sm_90a", "gpu")
def test_a_costly_mask_is_computed_once_for_all_heads(place, by_item, deterministic):
    """Each head has lists of its own, and only the second lists its blocks as partial."""
    q, k, v = inputs(place, batch=2, queries=LENGTH - 30)
    labels, width = torch.randint(3, (2, LENGTH)).to(place.device), 7

    def mask_mod(b, h, i, j):
        return (labels[b if by_item else 0, i] == labels[1, j]) | (i // width == j // width)

    counts = torch.tensor([0, 3], dtype=torch.int32)[None, :, None].repeat(1, 1, 3)
    indices = torch.arange(3, dtype=torch.int32).repeat(1, 2, 3, 1)
    lists = counts, indices, 3 - counts, indices
    mask = BlockMask.from_kv_blocks(*lists, mask_mod=mask_mod, seq_lengths=(LENGTH - 30, LENGTH))
    mask = mask.to(place.device)
    with deterministic_algorithms(deterministic):
        check_flex(q, k, v, None, mask)
    if place.simulated:
        warming = _compiler.Warming(place.name, 0, None)
        with exchanged(_compiler.exchange_warming, warming):
            tlt.flex_attention(q, k, v, None, mask, enable_gqa=True)
        assert any(ir.startswith("program find_bits") for ir, _ in warming.programs())


@pytest.mark.sweep(keep=1, per=["place"])
@each("by_head", [False, True])
@each("queries", [1, 5])
def test_decoding(place, queries, by_head):
    q, (k, v) = place.randn(2, 4, queries, 32), place.randn(2, 2, 2, 1500, 32)
    now = torch.tensor(1200, device=place.device)
    mask = block_mask(lambda b, h, i, j: (j <= i + now) & (j > 300 * h * by_head), q, k, by_head)

    def score_mod(score, b, h, i, j):
        return score + (j - i - now) * (h + b) / 900

    with our_kernels(), tlt.enabled(verify=True):
        out = tlt.flex_attention(q, k, v, score_mod, mask, enable_gqa=True)
    torch.testing.assert_close(out, flex.plain_flex(q, k, v, score_mod, mask), atol=0.02, rtol=0.02)


@pytest.mark.sweep(keep=1, per=["place"])
@each("score_mod", [None, lambda s, b, h, i, j: s * 2 + h, lambda s, *_: s * s.new_ones(())])
def test_each_rows_statistics_and_the_gradient_of_its_log_sum_exp(place, score_mod):
    q, k, v = inputs(place, dtype=torch.float32)
    mask = block_mask(lambda b, h, i, j: i > j + 3, q, k)
    request, grad = AuxRequest(lse=True, max_scores=True), torch.randn_like(q[..., 0])

    def statistics(q, k):
        return tlt.flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=request)[1]

    def plain_lse(q, k):
        return plain_scores(q, k, score_mod, mask)[:, :, 4:].logsumexp(-1)

    lse, largest = statistics(q, k)
    assert (lse[:, :, :4] == -math.inf).all()
    torch.testing.assert_close(largest, plain_scores(q, k, score_mod, mask).amax(-1))
    ours = with_gradients(lambda *x: statistics(*x).lse[:, :, 4:], (q, k), grad[:, :, 4:])
    torch.testing.assert_close(
        ours, with_gradients(plain_lse, (q, k), grad[:, :, 4:]), atol=1e-4, rtol=1e-4
    )


@on("cpu", "gpu")
def test_a_slope_of_nan_at_a_hidden_score_does_no_harm(place):
    q, k, v = inputs(place, queries=70, keys=70)
    check_flex(
        q, k, v, lambda: lambda s, b, h, i, j: s / (i - j + 1.0).sqrt(), block_mask(causal, q, k)
    )


@on("cpu", "gpu")
def test_keys_that_the_batch_shares_and_narrower_values(place):
    q, k, v = place.randn(3, 2, 40, 32), place.randn(1, 2, 50, 32), place.randn(1, 2, 50, 16)
    check_flex(q, k, v, None, block_mask(causal, q, k), scale=-0.3)


@on("cpu", "gpu")
def test_new_masks_lengths_and_values_compile_nothing(place):
    def call(length, window, gain):
        q, k, v = inputs(place, queries=length, keys=length)
        table = torch.randn(length, device=place.device)
        mask = block_mask(lambda b, h, i, j: (i - j) // window == 0, q, k)
        check_flex(q, k, v, lambda: lambda s, b, h, i, j: s * gain + table[j], mask)
        return tlt.stats().compiles + tlt.stats().disk_hits

    assert call(230, 64, 0.5) == call(250, 1, 1.0) == call(256, 37, -2.0)


@on("cpu", "gfx942", "sm_90a")
def test_an_index_out_of_range_is_an_error_where_its_score_counts(place):
    q, k, v = inputs(place, heads=1, queries=70, keys=70)
    mask, places = block_mask(lambda b, h, i, j: (i - j).abs() < 9, q, k), torch.arange(70)

    def call(table, mask=mask):
        return tlt.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[places[i] - j], mask)

    assert call(torch.ones(9)).isfinite().all()
    with pytest.raises(RuntimeError, match="score_mod indexes a captured tensor out of range"):
        call(torch.ones(8))
    mask.mask_mod = lambda b, h, i, j: places[j + 1] > 0
    with pytest.raises(RuntimeError, match="mask_mod indexes a captured tensor out of range"):
        call(torch.ones(70))


def test_indices_that_the_sizes_keep_in_range_need_no_check():
    q, table = torch.randn(1, 2, 50, 16), torch.randn(2, 50)

    def launches(score_mod):
        before = tlt.stats().launches
        tlt.flex_attention(q, q, q, score_mod)
        return tlt.stats().launches - before

    assert launches(lambda s, b, h, i, j: s + table[h, i - j]) == 1
    with pytest.raises(RuntimeError, match="out of range"):
        launches(lambda s, b, h, i, j: s + table[:, :49][h, i - j])


@each("field", ["kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"])
@each("value", [-1, 9])
def test_a_bad_list_is_an_error(field, value):
    q = torch.randn(1, 1, 256, 16)
    mask = block_mask(causal, q, q)
    getattr(mask, field).fill_(value)
    with pytest.raises(RuntimeError, match=f"BlockMask's {field}"):
        tlt.flex_attention(q, q, q, block_mask=mask)


BYTES = torch.arange(200, 220, dtype=torch.uint8)
ROWS = torch.linspace(-2, 2, 60).sin().view(20, 3)


def clamps_with_its_last_number(score, b, h, i, j):
    for _ in range(MOST_NUMBERS - 1):
        score = score * 0.99
    return score + (i - j).clamp(-3, 4)


SPELLINGS = {
    "last number": clamps_with_its_last_number,
    "a wide bound": lambda s, b, h, i, j: s + (i - j).long().clamp(-3, 2**40),
    "rows": lambda s, b, h, i, j: s - (ROWS[i] - ROWS[j]).max() + ROWS[j].min() * ROWS[j].prod(),
    "silu": lambda s, b, h, i, j: F.silu(s) + F.logsigmoid(s) + F.hardsigmoid(s),
    "conversions": lambda s, b, h, i, j: s + (j - i).to(s.dtype) * ((i > j) & (j > 2)).float(),
    "bytes wrap": lambda s, b, h, i, j: s + BYTES[j] * 3 / 99,
    "numbers alone are int64": lambda s, b, h, i, j: (
        s + torch.where(i > j, 2**20, 0) * 2**20 / 2**40
    ),
    "truncation": lambda s, b, h, i, j: (
        s + torch.div(j - i, 3, rounding_mode="trunc") + torch.fmod(j - i, 3)
    ),
    "powers": lambda s, b, h, i, j: s**2 + 2 ** (j % 3) + 0.9 ** (i - j).abs(),
}


@each("name", SPELLINGS)
def test_a_translation_means_what_the_function_does(name):
    """The reference evaluates the translated text, so no kernel is compiled."""
    q = torch.randn(1, 2, 20, 8)
    translate.cache_clear()
    with torch.inference_mode():
        call = bind(q, q, q, SPELLINGS[name])
    out = REFERENCES[flex_forward].formula(call, lambda x: x)["out"]
    torch.testing.assert_close(out, flex.plain_flex(q, q, q, SPELLINGS[name]))


NUMBERS = {
    "floor_divide": lambda x: x // 0.1,
    "remainder": lambda x: x % -0.1,
    "fmod": lambda x: torch.fmod(x, 0.1),
    "log1p": lambda x: torch.log1p(x.abs() * 1e-9) * 1e9 + torch.log1p(x * 0.01),
    "expm1": lambda x: torch.expm1(x * 1e-9) * 1e9 + torch.expm1(x * 0.01),
}


@pytest.mark.sweep(keep=1, per=["place"])
@each("name", NUMBERS)
@on("cpu", "gpu")
def test_quotients_near_an_integer_and_tiny_arguments(place, name):
    """With one key, a row's largest score is the function's value."""
    x = torch.arange(-16, 17, device=place.device) / 2
    q = torch.zeros(1, 1, len(x), 16, device=place.device)

    def score_mod(score, b, h, i, j):
        return score + NUMBERS[name](x[i])

    request = AuxRequest(max_scores=True)
    _, found = tlt.flex_attention(q, q[:, :, :1], q[:, :, :1], score_mod, return_aux=request)
    torch.testing.assert_close(found.max_scores[0, 0], NUMBERS[name](x))


CURVES = {
    "atan": lambda x: torch.atan(x * x * x),
    "atan2": lambda x: torch.atan2(x, x.cos()) + torch.atan2(x.cos(), x),
    "asin": lambda x: torch.asin(x / 4.1) + torch.acos(x / 4.1) * 3,
    "sinh": lambda x: torch.sinh(x) + torch.cosh(x) + torch.sinh(x * 1e-9) * 1e9,
    "asinh": lambda x: torch.asinh(x * 9) + torch.asinh(x * 1e-9) * 1e9 + torch.acosh(x + 5.1),
    "atanh": lambda x: torch.atanh(x / 4.1) + torch.atanh(x * 1e-9) * 1e9,
    "hypot": lambda x: torch.hypot(x, x + 1) + torch.copysign(x + 9, -x),
    "fmax": lambda x: torch.fmax(x * 0.7, x + 0.1) + torch.fmin(x * 3, x + 0.1),
}


@pytest.mark.sweep(keep=2, per=["place"])
@each("name", CURVES)
@on("cpu", "gpu")
def test_functions_that_the_kernels_build_from_others_and_their_slopes(place, name):
    """With one key, a row's log-sum-exp is the function's value."""
    x = torch.arange(-16, 17, device=place.device) / 4
    q = torch.zeros(1, 1, len(x), 16, device=place.device)

    def ours(x):
        def score_mod(score, b, h, i, j):
            return score + CURVES[name](x[i])

        return tlt.flex_attention(q, q[:, :, :1], q[:, :, :1], score_mod, return_lse=True)[1][0, 0]

    results = (with_gradients(each, (x,), torch.ones_like(x)) for each in (ours, CURVES[name]))
    torch.testing.assert_close(*results)


def test_gradients_at_a_power_of_zero_and_at_a_tie():
    def score_of(powers, floors):
        return lambda s, b, h, i, j: (
            s - (i - j).abs() ** powers[h] / 9 + torch.maximum(floors[h], s * 0) * (j % 2)
        )

    check_flex(*torch.randn(3, 1, 2, 30, 16), score_of, None, [torch.rand(2), torch.zeros(2)])


def test_lists_of_int64_for_fewer_heads_than_the_call_has():
    q = torch.randn(1, 4, 40, 16)
    whole = block_mask(lambda b, h, i, j: j // 16 == h % 2, q, q, by_head=True, size=16)
    lists = whole.kv_num_blocks, whole.kv_indices, whole.full_kv_num_blocks, whole.full_kv_indices
    half = BlockMask.from_kv_blocks(*(x[:, :2].long() for x in lists), 16, whole.mask_mod, (40, 40))
    assert torch.equal(*(tlt.flex_attention(q, q, q, block_mask=each) for each in (whole, half)))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def endless(score, b, h, i, j):
    for _ in range(200):
        score = torch.fmod(score, 3.0)
    return score


REFUSED = {
    "lgamma": lambda s, b, h, i, j: s.lgamma(),
    "rand_like": lambda s, b, h, i, j: s + torch.rand_like(s),
    "add_": lambda s, b, h, i, j: s.add_(1),
    "Python branch": lambda s, b, h, i, j: s if i > j else -s,
    "Python's math": lambda s, b, h, i, j: math.tanh(s),
    "autograd.Function": lambda s, b, h, i, j: Reversed.apply(s),
    "depends on the score": lambda s, b, h, i, j: torch.ones(9)[s.long()],
    "parts": endless,
}


@each("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    q = torch.randn(1, 1, 8, 16)
    with pytest.raises(NotImplementedError, match=cause):
        tlt.flex_attention(q, q, q, REFUSED[cause])


def test_bad_calls():
    q = torch.randn(3, 2, 8, 16)
    with pytest.raises(ValueError, match="enable_gqa"):
        tlt.flex_attention(q, q[:, :1], q[:, :1])
    with pytest.raises(ValueError, match=r"lengths \(7, 8\)"):
        tlt.flex_attention(q, q, q, block_mask=block_mask(causal, q[:, :, :7], q))
    short = block_mask(causal, q[:, :, :4], q, size=4)
    short.seq_lengths = 8, 8
    with pytest.raises(RuntimeError, match="kv_num_blocks has shape"):
        tlt.flex_attention(q, q, q, block_mask=short)
    gain = torch.ones((), requires_grad=True)
    with deterministic_algorithms(), pytest.raises(RuntimeError, match="no fixed order"):
        tlt.flex_attention(q, q, q, lambda s, *_: s * gain).sum().backward()


@each("shape", [(0, 2, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0)])
def test_empty_tensors(shape):
    batch, heads, queries, keys = shape
    q, k = torch.randn(batch, heads, queries, 16), torch.randn(batch, heads, keys, 16)
    results = with_gradients(
        lambda q, k, gain: tlt.flex_attention(q, k, k, lambda s, *_: s * gain),
        (q, k, torch.ones(())),
        q,
    )
    assert [each.shape for each in results] == [q.shape, q.shape, k.shape, ()]
    assert not any(each.any() for each in results)
