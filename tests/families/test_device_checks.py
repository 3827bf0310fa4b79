"""The checks of lengths, offsets, pages and indices on the device, and the IR's `abort`."""

import contextlib
import random
import re

import numpy
import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on, start_script
from support.language_models import Kind, integers
from tilelang_torch.language.aborts import abort_unless

# Where a refused call leaves the process alive.
on_hosts = on("cpu", "gfx942", "sm_90a")


@on_hosts
def test_an_abort_raises_its_text_and_the_next_launch_runs(place):
    @tlt.jit
    def doubled(x):
        x: T.Tensor((4, 100), T.int32)
        out = T.empty((4, 100), T.int32)
        with T.Kernel(4) as row:
            for abort in T.Parallel(100):
                value = x[row, abort]
                abort_unless(value >= 0, '100% "wrong" \\ {}.', "%s {} at {}", value, abort)
                out[row, abort] = 2 * value
        return out

    x = torch.ones(4, 100, dtype=torch.int32)
    x[2, 71] = -5
    with pytest.raises(RuntimeError, match=re.escape('100% "wrong" \\ {}. %s -5 at 71')):
        doubled(x)
    assert torch.equal(doubled(x.abs()), 2 * x.abs())


def check_refused(place, message, step, *, appends=True, queries=1, rows=0, **options):
    """With four pages of 16 slots, or four items of 32. `rows` are those of the rotary tables."""
    batch = len(next(iter(step.values())))
    q, *new = Kind().tensors(place, (batch, queries), (batch, 2), (2, 1))
    _, *caches = Kind().tensors(place, (0,), (4, 16 if "block_table" in step else 32), (2, 1))
    before = [cache.clone() for cache in caches]
    step = {name: integers(values, place) for name, values in step.items()}
    angles = place.randn(2, rows, 8) if rows else ()
    with pytest.raises(RuntimeError, match=message):
        tlt.flash_attn_with_kvcache(q, *caches, *new * appends, *angles, **step, **options)
    torch.testing.assert_close(caches, before, rtol=0, atol=0)


def cached(length, **others):
    """A good sequence, and then one of this length."""
    return {"cache_seqlens": [3, length], **others}


def paged(length, pages):
    return cached(length, block_table=[[0] + [-1] * (len(pages) - 1), pages])


# A GPU checks in the kernel that appends, in the merge, in attention, or in a launch for that.
WAYS = {
    "appending": {},
    "split": {"appends": False},
    "whole": {"appends": False, "num_splits": 1},
    "alone": {"appends": False, "queries": 17},
}


@each("way", list(WAYS))
@on_hosts
def test_bad_lengths_and_items_raise_and_write_nothing(place, way):
    new = 2 * (way == "appending")
    for message, step in [
        (r"is negative.*cache_seqlens\[1\] is -1\.", cached(-1)),
        ("is negative", cached(-(2**31))),
        ("exceed the cache's capacity.*is 32", cached(33 - new)),
        ("exceed the cache's capacity", cached(2**31 - 1)),
        (r"cache_batch_idx\[1\] is 4, and there are 4", cached(1, cache_batch_idx=[0, 4])),
        ("item that does not exist", cached(1, cache_batch_idx=[0, -1])),
        (r"cache_leftpad\[1\] is -1", cached(5, cache_leftpad=[0, -1])),
        ("beyond the length", cached(5, cache_leftpad=[0, 6 + new])),
    ]:
        check_refused(place, message, step, **WAYS[way])


@each("way", list(WAYS))
@on_hosts
def test_bad_pages_raise_and_write_nothing(place, way):
    new = 2 * (way == "appending")
    for message, step in [
        ("exceed the cache's capacity", paged(33 - new, [1, 2])),
        (r"block_table\[1, 1\] is -1", paged(17 - new, [1, -1])),
        (r"block_table\[1, 0\] is 4, and there are 4", paged(20, [4, 2])),
    ]:
        check_refused(place, message, step, **WAYS[way])
    # The window's first key is the last of the missing page.
    step, window = paged(32 - new, [-1, 2]), (17 - WAYS[way].get("queries", 1), 0)
    check_refused(place, "does not exist", step, window_size=window, **WAYS[way])


@each("entry", [0, 127, 128, 511, 512, 1299])
@each("appends", [False, True])
def test_every_entry_of_a_long_table_is_checked(entry, appends):
    q, *new = torch.zeros(3, 1, 1, 9, 8)
    table = torch.zeros(1, 1300, dtype=torch.int32)
    table[0, entry] = 1
    step = {"cache_seqlens": 1300 * 16 - 1, "block_table": table}
    with pytest.raises(RuntimeError, match=rf"block_table\[0, {entry}\] is 1"):
        tlt.flash_attn_with_kvcache(q, *torch.zeros(2, 1, 16, 9, 8), *new * appends, **step)


@on_hosts
def test_without_lengths_every_page_is_in_use(place):
    for queries in (1, 17):
        step = {"block_table": [[0, 1], [2, -1]]}
        check_refused(place, "does not exist", step, appends=False, queries=queries)


@on_hosts
def test_positions_beyond_the_rotary_tables_raise(place):
    check_refused(place, "beyond rotary_cos.*needs 11 rows", cached(9), rows=10)
    check_refused(place, "needs 11 rows", cached(8), rows=10, queries=3, causal=True)


@on_hosts
def test_different_tokens_for_one_slot_raise(place):
    for step in [
        cached(3, cache_batch_idx=[2, 2]),
        cached(4, cache_batch_idx=[2, 2]),
        paged(3, [0, 1]),
        paged(18, [1, 0]),
        {"cache_seqlens": [0, 15], "block_table": [[0, 1], [2, 0]]},
    ]:
        check_refused(place, "go to one slot.*sequences 0 and 1", step)


def test_one_element_makes_tokens_different():
    """In the last head of a value, for two sequences that a step of the search has between them."""
    q, k, v = torch.zeros(3, 200, 1, 9, 8)
    items = torch.arange(200, dtype=torch.int32)
    items[199], v[199, 0, 8, 7] = 130, 1
    caches = torch.zeros(2, 200, 4, 9, 8)
    with pytest.raises(RuntimeError, match="sequences 130 and 199"):
        tlt.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, cache_batch_idx=items)
    assert not caches.any()


def test_a_drawn_step_is_refused_just_if_a_key_is_missing_or_a_token_lost():
    draw, refusals = random.Random(0), 0
    for _ in range(500):
        tokens, left = draw.choice([1, 2, 16, 17, 35]), draw.choice([0, 9, 64])
        lengths = [draw.choice([0, 1, 15, 16, 20, 29, 30]) for _ in range(draw.randint(1, 3))]
        table = [[draw.randint(-1, 12) for _ in range(4)] for _ in lengths]
        new = torch.randn(len(lengths), tokens, 1, 8)
        if draw.random() < 0.3:
            lengths[-1], table[-1][1:], new[-1] = lengths[0], table[0][1:], new[0]

        written, is_good = {}, max(lengths) + tokens <= 64
        for length, pages, values in zip(lengths, table, new, strict=True):
            for key in range(max(length - left, 0), min(length + tokens, 64)):
                is_good &= 0 <= pages[key // 16] < 12
                if key >= length:
                    token = key, values[key - length].tolist()
                    is_good &= written.setdefault((pages[key // 16], key % 16), token) == token

        caches = torch.zeros(2, 12, 16, 1, 8)
        step = {
            "cache_seqlens": torch.tensor(lengths).int(),
            "block_table": torch.tensor(table).int(),
        }
        with contextlib.nullcontext() if is_good else pytest.raises(RuntimeError):
            tlt.flash_attn_with_kvcache(new, *caches, new, new, **step, window_size=(left, 0))
        expected = torch.zeros_like(caches)
        for (page, slot), (_, value) in written.items() if is_good else ():
            expected[:, page, slot] = torch.tensor(value)
        assert torch.equal(caches, expected)
        refusals += not is_good
    assert 100 < refusals < 400


@each("side", ["q", "k"])
@on_hosts
def test_bad_offsets_raise(place, side):
    q, good = place.randn(60, 1, 64), integers([0, 30, 40, 60], place)
    for message, offsets in [
        (r"decreases.*\[2\] is 10, after 30", [0, 30, 10, 20]),
        ("decreases", [0, 30, 60, 0]),
        (r"has an offset outside.*\[0\] is -1", [-1, 30, 40, 60]),
        (r"has an offset outside.*\[3\] is 61", [0, 30, 40, 61]),
        ("has an offset outside", [0, 30, 40, -(2**31)]),
    ]:
        layout = {"q": good, "k": good, side: integers(offsets, place)}
        with pytest.raises(RuntimeError, match=f"cu_seqlens_{side} {message}"):
            tlt.flash_attn_varlen_func(q, q, q, *layout.values(), 60, 60)


@on_hosts
def test_packed_queries_need_just_the_pages_that_they_see(place):
    q, k, v = Kind().tensors(place, (3,), (3, 16), (1, 1))

    def attend(keys, pages, left=-1):
        """Two queries, then one, and then a sequence with keys alone."""
        layout = integers([0, 2, 3, 3], place), integers([0, keys, keys + 1, 99], place), 2, keys
        table = integers([pages, [0, -1], [-1, -1]], place)
        return tlt.flash_attn_varlen_func(
            q, k, v, *layout, block_table=table, window_size=(left, 0)
        )

    assert torch.equal(attend(22, [-1, 2], 4), attend(22, [1, 2], 4))
    for message, arguments in {
        "more keys than its pages hold": (33, [1, 2]),
        r"block_table\[0, 1\] is 3": (17, [1, 3]),
        r"block_table\[0, 0\] is -1": (22, [-1, 2], 5),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            attend(*arguments)


def test_a_compiled_step_is_checked_too():
    def step(length):
        return tlt.flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cache_seqlens=length)

    q, k_cache, v_cache = torch.ones(1, 1, 1, 8), torch.zeros(1, 4, 1, 8), torch.zeros(1, 4, 1, 8)
    for full, whole in ((torch.tensor([4]).int(), True), (numpy.int32(4), True), (4, False)):
        compiled = torch.compile(step, backend="aot_eager", dynamic=True, fullgraph=whole)
        assert compiled(full - 1).any()
        with pytest.raises(RuntimeError, match="exceed the cache's capacity"):
            compiled(full)
    assert not k_cache[:, :3].any()


# A graph that is captured with good numbers, and replayed with bad ones.
REPLAY = """
    def tensor(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    q, cache = tensor(1, 1, 2, 64), tensor(1, 32, 2, 64)
    numbers = torch.tensor([0, 1], dtype=torch.int32, device="cuda")
    step = {{"cache_seqlens": numbers[1:]}}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        {call}
    graph.replay()
    torch.cuda.synchronize()
    numbers[1] = 33
    print("replaying", flush=True)
    graph.replay()
    torch.cuda.synchronize()
    print("survived", flush=True)
"""
CALLS = {
    "tlt.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, **step)": "exceed the cache's",
    "tlt.flash_attn_with_kvcache(q, cache, cache, **step)": "exceed the cache's",
    "tlt.flash_attn_with_kvcache(q, cache, cache, **step, num_splits=1)": None,  # Beside wgmma.
    "tlt.flash_attn_varlen_func(q[0], q[0], q[0], numbers, numbers, 1, 1)": "offset outside",
}


@on("gpu")
def test_a_gpu_stops_in_a_captured_graph(place):
    processes = [start_script(REPLAY.format(call=call)) for call in CALLS]
    for process, cause in zip(processes, CALLS.values(), strict=True):
        output, errors = process.communicate(timeout=120)
        assert "replaying" in output and "survived" not in output, output + errors
        if cause and not torch.version.hip:
            assert cause in output + errors and "device-side assert" in errors


@on("gpu")
def test_the_checks_cost_a_gpu_no_launch(place):
    q, *new = Kind().tensors(place, (2, 1), (2, 1), (2, 1))
    _, *caches = Kind().tensors(place, (0,), (4, 16), (2, 1))
    step = {name: integers(values, place) for name, values in paged(20, [1, 2]).items()}
    for appends, splits in ((0, 1), (0, 2), (1, 1), (1, 2)):
        before = tlt.stats().launches
        tlt.flash_attn_with_kvcache(q, *caches, *new * appends, **step, num_splits=splits)
        assert tlt.stats().launches - before == appends + splits
