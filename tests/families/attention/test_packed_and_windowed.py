"""`flash_attn_func` and `flash_attn_varlen_func`, and their options on the operator."""

import math
import random
import re

import numpy
import pytest
import torch

import tilelang_torch as tlt
from support.helpers import (
    ROOT,
    deterministic_algorithms,
    each,
    flash_attn,
    on,
    our_kernels,
    output_of,
    start_python,
)
from support.language_models import Kind, attend_each, check_lse, integers, offsets_of
from support.oracle import check_with_gradients, with_gradients
from support.programs import meta, way_to_dq
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._families.attention.cases import Attention, Packed
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._families.attention.operators import draw_seed, keep_mask

HEADS = [(2, 2), (4, 2), (3, 1)]
EVERYTHING = Kind(window="both", softcap=True, alibi=True, sinks=True)


def check_call(place, q, k, v, lengths=None, *, deterministic=False, sinks=None, **options):
    """Checks the result, the log-sum-exp and the gradients. `lengths` make the batch packed."""
    seed = int(torch.randint(2**31, ()))

    def ours(q, k, v, sinks):
        torch.manual_seed(seed)
        extras = {"sinks": sinks, "deterministic": deterministic, "return_attn_probs": True}
        if lengths is None:
            out, lses["ours"], _ = tlt.flash_attn_func(q, k, v, **options, **extras)
        else:
            layout = *(offsets_of(each, place) for each in lengths), *map(max, lengths)
            out, lses["ours"], _ = tlt.flash_attn_varlen_func(q, k, v, *layout, **options, **extras)
        return out

    def formula(q, k, v, sinks):
        parts = (
            (q, k, v) if lengths is None else map(torch.split, (q, k, v), (*lengths, lengths[1]))
        )
        sequences = list(zip(*parts, strict=True))
        outs, lse = attend_each(sequences, sinks, keeps=kept_weights(sequences), **options)
        lses[q.dtype] = torch.stack(lse) if lengths is None else torch.cat(lse, 1)
        return torch.stack(outs) if lengths is None else torch.cat(outs)

    def kept_weights(sequences):
        """A packed batch drops what the padded one would."""
        if not options.get("dropout_p"):
            return None
        torch.manual_seed(seed)
        sizes = [(len(q), len(k)) for q, k, _ in sequences]
        padded = (
            q.new_empty(len(sizes), q.shape[-2], max(each), 0) for each in zip(*sizes, strict=True)
        )
        keep = keep_mask(*padded, options["dropout_p"], draw_seed(q, options["dropout_p"]))
        return [each[:, :rows, :columns] for each, (rows, columns) in zip(keep, sizes, strict=True)]

    lses, inputs = {}, (q, k, v, sinks)
    grad_out = place.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype)
    with our_kernels():
        results = with_gradients(ours, inputs, grad_out)
    check_with_gradients(results, formula, formula, inputs, grad_out)
    check_lse(lses["ours"].detach(), lses[torch.float64])
    return results


def check_drawn_calls(place, draw, kind, packed, calls, **fixed):
    for _ in range(calls):
        heads, batch = draw.choice(HEADS), draw.randint(1, 5 if packed else 2)
        lengths = [[draw.choice([0, 1, 17, 64, 65, 150]) for _ in range(batch)] for _ in "qk"]
        lengths[0][-1] = draw.choice([33, 50, 64])  # So that one tile size serves most calls.
        sizes = [(sum(each),) if packed else (batch, each[-1]) for each in lengths]
        options = {**kind.options(draw, place, batch, heads[0]), **fixed}
        print(kind, lengths, heads, options)
        check_call(
            place, *kind.tensors(place, *sizes, heads), lengths if packed else None, **options
        )


@pytest.mark.sweep(keep=1, per=["place"])
@each("number", range(32))
def test_drawn_options(place, number):
    draw = random.Random(number)
    fixed = {"deterministic": draw.random() < 0.4, "dropout_p": draw.choice([0.0, 0.0, 0.25])}
    check_drawn_calls(place, draw, Kind.drawn(draw), number % 2 == 1, 3, **fixed)


@pytest.mark.sweep(keep=2, per=[])
@each("form", ["dense", "packed", "unaligned", "float32"])
@each("rule", ["none", "causal", "window", "dropout"])
@on("sm_90a", "gpu")
def test_blocks_add_to_dq_in_the_order_of_their_keys(place, rule, form):
    """The simulator fails a block that waits for a later one."""
    is_large = place.name == "gpu"
    lengths = ([2100, 0, 700], [3000, 1000, 2000]) if is_large else ([200, 30], [300, 140])
    dtype = torch.float32 if form == "float32" else torch.bfloat16
    kind = Kind(dtype, (27, 27) if form == "unaligned" else (32, 32))
    sizes = [(sum(each),) if form == "packed" else (1, each[0]) for each in lengths]
    q, k, v = kind.tensors(place, *sizes, (6, 2) if is_large else (2, 1))
    options = {
        "causal": rule == "causal",
        "window_size": (70, 9) if rule == "window" else (-1, -1),
        "dropout_p": 0.25 * (rule == "dropout"),
    }

    trial = _compiler.Trial()
    trial.prefers_sums = True

    def run():
        torch.manual_seed(0)
        with ranking.trial(trial), torch.autograd.set_multithreading_enabled(False):
            assert way_to_dq("sm_90a", *[meta(1, 1, 9, 32)] * 2, deterministic=True) == "ordered"
            packing = lengths if form == "packed" else None
            return check_call(place, q, k, v, packing, deterministic=True, **options)

    first = run()
    if is_large:
        torch.testing.assert_close(run(), first, rtol=0, atol=0)


def test_every_option_at_once(place):
    check_drawn_calls(place, random.Random(0), EVERYTHING, True, 2 if place.simulated else 8)


def test_empty_packed_sequences(place):
    shrink = 20 if place.simulated else 1 if place.name == "gpu" else 4
    lengths = [[n // shrink for n in each] for each in ([0, 1208, 840, 0], [2538, 1742, 840, 3072])]
    inputs = Kind().tensors(place, *([sum(each)] for each in lengths), (1, 1))
    _, _, *gradients = check_call(place, *inputs, lengths, causal=True)
    for gradient in gradients:
        first, *middle, last = gradient.split(lengths[1])
        assert not first.any() and not last.any() and all(each.any() for each in middle)


def packed_results(place, inputs, offsets, longest=100):
    def ours(q, k, v):
        layout = integers(offsets, place), integers(offsets, place), longest, longest
        return tlt.flash_attn_varlen_func(q, k, v, *layout, causal=True)

    *qkv, grad_out = inputs
    return with_gradients(ours, qkv, grad_out)


def test_a_sequence_is_deaf_to_its_neighbours(place):
    inputs = place.randn(4, 100, 1, 64)
    expected = packed_results(place, inputs, [0, 20, 57, 100])
    inputs[:, :20] = inputs[:, 57:] = math.nan
    for result, clean in zip(
        packed_results(place, inputs, [0, 20, 57, 100]), expected, strict=True
    ):
        assert torch.equal(result[20:57], clean[20:57])


@pytest.mark.parametrize(
    ("offsets", "meaning"),
    [
        ([10, 30, 70], [10, 30, 70]),
        ([0, 40, 90, 90, 90], [0, 40, 90]),
        ([7], [0, 0]),
    ],
)
def test_rows_outside_every_sequence_are_zero(place, offsets, meaning):
    inputs, used = place.randn(4, 100, 1, 64), slice(meaning[0], meaning[-1])
    expected = packed_results(place, inputs[:, used], [each - meaning[0] for each in meaning])
    inputs[:, : used.start] = inputs[:, used.stop :] = math.nan
    # This also fills new tensors with NaN, but a GPU then has other kernels to compile.
    with deterministic_algorithms(not place.simulated):
        results = packed_results(place, inputs, offsets)
    for result, part in zip(results, expected, strict=True):
        torch.testing.assert_close(result[used], part)
        assert not result[: used.start].any() and not result[used.stop :].any()


@on("cpu", "gpu")
def test_the_longest_length_is_only_a_hint(place):
    inputs = place.randn(4, 100, 1, 64)
    results = (packed_results(place, inputs, [0, 20, 57, 100], longest) for longest in (0, 100))
    torch.testing.assert_close(*results)


@on("cpu", "gpu")
def test_more_sequences_than_a_planning_step_takes(place):
    lengths = [[number % 5 for number in range(300)], [number % 7 for number in range(300)]]
    inputs = Kind().tensors(place, *([sum(each)] for each in lengths), (1, 1))
    check_call(place, *inputs, lengths, causal=True)


def test_a_window_never_visits_hidden_tiles(place):
    """NaN would reach the result through a weight of zero."""
    q, k, v = Kind().tensors(place, (1, 40), (1, 1200), (1, 1))
    expected = tlt.flash_attn_func(q, k, v, causal=True, window_size=(50, 0))
    k[:, :900] = v[:, :900] = math.nan
    assert torch.equal(tlt.flash_attn_func(q, k, v, causal=True, window_size=(50, 0)), expected)


@pytest.mark.sweep(keep=1, per=["place"])
@each("lower_right", [False, True])
@on("cpu", "gpu")
def test_the_operator_joins_them_to_a_mask(place, lower_right):
    q, k, v = (place.randn(2, 2, length, 32) for length in (150, 200, 200))
    mask = place.randn(150, 200).where(torch.arange(200, device=place.device) // 64 != 1, -math.inf)
    options = {
        "window_size": (70, 20),
        "softcap": 2.0,
        "alibi_slopes": torch.rand(2).to(place.device),
    }

    def ours(q, k, v, mask, sinks):
        return flash_attn(q, k, v, mask, lower_right=lower_right, sinks=sinks, **options)

    def formula(q, k, v, mask, sinks):
        return plain_attention(q, k, v, mask, sinks=sinks, diagonal=50 * lower_right, **options)

    inputs, grad_out = (q, k, v, mask, place.randn(2)), place.randn(2, 2, 150, 32)
    with tlt.enabled(verify=True):
        results = with_gradients(ours, inputs, grad_out)
    check_with_gradients(results, formula, formula, inputs, grad_out)


@on("cpu", "gpu")
def test_sinks_alone_may_need_a_gradient(place):
    q, sinks = place.randn(3, 1, 2, 40, 64), place.randn(2).requires_grad_()

    def total(q, sinks):
        return flash_attn(q, q, q, sinks=sinks).float().sum()

    each_alone = torch.stack([torch.autograd.grad(total(item, sinks), sinks)[0] for item in q])
    assert each_alone.all()
    assert torch.equal(torch.vmap(torch.func.grad(total, 1), (0, None))(q, sinks), each_alone)


@on("cpu", "gpu")
def test_compiled_with_changing_lengths(place):
    def model(q, k, v, sinks, offsets, longest):
        options = {"causal": True, "window_size": (20, -1), "sinks": sinks}
        packed = tlt.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)
        return packed + tlt.flash_attn_func(q[None], k[None], v[None], **options)[0]

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, lengths in enumerate([[40, 9], [3, 50, 7]]):
        q, k, v, grad_out = place.randn(4, sum(lengths), 2, 64)
        inputs = q, k, v, place.randn(2), offsets_of(lengths, place), max(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            results = with_gradients(compiled, inputs, grad_out)
        torch.testing.assert_close(results, with_gradients(model, inputs, grad_out))


@each("compiled", [False, True])
@each("number", ["cpu tensor", "device tensor", "numpy"])
@on("cpu", "gpu")
def test_sizes_may_be_tensors_or_numpy_integers(place, number, compiled):
    def model(q, k, v, longest, left, right):
        rule = {"window_size": (left, right)}
        packed = tlt.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **rule)
        batch = q[None], k[None], v[None]
        cached = tlt.flash_attn_with_kvcache(*(x.detach().clone() for x in batch), **rule)
        return torch.stack([packed, tlt.flash_attn_func(*batch, **rule)[0], cached[0]])

    def held(value):
        if number == "numpy":
            return numpy.int64(value)
        return torch.tensor(value, device=place.device if number == "device tensor" else "cpu")

    torch.compiler.reset()
    offsets, qkv = offsets_of([40, 9], place), place.randn(3, 49, 2, 64)
    grad_out = place.randn(3, 49, 2, 64)
    function = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for sizes in ((40, 20, 0), (49, 3, 5)):
        results = with_gradients(lambda *x, s=sizes: function(*x, *map(held, s)), qkv, grad_out)
        torch.testing.assert_close(results, with_gradients(model, (*qkv, *sizes), grad_out))


@each("varlen", [False, True])
@each("letters", ["qkv", "kv"])
@on("cpu", "gpu")
def test_inputs_packed_into_one_tensor(place, letters, varlen):
    prefix, leading = ("flash_attn_varlen", (49,)) if varlen else ("flash_attn", (2, 49))
    function, plain = (getattr(tlt, f"{prefix}{each}_func") for each in (f"_{letters}packed", ""))
    offsets = offsets_of([40, 9], place)
    layout = (offsets, offsets, 40, 40) if varlen else ()
    options = 0.25, 0.2, True, (20, 0), 2.0, torch.rand(4).to(place.device), True

    def ours(q, packed, sinks):
        torch.manual_seed(1)
        inputs = (packed, *layout[1:3]) if letters == "qkv" else (q, packed, *layout)
        out, lse, _ = function(*inputs, *options, True, sinks=sinks)
        return out + lse.mT[..., None] + q

    def separate(q, packed, sinks):
        torch.manual_seed(1)
        inputs = (q, *(part.contiguous() for part in packed.unbind(-3)))[-3:]
        out, lse, _ = plain(*inputs, *layout, *options, True, sinks=sinks)
        return out + lse.mT[..., None] + q

    packed = place.randn(*leading, *((3, 4) if letters == "qkv" else (2, 2)), 64)
    inputs = place.randn(*leading, 4, 64), packed, place.randn(4)
    grad_out = place.randn(*leading, 4, 64, dtype=torch.float32)
    results = (with_gradients(each, inputs, grad_out) for each in (ours, separate))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=rf"{letters} has shape .* {len(letters)}, heads"):
        ours(inputs[0], packed[..., 1:, :, :], None)


@on("cpu", "gpu")
def test_compiled_under_autocast(place):
    def model(q):
        with torch.autocast(place.device.type, torch.bfloat16):
            return tlt.flash_attn_func(q, q, q)

    q = place.randn(1, 40, 2, 64, dtype=torch.float32)
    out = torch.compile(model, backend="aot_eager", fullgraph=True)(q)
    assert torch.equal(out, tlt.flash_attn_func(*[q.bfloat16()] * 3))


@on("gpu")
def test_a_captured_packed_batch_follows_its_offsets(place):
    q, offsets = place.randn(300, 2, 64), offsets_of([100, 100, 100], place)

    def run():
        return tlt.flash_attn_varlen_func(q, q, q, offsets, offsets, 300, 300, causal=True)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    offsets.copy_(offsets_of([7, 0, 250], place))
    graph.replay()
    assert torch.equal(out, run())


BAD = {
    "Give q .tokens, heads": {"q": torch.zeros(1, 9, 2, 8)},
    "k and v the same sizes": {"v": torch.zeros(8, 2, 8)},
    "same head size": {"q": torch.zeros(9, 2, 16)},
    "heads that divides": {"q": torch.zeros(9, 3, 8)},
    "k has dtype float32, but q": {"q": torch.zeros(9, 2, 8).half()},
    "cu_seqlens_q has dtype int64": {"cu_seqlens_q": torch.tensor([0, 9])},
    "cu_seqlens_q is empty": {"cu_seqlens_q": torch.zeros(0).int()},
    r"cu_seqlens_k has shape \(3,\)": {"cu_seqlens_k": torch.tensor([0, 4, 9]).int()},
    "window_size is": {"window_size": (1, 2, 3)},
    "softcap is -1": {"softcap": -1.0},
    "softcap is nan": {"softcap": math.nan},
    "alibi_slopes has dtype float16": {"alibi_slopes": torch.zeros(2).half()},
    r"alibi_slopes has shape \(2, 2\)": {"alibi_slopes": torch.zeros(2, 2)},
    r"sinks has shape \(3,\)": {"sinks": torch.zeros(3)},
    "pages, page size": {"block_table": torch.zeros(1, 1).int()},
}


@pytest.mark.parametrize("message", list(BAD))
def test_bad_input_raises(message):
    x, offsets = torch.zeros(9, 2, 8), torch.tensor([0, 9]).int()
    good = {"q": x, "k": x, "v": x, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    with pytest.raises(RuntimeError, match=message):
        tlt.flash_attn_varlen_func(**{**good, **BAD[message]}, max_seqlen_q=9, max_seqlen_k=9)


def test_a_gradient_that_we_lack_is_never_dropped():
    q, slopes = torch.zeros(1, 0, 2, 8), torch.zeros(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        tlt.flash_attn_func(q, q, q, alibi_slopes=slopes).sum().backward()
    pages, table = torch.zeros(1, 16, 2, 8, requires_grad=True), torch.zeros(1, 1).int()
    offsets = torch.zeros(2).int()
    out = tlt.flash_attn_varlen_func(q[0], pages, pages, offsets, offsets, 0, 0, block_table=table)
    with pytest.raises(NotImplementedError, match="block_table"):
        out.sum().backward()
    with pytest.raises(NotImplementedError, match="no gradient"):
        tlt.flash_attn_with_kvcache(q, pages, pages).sum().backward()


@pytest.mark.sweep(keep=1, per=["place"])
@each("suite", ["packed", "paged", "narrow", "invariant", "window"])
@on("cpu", "gpu")
def test_the_benchmarks(place, suite):
    options = f"--device {place.device} --shrink 64 --rounds 1".split()
    output = output_of(start_python(ROOT / "benchmarks/language_models.py", suite, *options))
    assert re.search(r"\dx +ours", output)


@each("page_size", [None, 16])
@on("cpu", "gpu")
def test_the_cases_of_selftest(place, page_size):
    case = Packed((40, 0, 33), page_size)
    inputs = case.inputs(place.device)
    results, judge = case.run(inputs), case.judge(inputs)
    assert len(judge(results)) == (2 if page_size else 5)
    torch.testing.assert_close(results[0], case.run_pytorch(inputs)[0], atol=0.05, rtol=0)
    with pytest.raises(AssertionError):
        judge([results[0].flip(2), *results[1:]])


def test_pages_that_a_window_leaves_behind_change_nothing_that_is_dropped(place):
    q, (k, v) = place.randn(2, 2, 64), place.randn(2, 256, 1, 64)
    layout = offsets_of([2], place), offsets_of([256], place), 2, 256
    table = integers([range(4)], place)
    results = []
    for keys, pages in (((k, v), None), ((k.view(4, 64, 1, 64), v.view(4, 64, 1, 64)), table)):
        torch.manual_seed(0)
        options = {"dropout_p": 0.5, "window_size": (64, -1), "block_table": pages}
        results.append(tlt.flash_attn_varlen_func(q, *keys, *layout, **options))
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


@on("cpu", "gpu")
def test_selftest_judges_each_result_of_the_last_repeat(place):
    case = Attention((4, 1, 40, 32), causal=True, backward="atomic")
    inputs = case.inputs(place.device)
    results, judge = case.run(inputs), case.judge(inputs)
    judge(results)
    for spoilt in range(6):
        wrong = [each.clone() for each in results]
        wrong[spoilt][-1] *= 2
        with pytest.raises(AssertionError):
            judge(wrong)
