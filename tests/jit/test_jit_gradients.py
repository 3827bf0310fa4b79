"""A user's kernel has no derivative: asking for one raises, and inference goes on."""

import pytest
import torch
from torch.autograd import forward_ad

import tilelang_torch as tlt
from support.helpers import each, on
from support.user_kernels import accumulate, scale

pytestmark = on("cpu", "gpu")
NO_DERIVATIVE = "has no derivative"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def ones(place, requires_grad=False):
    return torch.ones(3, 12, device=place.device, requires_grad=requires_grad)


def as_it_is(function, x):
    return function


def compiled(function, x):
    return torch.compile(function, fullgraph=True)


def exported(function, x):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return torch.export.export(module, (x.detach(),)).module()


def returns(x):
    return x + scale(x)


def writes_a_new_tensor(x):
    total = torch.zeros_like(x)
    accumulate(total, x, 2)
    return x + total


def overwrites_a_view(x):
    y = x.clone()
    accumulate(y[:, :], torch.ones_like(x), 2)
    return y


@each("form", [as_it_is, compiled, exported])
@each("function", [returns, writes_a_new_tensor, overwrites_a_view])
def test_the_forward_runs_and_the_backward_raises(function, form, place):
    x = ones(place, requires_grad=True)
    out = form(function, x)(x)
    assert torch.equal(out, 3 * ones(place))
    with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        out.sum().backward()


@each("form", [as_it_is, compiled])
def test_a_result_that_the_loss_does_not_use_or_that_is_detached(form, place):
    x = ones(place, requires_grad=True)
    loss, _ = form(lambda x: ((x * scale(x.detach())).sum(), scale(x)), x)(x)
    loss.backward()
    assert torch.equal(x.grad, 2 * ones(place))


@each("mode", [torch.no_grad, torch.inference_mode])
def test_a_mode_without_gradients_records_nothing(mode, place):
    x = ones(place, requires_grad=True)
    with mode():
        assert not scale(x).requires_grad


def test_a_parameter_may_be_updated_but_not_from_another(place):
    parameter = ones(place, requires_grad=True)
    loss = parameter.square().sum()
    accumulate(parameter, ones(place), -1)
    assert parameter.is_leaf and not parameter.any()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="writes to a leaf"):
        accumulate(parameter, ones(place, requires_grad=True), 1)
    assert not parameter.any()


def test_an_optimiser_may_update_a_view_of_a_parameter(place):
    parameter = torch.ones(36, device=place.device, requires_grad=True)
    accumulate(parameter.view(3, 12), ones(place), -1)
    assert parameter.is_leaf and not parameter.any()
    with pytest.raises(RuntimeError, match="writes to a leaf"):
        accumulate(parameter.view(3, 12), ones(place, requires_grad=True), 1)


@each("form", [as_it_is, compiled, exported])
def test_a_graph_that_writes_to_a_saved_tensor_is_noticed(form, place):
    total = ones(place)
    function = form(lambda total: accumulate(total, torch.ones_like(total), 1), total)
    loss = (ones(place, requires_grad=True) * total).sum()
    function(total)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_and_the_transforms(place):
    x = ones(place)
    with forward_ad.dual_level():
        assert torch.equal(scale(x), 2 * x)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            scale(forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(returns, (x,), (x,))
    with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        torch.func.grad(lambda x: returns(x).sum())(x)
    assert torch.equal(torch.func.grad(lambda y: (y * scale(x)).sum())(x), 2 * x)


def test_a_function_of_autograd_supplies_the_derivative(place):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scale(x)

        @staticmethod
        def backward(ctx, gradient):
            return scale(gradient.contiguous())

    for form in (as_it_is, compiled):
        x = ones(place, requires_grad=True)
        form(lambda x: Doubled.apply(x) + x, x)(x).sum().backward()
        assert torch.equal(x.grad, 3 * ones(place))


@each("form", [as_it_is, compiled])
def test_an_operator_drops_no_gradient_of_what_it_writes(form, place):
    name = f"tests::adds_{form.__name__}_{place.name}"
    operator = tlt.custom_op(name, accumulate, mutates_args=["total"])

    def function(x):
        total = torch.zeros_like(x)
        operator(total, x, 2)
        return x + total

    x = ones(place, requires_grad=True)
    out = form(function, x)(x)
    assert torch.equal(out, 3 * ones(place))
    with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        out.sum().backward()


def test_an_operator_drops_no_tangent(place):
    operator, x = tlt.custom_op(f"tests::doubles_{place.name}", scale), ones(place)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: operator(x) + x, (x,), (x,))
