"""transformers' models with latent attention read their cache through our MLA operators."""

import copy
import pickle
from collections import Counter
from functools import partial

import pytest
import torch
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode

import tilelang_torch as tlt
from support.helpers import each, on, our_kernels
from tilelang_torch._base import accuracy
from tilelang_torch._integrations.transformers import absorbed, latents

pytestmark = pytest.mark.filterwarnings("ignore")

DENSE, SPARSE = "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM"
OTHER_DENSE = "AXK1 BailingHybrid DeepseekV2 Glm4MoeLite KimiLinear LongcatFlash MiniCPM3 Mistral4"
DENSE_MODELS = [DENSE, *(f"{name}ForCausalLM" for name in [*OTHER_DENSE.split(), "Youtu"])]
SPARSE_MODELS = [
    SPARSE,
    *(f"{name}ForCausalLM" for name in ("AXK2", "Dots3Note", "GlmMoeDsa", "HYV4")),
    "Glm5NextForConditionalGeneration",
]
PROMPT = 20
NO_EXPERTS = {"first_k_dense_replace": 9, "mlp_layer_types": ["dense"] * 3}


class Calls(TorchDispatchMode):
    """Counts operators by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.counts[operator._opname] += 1
        return operator(*arguments, **options or {})


@pytest.fixture
def models(transformers, place):
    """Gives one model with our attention, and the same with eager attention."""
    from support import tiny_models

    def build(name, **settings):
        if not hasattr(transformers, name):
            pytest.skip(f"this release has no {name}")
        if name in SPARSE_MODELS and Version(transformers.__version__) < Version("5.27"):
            pytest.skip("5.17 caches the expanded keys of sparse models")
        config = next(tiny_models.configurations(name))()
        config.update(settings)
        built = partial(tiny_models.built, getattr(transformers, name), config)
        return built("tilelang").to(place.device), built("eager").to(place.device)

    return build


def batch(place, padding=5, length=PROMPT):
    tokens = torch.randint(3, 99, (2, length), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) >= torch.tensor([[0], [padding]])
    return {"input_ids": tokens.to(place.device), "attention_mask": real.long().to(place.device)}


def generated(model, inputs, **options):
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    result = model.generate(
        **inputs, **options, disable_compile=True, output_logits=True, return_dict_in_generate=True
    )
    return result.sequences, torch.stack(result.logits)


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def check_generation(ours, eager, inputs, **options):
    """Gives the calls that ours made."""
    with our_kernels(), Calls() as calls:
        results = generated(ours, inputs, **options)
    assert_close(results, generated(eager, inputs, **options))
    return calls.counts


def layers_of(model):
    return [layer for layer in model.modules() if hasattr(layer, "expand_kv")]


@torch.no_grad()
def in_steps(model, inputs, sizes, cache=None, step=None):
    """The logits of the real tokens. `step` stands for the model after the prompt."""
    tokens, real = inputs["input_ids"], inputs["attention_mask"]
    logits, end = [], 0
    for size in sizes:
        call, start, end = (model if step is None or not end else step), end, end + size
        output = call(tokens[:, start:end], real[:, :end], past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits)
    return torch.cat(logits, 1)[real.bool()]


@each("name", DENSE_MODELS + SPARSE_MODELS)
@on("cpu", "gpu")
def test_each_family_generates_as_eager_does(place, models, name):
    ours, eager = models(name)
    routed = sum(layer.kv_lora_rank <= 512 for layer in layers_of(ours))
    for options in ({}, {"cache_implementation": "static"}):
        counts = check_generation(ours, eager, batch(place), **options)
        assert counts["mla_decode"] == (3 + (name in SPARSE_MODELS)) * routed > 0


@each("options", [{}, {"num_beams": 3}, {"num_beams": 2, "cache_implementation": "static"}])
@each("padding", [0, 15])
@each("name", [DENSE, SPARSE])
@on("cpu", "gpu")
def test_beams_and_padding(place, models, name, padding, options):
    assert check_generation(*models(name), batch(place, padding), **options)["mla_decode"]


@each("static", [False, True])
@each("padding", [0, 5])
@each("name", [DENSE, SPARSE])
@on("cpu", "gpu")
def test_several_tokens_a_step(place, models, transformers, name, padding, static):
    def logits(model):
        cache = transformers.StaticCache(model.config, 70) if static else None
        return in_steps(model, inputs, sizes, cache)

    ours, eager = models(name)
    sizes = [PROMPT, 3, 1, absorbed.MOST_TOKENS, absorbed.MOST_TOKENS + 1, 2]
    inputs = batch(place, padding, sum(sizes))
    inputs["attention_mask"][0, 7:9] = not padding  # A hole, as a second turn of a chat leaves.
    with our_kernels(), Calls() as calls:
        result = logits(ours)
    assert_close(result, logits(eager))
    assert calls.counts["mla_decode"] == (6 if name == SPARSE else 4) * len(layers_of(ours))


@each("kind", ["tree", "bias", "by head"])
@on("cpu", "gpu")
@torch.no_grad()
def test_a_mask_of_the_callers_own_is_obeyed(place, models, kind):
    def logits(model, mask):
        cache = model(tokens[:, :PROMPT], use_cache=True).past_key_values
        return model(tokens[:, PROMPT:], mask, past_key_values=cache).logits

    ours, eager = models(DENSE)
    tokens = batch(place, length=PROMPT + 3)["input_ids"]
    shown = place.random_mask(2, 2 if kind == "by head" else 1, 3, PROMPT + 3)
    bias = (place.randn(*shown.shape, dtype=torch.float32) * (kind == "bias")).where(shown, -1e30)
    with Calls() as calls:
        result = logits(ours, bias if kind == "bias" else shown)
    assert_close(result, logits(eager, bias))
    assert bool(calls.counts["mla_decode"]) == (kind == "tree")


@each("name", [DENSE, SPARSE])
@on("cpu", "gpu")
@torch.no_grad()
def test_a_step_neither_expands_nor_waits_nor_compiles(place, models, name, monkeypatch):
    def attend(*arguments):
        with calls:
            if place.name == "gpu":
                torch.cuda.set_sync_debug_mode("error")
            try:
                return unwatched(*arguments)
            finally:
                if place.name == "gpu":
                    torch.cuda.set_sync_debug_mode("default")

    def programs():
        return tlt.stats().compiles + tlt.stats().disk_hits

    def step():
        real = batch(place, length=cache.get_seq_length() + 1)["attention_mask"]
        ours(inputs["input_ids"][:, :1], real, past_key_values=cache)

    ours, inputs, calls, unwatched = models(name)[0], batch(place), Calls(), absorbed.attend
    cache = ours(**inputs, use_cache=True).past_key_values
    step()
    before = programs()
    monkeypatch.setattr(absorbed, "attend", attend)
    for layer in layers_of(ours):
        monkeypatch.setattr(layer, "v_head_dim", 0)  # Then nothing can expand.
    for _ in range(3):
        step()
    assert programs() == before
    assert calls.counts["mla_decode"] == 3 * len(layers_of(ours))
    assert not calls.counts.keys() & {"mm", "bmm", "_local_scalar_dense", "nonzero"}


@pytest.mark.sweep(keep=1, per=["name"])
@each("static", [False, True])
@each("name", [DENSE, SPARSE])
@on("cpu", "gpu")
def test_compiled_steps(place, models, transformers, name, static):
    def backend(graph, examples):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        inner = "inductor" if place.name == "gpu" else "aot_eager"
        return torch._dynamo.lookup_backend(inner)(graph, examples)

    def logits(model, step=None):
        cache = transformers.StaticCache(model.config, 32) if static else None
        inputs = batch(place, length=PROMPT + 3)
        return in_steps(model, inputs, [PROMPT, 1, 1, 1], cache, step)

    (ours, eager), targets = models(name, **NO_EXPERTS), []
    for model in (ours, eager):
        model.config.num_hidden_layers = 1
        del model.model.layers[1:]
    torch.compiler.reset()
    step = torch.compile(ours, backend=backend, fullgraph=True)
    assert_close(logits(ours, step), logits(eager))
    assert "tilelang.mla_decode.default" in targets
    assert not any("flash_attn" in target for target in targets)
    if name == DENSE:
        for model in (ours, eager):
            with_another_forward(layers_of(model)[0])
        assert_close(logits(ours, step), logits(eager))


@each("autocast", [False, True])
@each("name", [DENSE, SPARSE])
@on("cpu", "gpu")
def test_published_widths_in_bfloat16(place, models, name, autocast):
    def logits(model, dtype):
        with torch.autocast(place.device.type, dtype, autocast and dtype != torch.float32):
            model = model.bfloat16().to(torch.float32 if autocast else dtype)
            return in_steps(model, batch(place, length=PROMPT + 3), [PROMPT, 1, 2]).to(dtype)

    widths = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "qk_head_dim": 192}
    widths |= {"qk_rope_head_dim": 64, "head_dim": 64, "index_head_dim": 128}
    # Rounding must change neither the experts nor the keys that are chosen.
    ours, eager = models(name, **widths, **NO_EXPERTS, index_topk=32)
    with our_kernels(), Calls() as calls:
        result = logits(ours, torch.bfloat16)
    assert calls.counts["mla_decode"] == (3 if name == SPARSE else 2) * len(layers_of(ours))
    accuracy.check_result(result, logits(eager, torch.bfloat16), logits(eager, torch.float32))


@each("training", [False, True])
@each("name", [DENSE, SPARSE])
@on("cpu", "gpu")
def test_gradients_take_the_expanded_keys(place, models, name, training):
    def gradients(model):
        inputs = batch(place)
        logits = model.train(training)(**inputs).logits[inputs["attention_mask"].bool()]
        weights = [layer.kv_b_proj.weight for layer in layers_of(model)]
        return torch.autograd.grad(logits.sin().mean(), weights)

    ours, eager = models(name)
    with our_kernels():
        results = gradients(ours)
    assert_close(results, gradients(eager))


class Doubled(torch.nn.Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


class DoubledWeight(torch.nn.Parameter):
    """Like a quantised weight, it changes what `linear` does."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options or {})
        return 2 * result if function is torch.nn.functional.linear else result


def wrapped(layer):
    layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj, torch.nn.Tanh())


def subclassed(layer):
    layer.kv_b_proj.__class__ = Doubled


def hooked(layer):
    layer.kv_b_proj.register_forward_hook(lambda _, __, result: 2 * result)


def with_another_forward(layer):
    layer.kv_b_proj.forward = lambda rows: 2 * rows @ layer.kv_b_proj.weight.T


def with_another_weight(layer):
    layer.kv_b_proj.weight = DoubledWeight(layer.kv_b_proj.weight.data)


def with_a_bias(layer):
    layer.kv_b_proj.bias = torch.nn.Parameter(layer.kv_b_proj.weight[:, 0].detach().clone())


def with_another_expansion(layer):
    class Layer(type(layer)):
        def expand_kv(self, *arguments):
            return [2 * each for each in super().expand_kv(*arguments)]

    layer.__class__ = Layer


def with_a_patched_expansion(layer):
    expand = layer.expand_kv
    layer.expand_kv = lambda *arguments: [2 * each for each in expand(*arguments)]


CHANGES = [wrapped, subclassed, hooked, with_another_forward, with_another_weight, with_a_bias]


@each("change", [*CHANGES, with_another_expansion, with_a_patched_expansion])
@each("name", [DENSE, SPARSE])
@on("cpu", "gpu")
def test_a_changed_layer_expands_and_the_others_do_not(place, models, name, change):
    ours, eager = models(name)
    for model in (ours, eager):
        change(layers_of(model)[0])
    for _ in range(2):
        counts = check_generation(ours, eager, batch(place))
        assert counts["mla_decode"] == (4 if name == SPARSE else 3) * (len(layers_of(ours)) - 1)
        ours.set_attn_implementation("tilelang")


@on("cpu", "gpu")
def test_a_layer_that_accelerate_only_places_is_routed(place, models):
    def new_forward(module, *arguments, **options):
        return module._old_forward(*arguments, **options)

    new_forward.__module__ = "accelerate.hooks"
    ours, eager = models(DENSE)
    for module in (layer := layers_of(ours)[0], layer.kv_b_proj):
        module._hf_hook, module._old_forward = type("AlignDevicesHook", (), {})(), module.forward
        module.forward = partial(new_forward, module)
    assert check_generation(ours, eager, batch(place))["mla_decode"] == 3 * len(layers_of(ours))


@each("settings", [{"kv_lora_rank": 520}, {"kv_lora_rank": 512, "qk_rope_head_dim": 80}])
@on("cpu", "gpu")
def test_rows_beyond_the_operators_limits_expand(place, models, settings):
    rotary = settings.get("qk_rope_head_dim", 16)
    ours, eager = models(DENSE, **settings, head_dim=rotary, qk_head_dim=16 + rotary)
    assert not check_generation(ours, eager, batch(place))["mla_decode"]


@on("cpu", "gpu")
def test_asking_for_the_weights_expands(place, models):
    counts = check_generation(*models(DENSE), batch(place), output_attentions=True)
    assert not counts["mla_decode"]


@on("cpu")
def test_copies_and_switches(place, models):
    ours, eager = models(DENSE)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert check_generation(twin, eager, batch(place))["mla_decode"]
    eager.set_attn_implementation("tilelang")
    ours.config._attn_implementation = "eager"  # Which nothing can watch.
    assert check_generation(eager, ours, batch(place))["mla_decode"]


def test_only_known_code_is_trusted(transformers):
    def judged(*lines):
        scope = {"__name__": "transformers.models.future"}
        body = [
            "key_states, value_states = self.expand_kv(*rows)",
            *lines,
            "return attend(self, key_states, value_states, attention_mask)",
        ]
        exec("def forward(self, rows, attention_mask): " + "; ".join(body), scope)
        return latents._only_hands_them_on(type("Layer", (), {"forward": scope["forward"]}))

    assert judged() and judged("keys = key_states.shape[2]")
    assert not judged("key_states, value_states = cache.update(key_states, value_states)")
    assert not judged("value_states.mul_(2)")
    assert not judged("attention_mask = attention_mask + self.bias")

    expand = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention.expand_kv
    expand = getattr(expand, "__wrapped__", expand)
    assert latents._is_one_projection(expand)
    assert not latents._is_one_projection(lambda layer, rows, rest: expand(layer, rows, 2 * rest))
    assert not latents._is_one_projection(lambda layer, rows, rest: expand(layer, 2 * rows, rest))
