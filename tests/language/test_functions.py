"""Functions and their derivatives, optional tensors, workspaces and knobs, in users' kernels."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on


@T.function
def leaky(x, slope=0.25):
    scaled = x * slope
    return x if x > 0 else scaled


# Each beside PyTorch's spelling. The inputs are between -2 and 2, and not zero.
FUNCTIONS = [
    *((getattr(T, name), getattr(torch, name)) for name in ("exp", "exp2", "tanh", "sigmoid")),
    *((getattr(T, name), getattr(torch, name)) for name in ("erf", "sin", "cos", "abs", "floor")),
    (lambda x: T.log(x + 3) * T.log2(3 - x), lambda x: (x + 3).log() * (3 - x).log2()),
    (lambda x: T.sqrt(x + 3) - T.rsqrt(x + 4), lambda x: (x + 3).sqrt() - (x + 4).rsqrt()),
    (lambda x: T.pow(x + 3, x) + x**3, lambda x: (x + 3) ** x + x**3),
    (lambda x: -x / (x * x + 1) + 2 / (x - 3), lambda x: -x / (x * x + 1) + 2 / (x - 3)),
    (lambda x: T.clamp(x, -1, 1) * T.max(x, x * x), lambda x: x.clamp(-1, 1) * x.maximum(x * x)),
    (lambda x: x * T.int32(x), lambda x: x * x.int()),
    (lambda x: T.if_then_else(x > 0, T.sqrt(x), x), lambda x: x.abs().sqrt().where(x > 0, x)),
    (leaky, lambda x: torch.nn.functional.leaky_relu(x, 0.25)),
    (T.derivative(T.tanh), lambda x: 1 - x.tanh() ** 2),
]


@tlt.jit
def values_and_slopes(x, functions):
    x: T.Tensor((64,), T.float32)
    out = T.empty((len(functions), 2, 64), T.float32)
    with T.Kernel(1):
        for i in T.Parallel(64):
            for row, function in enumerate(functions):
                out[row, 0, i], out[row, 1, i] = function(x[i]), T.derivative(function)(x[i])
    return out


def test_derivatives_equal_those_of_autograd(place):
    x = torch.linspace(-1.99, 1.98, 64)
    found = values_and_slopes(x.to(place.device), tuple(ours for ours, _ in FUNCTIONS))
    exact = x.double().requires_grad_()
    for row, (_, theirs) in zip(found.cpu().double(), FUNCTIONS, strict=True):
        (slope,) = torch.autograd.grad((value := theirs(exact)).sum(), exact)
        torch.testing.assert_close(row, torch.stack([value, slope]), rtol=1e-4, atol=1e-5)


def test_a_derivative_leaves_other_values_fixed():
    @tlt.jit
    def slopes(x, cap: T.float32):
        x: T.Tensor((8,), T.float32)
        out = T.empty((8,), T.float32)
        with T.Kernel(1):
            for i in T.Parallel(8):
                same = x[i]
                out[i] = T.derivative(lambda y, c, held=same: y * held * c)(same, cap)
        return out

    assert slopes(torch.arange(8.0), 2.0).tolist() == [*range(0, 16, 2)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: T.reinterpret(T.reinterpret(x, "int32") + 1, "float32"), "has no derivative"),
        (lambda x: T.alloc_var("float32", init=x), "outside any kernel"),
    ],
)
def test_what_has_no_derivative_is_refused(function, message):
    with pytest.raises((RuntimeError, T.TraceError), match=message):
        values_and_slopes(torch.ones(64), (function,))


@tlt.autotune(warmup=0, rep=0)
@tlt.jit
def shifted(x, bias=None):
    x: T.Tensor((64,), T.float32)
    bias: T.Optional[T.Tensor((64,), T.float32)]
    block = T.knob("block", (16, 32))
    out = T.empty((64,), T.float32)
    with T.Kernel(64 // block) as tile:
        for i in T.Parallel(block):
            at = tile * block + i
            out[at] = x[at] + (bias[at] if T.is_given(bias) else block * 0)
    return out


@on("cpu", "gpu")
def test_an_optional_tensor_and_a_knob(place, caplog):
    x = torch.arange(64.0, device=place.device)
    with caplog.at_level("INFO"):
        assert torch.equal(shifted(x, x), 2 * x)
    assert all(f"'block': {size}" in caplog.text for size in (16, 32))
    assert torch.equal(shifted(x, block=64), x)
    assert "parallel i < 64" in shifted.get_tir(x, block=64).ir


def test_without_the_tuner_a_knob_is_its_first_choice():
    assert "parallel i < 16" in tlt.jit(shifted.func).get_tir(torch.ones(64)).ir


def test_a_workspace_is_no_argument():
    Row = T.Tensor((8,), T.float32)

    @T.prim_func
    def reverse(x: Row, held: T.Workspace[Row], out: Row):
        with T.Kernel(8) as i:
            held[i] += x[7 - i]
        with T.Kernel(1):
            T.copy(held, out)

    assert tlt.compile(reverse, -1)(torch.arange(8.0)).tolist() == [*range(7, -1, -1)]


@pytest.mark.parametrize("annotation", [T.Function, T.Optional[T.Tensor((8,))]])
def test_a_program_that_is_traced_once_cannot_leave_a_parameter_open(annotation):
    @T.prim_func
    def fixed(x: T.Tensor((8,)), left_open: annotation):
        with T.Kernel(1):
            T.clear(x)

    with pytest.raises(TypeError, match=r"`left_open`.*eager style"):
        tlt.compile(fixed)
