"""PyTorch's `varlen_attn` through the drop-in."""

import contextlib
import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilelang_torch as tlt
from support.helpers import Place, each, on, our_kernels, our_kernels_into_nan
from support.language_models import attend_each, check_lse, integers, offsets_of
from support.oracle import check_with_gradients, with_gradients
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_log_sum_exp

QUERIES, KEYS = [40, 0, 7, 33], [70, 5, 0, 20]
CPU = Place("cpu")
OPERATOR = torch.ops.torch_attn._varlen_attn.default
PARAMETERS = inspect.signature(varlen_attn).parameters
WITH_LSE = {"return_aux": AuxRequest(lse=True)}

with_caches = pytest.mark.skipif("block_table" not in PARAMETERS, reason="PyTorch is too old")


def inputs_on(place, kv_heads=2, size=64, dtype=torch.bfloat16):
    shapes = (sum(QUERIES), 2, size), *[(sum(KEYS), kv_heads, size)] * 2
    return [place.randn(*shape, dtype=dtype) for shape in shapes]


def attention_on(place, **options):
    if "is_causal" in PARAMETERS and options.get("window_size") == (-1, 0):  # PyTorch 2.10.
        options["is_causal"] = True
        del options["window_size"]
    if missing := options.keys() - PARAMETERS.keys():
        pytest.skip(f"this PyTorch has no {missing}")
    offsets = offsets_of(QUERIES, place), offsets_of(KEYS, place)
    return lambda q, k, v: varlen_attn(q, k, v, *offsets, max(QUERIES), max(KEYS), **options)


def formula(q, k, v, window_size=(-1, -1), scale=None, **_):
    sequences = list(zip(q.split(QUERIES), k.split(KEYS), v.split(KEYS), strict=True))
    outs, lses = attend_each(sequences, window_size=window_size, softmax_scale=scale)
    return torch.cat(outs), torch.cat(lses, 1)


def check_training(attention, inputs, **options):
    def plain(*inputs):
        return formula(*inputs, **options)[0]

    grad_out = torch.randn_like(inputs[0])
    with our_kernels():
        results = with_gradients(attention, inputs, grad_out)
    check_with_gradients(results, plain, plain, inputs, grad_out)


def check_results(out, lse, inputs, **options):
    exact = formula(*map(accuracy.in_float64, inputs), **options)
    accuracy.check_result(out, formula(*inputs, **options)[0], exact[0])
    check_lse(lse, exact[1])


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def as_it_is(function):
    return function


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    tlt.disable()


OPTIONS = {
    "plain": {},
    "causal": {"window_size": (-1, 0)},
    "window": {"window_size": (9, 3), "scale": 0.3},
    "grouped": {"enable_gqa": True, "num_splits": 4},
}


@each("name", list(OPTIONS))
@on("cpu", "gpu")
def test_results_and_gradients(place, name):
    options, inputs = OPTIONS[name], inputs_on(place, kv_heads=1 if name == "grouped" else 2)
    with tlt.enabled(strict=True):
        check_training(attention_on(place, **options), inputs, **options)
        with our_kernels_into_nan(), torch.inference_mode():
            check_results(*attention_on(place, **options, **WITH_LSE)(*inputs), inputs, **options)


@each("wrap", [as_it_is, compiled])
@on("cpu", "gpu")
def test_the_log_sum_exp_has_a_gradient(place, wrap):
    def ours(*inputs):
        return attention(*inputs)[1]

    def plain(q, k, v):
        parts = (x.transpose(0, 1)[None].split(n, 2) for x, n in ((q, QUERIES), (k, KEYS)))
        return torch.cat(list(map(plain_log_sum_exp, *parts, [None] * len(KEYS))), 2)[0]

    attention, inputs = wrap(attention_on(place, **WITH_LSE)), inputs_on(place)
    weights = place.randn(2, sum(QUERIES), dtype=torch.float32)
    with tlt.enabled(strict=True), our_kernels():
        results = with_gradients(ours, inputs, weights)
    expected = (
        with_gradients(plain, each, weights) for each in (inputs, [x.double() for x in inputs])
    )
    accuracy.check_gradients(results[1:], *(each[1:] for each in expected))


@on("cpu", "gpu")
def test_autocast_casts_nothing(place):
    inputs, attention = inputs_on(place), attention_on(place)
    with tlt.enabled(strict=True):
        expected = attention(*inputs)
        with torch.autocast(place.device.type, torch.float16):
            torch.testing.assert_close(attention(*inputs), expected, rtol=0, atol=0)


# ---- Caches ----


def in_slots(place, k, v, slots=80):
    """Each sequence has that many, and those that it does not use hold NaN."""
    caches = k.new_full((2, len(KEYS), slots, *k.shape[1:]), torch.nan)
    is_used = torch.arange(slots, device=place.device) < integers(KEYS, place)[:, None]
    caches[:, is_used] = torch.stack([k, v])
    return *caches.flatten(1, 2), offsets_of([slots] * len(KEYS), place), None


def in_pages(place, k, v, size=16):
    pools = [cache.unflatten(0, (-1, size)) for cache in in_slots(place, k, v)[:2]]
    order = torch.randperm(len(pools[0])).to(place.device)
    return *(pool[order] for pool in pools), None, order.argsort().view(len(KEYS), -1).int()


def cached_call(place, store, q, k, v):
    k, v, key_offsets, table = store(place, k, v)
    arguments = q, k, v, offsets_of(QUERIES, place), key_offsets, max(QUERIES), max(KEYS)
    return arguments, {"seqused_k": integers(KEYS, place), "block_table": table}


@with_caches
@each("wrap", [as_it_is, compiled])
@each("in_place", [False, True])
@each("store", [in_slots, in_pages])
@on("cpu", "gpu")
def test_a_cache(place, store, in_place, wrap):
    def attention(*arguments, **options):
        if not in_place:
            return varlen_attn(*arguments, **options)
        return varlen.varlen_attn_out(given, *arguments, **options)

    inputs, causal = inputs_on(place), OPTIONS["causal"]
    arguments, options = cached_call(place, store, *inputs)
    given = torch.full_like(inputs[0], torch.nan)
    with tlt.enabled(strict=True), our_kernels():
        out, lse = wrap(attention)(*arguments, **options, **causal, **WITH_LSE)
    check_results(given if in_place else out, lse, inputs, **causal)


@with_caches
@each("store", [in_slots, in_pages])
def test_a_cache_is_for_inference_as_in_pytorch(store):
    arguments, options = cached_call(CPU, store, *inputs_on(CPU))
    arguments[0].requires_grad_()
    with tlt.enabled(), pytest.raises(RuntimeError, match="inference-only"):
        varlen_attn(*arguments, **options)


FAULTS = {
    "seqused_k is torch.int64": {"seqused_k": torch.tensor(KEYS)},
    r"seqused_k is torch.int32 \(1,\)": {"seqused_k": integers([3], CPU)},
    "decreases": {"seqused_k": integers([81, 0, 0, 0], CPU)},
    "cu_seq_k is None": {"cu_seq_k": None},
    r"cu_seq_k is torch.int32 \(1,\)": {"cu_seq_k": integers([0], CPU)},
    "window_size is": {"window_size": (1, 2, 3)},
    "q has shape": {"key": torch.ones(320, 2, 32).bfloat16()},
    "out is torch.float32": {"out": torch.empty(80, 2, 64)},
    r"out is torch.bfloat16 \(1, 80": {"out": torch.empty(1, 80, 2, 64).bfloat16()},
}


@with_caches
@each("fault", list(FAULTS))
def test_bad_input(fault):
    arguments, options = cached_call(CPU, in_slots, *inputs_on(CPU))
    call = dict(zip(PARAMETERS, arguments, strict=False)) | options | FAULTS[fault]
    error = ValueError if "window" in fault else RuntimeError
    with tlt.enabled(), pytest.raises(error, match=fault):
        (varlen.varlen_attn_out if "out" in call else varlen_attn)(**call)


# ---- The switch ----


@pytest.fixture
def provider():
    """Stands in for PyTorch's kernels, which a CPU lacks, and lists the calls that reach it."""

    def forward(q, *_, **__):
        calls.append("forward")
        lse = q.new_zeros(q.shape[1], q.shape[0], dtype=torch.float32)
        return q + 1, lse, q.new_zeros(2, dtype=torch.uint64), q.new_empty(0), q.new_empty(0)

    def backward(grad_out, q, k, v, *_, **__):
        calls.append("backward")
        return q + 1, k + 1, v + 1

    calls = []
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def train(attention, inputs):
    return with_gradients(attention, inputs, torch.ones_like(inputs[0]))


@each("wrap", [as_it_is, compiled])
def test_the_switch_leaves_a_provider_alone(provider, wrap):
    def state():
        dumps = [torch._C._dispatch_dump(OPERATOR.name() + suffix) for suffix in ("", "_out")]
        return dumps, dict(OPERATOR.py_kernels), varlen._varlen_attn._abstract_fn

    attention, inputs, before = wrap(attention_on(CPU)), inputs_on(CPU), state()
    train(attention, inputs)
    tlt.enable(strict=True)
    check_training(attention, inputs)
    tlt.disable()
    train(attention, inputs)
    assert provider == ["forward", "backward"] * 2
    assert state() == before


@each("wrap", [as_it_is, compiled])
@each("kind", [{"dtype": torch.float64}, {"size": 520}, {"size": 264}])
def test_a_call_that_we_cannot_run_is_counted_once(provider, kind, wrap):
    """A head size of 264 is too wide only for the gradient."""
    attention, inputs = wrap(attention_on(CPU)), inputs_on(CPU, **kind)
    with tlt.enabled():
        for _ in range(2):
            before = tlt.stats()
            assert torch.equal(train(attention, inputs)[0], inputs[0] + 1)
            assert tlt.stats().fallbacks == before.fallbacks + 1
            assert tlt.stats().launches == before.launches
        with tlt.enabled(strict=True), pytest.raises(RuntimeError, match="strict=True"):
            train(attention, inputs)
    assert provider == ["forward", "backward"] * 2


@with_caches
def test_small_pages_and_subclasses_are_handed_over(provider):
    inputs = inputs_on(CPU)
    arguments, options = cached_call(CPU, partial(in_pages, size=8), *inputs)
    before = tlt.stats()
    with tlt.enabled():
        varlen_attn(*arguments, **options)
        attention_on(CPU)(*(TwoTensor(x, x) for x in inputs))
    assert provider == ["forward"] * 3
    assert (tlt.stats().fallbacks, tlt.stats().launches) == (before.fallbacks + 2, before.launches)


@with_caches
@on("cpu", "gpu")
def test_a_gpu_leaves_batch_invariance_to_pytorch(place):
    attention, inputs = attention_on(place, num_splits=1, **WITH_LSE), inputs_on(place)
    with tlt.enabled(strict=True):
        if place.name == "cpu":
            check_results(*attention(*inputs), inputs)
        else:
            with pytest.raises(RuntimeError, match="num_splits=1"):
                attention(*inputs)


@each("mode", [torch.enable_grad, torch.inference_mode])
def test_each_thread_has_its_own_blocks(provider, mode):
    def call():
        with mode():
            return attention(*inputs)

    def call_while_off():
        with tlt.enabled():
            tlt.disable()
            return call()

    attention, inputs = attention_on(CPU), inputs_on(CPU)
    with tlt.enabled(strict=True), ThreadPoolExecutor(1) as other:
        with our_kernels():
            other.submit(call).result()
        before = tlt.stats()
        other.submit(call_while_off).result()
    assert (provider, tlt.stats()) == (["forward"], before)


@on("cpu", "gpu")
def test_verify(place, caplog):
    caplog.set_level(logging.INFO, "tilelang_torch")
    with tlt.enabled(verify=True):
        train(attention_on(place), inputs_on(place))
    verified = [record.args[0] for record in caplog.records if record.name == "tilelang_torch"]
    assert verified == ["tilelang::flash_attn_forward", "tilelang::flash_attn_backward"]


# ---- Compiled code and checkpoints ----


@on("cpu", "gpu")
def test_compiled_code_serves_any_batch(place):
    def attention(x, offsets, longest):
        return varlen_attn(*x.unbind(1), offsets, offsets, longest, longest)

    traced = compiled(attention, dynamic=True)
    with tlt.enabled(strict=True):
        for lengths, stance in ((QUERIES, "default"), ([9, 50], "fail_on_recompile")):
            x = place.randn(sum(lengths), 3, 2, 64)
            arguments = x, offsets_of(lengths, place), max(lengths)
            with torch.compiler.set_stance(stance), our_kernels():
                assert torch.equal(traced(*arguments), attention(*arguments))


def test_inductors_disk_cache_keeps_the_two_apart(provider, tmp_path, monkeypatch):
    def run():
        torch.compiler.reset()
        return compiled(attention, "inductor")(*inputs)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    attention, inputs = attention_on(CPU), inputs_on(CPU)
    for _ in ("fill", "read"):
        with tlt.enabled(strict=True), our_kernels():
            assert torch.equal(run(), attention(*inputs))
        assert torch.equal(run(), inputs[0] + 1)


@on("cpu", "gpu")
def test_compiled_inference_has_our_shapes(place):
    """PyTorch's fake kernel may give others: it knows no value size, for one."""
    (q, k, _), v = inputs_on(place), place.randn(sum(KEYS), 2, 32)
    attention = attention_on(place, **WITH_LSE)

    def by_its_shape(*inputs):
        out, lse = attention(*inputs)
        return out.reshape(len(q), 2, out.shape[2]), lse

    with tlt.enabled(strict=True), our_kernels(), torch.inference_mode():
        check_results(*compiled(by_its_shape)(q, k, v), (q, k, v))


def saving(*operators):
    contexts = partial(create_selective_checkpoint_contexts, list(operators))
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


CHECKPOINTS = {
    "none": lambda function, *inputs: function(*inputs),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not_reentrant": partial(checkpoint, use_reentrant=False),
    "selective": saving(OPERATOR),
}


def step(kind, attention, inputs, forward, backward):
    """The launches of the backward, and the gradients. Each pass has a context."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with forward():
        out = kind(attention, *leaves)
    before = tlt.stats().launches
    with backward():
        out.backward(inputs[0])
    return tlt.stats().launches - before, [x.grad for x in leaves]


@each("kind", list(CHECKPOINTS))
def test_a_backward_has_the_kernels_of_its_forward(provider, kind):
    run = partial(step, attention=attention_on(CPU), inputs=inputs_on(CPU))
    least, expected = run(CHECKPOINTS["none"], forward=tlt.enabled, backward=tlt.enabled)
    launches, gradients = run(
        CHECKPOINTS[kind], forward=tlt.enabled, backward=contextlib.nullcontext
    )
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert (launches == least) == (kind in ("none", "selective"))
    assert not provider
    assert run(CHECKPOINTS[kind], forward=contextlib.nullcontext, backward=tlt.enabled)[0] == 0
    assert provider[-1] == "backward"


@on("cpu", "gpu")
def test_a_policy_that_saves_pytorchs_operator_saves_ours_in_compiled_code(place):
    def launches(kind):
        off = contextlib.nullcontext
        return step(kind, attention_on(place), inputs_on(place), off, off)[0]

    with tlt.enabled(strict=True):
        least = launches(CHECKPOINTS["none"])
        assert launches(compiled(saving(OPERATOR))) == least < launches(compiled(saving()))
