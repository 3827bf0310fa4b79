"""Hugging Face's models with `attn_implementation="tilelang"`, and under `enable()`."""

import copy
from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import each, on, our_kernels, output_of, start_python
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._integrations.transformers.masks import DeferredMask

PUBLISHED = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "whisper": "openai/whisper-tiny",
}
WIDTHS = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = {"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {
    "gpt2": {**WIDTHS, **TEXT},
    "bert": {**WIDTHS, **TEXT, "intermediate_size": 128},
    "vit": {**WIDTHS, "intermediate_size": 128, "image_size": 64, "patch_size": 8},
    "whisper": {
        **TEXT,
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        "d_model": 128,
        "max_source_positions": 75,
        "decoder_start_token_id": 1,
    },
    # Grouped heads and a sliding window.
    "mistral": {
        **WIDTHS,
        **TEXT,
        "intermediate_size": 128,
        "num_key_value_heads": 1,
        "sliding_window": 8,
    },
    # A learned bias on the scores.
    "t5": {**TEXT, "d_model": 128, "d_ff": 128, "num_heads": 2, "num_layers": 1},
}


def small_model(transformers, name, **options):
    config = transformers.AutoConfig.for_model(name, **SMALL[name])
    if name in ("gpt2", "bert", "vit", "mistral"):
        config.initializer_range = 0.1  # So that attention is far from uniform.
    return transformers.AutoModel.from_config(config, **options).eval()


def random_inputs(config, place):
    """A batch, and which of its results are not those of padding."""
    tokens, real = torch.randint(3, 512, (2, 20)), torch.arange(20) >= torch.tensor([[0], [7]])
    if config.model_type == "vit":
        inputs = {"pixel_values": torch.randn(1, 3, config.image_size, config.image_size)}
    elif config.model_type == "whisper":
        sound = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {"input_features": sound, "decoder_input_ids": tokens[:1]}
    elif config.model_type == "t5":
        inputs = {"input_ids": tokens, "attention_mask": real.flip(1), "decoder_input_ids": tokens}
    else:
        real = real.flip(1) if config.model_type == "bert" else real  # The others pad on the left.
        inputs = {"input_ids": tokens, "attention_mask": real.long()}
    wanted = real if config.model_type in ("gpt2", "bert", "mistral") else ...
    return {name: tensor.to(place.device) for name, tensor in inputs.items()}, wanted


@torch.inference_mode()
def hidden_states(model, inputs, wanted):
    inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    return model(**inputs).last_hidden_state[wanted]


@each("name", list(PUBLISHED))
@on("cpu")
def test_published_models(place, transformers, name, lacking):
    try:
        model = transformers.AutoModel.from_pretrained(
            PUBLISHED[name], attn_implementation="tilelang"
        )
    except OSError as error:
        lacking(f"{PUBLISHED[name]} cannot be downloaded: {error}")
    batch = random_inputs(model.config, place)
    with our_kernels():
        result = hidden_states(model, *batch)

    model.set_attn_implementation("sdpa")
    before = tlt.stats()
    plain, exact = hidden_states(model, *batch), hidden_states(model.double(), *batch)
    assert tlt.stats() == before
    print(accuracy.check_result(result, plain, exact))


@each("name", list(SMALL))
@on("cpu", "gfx942", "gpu")
def test_small_random_copies_in_bfloat16(place, transformers, name):
    def with_weights(implementation, dtype):
        model = small_model(transformers, name, attn_implementation=implementation)
        model.load_state_dict(weights)
        return model.to(place.device, dtype)

    weights = small_model(transformers, name).bfloat16().state_dict()
    eager = with_weights("eager", torch.bfloat16)
    batch = random_inputs(eager.config, place)

    # Older releases give T5 an attention of its own, which no setting replaces.
    if not eager._supports_sdpa:
        pytest.skip(f"this release's {name} has no attention interface")
    plain = hidden_states(eager, *batch)
    exact = hidden_states(with_weights("sdpa", torch.float64), *batch)
    with our_kernels():
        result = hidden_states(with_weights("tilelang", torch.bfloat16), *batch)
    accuracy.check_result(result, plain, exact)
    with tlt.enabled(), our_kernels():
        result = hidden_states(with_weights("sdpa", torch.bfloat16), *batch)
    accuracy.check_result(result, plain, exact)


@on("cpu", "gpu")
def test_gradients_of_a_left_padded_batch(place, transformers):
    def gradients(implementation, dtype):
        trained = copy.deepcopy(model).to(dtype)
        trained.set_attn_implementation(implementation)
        trained(**inputs).last_hidden_state[wanted].sin().sum().backward()
        return [parameter.grad for parameter in trained.parameters()]

    model = small_model(transformers, "gpt2").to(place.device, torch.bfloat16)
    inputs, wanted = random_inputs(model.config, place)
    with our_kernels():
        results = gradients("tilelang", torch.bfloat16)
    accuracy.check_gradients(
        results, gradients("eager", torch.bfloat16), gradients("sdpa", torch.float64)
    )


DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def decoders(transformers, name, place):
    """One model with our attention, with eager attention, and with that in float64."""
    sizes = {**WIDTHS, **TEXT, "intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.AutoConfig.for_model(
        name, **sizes, **DECODERS[name], initializer_range=0.1
    )
    experts = {"experts_implementation": "eager"} if name == "gpt_oss" else {}
    model = transformers.AutoModelForCausalLM.from_config(config, **experts).to(place.device)
    models = [copy.deepcopy(model).to(dtype) for dtype in (torch.float32,) * 2 + (torch.float64,)]
    for each_model, attention in zip(models, ("tilelang", "eager", "eager"), strict=True):
        each_model.set_attn_implementation(attention)
    return models


def check_steps(ours, plain, exact):
    """Each is a step's logits, and then its gradients."""
    accuracy.check_result(ours[0], plain[0], exact[0])
    accuracy.check_gradients(ours[1:], plain[1:], exact[1:])


def training_step(model, tokens, **inputs):
    logits = model.train()(tokens, use_cache=False, **inputs).logits
    if "attention_mask" in inputs:
        logits = logits[inputs["attention_mask"].bool()]
    gradients = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
    return logits.detach(), *gradients


@pytest.mark.sweep(keep=1, per=["name"])
@each("padded", [False, True])
@each("name", list(DECODERS))
@on("cpu", "gpu")
def test_decoders_generate_and_train(place, transformers, name, padded):
    def generated(model):
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
        result = model.eval().generate(
            tokens, attention_mask=real, **options, output_logits=True, return_dict_in_generate=True
        )
        return result.sequences, torch.stack(result.logits)

    models = decoders(transformers, name, place)
    tokens = torch.randint(3, 512, (2, 20)).to(place.device)
    real = torch.ones_like(tokens)
    real[1, 1:7] = not padded  # In float64, eager attention gives NaN to a row that sees no key.
    with our_kernels():
        sequences, logits = zip(*map(generated, models), strict=True)
        check_steps(*(training_step(model, tokens, attention_mask=real) for model in models))
    assert torch.equal(sequences[0], sequences[1])
    accuracy.check_result(*logits)


@each("name", list(DECODERS))
@on("cpu", "gpu")
def test_decoders_train_on_packed_batches_with_no_mask(place, transformers, name, monkeypatch):
    ours, *eager = decoders(transformers, name, place)
    tokens = torch.randint(3, 512, (1, 37)).to(place.device)
    offsets = torch.tensor([0, 20, 25, 37], dtype=torch.int32, device=place.device)
    packing = {
        "position_ids": torch.cat([torch.arange(n) for n in (20, 5, 12)])[None].to(place.device),
        **{f"cu_seq_lens_{side}": offsets for side in "qk"},
        **{f"max_length_{side}": 20 for side in "qk"},
    }

    def one_by_one(model):
        parts = (training_step(model, part) for part in tokens.split([20, 5, 12], 1))
        logits, *gradients = zip(*parts, strict=True)
        return torch.cat(logits, 1), *map(sum, gradients)

    expected = list(map(one_by_one, eager))
    if name != "gpt_oss":  # Without the offsets, these models' masks keep the sequences apart.
        check_steps(training_step(ours, tokens, position_ids=packing["position_ids"]), *expected)
    monkeypatch.setattr(DeferredMask, "built", property(lambda _: pytest.fail("a mask is built")))
    checkpoint = getattr(
        ours, "activation_checkpointing_enable", ours.gradient_checkpointing_enable
    )
    checkpoint()
    with our_kernels():
        check_steps(training_step(ours, tokens, **packing), *expected)
    training_step(ours, tokens)  # A window alone needs none either.


@each("whole", [False, True])
@on("cpu", "gpu")
def test_a_compiled_model_or_layer_with_a_window(place, transformers, whole):
    model = decoders(transformers, "mistral", place)[0].eval()
    tokens = torch.randint(3, 512, (2, 20)).to(place.device)
    with torch.no_grad():
        expected = model(tokens, use_cache=False).logits
        (model if whole else model.model.layers[0]).compile(backend="aot_eager", fullgraph=True)
        for stance in ("default", "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                result = model(tokens, use_cache=False).logits
            torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def mask_of_a_window(transformers):
    recipe = {"batch_size": 1, "q_length": 9, "kv_length": 9, "q_offset": 0, "kv_offset": 0}
    window = transformers.masking_utils.sliding_window_causal_mask_function(3)
    return transformers.AttentionMaskInterface()["tilelang"](
        **recipe, mask_function=window, local_size=3, use_vmap=False, device="cpu"
    )


def test_a_mask_that_the_options_do_not_describe_is_obeyed(transformers):
    """A model may ask for a window's mask, and not say so to its attention."""
    mask = mask_of_a_window(transformers)
    assert isinstance(mask, DeferredMask) and mask.sum() == 24
    attention, q = transformers.AttentionInterface()["tilelang"], torch.randn(1, 2, 9, 64)
    for options in ({}, {"sliding_window": 3}, {"sliding_window": 4}):
        out = attention(None, q, q, q, mask, **options)[0].transpose(1, 2)
        accuracy.check(out, plain_attention, q, q, q, window_size=(2, 0))


def test_offsets_part_the_sequences_of_a_mask_that_does_not(transformers):
    mask, q = mask_of_a_window(transformers), torch.randn(1, 2, 9, 64)
    options = {"sliding_window": 3, "cu_seq_lens_q": torch.tensor([0, 4, 9])}
    out, _ = transformers.AttentionInterface()["tilelang"](None, q, q, q, mask, **options)
    assert "built" not in vars(mask)
    for ours, part in zip(out.transpose(1, 2).split([4, 5], 2), q.split([4, 5], 2), strict=True):
        accuracy.check(ours, plain_attention, part, part, part, window_size=(2, 0))


def test_float64_with_a_cap_and_sinks_is_handed_to_the_formula(transformers):
    q, sinks, before = torch.randn(1, 2, 9, 64), torch.randn(2), tlt.stats().fallbacks
    attention = partial(transformers.AttentionInterface()["tilelang"], softcap=2.0, s_aux=sinks)
    narrow, wide = (attention(None, x, x, x, None, sliding_window=4)[0] for x in (q, q.double()))
    torch.testing.assert_close(narrow, wide.float())
    assert tlt.stats().fallbacks == before + 1


def test_the_first_model_need_not_import_transformers_masks(transformers):
    script = """
import tilelang_torch
from transformers.modeling_utils import AttentionInterface
print("tilelang" in AttentionInterface())
"""
    assert output_of(start_python("-c", script)).strip() == "True"


def test_transformers_may_be_imported_first(transformers):
    """Every other test imports it after the package."""
    script = """
from transformers import AttentionInterface, AttentionMaskInterface
import tilelang_torch
print("tilelang" in AttentionInterface(), "tilelang" in AttentionMaskInterface())
"""
    assert output_of(start_python("-c", script)).strip() == "True True"
