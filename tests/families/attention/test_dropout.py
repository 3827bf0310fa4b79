"""Dropout's rate, its independence, and when it repeats."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilelang_torch as tlt
from support.helpers import each, flash_attn, on
from support.oracle import (
    check_training,
    check_with_gradients,
    kept_weights,
    math_attention,
    with_gradients,
)
from tilelang_torch._families.attention.formulas import plain_attention

attention = tlt.scaled_dot_product_attention
DEVIATIONS = 5  # A fair coin is this far off once in 1.7 million tries.


def kept(place, dropout_p, seed=1, shape=(2, 2, 192, 64)):
    def seeded(*inputs):
        torch.manual_seed(seed)
        return attention(*inputs, dropout_p)

    return kept_weights(seeded, *place.randn(3, *shape))


@each("dropout_p", [0.01, 0.1, 0.5, 0.9])
def test_the_rate(place, dropout_p):
    dropped = (~kept(place, dropout_p)).double()
    # Over everything, and over each batch, head, row and column.
    for dimension in (None, 0, 1, 2, 3):
        rates = dropped.mean([other for other in range(4) if other != dimension])
        deviation = math.sqrt(dropout_p * (1 - dropout_p) * rates.numel() / dropped.numel())
        assert (rates - dropout_p).abs().max() < DEVIATIONS * deviation


def test_independence(place):
    def assert_uncorrelated(first, second):
        assert (first * second).mean().abs() < DEVIATIONS / math.sqrt(first.numel())

    signs, of_next_seed = (2 * kept(place, 0.5, seed).double() - 1 for seed in (1, 2))
    assert_uncorrelated(signs, of_next_seed)
    assert_uncorrelated(signs[0], signs[1])
    assert_uncorrelated(signs[:, 0], signs[:, 1])
    assert_uncorrelated(signs[0, 1], signs[1, 0])
    assert_uncorrelated(signs[..., :96, 96:], signs[..., 96:, :96].mT)
    for rows in (0, 1, 2, 4, 8, 16, 32, 64, 128):
        for columns in (0, 1, 2, 4, 8, 16, 32, 64, 128)[rows == 0 :]:
            shifted = signs[..., rows:, columns:]
            assert_uncorrelated(shifted, signs[..., : 192 - rows, : 192 - columns])


@on("cpu")
def test_every_target_drops_the_same_weights(place):
    expected = kept(place, 0.3, shape=(2, 2, 100, 64))
    for target in ("gfx942", "sm_90a"):
        with tlt.simulate(target):
            assert torch.equal(kept(place, 0.3, shape=(2, 2, 100, 64)), expected)


def test_the_backward_regenerates_the_mask(place):
    q, (k, v) = place.randn(2, 2, 150, 64), place.randn(2, 2, 1, 200, 64)
    check_training(q, k, v, dropout_p=0.4, enable_gqa=True)


def test_it_follows_manual_seed_in_every_mode(place):
    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.stack([attention(q, q, q, dropout_p=0.5) for _ in range(2)]).detach()

    q = place.randn(1, 2, 40, 64).requires_grad_()
    expected = two_calls(1)
    assert not torch.equal(expected[0], expected[1])
    assert not torch.equal(two_calls(2), expected)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(two_calls(1), expected)


@on("cpu", "gpu")
def test_none_and_all_leave_the_generator_alone(place):
    generator = torch.cuda if place.name == "gpu" else torch
    q, state = place.randn(1, 2, 40, 64), generator.get_rng_state()
    attention(q, q, q, dropout_p=0.0)
    results = with_gradients(partial(attention, dropout_p=1.0), (q, q, q), q)
    assert not any(tensor.any() for tensor in results)
    assert torch.equal(generator.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@each("reentrant", [False, True])
@each("size", [64, 264])
@on("cpu", "gpu")
def test_a_checkpoint_replays_the_mask(place, size, reentrant):
    """At head size 264 a reentrant checkpoint runs our forward, and then PyTorch's."""

    def seeded(q, k, v, mask=None):
        torch.manual_seed(1)
        return checkpoint(attention, q, k, v, None, 0.5, use_reentrant=reentrant)

    *qkv, grad_out = place.randn(4, 1, 2, 70, size)
    with torch.no_grad():
        options = {"keep": kept_weights(seeded, *qkv), "dropout_p": 0.5}
    leaves = [tensor.clone().requires_grad_() for tensor in qkv]
    out = seeded(*leaves)
    torch.manual_seed(2)
    out.backward(grad_out)
    formulas = (partial(f, **options) for f in (plain_attention, math_attention))
    check_with_gradients([out, *(leaf.grad for leaf in leaves)], *formulas, qkv, grad_out)


@on("cpu", "gpu")
def test_vmap_decides_whether_calls_share_a_mask(place):
    def mapped(randomness):
        function = torch.vmap(lambda x: attention(x, x, x, dropout_p=0.5), randomness=randomness)
        return function(q.expand(2, *q.shape))

    q = place.randn(1, 2, 40, 64)
    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")


@each("mode", ["training", "inference"])
@on("gpu")
def test_each_replay_of_a_graph_draws_a_new_mask(place, mode):
    def step():
        if mode == "training":
            return with_gradients(partial(attention, dropout_p=0.5), (q, q, v), q)
        with torch.inference_mode():
            return (flash_attn(q, q, v, None, 0.5),)

    def replay():
        graph.replay()
        return [tensor.clone() for tensor in results]

    q = place.randn(1, 2, 64, 64)
    v = torch.eye(64).to(q).repeat(1, 2, 1, 1)
    q, graph = q / 4, torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        results = step()
    torch.cuda.synchronize()  # PyTorch stores the old seed on the capture's stream, unordered.
    torch.manual_seed(1)
    first, second = replay(), replay()
    assert 0.4 < ((first[0] != 0) == (second[0] != 0)).float().mean() < 0.6
    torch.manual_seed(1)
    assert torch.equal(replay()[0], first[0])
    if mode == "training":  # With the identity for values, the result shows its own mask.
        options = {"keep": second[0] != 0, "dropout_p": 0.5}
        formulas = (partial(f, **options) for f in (plain_attention, math_attention))
        check_with_gradients(second, *formulas, (q, q, v), q)


@pytest.mark.sweep(keep=2, per=[])
@each("dtype", [torch.float16, torch.bfloat16])
def test_a_dropped_weight_of_almost_one_still_has_a_slope(place, dtype):
    q, k, v = place.randn(3, 1, 2, 64, 32, dtype=dtype)
    diagonal = torch.eye(64, device=place.device)
    mask = (diagonal + 5e-5 * diagonal.roll(1, 1)).log()
    check_training(q / 64, k, 64 * v, mask, dropout_p=0.5)
