"""Which of transformers' models take our attention, and what their keywords do to it."""

import copy

import pytest
import torch

from support.helpers import each, on, our_kernels
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention

transformers = pytest.importorskip("transformers")

from support import tiny_models  # noqa: E402

pytestmark = pytest.mark.model

TOKENS = torch.randint(3, 30, (2, 24), generator=torch.Generator().manual_seed(0))
REAL = (torch.arange(24) < torch.tensor([[24], [15]])).long()


def config_of(name):
    return next(tiny_models.configurations(name))()


def pair(name, config=None, implementation="tilelang", device="cpu"):
    """A model with our attention, and the same with eager attention."""
    model_class = getattr(transformers, name) if isinstance(name, str) else name
    config = config or config_of(name)
    return [
        tiny_models.built(model_class, config, attention).to(device)
        for attention in (implementation, "eager")
    ]


@torch.no_grad()
def check_logits(ours, eager, tokens=TOKENS, **inputs):
    for padding in ({}, {"attention_mask": REAL.to(tokens.device)}):
        result, expected = (model(tokens, **inputs, **padding).logits for model in (ours, eager))
        assert_same(result[:, :15], expected[:, :15])


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def offsets_of(*offsets, device="cpu"):
    tensor = torch.tensor(offsets, dtype=torch.int32, device=device)
    return {"cu_seq_lens_q": tensor, "cu_seq_lens_k": tensor}


@each(
    "name",
    [
        "BloomForCausalLM",
        "MptForCausalLM",
        "GPTNeoModel",
        "MiniMaxM3VLTextModel",
        "NemotronAsrStreamingEncoder",
    ],
)
def test_a_model_that_cannot_use_our_attention_is_refused_by_name(name, tmp_path):
    model_class, config = getattr(transformers, name), config_of(name)
    tiny_models.built(model_class, config, "eager").save_pretrained(tmp_path)
    refusal = f'{name} does not support attn_implementation="tilelang"'
    with pytest.raises(ValueError, match=refusal):
        model_class.from_pretrained(tmp_path, attn_implementation="tilelang")
    with pytest.raises(ValueError, match=refusal):
        model_class(type(config).from_pretrained(tmp_path, attn_implementation="tilelang"))


def test_a_refused_switch_leaves_the_model_as_it_was():
    name = "MiniMaxM3SparseForConditionalGeneration"
    model = tiny_models.built(getattr(transformers, name), config_of(name), "eager")
    for request in ("tilelang", {"vision_config": "tilelang", "text_config": "tilelang"}):
        with pytest.raises(ValueError, match="MiniMaxM3VLTextModel does not support"):
            model.set_attn_implementation(request)
        configs = model.config, model.config.text_config, model.config.vision_config
        assert [config._attn_implementation for config in configs] == ["eager"] * 3


def llava_with(text_model):
    config = config_of("LlavaForConditionalGeneration")
    config.text_config = config_of(text_model)
    return config


@each("switched", [False, True])
@each("request_", ["tilelang", {"text_config": "tilelang", "vision_config": "tilelang"}])
def test_a_part_that_computes_attention_itself_gets_its_own_masks(request_, switched):
    config = llava_with("MptModel")
    config.vision_config.image_size = 28  # Four patches.
    ours, eager = pair("LlavaForConditionalGeneration", config, "eager" if switched else request_)
    if switched:
        ours.set_attn_implementation(request_)
    tokens, image = TOKENS.clone(), torch.randn(1, 3, 28, 28)
    tokens[0, :4] = config.image_token_id
    with our_kernels():
        check_logits(ours, eager, tokens, pixel_values=image)


def test_a_dictionary_can_leave_out_a_part_that_is_refused():
    config, name = llava_with("GPTNeoModel"), "LlavaForConditionalGeneration"
    with pytest.raises(ValueError, match="GPTNeoModel does not support"):
        pair(name, config)
    ours, eager = pair(name, config, {"text_config": "eager", "vision_config": "tilelang"})
    image = torch.randn(1, 3, *[config.vision_config.image_size] * 2)
    with our_kernels():
        assert_same(*(model.model.vision_tower(image)[0] for model in (ours, eager)))


class WrittenOut(transformers.models.llama.modeling_llama.LlamaAttention):
    def forward(self, hidden_states, attention_mask, **_):
        scores = hidden_states @ hidden_states.mT / 64
        if attention_mask is not None:
            scores = scores + attention_mask[:, 0]
        return self.o_proj(scores.softmax(-1) @ hidden_states), None


class WithALayerWrittenOut(transformers.LlamaForCausalLM):
    """It inherits the claim to support SDPA, and changes a layer after its base is complete."""

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].self_attn = WrittenOut(config, 0)


class WithItsOwnLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None):
        output = super().forward(input_ids, attention_mask)
        output.loss = -output.logits.softmax(-1).log().mean()
        return output


@each("subclass", [WithALayerWrittenOut, WithItsOwnLoss])
def test_a_subclass_is_judged_by_its_layers(subclass):
    ours, eager = pair(subclass, config_of("LlamaForCausalLM"))
    with our_kernels():
        check_logits(copy.deepcopy(ours), eager)
    assert (ours.config._attn_implementation == "tilelang") == (subclass is WithItsOwnLoss)


def test_a_switch_sees_a_layer_that_was_replaced_after_loading():
    ours, eager = pair("LlamaForCausalLM", implementation="eager")
    for model in (ours, eager):
        torch.manual_seed(0)
        model.model.layers[0].self_attn = WrittenOut(model.config, 0)
    ours.set_attn_implementation("tilelang")
    with our_kernels():
        check_logits(ours, eager)


@each("name", ["LlamaModel", "Gemma2Model", "GptOssModel", "BertModel", "T5Model", "WhisperModel"])
def test_common_models_keep_the_masks_that_cost_least(name):
    assert pair(name)[0].config._attn_implementation == "tilelang"


@each("name", ["DeepseekV32ForCausalLM", "PegasusXForConditionalGeneration"])
@on("cpu", "gpu")
def test_chosen_keys_and_eager_masks(place, name):
    """The first chooses 8 keys for each query. The second does not say where it is causal."""
    tokens = TOKENS.to(place.device)
    target = {"decoder_input_ids": tokens} if name.startswith("Pegasus") else {}
    with our_kernels():
        check_logits(*pair(name, device=place.device), tokens, **target)


@torch.no_grad()
def test_left_padding_that_a_convolution_carries_to_the_tokens():
    config = list(tiny_models.configurations("RecurrentGemmaModel"))[3]()  # With every layer.
    models = pair("RecurrentGemmaModel", config)
    real = REAL.flip(1)
    inputs = {"attention_mask": real, "position_ids": (real.cumsum(1) - 1).clamp(min=0)}
    with our_kernels():
        assert_same(*(model(TOKENS, **inputs, use_cache=False)[0] for model in models))


def attention(*arguments, **options):
    function = transformers.AttentionInterface()["tilelang"]
    return function(None, *arguments, **options)[0].transpose(1, 2)


@each("heads", [(), (2,)])
@on("cpu", "gpu")
def test_indices_choose_the_keys(place, heads):
    q = place.randn(1, 4, 9, 64)
    own = torch.arange(9).expand(1, *heads, 9)
    indices = torch.stack([own, torch.randint_like(own, 9), torch.full_like(own, -1)], -1)
    chosen = (indices[..., None] == torch.arange(9)).any(-2).view(1, -1, 9, 9).tril()
    mask = chosen.repeat_interleave(4 // chosen.shape[1], 1).to(place.device)
    out = attention(q, q, q, None, indices=indices.int().to(place.device))
    accuracy.check(out, plain_attention, q, q, q, mask)


@on("cpu", "gpu")
def test_a_sink_for_each_query(place):
    def formula(q, sinks):
        scores = (q @ q.mT / 8).where(q.new_ones(9, 9).tril().bool(), -torch.inf)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ q

    q, sinks = place.randn(1, 2, 9, 64) / 2, 2 * place.randn(1, 2, 9, 1)
    accuracy.check(attention(q, q, q, None, sinks=sinks), formula, q, sinks)


def test_an_unknown_keyword_raises_unless_the_layer_only_hands_it_on():
    q = torch.randn(1, 2, 9, 64)
    assert_same(attention(q, q, q, None, head_mask=None), attention(q, q, q, None))
    with pytest.raises(TypeError, match="keyword `head_mask`"):
        attention(q, q, q, None, head_mask=torch.zeros(2))

    ours, eager = pair("LlamaForCausalLM")
    check_logits(ours, eager, token_type_ids=torch.ones_like(TOKENS))
    ours.model.layers[0].self_attn = WithATemperature(ours.config, 0)
    ours.set_attn_implementation("tilelang")
    with pytest.raises(TypeError, match=r"WithATemperature .* keyword `temperature`"):
        ours(TOKENS)


class WithATemperature(transformers.models.llama.modeling_llama.LlamaAttention):
    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options, temperature=2.0)


def test_a_mask_that_a_model_has_changed_is_obeyed():
    recipe = {"batch_size": 1, "q_length": 9, "kv_length": 9, "q_offset": 0, "kv_offset": 0}
    causal = transformers.masking_utils.causal_mask_function
    mask = transformers.AttentionMaskInterface()["tilelang"](
        **recipe, mask_function=causal, allow_is_causal_skip=False, use_vmap=False, device="cpu"
    )
    mask[..., :4] = True
    q, expected = torch.randn(1, 2, 9, 64), torch.ones(9, 9).tril().bool() | (torch.arange(9) < 4)
    accuracy.check(attention(q, q, q, mask), plain_attention, q, q, q, expected)


# At 65 tokens, the row is as long as the image encoder's: 64 patches and a class token.
@each("length", [80, 65])
@on("cpu", "gpu")
@torch.no_grad()
def test_an_image_encoder_ignores_the_offsets_of_a_packed_text(place, length):
    ours, eager = pair("LlavaForConditionalGeneration", device=place.device)
    tokens = torch.randint(3, 30, (1, length)).to(place.device)
    tokens[0, :64] = ours.config.image_token_id
    image = place.randn(1, 3, *[ours.config.vision_config.image_size] * 2, dtype=torch.float32)
    positions = torch.cat([torch.arange(40), torch.arange(length - 40)])[None].to(place.device)
    inputs = {"pixel_values": image, "position_ids": positions, "use_cache": False}
    with our_kernels():
        result = ours(tokens, **inputs, **offsets_of(0, 40, length, device=place.device)).logits
    assert_same(result, eager(tokens, **inputs).logits)


@torch.no_grad()
def test_cross_attention_ignores_the_offsets_of_a_row_as_long_as_its_keys():
    config = config_of("GPT2Model")
    config.add_cross_attention = True
    ours, eager = pair("GPT2Model", config)
    tokens, other = (
        TOKENS[:1],
        {"encoder_hidden_states": torch.randn(1, 24, 64), "use_cache": False},
    )
    positions = torch.cat([torch.arange(10), torch.arange(14)])[None]
    result = ours(tokens, position_ids=positions, **other, **offsets_of(0, 10, 24))[0]
    assert_same(
        result, torch.cat([eager(part, **other)[0] for part in tokens.split([10, 14], 1)], 1)
    )


@torch.no_grad()
def test_an_encoder_decoder_ignores_offsets():
    ours, eager = pair("BartModel")
    inputs = {"input_ids": TOKENS[:1], "decoder_input_ids": TOKENS[1:]}
    assert_same(ours(**inputs, **offsets_of(0, 10, 24))[0], eager(**inputs)[0])


@each("name", ["BertModel", "LlavaModel"])
@torch.no_grad()
def test_offsets_part_the_text_of_an_encoder_and_of_a_composite(name):
    ours, eager = pair(name)
    positions = torch.cat([torch.arange(10), torch.arange(14)])[None]
    result = ours(TOKENS[:1], position_ids=positions, **offsets_of(0, 10, 24))[0]
    assert_same(result, torch.cat([eager(part)[0] for part in TOKENS[:1].split([10, 14], 1)], 1))


def test_offsets_that_end_before_the_row_raise():
    q = torch.randn(1, 2, 9, 64)
    with pytest.raises(RuntimeError, match="cu_seq_lens_q ends before"):
        attention(q, q, q, None, **offsets_of(0, 4, 7))


def test_a_layer_may_keep_only_the_last_queries_of_a_packed_row():
    """Gemma 4 does, under `logits_to_keep`."""
    q, causal = torch.randn(1, 2, 9, 64), torch.ones(9, 9).tril().bool()[-3:]
    out = attention(q[:, :, -3:], q, q, causal, **offsets_of(0, 4, 9))
    mask = causal & (torch.arange(9) >= 4)
    accuracy.check(out, plain_attention, q[:, :, -3:], q, q, mask)
