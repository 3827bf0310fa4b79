"""Several blocks share a sum where there are too few tiles to fill the device."""

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import check_attention, each, on
from support.oracle import check_training
from support.programs import attention_program, meta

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


@pytest.mark.sweep(keep=1, per=["place"])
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
@each("shape", [(2, 49, 49), (1, 1, 49), (2, 49, 1)])
def test_the_gradient_of_a_bias_that_many_items_share(place, shape):
    check_training(*place.randn(3, 37, 2, 49, 32), place.randn(*shape))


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
