"""Multi-head latent attention: decoding, sparse prefill, and appending to a cache."""

import math
import random
from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

import tilelang_torch as tlt
from support.helpers import DTYPES, amid_nan, each, on, our_kernels, our_kernels_into_nan
from tilelang_torch._base.references import judge_of
from tilelang_torch._families.mla.operators import mla_append, mla_decode, mla_sparse_prefill

on_hosts = on("cpu", "gfx942", "sm_90a")  # Where a refused call leaves the process alive.


@dataclass(frozen=True)
class Model:
    heads: int = 5
    size: int = 96
    value_size: int = 64
    page: int = 16
    dtype: torch.dtype = torch.bfloat16
    float8: bool = False

    def empty_cache(self, place, pages):
        """Every number in it is NaN."""
        if not self.float8:
            return place.randn(pages, self.page, 1, self.size, dtype=self.dtype).fill_(math.nan)
        rotary = (self.size - self.value_size) * self.dtype.itemsize
        row = self.value_size + self.value_size // 32 + rotary
        return torch.full((pages, self.page, 1, row), 255, dtype=torch.uint8, device=place.device)

    def step(self, place, lengths, tokens=1):
        """The arguments of a step, and the slots in use. Unused entries name no page."""
        counts = [-(-length // self.page) for length in lengths]
        order = torch.randperm(sum(counts) + 1)
        table = torch.full((len(lengths), max(counts) + 1), -1)
        for row, pages in zip(table, order[1:].split(counts), strict=True):
            row[: len(pages)] = pages
        every = (table.unsqueeze(2) * self.page + torch.arange(self.page)).flatten(1)
        slots = torch.cat([row[:length] for row, length in zip(every, lengths, strict=True)])
        cache, slots = self.empty_cache(place, len(order)), slots.to(place.device)
        rows = place.randn(len(slots), self.size, dtype=self.dtype)
        if self.float8:
            tlt.append_to_mla_cache(cache, rows, slots, self.value_size)
        else:
            cache.view(-1, self.size)[slots] = rows
        q = place.randn(len(lengths), tokens, self.heads, self.size, dtype=self.dtype)
        tables = (each.to(place.device, torch.int32) for each in (table, torch.tensor(lengths)))
        return [q, cache, *tables, self.value_size], slots


DEEPSEEK = {"size": 576, "value_size": 512, "page": 64}


def check(operator, *arguments):
    with our_kernels_into_nan():
        results = operator(*arguments)
    judge_of(operator, arguments)(results or [])
    assert not any(each.isnan().any() for each in results or [])
    return results


def choices(slots, *shape):
    """One in four is none. So are all of the first token's."""
    chosen = slots[torch.randint(len(slots), shape)].masked_fill(
        torch.rand(shape).to(slots.device) < 0.25, -1
    )
    chosen[0, 0] = -1
    return chosen.int()


@on("cpu")
def test_a_step_is_attention_whose_values_are_the_first_columns_of_its_keys(place):
    (q, cache, *rest), slots = Model(dtype=torch.float32).step(place, [40], tokens=3)
    keys, heads = cache.flatten(0, 2)[slots], q[0].transpose(0, 1)
    mask = torch.ones(3, 40, dtype=torch.bool).tril(37)
    expected = scaled_dot_product_attention(heads, keys[None], keys[None, :, :64], mask)
    scores = (heads @ keys.T / 96**0.5).masked_fill(~mask, -math.inf)
    out, lse = tlt.flash_mla_with_kvcache(q, cache, *rest, *tlt.get_mla_metadata(), causal=True)
    torch.testing.assert_close((out[0].transpose(0, 1), lse[0]), (expected, scores.logsumexp(2)))


@pytest.mark.sweep(keep=1, per=["place"])
@each("tokens", [1, 2])
@each("heads", [16, 128])
def test_deepseek_s_sizes(place, heads, tokens):
    lengths = [0, 300, 1, 70] if place.simulated else [0, 5000, 1, 64, 700, 129]
    step, _ = Model(heads, **DEEPSEEK).step(place, lengths, tokens)
    out, lse = check(mla_decode, *step, None, True)
    assert not out[0].any()
    assert lse[0].eq(math.inf).all()


@pytest.mark.sweep(keep=1, per=["place"])
@each("seed", range(12))
def test_random_steps(place, seed):
    draw = random.Random(seed)
    sizes = draw.choice([(96, 64), (64, 64), (288, 256), (37, 21), (200, 72)])
    heads, page = draw.choice([1, 5, 20, 100]), draw.choice([1, 3, 16, 48, 256])
    model = Model(heads, *sizes, page, draw.choice([*DTYPES, torch.bfloat16]))
    lengths = [draw.choice([0, 1, 2, 33, 64, 450]) for _ in range(draw.choice([1, 4]))]
    (q, cache, *rest), _ = model.step(place, lengths, draw.choice([1, 2, 5]))
    q = draw.choice([q, amid_nan(q, 0, 8), q.transpose(1, 2).contiguous().transpose(1, 2)])
    print(model, lengths, q.shape, q.stride())
    check(mla_decode, q, cache, *rest, draw.choice([None, -0.1, 2.0]), draw.random() < 0.6)


@pytest.mark.sweep(keep=1, per=["place"])
@each(
    "model",
    [
        Model(),
        Model(70, 160, 128, 1, torch.float16, float8=True),
        Model(3, 256, 256, 7, torch.float32, float8=True),
        Model(128, **DEEPSEEK, float8=True),
        Model(64, **DEEPSEEK),
    ],
)
def test_sparse_decoding(place, model):
    (q, cache, _, _, size), slots = model.step(place, [300, 50], tokens=2)
    spaced = torch.stack([cache, cache], 1)[:, 0] if model.page == 7 else cache
    check(mla_decode, q, spaced, None, None, size, None, False, choices(slots, 2, 2, 200))


@pytest.mark.sweep(keep=2, per=["place"])
@each("lengths", [[1500], [700, 700], [500] * 3, [500] * 6, [900, 1, 900, 300]])
def test_few_long_sequences_and_equal_ones(place, lengths):
    """They take both merges, or leave neither anything to do."""
    scale = 1 if place.simulated else 11
    check(mla_decode, *Model(20).step(place, [each * scale for each in lengths])[0])


def test_a_merge_stays_within_tiles_of_few_rows(place):
    model = Model(100, 37, 21, 1, torch.float32)
    check(mla_decode, *model.step(place, [70, 2, 70], tokens=3)[0])


@pytest.mark.sweep(keep=1, per=["place"])
@each("is_sparse", [False, True])
@each("model", [Model(), Model(page=1), Model(70, **DEEPSEEK)])
def test_the_rotary_part_may_be_a_tensor_of_its_own(place, model, is_sparse):
    (q, cache, table, lengths, size), slots = model.step(place, [200, 50])
    indices = choices(slots, 2, 1, 150) if is_sparse else None
    latents = cache[..., :size].contiguous()
    rotaries = torch.stack([cache[..., size:]] * 2, 1)[:, 0]  # Its pages have gaps between them.
    check(mla_decode, q, latents, table, lengths, size, None, False, indices, rotaries)


@pytest.mark.sweep(keep=1, per=[])
@each("model", [Model(8, 160, 128, float8=True), Model(64, **DEEPSEEK, float8=True)])
def test_dense_decoding_from_8_bits(place, model):
    check(mla_decode, *model.step(place, [300, 0, 33], tokens=2)[0], 0.1, True)


@pytest.mark.sweep(keep=1, per=[])
@each("sizes", [(5, 96, 64), (128, 576, 512)])
def test_sparse_prefill(place, sizes):
    heads, size, value_size = sizes
    q, kv = place.randn(3 if place.simulated else 200, heads, size), place.randn(90, 1, size)
    indices = choices(torch.arange(-3, 100, device=place.device), len(q), 1, 130)
    _, max_logits, lse = check(mla_sparse_prefill, q, kv, indices, 0.1, value_size)
    assert max_logits[0].eq(-math.inf).all()
    assert lse[0].eq(math.inf).all()


@pytest.mark.sweep(keep=1, per=[])
@each("model", [Model(), Model(**DEEPSEEK, float8=True), Model(1, 128, 128, float8=True)])
def test_appending_writes_only_its_slots(place, model):
    cache, rows = model.empty_cache(place, 3), place.randn(5, model.size)
    rows[2] = 0
    rows[3] *= 1e30
    before, slots = cache.clone(), torch.tensor([17, -1, 0, 47, 16], device=place.device)
    check(mla_append, cache, rows, slots, model.value_size)
    is_changed = (cache.view(torch.uint8) != before.view(torch.uint8)).flatten(0, 2).any(1)
    assert is_changed.nonzero().flatten().tolist() == [0, 16, 17, 47]
    assert cache._version > 0


@on("cpu")
def test_an_8_bit_row_has_flash_mla_s_layout(place):
    cache, row = Model(**DEEPSEEK, float8=True).empty_cache(place, 1), place.randn(1, 576)
    tlt.append_to_mla_cache(cache, row, torch.tensor([0]))
    numbers, scales, rotary = cache[0, 0, 0].split([512, 16, 128])
    groups = row[0, :512].float().view(4, 128)
    expected = groups.abs().amax(1, keepdim=True) / 448
    assert torch.equal(scales.view(torch.float32), expected[:, 0])
    assert torch.equal(
        numbers, (groups / expected).to(torch.float8_e4m3fn).view(torch.uint8).ravel()
    )
    assert torch.equal(rotary.view(torch.bfloat16), row[0, 512:])


@pytest.mark.sweep(keep=1, per=[])
def test_invariant_bits_depend_on_neither_the_batch_nor_the_tokens(place):
    (q, cache, table, lengths, size), _ = Model(20).step(place, [90, 700, 300], tokens=4)
    before = tlt.set_batch_invariant(True)
    try:
        out, lse = check(mla_decode, q, cache, table, lengths, size, None, True)
        alone = mla_decode(q[1:2, 1:2], cache, table[1:2], lengths[1:2] - 2, size)
    finally:
        tlt.set_batch_invariant(before)
    torch.testing.assert_close(alone, (out[1:2, 1:2], lse[1:2, :, 1:2]), rtol=0, atol=0)


@pytest.mark.sweep(keep=1, per=[])
@on_hosts
def test_bad_lengths_pages_and_slots_raise(place):
    (q, cache, table, lengths, size), _ = Model().step(place, [20, 40])
    for length in (-1, 65):
        with pytest.raises(RuntimeError, match=rf"cache_seqlens\[1\] is {length}"):
            mla_decode(q, cache, table, lengths.new_tensor([20, length]), size)
    with pytest.raises(RuntimeError, match=r"block_table\[0, 2\] is -1, and there are 6 pages"):
        mla_decode(q, cache, table, lengths.new_tensor([33, 40]), size)
    for slot in (-2, 96):
        indices = lengths.new_tensor([[[0, -1]], [[95, slot]]])
        with pytest.raises(RuntimeError, match=rf"indices\[1, 0, 1\] is {slot}"):
            mla_decode(q, cache, None, None, size, None, False, indices)
        with pytest.raises(RuntimeError, match=rf"slots\[0\] is {slot}"):
            mla_append(cache, q[0, 0, :1], torch.tensor([slot]), size)


@on("cpu")
def test_bad_arguments_are_named(place):
    (q, cache, table, lengths, _), _ = Model().step(place, [20, 40])
    good = {"q": q, "k_cache": cache, "block_table": table, "cache_seqlens": lengths}
    wide, scaled = place.randn(2, 1, 5, 160), torch.zeros(6, 16, 1, 200, dtype=torch.uint8)
    in_bytes = {"q": wide, "is_fp8_kvcache": True, "head_dim_v": 128}
    for message, change in {
        r"q has shape \(1, 5, 96\)": {"q": q[0]},
        "head size of at most 576": {"q": place.randn(2, 1, 5, 640)},
        "head_dim_v is 97": {"head_dim_v": 97},
        "one head size": {"q": wide},
        r"Give it \(pages, page size, 1, row\)": {"k_cache": cache.expand(-1, -1, 2, -1)},
        "float16": {"k_cache": cache.half()},
        "block_table is None": {"block_table": None},
        "cache_seqlens has dtype int64": {"cache_seqlens": lengths.long()},
        "softmax_scale is nan": {"softmax_scale": math.nan},
        "causal is set with indices": {"causal": True, "indices": table[:, None]},
        r"indices has shape \(2, 4\)": {"indices": table},
        "is_fp8_kvcache is True": {"is_fp8_kvcache": True},
        "multiple of 128": in_bytes | {"k_cache": scaled, "head_dim_v": 64},
        "rows of 196 bytes": in_bytes | {"k_cache": scaled},
        "multiple of 4 bytes": in_bytes | {"k_cache": scaled[..., 1:197]},
    }.items():
        with pytest.raises((RuntimeError, ValueError), match=message):
            tlt.flash_mla_with_kvcache(**good | {"head_dim_v": 64} | change)
    for name, parts in {
        "k_cache": (cache, cache[..., 64:]),
        "k_rotary": (cache[..., :64], cache[1:, :, :, 64:]),
    }.items():
        with pytest.raises(RuntimeError, match=f"{name} has shape"):
            mla_decode(q, parts[0], table, lengths, 64, k_rotary=parts[1])
    with pytest.raises(RuntimeError, match="k_cache is expanded"):
        tlt.append_to_mla_cache(cache[:1].expand(2, -1, -1, -1), q[:, 0, 0], lengths, 64)
    with pytest.raises(NotImplementedError, match="mla_decode has no gradient"):
        mla_decode(q.requires_grad_(), cache, table, lengths, 64)[0].sum().backward()


@on("cpu", "gpu")
def test_empty_steps(place):
    (q, cache, table, lengths, size), _ = Model().step(place, [20, 40])
    assert mla_decode(q[:0], cache, table[:0], lengths[:0], size)[0].shape == (0, 1, 5, 64)
    assert not mla_decode(q, cache[:0], table[:, :0], lengths * 0, size)[0].any()
    assert not mla_decode(q, cache, None, None, size, None, False, table[:, None, :0])[0].any()


@on("cpu", "gpu")
def test_opcheck_and_flops(place):
    step, slots = Model().step(place, [20, 40])
    q, cache = step[0], step[1].nan_to_num_()
    prefill = q[:, 0], cache.flatten(0, 1), choices(slots, 2, 1, 9), 0.1, 64
    torch.library.opcheck(mla_decode, step)
    torch.library.opcheck(mla_sparse_prefill, prefill)
    torch.library.opcheck(mla_append, (cache, q[:, 0, 0], slots[:2], 64))
    with FlopCounterMode(display=False) as counter:
        tlt.flash_mla_with_kvcache(*step)
        tlt.flash_mla_sparse_fwd(*prefill)
    assert counter.get_total_flops() == 2 * 10 * (64 + 9) * (96 + 64)


@on("cpu", "gpu")
def test_new_lengths_and_batches_compile_nothing(place):
    check(mla_decode, *Model().step(place, [20, 40])[0])
    before = tlt.stats()
    check(mla_decode, *Model().step(place, [900, 3, 17])[0])
    after = tlt.stats()
    assert (after.compiles, after.disk_hits) == (before.compiles, before.disk_hits)


@on("gpu")
def test_a_graph_replays_with_new_lengths(place):
    step, _ = Model(128, **DEEPSEEK).step(place, [3000, 40, 700])
    mla_decode(*step)
    graph = torch.cuda.CUDAGraph()
    with our_kernels(), torch.cuda.graph(graph):
        results = mla_decode(*step)
    step[3].copy_(torch.tensor([5, 40, 650]))
    graph.replay()
    judge_of(mla_decode, step)(results)
