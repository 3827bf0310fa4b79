"""`flash_attn_with_kvcache`, and pages under `flash_attn_varlen_func`."""

import math
import random
from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import each, on, our_kernels_into_nan
from support.language_models import Kind, check_lse, check_sequences, integers, offsets_of
from tilelang_torch._base import accuracy, ranking
from tilelang_torch._families.attention.formulas import plain_attention


def rotated(x, positions, cos, sin, interleaved):
    """Pairs as complex numbers. `x` is (length, heads, head size)."""
    size = 2 * cos.shape[1]
    pairs = x[..., :size].double().unflatten(-1, (-1, 2) if interleaved else (2, -1))
    numbers = torch.view_as_complex((pairs if interleaved else pairs.mT).contiguous())
    turns = torch.complex(cos.double(), sin.double())[positions, None]
    pairs = torch.view_as_real(numbers * turns)
    return torch.cat(
        [(pairs if interleaved else pairs.mT).flatten(-2).to(x.dtype), x[..., size:]], -1
    )


def in_pages(cache, table):
    """The cache's items, cut into the pages that `table` gives, beside a page of NaN."""
    pages = cache.unflatten(1, (table.shape[1], -1)).flatten(0, 1)
    pool = pages.new_full((len(pages) + 1, *pages.shape[1:]), math.nan)
    pool[table.flatten()] = pages
    return pool


def random_table(place, batch, pages):
    return integers(torch.randperm(batch * pages + 1)[1:].view(batch, pages), place)


def check_step(place, draw, kind, page_size, tokens, rotary=None, appends=True):
    """`rotary` is the number of pairs, and whether they are interleaved."""
    heads, batch, capacity = (
        draw.choice([(4, 2), (2, 2), (8, 1)]),
        2,
        288 if page_size < 96 else 384,
    )
    q, k, v = kind.tensors(place, (batch, tokens), (batch, tokens), heads)
    _, *caches = kind.tensors(place, (0,), (batch, capacity), heads)
    lengths = [draw.choice([0, 5, 63, 128, 200, capacity - tokens]) for _ in range(batch)]
    pads = [0 if page_size else draw.randint(0, length) // 2 for length in lengths]
    options = kind.options(draw, place, batch, heads[0])
    print(kind, heads, lengths, pads, options)
    for cache in caches:
        for item, length, pad in zip(cache, lengths, pads, strict=True):
            item[:pad] = item[length:] = math.nan

    step = {"k": k, "v": v} if appends else {}
    expected, turned_q = [cache.clone() for cache in caches], q.clone()
    if rotary:
        angles = torch.rand(capacity, rotary[0]).to(place.device) * 7
        turn = angles.cos().to(q.dtype), angles.sin().to(q.dtype), rotary[1]
        step |= dict(zip(("rotary_cos", "rotary_sin", "rotary_interleaved"), turn, strict=True))
    for item, length in enumerate(lengths if appends else []):
        positions = torch.arange(length, length + tokens, device=place.device)
        expected[0][item, positions] = rotated(k[item], positions, *turn) if rotary else k[item]
        expected[1][item, positions] = v[item]
        if rotary:
            advances = kind.causal or kind.window != "none"
            turned_q[item] = rotated(q[item], positions if advances else positions[:1], *turn)

    if page_size:
        step["block_table"] = table = random_table(place, batch, capacity // page_size)
        stored = [in_pages(cache, table) for cache in caches]
    else:
        step |= {"cache_batch_idx": integers([1, 0], place), "cache_leftpad": integers(pads, place)}
        stored = [cache.flip(0) for cache in caches]
    step["cache_seqlens"] = integers(lengths, place)
    with our_kernels_into_nan():
        out, lse = tlt.flash_attn_with_kvcache(
            q, *stored, **step, **options, return_softmax_lse=True
        )

    after = [cache[table].flatten(1, 2) if page_size else cache.flip(0) for cache in stored]
    torch.testing.assert_close(after, expected, equal_nan=True)
    sequences = [
        (turned_q[item], *(cache[item, pad : length + tokens * appends] for cache in after))
        for item, (length, pad) in enumerate(zip(lengths, pads, strict=True))
    ]
    exact = torch.stack(check_sequences(out, sequences, **options))
    if not rotary:  # Or a query may round the other way.
        check_lse(lse, exact)


@pytest.mark.sweep(keep=2, per=["place"])
@each("number", range(40))
def test_drawn_steps(place, number):
    draw = random.Random(number)
    kind, appends = Kind.drawn(draw), draw.random() < 0.7
    rotary = draw.choice([None, (8, True), (kind.head_sizes[0] // 2, False), (5, False)])
    layout = draw.choice([0, 0, 16, 48, 96, 128]), draw.choice([1, 1, 3, 70])
    for _ in range(3):
        check_step(place, draw, kind, *layout, rotary if appends else None, appends)


def test_every_option_at_once(place):
    kind = Kind(causal=True, window="left", softcap=True, alibi=True, sinks=True)
    draw = random.Random(0)
    for _ in range(2 if place.simulated else 8):
        check_step(place, draw, kind, 16, 1, (16, False))


def test_nan_in_unused_slots(place):
    lengths = [32, 64, 96, 48]
    q, k, v = Kind().tensors(place, (4, 1), (4, 128), (2, 1))
    for item, length in enumerate(lengths):
        k[item, length:] = v[item, length:] = math.nan
    out = tlt.flash_attn_with_kvcache(q, k, v, cache_seqlens=integers(lengths, place))
    check_sequences(out, [(q[i], k[i, :n], v[i, :n]) for i, n in enumerate(lengths)])


@on("cpu", "gpu")
def test_lengths_may_be_one_number_or_none(place):
    q, k, v = Kind().tensors(place, (2, 1), (3, 128), (2, 1))
    for given, length in {None: 128, 70: 70, 128: 128}.items():
        for splits in (0, 1, 1000):
            out = tlt.flash_attn_with_kvcache(q, k, v, cache_seqlens=given, num_splits=splits)
            check_sequences(out, [(q[i], k[i, :length], v[i, :length]) for i in range(2)])


@each("appends", [False, True])
def test_pages_that_are_not_in_use_need_not_exist(place, appends):
    """Those before a window, those after the last key, and all of a sequence with no keys."""
    q, new_k, new_v = Kind().tensors(place, (3, 1), (3, 1), (2, 1))
    _, k, v = Kind().tensors(place, (0,), (3, 96), (2, 1))
    table, ends = random_table(place, 3, 6), [69, 32, int(appends)]
    pools = in_pages(k, table), in_pages(v, table)
    table[0, :3] = table[0, 5:] = table[1, 2:] = table[2, int(appends) :] = -1
    step = {"k": new_k, "v": new_v} if appends else {}
    step["cache_seqlens"] = integers([end - appends for end in ends], place)
    out = tlt.flash_attn_with_kvcache(q, *pools, **step, block_table=table, window_size=(20, 0))
    for item, end in enumerate(ends if appends else []):
        k[item, end - 1], v[item, end - 1] = new_k[item, 0], new_v[item, 0]
    sequences = [(q[i], k[i, :end], v[i, :end]) for i, end in enumerate(ends)]
    check_sequences(out, sequences, window_size=(20, 0))


def test_a_sequence_with_no_keys_needs_no_item(place):
    q, k, v = Kind().tensors(place, (2, 1), (1, 32), (2, 1))
    step = {"cache_seqlens": integers([0, 32], place), "cache_batch_idx": integers([-1, 0], place)}
    out = tlt.flash_attn_with_kvcache(q, k, v, **step)
    check_sequences(out, [(q[0], k[0, :0], v[0, :0]), (q[1], k[0], v[0])])


@each("paged", [False, True])
def test_rows_that_pad_a_batch_may_append_the_same_to_one_slot(place, paged):
    q, *new = Kind().tensors(place, (3, 2), (1, 2), (2, 1))
    _, *caches = Kind().tensors(place, (0,), (2, 16) if paged else (1, 32), (2, 1))
    step = {"block_table": [[0, 1]] * 3} if paged else {"cache_batch_idx": [0] * 3}
    step = {name: integers(values, place) for name, values in step.items()}
    k, v = (torch.cat([x.flatten(0, 1)[:15], y[0]]) for x, y in zip(caches, new, strict=True))
    new = [tensor.repeat(3, 1, 1, 1) for tensor in new]
    out = tlt.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=15, **step)
    check_sequences(out, [(each, k, v) for each in q])


@pytest.mark.sweep(keep=1, per=["place"])
@each("number", range(8))
def test_packed_queries_over_pages(place, number):
    draw = random.Random(number)
    kind, page_size = Kind.drawn(draw), draw.choice([16, 32, 96])
    q_lengths, lengths = draw.choice([[70, 0, 1], [1, 3, 2]]), [190, 30, 77]
    q, k, v = kind.tensors(place, (sum(q_lengths),), (3, 192), (4, 2))
    for item, length in enumerate(lengths):
        k[item, length:] = v[item, length:] = math.nan
    table, options = random_table(place, 3, 192 // page_size), kind.options(draw, place, 3, 4)
    layout = offsets_of(q_lengths, place), offsets_of(lengths, place), max(q_lengths), 190
    with tlt.enabled(verify=True), our_kernels_into_nan():
        out = tlt.flash_attn_varlen_func(
            q, in_pages(k, table), in_pages(v, table), *layout, block_table=table, **options
        )
    parts = zip(q.split(q_lengths), k, v, lengths, strict=True)
    check_sequences(out, [(q, k[:n], v[:n]) for q, k, v, n in parts], **options)


def captured(step, place):
    """In a CUDA graph, or where there is none, in a graph of torch.compile that may not change."""
    if place.name == "gpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()
        return lambda: graph.replay() or out
    if place.simulated:
        return step
    return torch.compile(step, fullgraph=True, backend="aot_eager")


def test_a_captured_loop_follows_the_lengths_and_compiles_nothing_more(place):
    q, new_k, new_v = Kind().tensors(place, (2, 1), (2, 1), (2, 1))
    _, k, v = Kind().tensors(place, (0,), (2, 192), (2, 1))
    table, lengths, stride = random_table(place, 2, 6), integers([0, 7], place), 31
    pools = in_pages(k, table), in_pages(v, table)

    def step():
        out = tlt.flash_attn_with_kvcache(
            q, *pools, new_k, new_v, cache_seqlens=lengths, block_table=table
        )
        lengths.add_(stride)
        return out

    replay = captured(step, place)
    for number in range(6):
        for tensor in (q, new_k, new_v):
            tensor.copy_(place.randn(*tensor.shape))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            out = replay()
        if number == 0:
            before = tlt.stats()
        ends = [number * stride + 1, number * stride + 8]
        for item, end in enumerate(ends):
            k[item, end - 1], v[item, end - 1] = new_k[item, 0], new_v[item, 0]
        check_sequences(out, [(q[i], k[i, :end], v[i, :end]) for i, end in enumerate(ends)])
    assert (tlt.stats().compiles, tlt.stats().disk_hits) == (before.compiles, before.disk_hits)


def test_the_operator_is_well_formed():
    q, k, v = torch.randn(3, 2, 1, 1, 64).bfloat16()
    caches, lengths = torch.randn(2, 2, 32, 1, 64).bfloat16(), torch.tensor([3, 9]).int()
    arguments = q, *(cache.clone() for cache in caches), k, v, None, None, lengths, *[None] * 4
    arguments += False, None, 0.0, True, None, 0, None
    torch.library.opcheck(torch.ops.tilelang.flash_attn_with_kvcache, arguments)
    version = caches._version
    tlt.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
    assert caches._version > version


NEW, ANGLES, TABLE = torch.zeros(2, 1, 2, 8), torch.zeros(16, 4), torch.zeros(2, 1).int()
STEP = {"k": NEW, "v": NEW, "cache_seqlens": 0}
BAD = {
    "batch, length, heads": {"q": NEW[0]},
    r"same length \(dimension 1\)": {"v_cache": torch.zeros(2, 8, 2, 8)},
    "at least q's": {"q": torch.zeros(3, 1, 2, 8)},
    "only one of k and v": {"k": NEW},
    "without cache_seqlens": {"k": NEW, "v": NEW},
    r"v has shape \(2, 2, 2, 8\)": {**STEP, "v": torch.zeros(2, 2, 2, 8)},
    "k has dtype float16": {**STEP, "k": NEW.half()},
    "k_cache is expanded": {**STEP, "k_cache": torch.zeros(8).expand(2, 16, 2, 8)},
    "cache_seqlens has dtype int64": {"cache_seqlens": torch.zeros(2).long()},
    r"cache_leftpad has shape \(3,\)": {"cache_leftpad": torch.zeros(3).int()},
    "without k and v": {"rotary_cos": ANGLES, "rotary_sin": ANGLES},
    "only one of rotary_cos": {**STEP, "rotary_cos": ANGLES},
    "at most 4 columns": {**STEP, "rotary_cos": torch.zeros(16, 5), "rotary_sin": ANGLES},
    "rotary_sin has shape": {**STEP, "rotary_cos": ANGLES, "rotary_sin": ANGLES[1:]},
    "block_table has shape": {"block_table": TABLE[:1]},
    "cache_batch_idx is given with": {"block_table": TABLE, "cache_batch_idx": TABLE[:, 0]},
    "a page has 0 slots": {
        "block_table": TABLE,
        **dict.fromkeys(["k_cache", "v_cache"], torch.zeros(2, 0, 2, 8)),
    },
    "cache_seqlens=-1 is negative": {**STEP, "cache_seqlens": -1},
    "cache_seqlens=16 and 1 new tokens exceed": {**STEP, "cache_seqlens": 16},
    f"cache_seqlens={2**40} and 0 new tokens exceed": {"cache_seqlens": 2**40},
    "capacity of 32": {"cache_seqlens": 33, "block_table": TABLE.repeat(1, 2)},
    "beyond the 9 rows": {
        **STEP,
        "cache_seqlens": 9,
        **dict.fromkeys(["rotary_cos", "rotary_sin"], ANGLES[:9]),
    },
    "k has 17 new tokens": {
        "cache_seqlens": TABLE[:, 0],
        **dict.fromkeys("kv", torch.zeros(2, 17, 2, 8)),
    },
    "rotary_cos has 1 rows": {
        "cache_seqlens": TABLE[:, 0],
        **dict.fromkeys("kv", torch.zeros(2, 2, 2, 8)),
        **dict.fromkeys(["rotary_cos", "rotary_sin"], ANGLES[:1]),
    },
    "num_splits is -1": {"num_splits": -1},
}


@pytest.mark.parametrize("message", list(BAD))
def test_bad_input_raises(message):
    k_cache, v_cache = torch.zeros(2, 2, 16, 2, 8)
    with pytest.raises(RuntimeError, match=message):
        tlt.flash_attn_with_kvcache(
            **{"q": NEW, "k_cache": k_cache, "v_cache": v_cache, **BAD[message]}
        )


@on("sm_90a")
def test_many_short_sequences_share_processors_in_small_tiles(place):
    q, (k, v) = place.randn(17, 1, 8, 128), place.randn(2, 17, 192, 4, 128)
    lengths = torch.arange(17, dtype=torch.int32) * 11 + 3
    call = partial(tlt.flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths)
    chosen = ranking.task_of(call).chosen()
    assert (chosen["block_n"], chosen["occupancy"]) == (64, 2), chosen
    seen = (torch.arange(192) < lengths[:, None])[:, None, None]
    found, *inputs = (each.transpose(1, 2) for each in (call(), q, k, v))
    accuracy.check(found, plain_attention, *inputs, seen)
