"""The shapes for which Hopper has kernels of their own: wide heads, and short sequences."""

from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import each, on
from support.oracle import check_training
from support.programs import attention_program, meta
from tilelang_torch import _compiler
from tilelang_torch._base import ranking


def constants_of(*tensors, **options):
    return dict(attention_program("sm_90a", *tensors, **options)[1].constants)


@pytest.mark.parametrize(
    ("sizes", "kernels"),
    [
        ((128, 128), ["keys", "round_dq"]),
        ((192, 128), ["keys", "values", "round_dq"]),
        ((256, 256), ["keys", "values", "queries"]),
    ],
)
def test_the_backward_of_a_wide_head_keeps_128_keys_in_more_kernels(sizes, kernels):
    q, v = (meta(4, 16, 4096, size) for size in sizes)
    program = attention_program("sm_90a", q, q, v, backward=True)
    names = [each.name for each in _compiler.build(*program, "sm_90a", binaries=False).kernels]
    assert names == [f"flash_attn_backward_{name}" for name in ["statistics", *kernels]]
    assert dict(program[1].constants)["block_n"] == 128


@pytest.mark.sweep(keep=2, per=["place"])
@each("rule", ["causal", "bias", "dropout", "deterministic"])
@each("sizes", [(192, 128), (256, 256), (160, 160), (128, 256), (136, 64)])
@on("sm_90a", "gpu")
def test_wide_heads(place, sizes, rule):
    q = place.randn(1, 2, 200, sizes[0])
    k, v = (place.randn(1, 1, 152, size) for size in sizes)
    options = {"is_causal": rule == "causal", "deterministic": rule == "deterministic"}
    mask = place.randn(2, 200, 152) if rule == "bias" else None
    check_training(q, k, v, mask, enable_gqa=True, dropout_p=0.25 * (rule == "dropout"), **options)


@on("sm_90a", "gpu")
def test_a_step_of_the_values_kernel_stays_out_of_the_next_packed_sequence(place):
    def gradients(q, k, v, grad_out, *offsets):
        q, k, v = (each.clone().requires_grad_() for each in (q, k, v))
        layout = torch.tensor(offsets, dtype=torch.int32, device=place.device)
        out = tlt.flash_attn_varlen_func(q, k, v, layout, layout, 70, 70)
        return torch.autograd.grad(out, (q, k, v), grad_out)

    inputs = [place.randn(73, 1, size) for size in (192, 192, 128, 128)]
    alone = gradients(*(each[:3] for each in inputs), 0, 3)
    for each_input in inputs:
        each_input[3:] = torch.nan
    torch.testing.assert_close([each[:3] for each in gradients(*inputs, 0, 3, 73)], list(alone))


def test_tiles_are_small_only_for_many_short_sequences():
    def tile(q, k):
        found = constants_of(q, k, k)
        return found["block_m"], found["block_n"]

    short = meta(4096, 4, 49, 32)
    assert tile(short, short) == (64, 64)
    assert tile(short, meta(4096, 4, 4096, 32)) == (64, 128)
    assert tile(short[:2], short[:2]) == (64, 128)
    assert tile(short[:, :, :1], short) == tile(short[:, :, :1], meta(4096, 4, 4096, 32))


def test_a_tuned_configuration_serves_short_sequences_too():
    q, long = meta(4096, 4, 49, 32), meta(4096, 4, 4096, 32)
    constants_of(q, q, q)  # The recommendation is now remembered.
    with ranking.trial(_compiler.Trial()) as seen:
        constants_of(q, long, long)
    seen.task.adopt({"block_m": 64, "block_n": 32, "threads": 128})
    try:
        assert constants_of(q, q, q)["block_n"] == 32
    finally:
        _compiler.forget_tuned_configurations()


@pytest.mark.sweep(keep=1, per=["place"])
@each("rule", ["none", "causal", "bias", "dropout"])
@each("size", [32, 64, 128])
@on("sm_90a", "gpu")
def test_many_short_sequences(place, size, rule):
    probe = place.randn(1, 1, 49, size)
    task = ranking.task_of(partial(torch.ops.tilelang.flash_attn, probe, probe, probe))
    q, k, v = place.randn(3, 2 * task.fields()["processors"], 2, 49, size)
    mask = place.randn(2, 49, 49) if rule == "bias" else None
    assert (
        ranking.task_of(partial(torch.ops.tilelang.flash_attn, q, k, v)).chosen()["block_n"] == 64
    )
    check_training(q, k, v, mask, is_causal=rule == "causal", dropout_p=0.25 * (rule == "dropout"))


@pytest.mark.sweep(keep=1, per=["place"])
@each("dtype", [torch.bfloat16, torch.float32, torch.bool])
@on("sm_90a", "gpu")
def test_a_mask_that_tma_brings(place, dtype):
    q, (k, v) = place.randn(1, 2, 200, 64), place.randn(2, 1, 2, 400, 64)
    bias = place.randn(2, 200, 400)
    bias[0, :, :128], bias[1, :, 128:256] = 0, -torch.inf  # Tiles of each kind.
    mask = bias > -1 if dtype == torch.bool else bias.to(dtype)
    tensors = [each.to("meta") for each in (q, k, v)]
    program = attention_program("sm_90a", *tensors, mask=mask[None].to("meta"))
    assert "fills `mask_ring` by TMA" in _compiler.build(*program, "sm_90a", binaries=False).report
    check_training(q, k, v, mask)
