"""Hugging Face's models with `attn_implementation="tilelang"`, and under `enable()`."""

import copy

import pytest
import torch

import tilelang_torch as tlt
from helpers import each, on, our_kernels, output_of, start_python
from tilelang_torch import _accuracy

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


@pytest.fixture
def transformers(lacking):
    try:
        import transformers
    except ModuleNotFoundError:
        lacking("transformers is not installed")
    return transformers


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
    print(_accuracy.check_result(result, plain, exact))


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
    _accuracy.check_result(result, plain, exact)
    with tlt.enabled(), our_kernels():
        result = hidden_states(with_weights("sdpa", torch.bfloat16), *batch)
    _accuracy.check_result(result, plain, exact)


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
    _accuracy.check_gradients(
        results, gradients("eager", torch.bfloat16), gradients("sdpa", torch.float64)
    )


@each("option", ["softcap", "s_aux"])
def test_a_feature_that_we_lack_is_never_ignored(transformers, option):
    q = torch.zeros(1, 2, 9, 64)
    with pytest.raises(ValueError, match=f"{option}.*eager"):
        transformers.AttentionInterface()["tilelang"](None, q, q, q, None, **{option: 1.0})


def test_transformers_may_be_imported_first(transformers):
    """Every other test imports it after the package."""
    script = """
from transformers import AttentionInterface, AttentionMaskInterface
import tilelang_torch
print("tilelang" in AttentionInterface(), "tilelang" in AttentionMaskInterface())
"""
    assert output_of(start_python("-c", script)).strip() == "True True"
