"""A server's batches: uneven lengths, several tokens, small pages and 8-bit caches."""

import math
import random
from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import each, on, our_kernels_into_nan
from support.language_models import Kind, check_lse, check_sequences, integers, offsets_of
from support.programs import attention_program, meta

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
CAPACITY = 2**18 + 256  # So many slots that even the smallest batch gets a plan.


def pool_for(place, lengths, page, kind, heads, dtype=None):
    """Keys, values and a table. What no sequence uses is NaN, or names no page."""
    counts = [-(-length // page) for length in lengths]
    order = torch.randperm(sum(counts) + 1)
    table = torch.full((len(lengths), -(-CAPACITY // page)), -1)
    pools = [torch.full((len(order), page, heads, size), math.nan) for size in kind.head_sizes]
    for row, pages, length in zip(table, order[1:].split(counts), lengths, strict=True):
        row[: len(pages)] = pages
        for pool in pools:
            pool.flatten(0, 1)[slots_of(row, page, length)] = torch.randn(length, *pool.shape[2:])
    pools = [pool.to(dtype or kind.dtype).to(place.device) for pool in pools]
    return pools, integers(table, place)


def slots_of(row, page, length):
    places = torch.arange(length, device=row.device)
    return row[places // page].long() * page + places % page


def held_in(pool, row, length):
    return pool.float().flatten(0, 1)[slots_of(row, pool.shape[1], length)]


def sequences_of(queries, pools, table, lengths):
    return [
        (q, *(held_in(pool, row, length).to(q.dtype) for pool in pools))
        for q, row, length in zip(queries, table, lengths, strict=True)
    ]


def check_step(place, draw, kind, lengths, tokens, page, heads=(4, 2)):
    q = kind.tensors(place, (len(lengths), tokens), (0,), heads)[0]
    pools, table = pool_for(place, lengths, page, kind, heads[1])
    options = kind.options(draw, place, len(lengths), heads[0])
    step = {"cache_seqlens": integers(lengths, place), "block_table": table}
    print(kind, lengths, tokens, page, heads, options)
    with our_kernels_into_nan():
        out, lse = tlt.flash_attn_with_kvcache(
            q, *pools, **step, **options, return_softmax_lse=True
        )
    exact = check_sequences(out, sequences_of(q, pools, table, lengths), **options)
    check_lse(lse, torch.stack(exact))


def drawn_lengths(draw):
    return draw.choices([0, 1, 17, 64, 130, 700, 2100], k=draw.choice([2, 3, 5]))


@pytest.mark.sweep(keep=2, per=["place"])
@each("number", range(24))
def test_drawn_batches(place, number):
    draw = random.Random(number)
    kind, page = Kind.drawn(draw), draw.choice([1, 3, 8, 24, 64, 128])
    tokens, heads = draw.choice([1, 1, 4, 16, 40]), draw.choice([(4, 2), (7, 1), (2, 2)])
    for _ in range(2):
        check_step(place, draw, kind, drawn_lengths(draw), tokens, page, heads)


@pytest.mark.parametrize(
    ("batch", "kv_heads", "slots", "is_planned"),
    [
        (24, 4, 3072, False),
        (24, 4, 8192, True),
        (16, 1, 8192, False),
        (64, 8, 2048, False),
        (64, 8, 4096, True),
        (2, 1, CAPACITY, True),
    ],
)
def test_only_a_block_that_could_hold_the_others_up_asks_for_a_plan(
    batch, kv_heads, slots, is_planned
):
    q, cache = meta(batch, 8, 1, 128), meta(batch, kv_heads, slots, 128)
    ir, _ = attention_program("sm_90a", q, cache, cache, cached=True)
    assert ir.startswith("program serve") == is_planned


def test_one_long_sequence_among_short_ones(place):
    check_step(place, random.Random(0), Kind(), [20, 0, 2300, 33, 1], 1, 64)


@on("gpu", "gfx942")
def test_more_sequences_than_the_plan_takes_in_a_step(place):
    draw = random.Random(0)
    check_step(place, draw, Kind(), draw.choices([0, 3, 70], k=140), 1, 64, (1, 1))


@pytest.mark.sweep(keep=1, per=["place"])
@each("number", range(8))
def test_prefill_chunks_beside_decoding(place, number):
    draw = random.Random(number)
    kind, page = Kind.drawn(draw), draw.choice([1, 16, 64])
    tokens, lengths = [1, 150, 0, 1, 4], [900, 200, 30, 1, 2000]
    q = kind.tensors(place, (sum(tokens),), (0,), (4, 2))[0]
    pools, table = pool_for(place, lengths, page, kind, 2)
    options = kind.options(draw, place, len(lengths), 4)
    layout = offsets_of(tokens, place), offsets_of(lengths, place), max(tokens), max(lengths)
    with our_kernels_into_nan():
        out = tlt.flash_attn_varlen_func(q, *pools, *layout, block_table=table, **options)
    check_sequences(out, sequences_of(q.split(tokens), pools, table, lengths), **options)


def powers_of_two(place, *shape):
    """With such scales, a cache's values are exact in 16 bits."""
    return torch.randint(-2, 2, shape).float().exp2().to(place.device)


@pytest.mark.sweep(keep=2, per=["place"])
@each("number", range(12))
def test_an_8_bit_cache(place, number):
    draw = random.Random(number)
    kind, page, stored = Kind.drawn(draw), draw.choice([1, 16, 64]), [E4M3, FNUZ][number % 2]
    tokens, lengths = draw.choice([1, 3]), [700, 3, 130]
    q, *new = kind.tensors(place, (3, tokens), (3, tokens), (4, 2))
    new[1][0, 0, 0, 0] = 5000  # More than 8 bits hold.
    pools, table = pool_for(place, lengths, page, kind, 2, stored)
    scales = [powers_of_two(place, *draw.choice([(), (2,), (3, 1), (3, 2)])) for _ in "kv"]
    options = kind.options(draw, place, 3, 4)
    step = {"cache_seqlens": integers(lengths, place) - tokens, "block_table": table}
    step |= {"k_descale": scales[0], "v_descale": scales[1]}
    with tlt.enabled(verify=True), our_kernels_into_nan():
        out = tlt.flash_attn_with_kvcache(q, *pools, *new, **step, **options)

    largest, sequences = torch.finfo(stored).max, []
    for item, (row, length) in enumerate(zip(table, lengths, strict=True)):
        sequences.append([q[item]])
        for pool, given, scale in zip(pools, new, scales, strict=True):
            held, gain = held_in(pool, row, length), scale.expand(3, 2)[item, :, None]
            rounded = (given[item].float() / gain).clamp(-largest, largest).to(stored)
            assert torch.equal(held[-tokens:], rounded.float())
            sequences[-1].append((held * gain).to(q.dtype))
    check_sequences(out, sequences, **options)


@pytest.mark.sweep(keep=1, per=["place"])
@each("tokens", [2, 20])
def test_an_8_bit_cache_takes_queries_beyond_the_range_of_float16(place, tokens):
    lengths, gains = [300, 70, 150], torch.tensor([2.0**70, 2.0**-70, 1], device=place.device)
    q = place.randn(3, tokens, 4, 64)
    q[2, 0, 0], q[2, 1, 1, :32] = 0, 2.0**-60
    pools, table = pool_for(place, lengths, 16, Kind(), 2, E4M3)
    step = {"cache_seqlens": integers(lengths, place), "block_table": table}
    step["k_descale"] = 1 / gains[:, None]
    with our_kernels_into_nan():
        out = tlt.flash_attn_with_kvcache(q * gains.view(3, 1, 1, 1).to(q.dtype), *pools, **step)
    check_sequences(out, sequences_of(q, pools, table, lengths))


def test_packed_queries_over_an_8_bit_cache_under_autocast(place):
    tokens, lengths = [70, 1], [90, 300]
    q = place.randn(sum(tokens), 2, 64, dtype=torch.float32)
    pools, table = pool_for(place, lengths, 16, Kind(), 1, E4M3)
    layout = offsets_of(tokens, place), offsets_of(lengths, place), 70, 300
    with torch.autocast(place.device.type, torch.bfloat16), our_kernels_into_nan():
        out = tlt.flash_attn_varlen_func(q, *pools, *layout, block_table=table, causal=True)
    sequences = sequences_of(q.bfloat16().split(tokens), pools, table, lengths)
    check_sequences(out, sequences, causal=True)


def test_rows_that_share_a_slot_must_share_their_scales():
    q, cache = torch.ones(2, 1, 1, 8), torch.zeros(1, 4, 1, 8, dtype=E4M3)
    step = {"cache_seqlens": 0, "cache_batch_idx": torch.zeros(2).int(), "k_descale": 0.5}
    append = partial(tlt.flash_attn_with_kvcache, q, cache, cache.clone(), q, q, **step)
    assert torch.equal(append(v_descale=torch.full((2, 1), 0.25)), q)
    with pytest.raises(RuntimeError, match="two different new tokens go to one slot"):
        append(v_descale=torch.tensor([[1], [0.25]]))


@on("cpu", "gpu")
def test_caches_that_are_views_of_one_tensor_compile_with_dynamic_shapes(place):
    (q, k, v), joint = place.randn(3, 2, 1, 2, 64), place.randn(2, 2, 16, 2, 64)
    step = partial(tlt.flash_attn_with_kvcache, cache_seqlens=integers([3, 9], place))
    expected = joint.clone()
    out = torch.compile(step, dynamic=True, fullgraph=True)(q, *joint, k, v)
    assert torch.equal(out, step(q, *expected, k, v))
    assert torch.equal(joint, expected)


def test_a_bundle_serves_a_table_of_any_width(tmp_path):
    def kernels_after(pages):
        q, pool = torch.zeros(2, 1, 2, 64).bfloat16(), torch.zeros(4, 16, 2, 64).bfloat16()
        with tlt.warm(tmp_path, "MI300X"):
            table = torch.zeros(2, pages).int()
            tlt.flash_attn_with_kvcache(q, pool, pool, cache_seqlens=1, block_table=table)
        return set(tmp_path.rglob("*"))

    assert kernels_after(8) == kernels_after(4096)


NARROW, WIDE = torch.zeros(2, 16, 2, 8, dtype=E4M3), torch.zeros(2, 16, 2, 8)
BAD = {
    "k_descale is given for a cache of dtype float32": (WIDE, WIDE, torch.ones(())),
    "v_cache has dtype float32": (NARROW, WIDE, None),
    r"k_descale has shape \(3,\)": (NARROW, NARROW, torch.ones(3)),
    "k_descale has dtype float64": (NARROW, NARROW, torch.ones(2).double()),
}


@pytest.mark.parametrize("message", list(BAD))
def test_bad_scales_and_caches_raise(message):
    *caches, scale = BAD[message]
    with pytest.raises(RuntimeError, match=message):
        tlt.flash_attn_with_kvcache(torch.zeros(2, 1, 2, 8), *caches, k_descale=scale)
