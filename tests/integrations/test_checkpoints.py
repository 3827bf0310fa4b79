"""Activation checkpoints: their recomputation across a switch, and selective policies."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import tilelang_torch as tlt
from support.compiling import passes_only, reported
from support.helpers import each, on, output_of, start_script

aten = torch.ops.aten


class Recomputed(torch.autograd.Function):
    """A checkpoint as other libraries write theirs."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.generator = function, torch.cuda if x.is_cuda else torch
        ctx.state = ctx.generator.get_rng_state()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        ctx.generator.set_rng_state(ctx.state)
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(x), x, gradient)


KINDS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not_reentrant": partial(checkpoint, use_reentrant=False),
    "a_librarys": Recomputed.apply,
}


def layer(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)


def unwrapped(function, x):
    return function(x)


def gradient(place, wrap, function, forward, backward):
    torch.manual_seed(1)
    x = place.randn(1, 2, 32, 64, dtype=torch.float32).requires_grad_()
    with forward():
        loss = wrap(function, x).square().sum()
    with backward():
        loss.backward()
    return x.grad


def assert_same(actual, expected):
    """Other dropout would change a gradient by about its own size."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@contextlib.contextmanager
def switched_on():
    tlt.enable()
    try:
        yield
    finally:
        tlt.disable()


@contextlib.contextmanager
def in_another_threads_block():
    block = tlt.enabled()
    with ThreadPoolExecutor(1) as other:
        other.submit(block.__enter__).result()
        try:
            yield
        finally:
            other.submit(block.__exit__, None, None, None).result()


off = contextlib.nullcontext


@each("switch", [tlt.enabled, switched_on, in_another_threads_block])
@each("ours", ["forward", "backward"])
@each("kind", list(KINDS))
@on("cpu", "gpu")
def test_a_recomputation_has_its_forwards_attention(place, kind, ours, switch):
    forward, backward = (switch, off) if ours == "forward" else (off, switch)
    expected = gradient(place, unwrapped, layer, forward, off)
    assert_same(gradient(place, KINDS[kind], layer, forward, backward), expected)
    before = tlt.stats()
    layer(expected)
    assert tlt.stats() == before


@each("ours", ["forward", "backward"])
@each("kind", ["reentrant", "not_reentrant"])
@on("cpu", "gpu")
def test_compiled_code_is_recomputed_likewise(place, kind, ours):
    forward, backward = (tlt.enabled, off) if ours == "forward" else (off, tlt.enabled)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    expected = gradient(place, unwrapped, layer, forward, off)
    assert_same(gradient(place, KINDS[kind], compiled, forward, backward), expected)


@each("kind", list(KINDS))
@on("cpu", "gpu")
def test_blocks_and_checkpoints_within_a_checkpoint(place, kind):
    def mixed(wrap, x):
        with tlt.enabled():
            x = wrap(layer, x)
        return layer(x)

    wrap = KINDS[kind]
    expected = gradient(place, unwrapped, partial(mixed, unwrapped), off, off)
    inner = KINDS["not_reentrant"]
    assert_same(gradient(place, wrap, partial(mixed, inner), off, tlt.enabled), expected)


@each("kind", ["reentrant", "not_reentrant"])
@on("cpu", "gpu")
def test_another_thread_switches_amid_a_forward(place, kind):
    def two_layers(x):
        x = layer(x)
        while pending:
            others.enter_context(pending.pop()())
        return F.scaled_dot_product_attention(x[:, :, 8:], x, x, causal_lower_right(24, 32), 0.3)

    pending = []
    expected = gradient(place, unwrapped, two_layers, off, off)
    pending.append(in_another_threads_block)
    with contextlib.ExitStack() as others:
        assert_same(gradient(place, KINDS[kind], two_layers, off, off), expected)


@each("kind", list(KINDS))
def test_a_recomputation_that_raises_leaves_the_switch_off(kind):
    def once(x):
        allowance.pop()
        return x.sin()

    allowance, x = [None], torch.ones(1, 1, 4, 64, requires_grad=True)
    with tlt.enabled():
        loss = KINDS[kind](once, x).sum()
    with pytest.raises(IndexError):
        loss.backward()
    before = tlt.stats()
    layer(x)
    assert tlt.stats() == before


def test_a_forward_before_the_first_switch_of_a_process():
    script = """
        from torch.utils.checkpoint import checkpoint
        x = torch.randn(1, 2, 32, 64, requires_grad=True)
        attention = torch.nn.functional.scaled_dot_product_attention
        loss = checkpoint(attention, x, x, x, None, 0.3, use_reentrant=True).sum()
        tlt.enable()
        loss.backward()
        print(tlt.stats().launches)
    """
    assert output_of(start_script(script)).strip() == "0"


# ---- Selective checkpoints ----

SAVED = [
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.tilelang.flash_attn_forward.default,
]


def selective(policy, **options):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return lambda function, x: checkpoint(
        function, x, use_reentrant=False, context_fn=contexts, **options
    )


def block(x):
    return layer(x.sin()).cos()


def launches_and_gradient(place, wrap):
    before = tlt.stats().launches
    result = gradient(place, wrap, block, off, off)
    return tlt.stats().launches - before, result


@each("operator", SAVED)
@each("how", ["eager", "compiled", "lowered", "without_the_generators_state"])
@on("cpu", "gpu")
def test_a_policy_that_saves_attention_saves_ours(place, operator, how):
    wrap = selective([operator], preserve_rng_state=how != "without_the_generators_state")
    with tlt.enabled():
        least, expected = launches_and_gradient(place, unwrapped)
    if how == "compiled":
        # On a GPU, a compiled checkpoint draws from a generator of its own.
        saving_nothing, wrap = (
            torch.compile(each, backend="aot_eager", fullgraph=True)
            for each in (selective([]), wrap)
        )
        with tlt.enabled():
            _, expected = launches_and_gradient(place, saving_nothing)
    with reported() if how == "lowered" else tlt.enabled():
        wrap = passes_only(wrap, fallback_random=True) if how == "lowered" else wrap
        launches, result = launches_and_gradient(place, wrap)
    assert launches == least
    assert_same(result, expected)


@each("length", [32, 33])
@on("cpu", "gpu")
def test_a_policy_reads_the_arguments_of_pytorchs_operator(place, length):
    def policy(context, operator, *arguments, **options):
        if operator is SAVED[0] and arguments[0].shape[2] >= length and arguments[3] == 0.3:
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    with tlt.enabled():
        least, expected = launches_and_gradient(place, unwrapped)
        launches, result = launches_and_gradient(place, selective(policy))
    assert (launches == least) == (length == 32)
    assert_same(result, expected)
