"""What our two passes make of a graph. test_compile.py runs them inside the whole of Inductor."""

import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilelang_torch as tlt
from support.compiling import check_against_eager, evaluated, passes_only, reported
from support.helpers import each, gemm, on, our_kernels
from tilelang_torch import _compiler
from tilelang_torch._base import accuracy, ranking, tuning_file
from tilelang_torch._families.gemm.formulas import plain_scaled_gemm
from tilelang_torch._integrations.inductor import policy

sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def lowering_of(function, inputs, trains=False, **options):
    """Checks the compiled function against eager PyTorch, and gives the report."""
    with reported() as report:
        check_against_eager(passes_only(function, **options), function, inputs, trains)
    return report


# Epilogues


def gelu_by_hand(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def gated(x, w, b, r, up, up_bias):
    return F.silu(F.linear(x, w, b)) * F.linear(x, up, up_bias) + r


def layer_inputs(place, dtype=torch.float32, length=5):
    """x, a weight and its bias, a residual, and a second weight and bias."""
    shapes = (2, length, 16), (24, 16), (24,), (2, length, 24), (24, 16), (24,)
    return [place.randn(*shape, dtype=dtype) / 2 for shape in shapes]


def after_linear(epilogue):
    return lambda x, w, b, r, *_: epilogue(F.linear(x, w, b), r)


ACTIVATIONS = {
    "relu": (F.relu, "relu"),
    "gelu": (F.gelu, "gelu"),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), "gelu_tanh"),
    "silu": (F.silu, "silu"),
    "gelu_by_hand": (gelu_by_hand, "gelu_tanh"),
    "silu_by_hand": (lambda x: torch.sigmoid(x) * x, "silu"),
}


@each("dtype", [torch.float32, torch.bfloat16])
@each("name", list(ACTIVATIONS))
@on("cpu", "gpu")
@pytest.mark.sweep(keep=1, per=["name"])
def test_an_activation_is_fused(place, name, dtype):
    activation, fused = ACTIVATIONS[name]
    function = after_linear(lambda y, r: activation(y) + r)
    with our_kernels():
        assert lowering_of(function, layer_inputs(place, dtype)).epilogues() == [
            f"bias {fused} residual"
        ]


@each("name", ["relu", "gelu", "gelu_by_hand"])
@on("cpu", "gpu")
def test_an_activation_is_fused_in_training(place, name):
    activation, fused = ACTIVATIONS[name]

    def mlp(x, w, b, *_):
        return x + activation(F.linear(x, w, b)) @ w

    report = lowering_of(mlp, layer_inputs(place), trains=True)
    assert report.epilogues()[:2] == [f"bias {fused}", "residual"]
    assert (len(report.lines("lowered gemm")), report.lines("left")) == (6, [])


@each("trains", [False, True])
@on("cpu", "gfx942", "sm_90a", "gpu")
@pytest.mark.sweep(keep=1, per=["trains"])
def test_a_gated_pair_is_one_call(place, trains):
    report = lowering_of(gated, layer_inputs(place, torch.bfloat16), trains)
    assert report.epilogues()[0] == "bias silu up residual"
    assert len(report.lines()) == (5 if trains else 1)


def up_first(x, w, b, r, up, _):
    return F.linear(x, up) * F.gelu(F.linear(x, w))


def gated_by_another_input(x, w, b, r, up, _):
    return F.silu(F.linear(x, w)) * F.linear(r[..., :16], up)


def gate_reads_up(x, w, b, r, up, _):
    upper = F.linear(x, up)
    return F.silu(F.linear(x, w, upper.sum((0, 1)))) * upper


def read_within(y, r):
    share = torch.sigmoid(y)
    return y * share, share


def reads_its_input(y, r):
    return F.silu(y) + r, y


def nonlinear_residual(y, r):
    hidden = F.relu(y)
    return hidden + hidden.cumsum(1)


# A function, and the epilogue of each product.
GRAPHS = {
    "residual_first": (after_linear(lambda y, r: r + y), ["bias residual"]),
    "bias_by_hand": (lambda x, w, b, *_: F.relu(x @ w.T + b[None, None]), ["bias relu"]),
    "up_first": (up_first, ["gelu up"]),
    "kept_product": (after_linear(reads_its_input), ["bias silu residual"]),
    "two_products": (lambda x, w, b, r, up, _: x @ w.T + x @ up.T, ["", "residual"]),
    "batched": (lambda x, w, b, r, *_: F.silu(torch.bmm(r.mT, x)), ["silu"]),
    "batched_with_bias": (lambda x, w, b, r, *_: torch.baddbmm(w, r.mT, x), ["bias"]),
    "flattened": (
        after_linear(lambda y, r: F.gelu(y.flatten()) + r.flatten()),
        ["bias gelu residual"],
    ),
    # What must not be fused.
    "another_input": (gated_by_another_input, ["silu", ""]),
    "gate_reads_up": (gate_reads_up, ["", "bias silu"]),
    "squared": (after_linear(lambda y, r: F.silu(y) * y), ["bias"]),
    "read_within": (after_linear(read_within), ["bias"]),
    "later_residual": (after_linear(nonlinear_residual), ["bias relu"]),
    "quick_gelu": (after_linear(lambda y, r: y * torch.sigmoid(1.702 * y)), ["bias"]),
    "nearly_silu": (after_linear(lambda y, r: y * torch.sigmoid(1.0001 * y)), ["bias"]),
    "relu6": (after_linear(lambda y, r: F.relu6(y)), ["bias"]),
    "rounded_within": (after_linear(lambda y, r: F.relu(y.half()).to(y.dtype)), ["bias"]),
    "scaled_residual": (after_linear(lambda y, r: torch.add(y, r, alpha=2)), ["bias"]),
    "broadcast_residual": (after_linear(lambda y, r: y + r[0]), ["bias"]),
    "enlarging_residual": (after_linear(lambda y, r: y[:, None] + r), ["bias"]),
    "row_of_another_shape": (lambda x, w, b, *_: (x @ w.T).view(20, 12) + b[:12], [""]),
    "transposed_residual": (lambda x, w, b, r, *_: r[0].T + F.relu(w @ x[0].T), ["relu"]),
}


@each("name", list(GRAPHS))
@on("cpu", "gpu")
def test_what_is_fused(place, name):
    function, epilogues = GRAPHS[name]
    assert lowering_of(function, layer_inputs(place)).epilogues() == epilogues


@on("cpu")
def test_eager_rounding_is_respected(place):
    report = lowering_of(gated, layer_inputs(place), emulate_precision_casts=True)
    assert report.epilogues() == ["bias", "bias"]


@on("cpu", "gpu")
def test_every_size_may_be_dynamic(place):
    compiled = passes_only(gated, dynamic=True)
    with reported() as report:
        for length in (5, 9):
            check_against_eager(compiled, gated, layer_inputs(place, length=length), trains=True)
    assert report.epilogues()[0] == "bias silu up residual"
    assert len(report.lines()) == 5


@on("cpu", "gpu")
def test_autocast(place):
    def block(x, w, b, r, up, up_bias):
        with torch.autocast(place.device.type, torch.bfloat16):
            heads = x[None]
            attended = sdpa(heads, heads, heads)[0].to(x.dtype)
            return x + (F.silu(F.linear(attended, w, b)) * F.linear(attended, up, up_bias)) @ w

    inputs = layer_inputs(place)
    with reported() as report:
        results = evaluated(passes_only(block), inputs, trains=True)
    torch.testing.assert_close(results, evaluated(block, inputs, trains=True), atol=0.1, rtol=0.05)
    assert report.lines("lowered attention") == ["lowered attention bfloat16 (1, 2, 5, 16)"]
    assert report.epilogues()[:2] == ["bias silu up", ""]  # The residual is float32.


@each("by_row", [False, True])
@on("cpu", "gpu")
def test_a_scaled_product(place, by_row):
    dtype = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    a, b = place.randn(32, 64, dtype=dtype), place.randn(48, 64, dtype=dtype).T
    shapes = [(32, 1), (1, 48)] if by_row else [(), ()]
    inputs = a, b, *(place.randn(*shape, dtype=torch.float32) for shape in shapes), place.randn(48)

    def product(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16)

    with reported() as report, our_kernels():
        out = passes_only(product)(*inputs)
    accuracy.check(out, plain_scaled_gemm, *inputs, out_dtype=torch.bfloat16)
    assert len(report.lines("lowered scaled_gemm")) == 1


@on("gfx942")
def test_which_scaled_products_are_lowered(place):
    def verdict(dtype=torch.float8_e4m3fnuz, depth=1, force=True):
        operands = torch.empty(2, 256, 256, dtype=dtype)
        return policy.ProductJudge(force).scaled(*operands, *torch.empty(2, depth, depth))

    assert verdict() is None
    assert "no timing" in verdict(force=False)
    assert "do not multiply float8_e4m3fn by" in verdict(torch.float8_e4m3fn)
    assert "for blocks" in verdict(depth=2)


# Attention


def attention_inputs(place, dtype=torch.float32, heads=4):
    q = place.randn(2, 9, 4, 16, dtype=dtype).transpose(1, 2)
    return q, *place.randn(2, 2, heads, 11, 16, dtype=dtype)


CALLS = {
    "keywords": lambda q, k, v: sdpa(value=v, key=k, query=q, is_causal=True, scale=0.3),
    "mask": lambda q, k, v: sdpa(q, k, v, k[..., 0].unsqueeze(2)),
    "grouped": lambda q, k, v: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
    "operator": lambda q, k, v: torch.ops.aten.scaled_dot_product_attention(q, k, v),
    # PyTorch's math backend gives a contiguous result, and ours follows the query's order.
    "viewed": lambda q, k, v: sdpa(q, k, v[..., :8]).view(8, 9, 8),
    "rank_3": lambda q, k, v: sdpa(q[0], k[0], v[0]),
    "checkpoint": lambda q, k, v: checkpoint(sdpa, q, k, v, use_reentrant=False).sin(),
}


@each("name", list(CALLS))
@on("cpu")
def test_attention_is_lowered(place, name):
    with our_kernels():
        report = lowering_of(CALLS[name], attention_inputs(place), trains=True)
    assert [line.split()[:2] for line in report.lines()] == [["lowered", "attention"]]


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(64, 4, 32, dropout=0, batch_first=True, **options)


PADDING = torch.arange(9) >= torch.tensor([[9], [6]])
FUTURE = torch.ones(9, 9, dtype=torch.bool).triu(1)

MODULES = {
    "attention": (
        partial(nn.MultiheadAttention, 64, 4, batch_first=True),
        lambda module, x, padding, _: module(x, x, x, padding, need_weights=False)[0],
    ),
    "layer": (encoder_layer, lambda module, x, padding, _: module(x, None, padding)),
    "norm_first": (
        partial(encoder_layer, activation="gelu", norm_first=True),
        lambda module, x, padding, future: module(x, future, padding),
    ),
}


@each("trains", [False, True])
@each("name", list(MODULES))
@on("cpu", "gpu")
def test_attention_inside_pytorchs_modules(place, name, trains):
    module, call = MODULES[name][0]().to(place.device).train(trains), MODULES[name][1]
    x = place.randn(2, 9, 64, dtype=torch.float32)
    masks = PADDING.to(place.device), FUTURE.to(place.device)

    def results(function, records):
        with torch.set_grad_enabled(records):
            out = function(module, x, *masks)
        return out, torch.autograd.grad(out, list(module.parameters()), x) if trains else ()

    # Without gradients, eager PyTorch's fused layer approximates GELU on a GPU.
    expected = results(call, records=True)
    with reported() as report, our_kernels():
        ours = results(passes_only(call), records=trains)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert (len(report.lines("lowered attention")), report.lines("left")) == (1, [])


@each("trains", [False, True])
def test_attention_that_gives_its_weights_is_left(trains):
    module, x = nn.MultiheadAttention(64, 4, batch_first=True).train(trains), torch.randn(2, 9, 64)
    with reported() as report, torch.no_grad():
        torch.testing.assert_close(passes_only(lambda x: module(x, x, x))(x), module(x, x, x))
    assert [line.split(": ")[1] for line in report.lines("left")] == ["need_weights is True"]


# The policy


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("place", "dtype", "shape", "fuses", "reason"),
    [
        ("sm_90a", torch.bfloat16, (4096, 4096, 4096), False, None),
        ("sm_90a", torch.bfloat16, (16, 4096, 4096), False, None),
        ("sm_90a", torch.bfloat16, (64, 4096, 4096), False, None),
        ("sm_90a", torch.bfloat16, (64, 4096, 4096), True, None),
        ("sm_90a", torch.bfloat16, (128, 4096, 14336), False, None),
        ("sm_90a", torch.bfloat16, (128, 50257, 768), False, None),
        ("sm_90a", torch.bfloat16, (4095, 4097, 1001), True, "not aligned"),
        ("sm_90a", torch.float32, (4096, 4096, 4096), True, "float32"),
        ("gfx942", torch.bfloat16, (4096, 4096, 4096), False, "no timing"),
        ("gfx942", torch.bfloat16, (4096, 4096, 4096), True, None),
        ("sm_80", torch.bfloat16, (4096, 4096, 4096), True, "no timing"),
        ("cpu", torch.float32, (16, 3072, 768), False, None),
        ("cpu", torch.float32, (128, 3072, 768), False, "above 16 rows"),
        ("cpu", torch.float32, (128, 3072, 768), True, None),
    ],
    indirect=["place"],
)
def test_which_products_are_worth_lowering(place, dtype, shape, fuses, reason):
    m, n, k = shape
    operands = empty(m, k, dtype=dtype), empty(n, k, dtype=dtype).T
    verdict = policy.ProductJudge(force=False)(*operands, fuses)
    assert verdict is None if reason is None else reason in verdict
    assert policy.ProductJudge(force=True)(*operands, fuses) is None


@pytest.mark.parametrize(
    ("place", "dtype", "head_size", "trains", "causal", "reason"),
    [
        ("sm_90a", torch.bfloat16, 128, True, False, None),
        ("sm_90a", torch.bfloat16, 256, False, False, None),
        ("sm_90a", torch.bfloat16, 256, True, False, None),
        ("sm_90a", torch.bfloat16, 36, False, False, "not aligned"),
        ("sm_90a", torch.float32, 64, False, False, "float32"),
        ("gfx942", torch.bfloat16, 256, True, False, None),
        ("sm_80", torch.bfloat16, 128, False, False, "no timing"),
        ("cpu", torch.float32, 64, False, False, None),
        ("cpu", torch.float32, 64, True, True, None),
        ("cpu", torch.float32, 64, True, False, "every query sees every key"),
    ],
    indirect=["place"],
)
def test_which_attention_is_worth_lowering(place, dtype, head_size, trains, causal, reason):
    q = empty(1, 2, 64, head_size, dtype=dtype).requires_grad_(trains)
    verdict = partial(policy.reason_to_leave_attention, q, q, q, None, 0.0, causal)
    assert verdict(force=False) is None if reason is None else reason in verdict(force=False)
    assert verdict(force=True) is None


@on("gfx942")
def test_a_tuning_file_decides_on_amd(place, tmp_path, monkeypatch):
    x, weight = place.randn(40, 32), place.randn(64, 32)
    task = ranking.task_of(lambda: gemm(x, weight.T))
    path = tmp_path / "tuning.json"
    monkeypatch.setenv(tuning_file.VARIABLE, str(path))

    def outcome(**changes):
        entry = {**task.fields(), "configuration": task.chosen(), "microseconds": 10, **changes}
        path.write_text(json.dumps({"version": 1, "entries": [entry]}))
        torch.compiler.reset()
        before = tlt.stats().launches
        (line,) = lowering_of(lambda x, w: x @ w.T, (x, weight), force=False).lines()
        assert (tlt.stats().launches > before) == line.startswith("lowered")
        return line, policy.circumstances()

    lines, keys = zip(
        outcome(pytorch_microseconds=11),
        outcome(pytorch_microseconds=8),
        outcome(pytorch_microseconds=11, processors=110),  # Another card's.
        outcome(pytorch_microseconds=None),
        strict=True,
    )
    assert lines[0] == "lowered gemm bfloat16 (40, 32) @ (32, 64)"
    assert lines[1].endswith("the tuning file has PyTorch 1.25x as fast")
    assert all("no timing" in line for line in lines[2:])
    assert len(set(map(repr, keys))) == 4  # Inductor's caches tell them apart.
    _compiler.forget_tuned_configurations()


def test_the_report_names_the_line():
    def scaled(a):
        return torch.addmm(a, a, a, alpha=2)

    with reported() as report:
        passes_only(scaled)(torch.ones(8, 8))
    assert report.getvalue() == (
        f"tilelang: test_lowering.py:{scaled.__code__.co_firstlineno + 1}: "
        "left gemm float32 (8, 8) @ (8, 8) + bias: alpha or beta is not 1\n"
    )
