"""`experts_implementation="tilelang"`, against transformers' eager experts."""

import contextlib
import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

from support.helpers import each, on, our_kernels
from tilelang_torch._integrations.transformers.gates import gate_of

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_experts": 6,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}


@contextlib.contextmanager
def no_synchronisation(place):
    if place.name == "gpu":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if place.name == "gpu":
            torch.cuda.set_sync_debug_mode("default")


def assert_same_gradients(ours, theirs):
    for (name, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        expected = torch.zeros_like(other) if other.grad is None else other.grad
        assert (mine.grad - expected).norm() <= 1e-4 * expected.norm() + 1e-7, name


@each("model_type", ["qwen3_moe", "mixtral", "gpt_oss"])
@on("cpu", "gpu")
def test_a_model_trains_and_generates_as_with_eager_experts(place, transformers, model_type):
    def built(implementation):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **SIZES)
        options = {"experts_implementation": implementation, "attn_implementation": "eager"}
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
        for name, bias in model.named_parameters():
            if name.endswith("proj_bias"):
                torch.nn.init.normal_(bias)
        return model.to(place.device)

    ours, eager = built("tilelang"), built("eager")
    tokens = torch.randint(64, (2, 19), device=place.device)
    with our_kernels():
        losses = [model(tokens, labels=tokens).loss for model in (ours, eager)]
    torch.testing.assert_close(*losses)
    torch.autograd.backward(losses)
    assert_same_gradients(ours, eager)
    options = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(tokens)}
    assert torch.equal(*(model.eval().generate(tokens, **options) for model in (ours, eager)))

    layer = ours.model.layers[0].mlp.experts
    assert gate_of(layer) is not None
    x = torch.randn(19, 32, device=place.device, requires_grad=True)
    index, weights = tokens.T % 6, torch.rand(19, 2, device=place.device)
    with no_synchronisation(place):
        layer(x, index, weights).sum().backward()


def halves(function):
    return lambda products: function(*products.chunk(2, -1))


def experts_with(transformers, gate, **flags):
    """A module whose experts from 3 on live on another rank."""
    from transformers.integrations.moe import use_experts_implementation

    if not flags.keys() <= inspect.signature(use_experts_implementation).parameters.keys():
        pytest.skip("this release of transformers has no such experts")

    @use_experts_implementation(has_bias=True, **flags)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            gated = flags.get("has_gate", True)
            for name, shape in [
                ("gate_up" if gated else "up", (8 + 8 * gated, 16)),
                ("down", (16, 8)),
            ]:
                stored = shape[::-1] if flags.get("is_transposed") else shape
                setattr(self, f"{name}_proj", torch.nn.Parameter(torch.randn(3, *stored)))
                setattr(self, f"{name}_proj_bias", torch.nn.Parameter(torch.randn(3, shape[0])))
            self.act_fn = gate

        def _apply_gate(self, products):
            return self.act_fn(products)

        def _apply_post_expert_norm(self, rows, experts):
            return F.rms_norm(rows, (16,)) * (experts[:, None] + 1)

        def forward(self, x, index, weights):
            up, up_bias, down, down_bias = list(self.parameters())[:4]
            up, down = (each if self.is_transposed else each.mT for each in (up, down))
            out = torch.zeros_like(x)
            for token, choice in (index < 3).nonzero():
                at = index[token, choice]
                row = self.act_fn(x[token, None] @ up[at] + up_bias[at]) @ down[at] + down_bias[at]
                if flags.get("has_post_expert_norm"):
                    row = self._apply_post_expert_norm(row, at[None])
                out = out.index_add(0, token[None], weights[token, choice] * row)
            return out

    config = transformers.PreTrainedConfig()
    config._experts_implementation = "eager"
    return Experts(config)


def clamped(gate, up):
    gate = gate.clamp(max=3)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-3, 3) + 1)


SWIGLU = halves(lambda gate, up: F.silu(gate) * up)
GATES = {  # With its flags, and what the kernels take it for.
    "in float32": (lambda x: SWIGLU(x.float()).to(x.dtype), {}, ("silu", False, 1, None, 0)),
    "geglu": (halves(lambda g, u: F.gelu(g) * u), {}, ("gelu", False, 1, None, 0)),
    "clamped": (halves(clamped), {"is_transposed": True}, ("silu", False, 1.702, 3, 1)),
    "interleaved": (lambda x: clamped(x[:, ::2], x[:, 1::2]), {}, ("silu", True, 1.702, 3, 1)),
    "no gate": (torch.nn.GELU("tanh"), {"has_gate": False}, ("gelu_tanh", False, 1, None, 0)),
    "up first": (halves(lambda u, g: F.silu(g) * u), {}, None),
    "clamped late": (halves(lambda g, u: F.silu(g).clamp(max=9) * u.clamp(-9, 9)), {}, None),
    "squared": (lambda x: F.relu(x).square(), {"has_gate": False}, None),
    "learned": (torch.nn.PReLU(init=0.0), {"has_gate": False}, None),
    "of one width": (lambda x: F.rms_norm(SWIGLU(x), (8,)), {}, None),
    "normed": (SWIGLU, {"has_post_expert_norm": True}, ("silu", False, 1, None, 0)),
}


@each("name", list(GATES))
@on("cpu", "gpu")
def test_any_gate_gives_the_models_own_result(place, transformers, name):
    gate, flags, expected = GATES[name]
    eager = experts_with(transformers, gate, **flags).to(place.device)
    ours = copy.deepcopy(eager)
    ours.config._experts_implementation = "tilelang"
    assert gate_of(ours) == expected
    x, weights = (place.randn(20, n, dtype=torch.float32) for n in (16, 2))
    inputs = x / 2, torch.randint(5, (20, 2), device=place.device), weights
    ours(*inputs)
    with our_kernels(), no_synchronisation(place):
        out = ours(*inputs)
    results = out, eager(*inputs)
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    torch.autograd.backward(results, [x, x])
    assert_same_gradients(ours, eager)


@on("cpu")
def test_a_changed_gate_is_seen_and_the_layer_compiles_and_exports(place, transformers):
    layer = experts_with(transformers, SWIGLU)
    layer.config._experts_implementation = "tilelang"
    inputs = torch.randn(20, 16), torch.randint(4, (20, 2)), torch.rand(20, 2)
    layer(*inputs)
    layer.act_fn = halves(clamped)
    exported = torch.export.export(layer, inputs)
    assert "tilelang.experts" in str(exported.graph)
    layer.act_fn = halves(clamped)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs)
    layer.config._experts_implementation = "eager"
    for out in (compiled, exported.module()(*inputs)):
        torch.testing.assert_close(out, layer(*inputs), atol=1e-3, rtol=1e-4)


@each("model_type", ["mixtral", "gpt_oss"])
def test_compiled_layers_share_a_graph_until_a_gate_changes(transformers, model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="tilelang")
    layers = [each.mlp.experts for each in model.model.layers]
    arguments = 9 * torch.randn(7, 32), torch.randint(6, (7, 2)), torch.rand(7, 2)
    counter = CompileCounter()

    def check(layer):
        out = torch.compile(layer, backend=counter, fullgraph=True)(*arguments)
        assert torch.equal(out, layer(*arguments))
        return counter.frame_count

    assert [check(layer) for layer in layers] == [1, 1]
    if model_type == "gpt_oss":
        layers[1].limit = 2.0
    else:
        layers[1].act_fn = torch.nn.ReLU()
    assert [check(layer) for layer in layers] == [1, 2]
