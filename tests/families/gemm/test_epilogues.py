"""What `gemm` does to a product before it stores it: activations, the gated pair and a residual."""

import pytest
import torch

from support.helpers import DTYPES, amid_nan, each, gemm, on, our_kernels, our_kernels_into_nan
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import plain_fused_gemm

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu"]
OPERANDS = ["a", "b", "bias", "residual", "up", "up_bias"]


def operands(place, shape, names, dtype=torch.bfloat16):
    """Scaled so that products fall where the activations bend."""
    m, n, k = shape
    shapes = (m, k), (n, k), (n,), (m, n), (n, k), (n,)
    tensors = {
        name: place.randn(*shape, dtype=dtype) if name in ["a", "b", *names.split()] else None
        for name, shape in zip(OPERANDS, shapes, strict=True)
    }
    for name in ("b", "up"):
        tensors[name] = None if tensors[name] is None else (tensors[name] * 2 / k**0.5).T
    return tensors


def fused(a, b, bias, residual, up, up_bias, *, activation):
    return gemm(a, b, bias, activation, residual, up, up_bias)


def check(tensors, activation):
    with our_kernels_into_nan():
        out = gemm(**tensors, activation=activation)
    accuracy.check(out, plain_fused_gemm, *tensors.values(), activation=activation)


@pytest.mark.sweep(keep=1, per=["place", "activation"])
@each("dtype", DTYPES)
@each("names", ["", "bias", "bias residual", "up", "bias residual up up_bias"])
@each("activation", ACTIVATIONS)
def test_every_epilogue(place, activation, names, dtype):
    check(operands(place, (150, 200, 136), names, dtype), activation)


@pytest.mark.sweep(keep=2, per=["place"])
@each("names", ["bias residual", "bias residual up up_bias"])
@each("shape", [(1, 1, 1), (3, 136, 2048), (70, 33, 1500), (9, 104, 24), (300, 16, 64)])
def test_few_rows_split_sums_and_tails(place, shape, names):
    check(operands(place, shape, names), "silu")


@each("columns", [8, 16])
def test_a_gated_pair_no_wider_than_the_narrowest_tile(place, columns):
    check(operands(place, (70, columns, 64), "up"), "silu")


@pytest.mark.sweep(keep=1, per=["place"])
@each("shape", [(), (72,), (40, 1), (3, 1, 72), (3, 40, 72)])
def test_a_residual_that_broadcasts_over_batches(place, shape):
    tensors = operands(place, (40, 72, 64), "up")
    tensors |= {"a": amid_nan(place.randn(3, 40, 64), 1, 3), "residual": place.randn(*shape or [1])}
    check(tensors, "relu")


@each("activation", ACTIVATIONS[1:])
@on("cpu", "gpu")
def test_activations_over_their_whole_range(place, activation):
    ends = torch.tensor([0, 1e-30, 1e-4, 30, 100, 1e30])
    x = torch.cat([torch.linspace(-9, 9, 3001), ends, -ends]).to(place.device)[:, None]
    one = x.new_ones(1, 1)
    exact = plain_fused_gemm(x.double(), one.double(), activation=activation).float()
    torch.testing.assert_close(gemm(x, one, activation=activation), exact, rtol=2e-6, atol=1e-6)
    assert gemm(x * torch.nan, one, activation=activation).isnan().all()


def gradients(function, tensors, activation, change):
    leaves = [None if each is None else each.detach().requires_grad_() for each in tensors]
    out = function(*leaves, activation=activation)
    return torch.autograd.grad(out, [each for each in leaves if each is not None], change.to(out))


@pytest.mark.sweep(keep=1, per=["place"])
@each("names", ["bias", "residual", "bias residual up up_bias"])
@each("activation", [None, "gelu", "gelu_tanh", "silu"])
def test_gradients(place, activation, names):
    tensors, change = operands(place, (70, 40, 72), names).values(), place.randn(70, 40)
    with our_kernels():
        ours = gradients(fused, tensors, activation, change)
    plain = gradients(plain_fused_gemm, tensors, activation, change)
    exact = gradients(plain_fused_gemm, map(accuracy.in_float64, tensors), activation, change)
    accuracy.check_gradients(ours, plain, exact)


@each("activation", ACTIVATIONS)
@on("cpu")
def test_second_and_forward_mode_derivatives_and_vmap(place, activation):
    tensors = operands(place, (3, 4, 5), "bias residual up up_bias", torch.float32)

    def derivatives(function):
        def loss(a, up):
            return function(**tensors | {"a": a, "up": up}, activation=activation).square().sum()

        hessian = torch.func.hessian(loss, (0, 1))(tensors["a"], tensors["up"])
        ups = torch.stack([tensors["up"], -2 * tensors["up"]])
        return hessian, torch.vmap(torch.func.grad(loss), (None, 0))(tensors["a"], ups)

    torch.testing.assert_close(
        derivatives(fused), derivatives(plain_fused_gemm), rtol=1e-4, atol=1e-4
    )


@each("names", ["bias residual", "up up_bias"])
@on("cpu")
def test_opcheck(place, names):
    tensors = operands(place, (3, 4, 5), names, torch.float32)
    leaves = {name: each.requires_grad_() for name, each in tensors.items() if each is not None}
    for operator in (gemm.default, torch.ops.tilelang.gemm_forward.default):
        torch.library.opcheck(operator, (), {**leaves, "activation": "gelu"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swish"}, "activation is 'swish'. Pass one of relu, gelu, gelu_tanh, silu"),
        ({"up": torch.ones(5, 3)}, r"up has shape \(5, 3\) and b has shape \(5, 4\)"),
        ({"up_bias": torch.ones(4)}, "up_bias is given without up"),
        ({"residual": torch.ones(2, 4)}, r"residual has shape \(2, 4\) and the product has"),
        ({"residual": torch.ones(4).half()}, "residual has dtype float16, but a has float32"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(RuntimeError, match=message):
        gemm(torch.ones(3, 5), torch.ones(5, 4), **options)
