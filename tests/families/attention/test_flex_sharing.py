"""What a FlexAttention function costs to compile follows its steps, however often each is used."""

import pytest
import torch

import tilelang_torch as tlt
from support.flex import block_mask, check_flex, plain_flex
from support.helpers import each, on
from support.programs import flex_programs, meta
from tilelang_torch import _compiler

LENGTH = 40


def doubling(steps, weights, _):
    """Each step uses the last one twice."""

    def score_mod(score, b, h, i, j):
        for _ in range(steps):
            score = (score + (score * weights[h]).tanh()) * 0.75
        return score

    return score_mod, None


def chasing(steps, weights, links):
    """Each load gives the next one's index."""

    def score_mod(score, b, h, i, j):
        at = i - j
        for _ in range(steps):
            at = links[at]
        return score + weights[at]

    return score_mod, None


def hashing(steps, *_):
    def mask_mod(b, h, i, j):
        bits = i * 977 + j + h
        for _ in range(steps):
            bits = (bits ^ bits >> 3) * 5 & 0xFFFF
        return (bits & 64 == 0) | (i == j)

    return None, mask_mod


def summing(steps, weights, links):
    """Each load has a gradient of its own."""

    def score_mod(score, b, h, i, j):
        for step in range(steps):
            score = score + weights[links[i - j] - step] * 0.25
        return score

    return score_mod, None


FUNCTIONS = {each.__name__: each for each in (doubling, chasing, hashing, summing)}


def backward_sources(target, score_mod, mask_mod):
    programs = flex_programs(target, meta(1, 2, 256, 32), score_mod, mask_mod, backward=True)
    return [source for program in programs for source in _compiler.sources(*program, target)]


@pytest.mark.sweep(keep=1, per=["name"])
@each("target", ["sm_90a", "gfx942", "avx2"])
@each("name", FUNCTIONS)
def test_the_source_grows_with_the_steps(name, target):
    """Twice as many further steps may add about twice as much, over all of a call's kernels."""
    tensors = meta(256, dtype=torch.float32), meta(256, dtype=torch.int32)
    short, middle, long = (
        sum(map(len, backward_sources(target, *FUNCTIONS[name](steps, *tensors))))
        for steps in (12, 24, 48)
    )
    assert 0 < long - middle < 3 * (middle - short)


def test_a_kernel_has_each_load_once():
    kinds, lengths = meta(256, 256, 3, dtype=torch.int32), meta(256, 256, dtype=torch.int32)
    table = meta(2, 3, 4, dtype=torch.float32)

    def edges(score, b, h, i, j):
        shares = (table[h, n, kinds[i, j, n]].where(lengths[i, j] > n, 0.0) for n in range(3))
        return score + sum(shares) / lengths[i, j].clamp(min=1)

    program = flex_programs("sm_90a", meta(1, 2, 256, 32), edges)[-1]
    [source] = _compiler.sources(*program, "sm_90a")
    assert source.count("read_global(captured_") == 7


@pytest.mark.sweep(keep=1, per=["place"])
@each("name", FUNCTIONS)
def test_long_functions_and_their_gradients(place, name):
    q, k, v = place.randn(3, 1, 2, LENGTH, 16)
    links = (torch.randperm(LENGTH) - 9).to(place.device)
    weights = torch.rand(LENGTH).to(place.device)
    score_mod, mask_mod = FUNCTIONS[name](14, weights, links)
    if score_mod is None:
        check_flex(q, k, v, None, block_mask(mask_mod, q, k, by_head=True))
    else:
        check_flex(q, k, v, lambda x: FUNCTIONS[name](14, x, links)[0], None, [weights])


def test_a_slope_of_infinity_stays_out_of_another_loads_gradient():
    q, roots, added = torch.randn(1, 1, 9, 16), torch.zeros(9), torch.randn(9, requires_grad=True)

    def gradient(attend):
        out = attend(q, q, q, lambda s, b, h, i, j: s + roots[j].sqrt() + added[j])
        return torch.autograd.grad(out.square().sum(), added)

    torch.testing.assert_close(gradient(tlt.flex_attention), gradient(plain_flex))


@on("cpu")
def test_an_index_out_of_range_at_the_end_of_a_long_chain_is_an_error(place):
    q, links = place.randn(1, 1, 9, 16), torch.arange(1, 30)
    with pytest.raises(RuntimeError, match="out of range"):
        tlt.flex_attention(q, q, q, chasing(14, torch.ones(22), links)[0])


def test_the_reference_reads_a_text_with_names():
    q = torch.randn(1, 2, 9, 16)
    score_mod, _ = doubling(14, torch.rand(2), None)
    with tlt.enabled(verify=True):
        out = tlt.flex_attention(q, q, q, score_mod)
    torch.testing.assert_close(out, plain_flex(q, q, q, score_mod))


# Each start waits a while for a second one, and notes whether it came.
WAITING_COMPILER = """#!/bin/sh
touch {folder}/started.$$
for turn in $(seq 100); do
  [ "$(ls {folder} | grep -c started)" -gt 1 ] && exec c++ "$@"
  sleep 0.1
done
touch {folder}/alone
exec c++ "$@"
"""


def test_a_new_functions_programs_compile_side_by_side(tmp_path, monkeypatch):
    """They are attention and the check of its indices."""
    compiler = tmp_path / "compiler"
    compiler.write_text(WAITING_COMPILER.format(folder=tmp_path))
    compiler.chmod(0o755)
    monkeypatch.setenv("TILELANG_TORCH_CXX", str(compiler))
    q = torch.randn(1, 1, 9, 16)
    score_mod, _ = chasing(3, torch.randn(9), torch.randperm(9))
    out = tlt.flex_attention(q, q, q, score_mod)
    torch.testing.assert_close(out, plain_flex(q, q, q, score_mod))
    assert len(list(tmp_path.glob("started.*"))) == 2
    assert not (tmp_path / "alone").exists()
