"""Several blocks share a sum where there are too few tiles to fill the device."""

from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import check_attention, each, flash_attn, on
from support.oracle import check_training
from support.programs import attention_program, meta, way_to_dq
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._base.state import exchanged

TARGETS = ["sm_90a", "gfx942", "sm_80"]


def is_split(target, q, k, **options):
    _, specialization = attention_program(target, q, k, k, **options)
    return bool(dict(specialization.constants)["is_split"])


@each("target", TARGETS)
def test_keys_are_split_only_where_they_are_many_and_the_tiles_few(target):
    cache = meta(1, 8, 32768, 128)
    assert is_split(target, meta(1, 32, 32, 128), cache)
    assert is_split(target, meta(1, 32, 128, 128), cache)
    assert not is_split(target, meta(1, 32, 128, 128), cache[:, :, :128])
    assert not is_split(target, meta(1, 32, 8192, 128), cache)


@each("target", TARGETS)
def test_queries_are_split_only_where_the_backward_has_few_blocks(target):
    q, k = meta(1, 32, 2048, 128), meta(1, 4, 2048, 128)
    assert is_split(target, q, k, causal=True, backward=True)
    assert is_split(target, meta(2, 8, 4096, 64), meta(2, 8, 77, 64), backward=True)
    assert not is_split(target, *[meta(4, 16, 4096, 128)] * 2, causal=True, backward=True)


@pytest.mark.sweep(keep=1, per=["place"])
@each("options", [{}, {"is_causal": True, "lower_right": True}, {"softcap": 5.0}])
@on("gfx942", "sm_90a", "gpu")
def test_many_queries_on_split_keys(place, options):
    q, (k, v) = place.randn(1, 2, 70, 64), place.randn(2, 1, 1, 3001, 64)
    assert not place.simulated or is_split(place.name, q.to("meta"), k.to("meta"))
    with tlt.enabled(verify=True):
        torch.ops.tilelang.flash_attn(q, k, v, **options)
    if not options:
        check_attention(q, k, v, attn_mask=torch.arange(3001, device=place.device) % 1000 < 300)


@pytest.mark.sweep(keep=1, per=[])
@each("deterministic", [False, True])
@each("rule", ["none", "causal", "mask"])
@on("gfx942", "sm_90a", "gpu")
def test_gradients_of_keys_whose_queries_are_split(place, rule, deterministic):
    q, k, v = place.randn(1, 4, 900, 64), place.randn(1, 2, 150, 64), place.randn(1, 2, 150, 40)
    assert not place.simulated or is_split(place.name, q.to("meta"), k.to("meta"), backward=True)
    mask = place.random_mask(900, 1) & (place.randn(4, 1, 150) > -1) if rule == "mask" else None
    options = {"is_causal": rule == "causal", "enable_gqa": True, "deterministic": deterministic}
    check_training(q, k, v, mask, **options)


@pytest.mark.sweep(keep=1, per=["place"])
@each("deterministic", [False, True])
@on("gfx942", "sm_90a", "gpu")
def test_a_group_of_heads_that_its_blocks_share_unevenly(place, deterministic):
    q, (k, v) = place.randn(1, 7, 200, 32), place.randn(2, 1, 1, 200, 32)
    assert not place.simulated or is_split(place.name, q.to("meta"), k.to("meta"), backward=True)
    check_training(q, k, v, is_causal=True, enable_gqa=True, deterministic=deterministic)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "length", "size", "is_faster"),
    [
        (2, 32, 8, 8192, 128, False),
        (16, 32, 8, 1024, 128, False),
        (4, 32, 8, 4096, 64, False),
        (4, 28, 4, 3000, 128, True),
        (2, 24, 2, 4096, 128, True),
        (4, 71, 1, 2048, 64, True),
    ],
)
def test_groups_are_split_where_an_h200_gains_by_it(
    batch, heads, kv_heads, length, size, is_faster
):
    q, k = meta(batch, heads, length, size), meta(batch, kv_heads, length, size)
    assert is_split("sm_90a", q, k, causal=True, backward=True) == is_faster


def test_only_a_deterministic_backward_stores_a_part_for_each_block():
    def adds_parts(**options):
        q, k = meta(2, 24, 4096, 128), meta(2, 2, 4096, 128)
        _, key = attention_program("sm_90a", q, k, k, causal=True, backward=True, **options)
        assert dict(key.constants)["is_split"]
        return dict(key.constants)["adds_parts"]

    assert adds_parts()
    assert not adds_parts(deterministic=True)


@pytest.mark.parametrize(
    ("shape", "causal", "usually", "if_deterministic"),
    [
        ((64, 16, 256, 128), False, "recomputed", "recomputed"),
        ((32, 32, 512, 64), True, "recomputed", "recomputed"),
        ((1, 2, 256, 128), False, "added", "recomputed"),  # Its sum stays in the cache.
        ((4, 16, 4096, 128), True, "added", "recomputed"),
        ((4, 16, 4096, 128), False, "added", "ordered"),
        ((1, 4, 4096, 128), False, "added", "recomputed"),
        ((4, 16, 1024, 128), False, "added", "recomputed"),
        ((16, 16, 768, 64), False, "added", "recomputed"),
        ((4, 32, 4096, 64), True, "added", "ordered"),
        ((1, 16, 16384, 128), True, "added", "ordered"),
    ],
)
def test_dq_goes_the_way_that_is_fastest_on_an_h100(shape, causal, usually, if_deterministic):
    q = meta(*shape)
    assert way_to_dq("sm_90a", q, q, causal=causal) == usually
    assert way_to_dq("sm_90a", q, q, causal=causal, deterministic=True) == if_deterministic


@pytest.mark.sweep(keep=1, per=[])
@each("rule", ["bias", "dropout", "deterministic dropout"])
@each("sizes", [(192, 128), (192, 192), (256, 256)])
@on("sm_90a", "gpu")
def test_wide_heads_with_costly_scores_take_one_pass(place, sizes, rule):
    q, k, v = (
        place.randn(1, *shape) for shape in [(2, 130, sizes[0]), *((1, 200, n) for n in sizes)]
    )
    _, key = attention_program(
        "sm_90a", *(x.to("meta") for x in (q, k, v)), dropout=0.1, backward=True
    )
    assert dict(key.constants)["sums_dq"] and not dict(key.constants)["has_value_kernel"]
    options = {"dropout_p": 0.25 * ("dropout" in rule), "deterministic": "deterministic" in rule}
    bias = place.randn(130, 200) if rule == "bias" else None
    check_training(q, k, v, bias, enable_gqa=True, **options)


def test_additions_are_ordered_only_where_a_block_knows_its_ticket():
    q, mask = meta(4, 16, 4096, 128), meta(4096, 4096, dtype=torch.bool)
    assert way_to_dq("sm_90a", q, q, mask=mask, deterministic=True) == "recomputed"
    assert way_to_dq("gfx942", q, q, deterministic=True) == "recomputed"


@pytest.mark.sweep(keep=1, per=[])
@each("shape", [(2, 49, 49), (1, 1, 49), (2, 49, 1)])
def test_the_gradient_of_a_bias_that_many_items_share(place, shape):
    check_training(*place.randn(3, 37, 2, 49, 32), place.randn(*shape))


def test_a_bundle_serves_few_keys_and_many_under_a_mask_of_any_alignment(tmp_path, nvrtc):
    def keys_of(length):
        q, k = torch.empty(300, 2, 64, 32).half(), torch.empty(1, 2, length, 32).half()
        warming = _compiler.Warming("sm_90a", 132, bytes(tmp_path))
        with exchanged(_compiler.exchange_warming, warming):
            flash_attn(q, *[k.expand(300, -1, -1, -1)] * 2, torch.empty(64, length).half())
        return {
            (str(key.constants), key.tensors[3].aligned)
            for ir, key in warming.programs()
            if "flash_attn" in ir[:20]
        }

    assert keys_of(64) == keys_of(1001)
    assert {aligned for _, aligned in keys_of(64)} == {False, True}


def test_a_bundle_serves_keys_that_are_split_and_keys_that_are_not(tmp_path, nvrtc):
    def entries(keys):
        q, k = torch.empty(1, 2, 32, 32).half(), torch.empty(1, 2, keys, 32).half()
        with tlt.warm(tmp_path / str(keys), "H100"):
            torch.ops.tilelang.flash_attn(q, k, k)
        return {path.parent.name for path in (tmp_path / str(keys)).glob("kernels-*/*/report")}

    few, many = entries(32), entries(32768)
    assert few == many
    assert len(few) == 2


@pytest.mark.sweep(keep=1, per=["place"])
@each("heads", [3, 8, 16])
@on("gfx942", "sm_90a")
def test_uneven_tiles_are_each_taken_once(place, heads):
    """The heads go in bands, of which the last is wider, and on AMD each die has its own."""
    check_training(*place.randn(3, 1, heads, 300, 16), is_causal=True)


@on("sm_90a")
def test_an_odd_number_of_uneven_tiles_in_pairs(place):
    """Every other head goes backwards, so that two middle tiles make a pair."""
    q = place.randn(1, 221, 192, 16)
    call = partial(flash_attn, q, q, q, is_causal=True)
    tile = {"block_m": 64, "block_n": 64, "threads": 128}
    task = ranking.task_of(call)
    assert 5 * task.fields()["processors"] < 221 * 3
    with ranking.trial(_compiler.Trial(task, tile)):
        check_attention(q, q, q, is_causal=True)
