"""What the drop-in hands to PyTorch is right, counted, logged once, and refused under `strict`."""

import contextlib
import re
from collections import Counter
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import tilelang_torch as tlt
from support.helpers import each, on, our_kernels
from support.oracle import is_float, kept_weights, math_attention, with_gradients
from tilelang_torch._base import accuracy
from tilelang_torch._base import fallbacks as _fallbacks
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._integrations import reasons


@contextlib.contextmanager
def fallbacks(count):
    before = tlt.stats().fallbacks
    yield
    assert tlt.stats().fallbacks == before + count


def in_float64(place, attention):
    q, k = place.randn(1, 2, 5, 8, dtype=torch.float64), place.randn(1, 2, 7, 8).double()
    return with_gradients(lambda *x: attention(*x, causal_lower_right(5, 7)), (q, k, k), q)


def nested(layout, dtype, place, attention):
    parts = [place.randn(length, 2, 8, dtype=dtype) for length in (3, 5)]
    q = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
    q = q.contiguous() if layout == torch.strided else q
    return attention(q, q, q).unbind()


def with_wide_gradient(place, attention):
    q = place.randn(1, 2, 5, 264, dtype=torch.float32)
    return with_gradients(attention, (q, q, q), q)


def with_wide_heads(place, attention):
    q = place.randn(1, 2, 5, 520, dtype=torch.float32)
    return attention(q, q, q, is_causal=True)


def in_forward_mode(place, attention):
    q, mask = place.randn(2, 5, 8, dtype=torch.float32), place.random_mask(5, 5)
    return torch.func.jvp(lambda x: attention(x, x[:1], x, mask), (q,), (q,))


CALLS = {
    "float64": (in_float64, "the dtype is float64"),
    "jagged": (partial(nested, torch.jagged, torch.float64), "nested tensor"),
    "strided_nested": (partial(nested, torch.strided, torch.float16), "nested tensor"),
    "wide_gradient": (with_wide_gradient, "head size above 256"),
    "wide_heads": (with_wide_heads, "head size is above 512"),
    "forward_mode": (in_forward_mode, "forward-mode derivative"),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@each("name", list(CALLS))
@on("cpu", "gpu")
def test_a_call_that_we_do_not_run(place, name, caplog, monkeypatch):
    def call(attention):
        torch.manual_seed(1)
        return CALLS[name][0](place, attention)

    monkeypatch.setattr(_fallbacks, "_counts", Counter())
    reason, expected = CALLS[name][1], call(F.scaled_dot_product_attention)
    with fallbacks(1):
        torch.testing.assert_close(call(tlt.scaled_dot_product_attention), expected)
    for attention in (F.scaled_dot_product_attention, tlt.scaled_dot_product_attention):
        with tlt.enabled(), fallbacks(1):
            torch.testing.assert_close(call(attention), expected)
        with tlt.enabled(strict=True), fallbacks(0), pytest.raises(RuntimeError, match=reason):
            call(attention)
    messages = [record.getMessage() for record in caplog.records if record.name == "tilelang_torch"]
    assert len(messages) == 1
    assert reason in messages[0]


@on("gpu")
def test_an_unsupported_gpu(place, monkeypatch):
    monkeypatch.setattr(reasons, "_architectures", {0: "sm_75"})
    q = place.randn(1, 2, 9, 64)
    expected, launches = F.scaled_dot_product_attention(q, q, q), tlt.stats().launches
    with tlt.enabled(), fallbacks(1):
        assert torch.equal(F.scaled_dot_product_attention(q, q, q), expected)
    assert tlt.stats().launches == launches


@pytest.mark.parametrize(
    ("name", "supported"), [("gfx942:sramecc+:xnack-", True), ("gfx908:xnack-", False)]
)
def test_which_amd_gpus_are_supported(monkeypatch, name, supported):
    monkeypatch.setattr(torch.version, "hip", "6.3")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(gcnArchName=name))
    monkeypatch.setattr(reasons, "_architectures", {})
    q = Mock(spec=torch.Tensor, is_nested=False, is_cuda=True, shape=(1, 2, 9, 64))
    reason = reasons.reason_for(q, q, q, None)
    assert reason is None if supported else "the GPU is gfx908," in reason


def test_the_supported_gpus_are_the_compilers_targets():
    with pytest.raises(RuntimeError, match="no GPU") as error, tlt.simulate("avx2"):
        pass
    families = re.sub(r"(sm_\d+)\da?", r"\1x", str(error.value))
    assert set(re.findall(r"gfx\w+|sm_\w+", families)) == set(reasons.ARCHITECTURES)


@pytest.mark.parametrize(
    ("name", "supported"), [("sm_75", False), ("sm_89", True), ("sm_110", False), ("sm_121", True)]
)
def test_which_nvidia_gpus_are_supported(monkeypatch, name, supported):
    monkeypatch.setattr(reasons, "_architectures", {0: name})
    q = Mock(spec=torch.Tensor, is_cuda=True, get_device=lambda: 0)
    assert (reasons.reason_for_device(q) is None) == supported


def test_a_compiler_takes_the_architecture_for_a_constant(monkeypatch):
    def negate_if_supported(x):
        return -x if reasons._architecture(0) == "sm_90" else x

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", Mock(return_value=(9, 0)))
    monkeypatch.setattr(reasons, "_architectures", {})
    assert torch.compile(negate_if_supported, backend="eager", fullgraph=True)(torch.ones(())) == -1


@each("case", ["plain", "lower_right", "bool_mask", "float_mask_and_dropout"])
@on("cpu", "gpu")
def test_a_second_derivative(place, case):
    def penalty_gradients(attention, *inputs):
        inputs = [x.detach().requires_grad_() if is_float(x) else x for x in inputs]
        leaves = list(filter(is_float, inputs))
        first = torch.autograd.grad(attention(*inputs).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    def ours(q, k, v, mask):
        torch.manual_seed(1)
        mask = bias if case == "lower_right" else mask
        return tlt.scaled_dot_product_attention(q, k, v, mask, **options, enable_gqa=True)

    bias, options = causal_lower_right(9, 12), {"dropout_p": 0.3} if "dropout" in case else {}
    mask = {
        "lower_right": bias._materialize(place.device),
        "bool_mask": place.random_mask(9, 12).tril(-1),
        "float_mask_and_dropout": place.randn(9, 12),
    }.get(case)
    inputs = place.randn(2, 4, 9, 64), *place.randn(2, 2, 2, 12, 64), mask
    with fallbacks(1):
        results = penalty_gradients(ours, *inputs)
    with tlt.enabled(strict=True), pytest.raises(RuntimeError, match="second derivative"):
        penalty_gradients(ours, *inputs)

    reference = {**options, "keep": kept_weights(ours, *inputs) if options else None}
    plain = penalty_gradients(partial(plain_attention, **reference), *inputs)
    exact_attention = partial(math_attention, **reference, enable_gqa=True)
    exact = penalty_gradients(exact_attention, *map(accuracy.in_float64, inputs))
    accuracy.check_gradients(results, plain, exact)


@on("cpu", "gpu")
def test_only_the_second_of_two_nested_grads_is_handed_over(place):
    def first(attention, x):
        return torch.func.grad(lambda x: attention(x, x, x).square().sum())(x)

    def second(attention, x):
        return torch.func.grad(lambda x: first(attention, x).square().sum())(x)

    x = place.randn(1, 2, 9, 64)
    with our_kernels():
        first(tlt.scaled_dot_product_attention, x)
    with fallbacks(1):
        result = second(tlt.scaled_dot_product_attention, x)
    plain, exact = second(plain_attention, x), second(math_attention, x.double())
    accuracy.check_gradients([result], [plain], [exact])


@each("route", ["function", "enabled", "both"])
@on("cpu")
def test_compiled_code_counts_each_run(place, route):
    module = F if route == "enabled" else tlt
    q = place.randn(1, 2, 5, 8, dtype=torch.float64)
    expected = with_gradients(F.scaled_dot_product_attention, (q, q, q), q)
    compiled = torch.compile(
        lambda *qkv: module.scaled_dot_product_attention(*qkv), backend="aot_eager", fullgraph=True
    )
    with contextlib.nullcontext() if route == "function" else tlt.enabled(), fallbacks(3):
        for _ in range(3):
            torch.testing.assert_close(with_gradients(compiled, (q, q, q), q), expected)
