"""`experts`: a whole mixture-of-experts layer."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilelang_torch as tlt
from support.helpers import amid_nan, each, on, our_kernels, our_kernels_into_nan
from tilelang_torch._base import accuracy
from tilelang_torch._families.experts.formulas import plain_experts

experts = torch.ops.tilelang.experts
GPT_OSS = {"interleaved": True, "alpha": 1.702, "limit": 1.5, "offset": 1.0}
GATES = {
    "swiglu": {},
    "clamped": {"limit": 1.0, "activation": "gelu_tanh"},
    "gpt-oss": GPT_OSS,
    "none": {"activation": "gelu"},
}


def layer(place, sizes=(70, 72, 40, 3, 2), gated=True, biases=False, dtype=torch.bfloat16, **more):
    """The operator's tensors. Some choices name one of `remote` experts on other ranks."""
    tokens, size, width, count, chosen = sizes
    columns = width * (1 + gated)
    index = torch.randint(count + more.get("remote", 0), (tokens, chosen)).to(place.device)
    up, down = (
        place.randn(count, *shape, dtype=dtype) for shape in [(size, columns), (width, size)]
    )
    if more.get("by_columns", True):
        up, down = (each.mT.contiguous().mT for each in (up, down))
    x = place.randn(tokens, size, dtype=dtype) / max(size, 1) ** 0.5
    tensors = [x, index, place.randn(tokens, chosen, dtype=torch.float32), up, down]
    return tensors + [place.randn(count, n, dtype=dtype) for n in (columns, size) if biases]


def trained(function, tensors, change, **gate):
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
    out = function(*leaves, **gate)
    floats = [each for each in leaves if each.requires_grad]
    return out.detach(), *torch.autograd.grad(out, floats, change.to(out.dtype))


def check(tensors, **gate):
    with our_kernels_into_nan():
        out = experts(*tensors, **gate)
    accuracy.check(out, plain_experts, *tensors, **gate)
    return out


def check_training(tensors, **gate):
    """A limit's slope jumps where a product rounds across it, so only float32 is held to that."""
    change = torch.randn_like(tensors[0])
    with our_kernels_into_nan():
        ours = trained(experts, tensors, change, **gate)
    wide = [accuracy.in_float64(each) for each in tensors]
    plain, exact = (trained(plain_experts, each, change, **gate) for each in (tensors, wide))
    accuracy.check_gradients(ours, plain, exact)
    for gradient, primal in zip(ours[3:5], tensors[3:5], strict=True):
        assert gradient.stride() == primal.stride() or min(primal.shape) <= 1


@on("cpu")
def test_the_formula_is_a_loop_over_the_choices(place):
    x, index, weights, up, down, up_bias, down_bias = tensors = layer(
        place, (9, 8, 4, 3, 2), biases=True, dtype=torch.float64, remote=1
    )
    expected = torch.zeros_like(x)
    for token, choice in (index < 3).nonzero():
        expert = index[token, choice]
        gate, value = (x[token] @ up[expert] + up_bias[expert]).view(4, 2).T
        gate, value = gate.clamp(max=1.5), value.clamp(-1.5, 1.5)
        hidden = gate * (1.702 * gate).sigmoid() * (value + 1)
        expected[token] += weights[token, choice] * (hidden @ down[expert] + down_bias[expert])
    torch.testing.assert_close(plain_experts(*tensors, **GPT_OSS), expected)


@pytest.mark.sweep(keep=2, per=["place"])
@each("dtype", [torch.bfloat16, torch.float16, torch.float32])
@each("by_columns", [False, True])
@each("gate", list(GATES))
def test_every_gate_and_layout(place, gate, by_columns, dtype):
    options = {"gated": gate != "none", "biases": gate != "swiglu", "by_columns": by_columns}
    tensors = layer(place, dtype=dtype, remote=1, **options)
    check(tensors, **GATES[gate])
    check_training(tensors, **GATES[gate] | ({} if dtype == torch.float32 else {"limit": None}))


@pytest.mark.sweep(keep=1, per=[])
@on("gfx90a", "gfx950", "gfx1100", "gfx1201", "sm_80")
def test_the_other_targets(place):
    check_training(layer(place))


@pytest.mark.sweep(keep=1, per=["place"])
@each("seed", range(30))
def test_random_layers(place, seed):
    draw = random.Random(seed)
    size, width = (draw.choice([5, 8, 33, 64, 136]) for _ in range(2))
    sizes = draw.choice([1, 7, 150]), size, width, draw.choice([1, 4, 19]), draw.choice([1, 3, 9])
    options = {name: draw.random() < 0.5 for name in ("gated", "biases", "by_columns")}
    tensors = layer(place, sizes, remote=draw.choice([0, 5]), **options)
    tensors[0] = draw.choice([amid_nan(tensors[0], 1, 8), tensors[0].T.contiguous().T, tensors[0]])
    tensors[1] = tensors[1].to(draw.choice([torch.int32, torch.int64])).T.contiguous().T
    check(tensors)
    check_training(tensors)


@on("cpu", "gpu")
def test_more_choices_and_experts_than_a_block_of_the_sort_takes(place):
    check_training(layer(place, (9000, 8, 8, 300, 8), dtype=torch.float32, remote=20))


@on("gpu")
@each("gate", ["swiglu", "gpt-oss"])
def test_a_layer_that_fills_the_card_repeats_bit_for_bit(place, gate):
    options = {"biases": gate != "swiglu", "by_columns": gate == "swiglu"}
    tensors, gate = layer(place, (5000, 1032, 520, 16, 4), **options), GATES[gate] | {"limit": None}
    check_training(tensors, **gate)
    change = torch.randn_like(tensors[0])
    first, *others = (trained(experts, tensors, change, **gate) for _ in range(4))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


def test_a_token_is_deaf_to_others_and_to_other_ranks(place):
    x, index, weights, up, down = tensors = layer(place, remote=1)
    index[index == 1] = 3
    clean = experts(*tensors)
    x[5] = weights[index == 3] = up[1] = down[1] = torch.nan
    index[5] = 0
    out = experts(*tensors)
    assert out[5].isnan().all()
    out[5] = clean[5]
    assert torch.equal(out, clean)


@on("cpu", "sm_90a", "gpu")
def test_new_choices_compile_nothing(place):
    tensors = layer(place)
    check(tensors)
    before = tlt.stats()
    for expert in (0, 2, 3, 2**40):
        tensors[1].fill_(expert)
        check(tensors)
    after = tlt.stats()
    assert (after.compiles, after.disk_hits) == (before.compiles, before.disk_hits)


@pytest.mark.sweep(keep=2, per=["place"])
@each("sizes", [(0, 8, 8, 2, 2), (3, 0, 8, 2, 2), (3, 8, 0, 2, 2), (3, 8, 8, 2, 0)])
@on("cpu", "sm_90a", "gpu")
def test_empty_tensors(place, sizes):
    tensors = layer(place, sizes, biases=True, dtype=torch.float32)
    ours, plain = (trained(f, tensors, tensors[0] + 1) for f in (experts, plain_experts))
    torch.testing.assert_close(ours, plain)


@on("cpu")
def test_only_the_wanted_gradients_are_computed(place):
    tensors = layer(place, biases=True, dtype=torch.float32)
    change = torch.randn_like(tensors[0])
    _, *expected = trained(experts, tensors, change)
    for primal, gradient in zip(tensors[:1] + tensors[2:], expected, strict=True):
        with FlopCounterMode(display=False) as counter:
            out = experts(*(each.requires_grad_(each is primal) for each in tensors))
            out.backward(change)
        assert torch.equal(primal.grad, gradient)
        more = 2 if primal is tensors[0] or primal is tensors[3] else primal is tensors[4]
        assert counter.get_total_flops() == 2 * 140 * 72 * 40 * (4 + more)


@on("cpu", "gpu")
def test_opcheck_and_autocast(place):
    tensors = layer(place, biases=True, dtype=torch.float32, remote=1)
    leaves = [each.requires_grad_(each.is_floating_point()) for each in tensors]
    torch.library.opcheck(experts.default, leaves, GPT_OSS)
    narrow = [
        each if each is tensors[2] or each is tensors[1] else each.bfloat16() for each in tensors
    ]
    with torch.autocast(place.device.type, torch.bfloat16):
        out = experts(*tensors)
    assert torch.equal(out, experts(*narrow))


@on("cpu")
def test_training_compiles_for_any_number_of_tokens(place):
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((70, "default"), (33, "fail_on_recompile")):
        tensors = layer(place, (tokens, 72, 40, 3, 2), dtype=torch.float32)
        with torch.compiler.set_stance(stance):
            ours = trained(compiled, tensors, tensors[0])
        torch.testing.assert_close(ours, trained(experts, tensors, tensors[0]))


@on("cpu")
def test_other_derivatives_are_refused(place):
    x, *rest = layer(place, dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        torch.func.jvp(lambda x: experts(x, *rest), (x,), (x,))
    (first,) = torch.autograd.grad(experts(x.requires_grad_(), *rest).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        first.sum().backward()


@on("cpu", "gfx942", "sm_90a")
def test_a_negative_expert_is_refused(place):
    tensors = layer(place)
    tensors[1][66, 1] = -1
    with pytest.raises(RuntimeError, match=r"negative expert.*index\[66, 1\] is -1"):
        experts(*tensors)


@on("cpu")
def test_bad_arguments_are_refused(place):
    names = "x", "index", "weights", "up", "down", "up_bias", "down_bias"
    good = dict(zip(names, layer(place, biases=True), strict=True))
    for name, tensor in good.items():
        for bad in (tensor[None], tensor[1:], tensor[..., 1:]):
            with pytest.raises(RuntimeError, match=r"experts: \w+ has shape .*Give it"):
                experts(**good | {name: bad})
        with pytest.raises(RuntimeError, match=rf"experts: .*{name} has dtype"):
            experts(**good | {name: tensor.double()})
    ungated = {"up": good["up"][..., :40], "up_bias": None}
    for options, message in [
        ({"activation": "tanh"}, "Pass one of relu, gelu"),
        ({"activation": "gelu", "alpha": 2.0}, "only 'silu' takes one"),
        ({"limit": -1.0}, "limit is -1"),
        ({"limit": torch.nan}, "limit is nan"),
        (ungated | {"interleaved": True}, "there is no gate"),
        (ungated | {"offset": 1.0}, "there is no gate"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            experts(**good | options)


@on("gpu")
def test_a_graph_replays_with_new_choices(place):
    tensors = layer(place)
    check(tensors)
    graph = torch.cuda.CUDAGraph()
    with our_kernels(), torch.cuda.graph(graph):
        out = experts(*tensors)
    tensors[1].random_(5)
    graph.replay()
    assert torch.equal(out, check(tensors))
