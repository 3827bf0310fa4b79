"""Tiny copies of transformers' models, with random weights, and the inputs that they may take."""

import copy
import inspect
import re
from functools import partial

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH, HEADS, LENGTH, WINDOW, VOCABULARY = 64, 2, 24, 8, 320
MOST_PARAMETERS, LARGEST_IMAGE = 60e6, 448

_SIZES = {
    1: "n_group topk_group n_shared_experts num_shared_experts first_k_dense_replace mamba_n_groups"
    " n_groups attn_layer_offset expert_layer_offset num_dense_layers moe_layer_start_index"
    " cross_attention_frequency cross_layer_interval o_groups num_codebooks",
    HEADS: "num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads"
    " decoder_attention_heads decoder_num_attention_heads encoder_num_attention_heads"
    " swa_num_attention_heads index_n_heads indexer_n_heads linear_num_key_heads"
    " linear_num_value_heads num_experts_per_tok moe_topk moe_k top_k_experts attn_layer_period"
    " num_encoder_attention_heads num_decoder_attention_heads"
    " index_num_heads index_kpool linear_num_heads",
    4: "num_experts n_routed_experts num_local_experts moe_num_experts mamba_n_heads"
    " mamba_num_heads zero_expert_num index_block_size num_frames",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size local_attention index_topk"
    " indexer_budget attention_window_size local_radius mamba_chunk_size mamba_d_state"
    " ssm_state_size state_size prediction_length num_queries",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    WIDTH // HEADS: "head_dim d_kv v_head_dim swa_head_dim global_head_dim dim_head d_head"
    " kv_channels attention_head_dim index_head_dim indexer_head_dim linear_key_head_dim"
    " linear_value_head_dim query_pre_attn_scalar q_lora_rank kv_lora_rank o_lora_rank"
    " mamba_d_head mamba_head_dim hidden_size_per_layer_input linear_head_dim",
    WIDTH: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim"
    " hidden_dim out_hidden_size projection_dim text_hidden_size encoder_hidden_size output_dim"
    " decoder_hidden_size cross_attention_hidden_size word_embed_proj_dim pooler_hidden_size"
    " projector_hidden_size lru_width encoder_hidden_dim backbone_hidden_size d_ff n_inner mlp_dim"
    " d_inner dff output_proj_dims vision_hidden_size upsample_groups",
    2 * WIDTH: "mamba_d_ssm",
    1.5: "attn_logit_softcapping",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
OFTEN_UNSET = {
    *("head_dim", "num_key_value_heads", "vocab_size", "prediction_length"),
    *("num_experts_per_tok", "n_routed_experts", "n_shared_experts"),
    *("pad_token_id", "image_token_index", "image_token_id"),
}
DEPTHS = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_|decoder_num_hidden_)?layers?|depth")
KEY_HEADS = re.compile(r".*(key_value|kv)_heads")
INNER_WIDTHS = re.compile(r".*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_size_mlp)")
TOKENS = re.compile(r".*(token_id|token_index)|pad_index")

_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
_SERIES = {"context_length": 16, "lags_sequence": [1, 2], "num_time_features": 1}
NEEDED = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "kimi_linear": {"num_experts_per_token": 2},
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2},
    "codegen": {"n_head": 4, "n_embd": 128},
    "dory": {"initializer_range": 1.0},  # Its scores grow with the inverse square of this.
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "xmod": {"default_language": "en_XX"},
    "swin2sr": {"image_size": 16},
    "chameleon": {"vocabulary_map": {"<image>": 99}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    **dict.fromkeys(["autoformer", "informer", "time_series_transformer"], _SERIES),
}
"""What these families' defaults lack."""

_MAIN_TASKS = "", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT"


def class_names():
    """Each family's classes for the main tasks or, if it has none, for its first other task."""
    tables = {name: table for name, table in vars(modeling_auto).items() if name.endswith("_NAMES")}
    main = [f"MODEL_{f'FOR_{task}_' if task else ''}MAPPING_NAMES" for task in _MAIN_TASKS]
    main.append("MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES")
    families = {}
    for task in [*main, *(name for name in tables if name.startswith("MODEL_FOR_"))]:
        for family, names in tables[task].items():
            if task in main or family not in families:
                families.setdefault(family, []).append(names if type(names) is str else names[0])
    return sorted({name for names in families.values() for name in names})


def _shrunk(default, tokens, scale, shallow):
    """The options that make a configuration small. `tokens` numbers the special ones anew.

    `scale` multiplies the widths. If it is None, they stay as they are.
    """
    values, options = default.to_dict(), {}
    for name, value in values.items():
        if isinstance(inner := vars(default).get(name), transformers.PreTrainedConfig):
            usual = type(inner)().to_dict()
            chosen = {key: each for key, each in inner.to_dict().items() if each != usual.get(key)}
            options[name] = chosen | _shrunk(inner, tokens, scale, shallow)
            options[name]["model_type"] = inner.model_type
        elif type(value) not in (int, float) and not (value is None and name in OFTEN_UNSET):
            continue
        elif DEPTHS.fullmatch(name):
            options |= _fewer_layers(values, name) if shallow else {}
        elif name.startswith("vocab_size") and (value is None or value > 2 * VOCABULARY):
            options[name] = VOCABULARY
        elif name == "pad_token_id" and value is None:
            options[name] = 0
        elif TOKENS.fullmatch(name) and (value is None or value >= 100):
            options[name] = tokens.setdefault(value, 100 + len(tokens))
        elif name == "image_size" and type(values.get("patch_size")) is int:
            options[name] = value if "depths" in values else min(value, 8 * values["patch_size"])
        elif name == "image_size" and value > LARGEST_IMAGE:
            options[name] = 128
        elif scale is None or value == 0:
            continue
        elif name in SIZES:
            size = SIZES["qk_rope_head_dim" if _is_latent(name, values) else name]
            options[name] = size * scale if size > WINDOW else size
        elif KEY_HEADS.fullmatch(name):
            is_grouped = value not in (None, values.get("num_attention_heads"))
            options[name] = 1 if is_grouped and "kv_lora_rank" not in values else HEADS
        elif INNER_WIDTHS.fullmatch(name):
            options[name] = WIDTH
    return options


def _is_latent(name, values):
    """In latent attention, `head_dim` is the part of a head that is rotated."""
    return name == "head_dim" and values[name] == values.get("qk_rope_head_dim", 0)


def _fewer_layers(values, depth):
    """Two layers, or one of each kind."""
    count = values[depth]
    lists = {key: each for key, each in values.items() if type(each) is list and len(each) == count}
    if count <= 2 or "depths" in values:
        return {}
    kinds = [repr([each[index] for each in lists.values()]) for index in range(count)]
    kept = sorted({0, count - 1, *list(dict.fromkeys(map(kinds.index, kinds)))[:4]})
    return {depth: len(kept)} | {key: [each[i] for i in kept] for key, each in lists.items()}


def configurations(name):
    """Functions that give a small configuration, the smallest first."""

    def configuration(scale, shallow):
        config_class = getattr(transformers, name).config_class
        default = config_class()
        options = _shrunk(default, {}, scale, shallow)
        if name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            options |= {"is_decoder": True} if hasattr(default, "is_decoder") else {}
        return config_class(**options | NEEDED.get(default.model_type, {}))

    # Rotary sections often need heads of size 64 or 128, and patterns of layers the whole depth.
    for scale, shallow in ((1, True), (2, True), (4, True), (1, False), (None, True)):
        yield partial(configuration, scale, shallow)


def built(model_class, config, implementation):
    """The weights are the same each time, and large enough that attention is far from uniform."""
    config = copy.deepcopy(config)
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation=implementation).float().eval()
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            if parameter.dim() > 1 and parameter.numel():
                parameter.normal_(std=max(parameter[0].numel(), 8) ** -0.5)
            else:  # Gates and scales often start at zero.
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def is_small(model_class, config):
    with torch.device("meta"):
        model = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
    return model.num_parameters() < MOST_PARAMETERS


def _setting(config, names, default):
    """From the configuration for images or sound, if there is one, and else from the whole."""
    inner = [getattr(config, name) for name in config.sub_configs if "text" not in name]
    values = (getattr(each, name, None) for each in (*inner, config) for name in names.split())
    value = next(filter(None, values), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _media(model):
    """Guesses at the images, the sound or the series that the model takes."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    if "pixel_values" in takes or "grid_thw" in takes or "pixel_values_videos" in takes:
        name = next(
            n for n in ("pixel_values", "hidden_states", "pixel_values_videos") if n in takes
        )
        side, patch = _setting(config, "image_size", 128), _setting(config, "patch_size", 16)
        side = side if side <= LARGEST_IMAGE else 128
        image = _setting(config, "num_channels", 3), side, side
        if grid := next((n for n in ("image_grid_thw", "grid_thw") if n in takes), None):
            frames, sizes = (
                _setting(config, "temporal_patch_size", 1),
                torch.tensor([[1, 4, 4]] * 2),
            )
            for shape in ((3 * frames * patch * patch,), (3, patch, patch)):
                yield {name: torch.randn(32, *shape), grid: sizes}
        yield {name: torch.randn(2, *image)}
        for shape in ((2, *image), (2, 2, *image)):
            yield {name: torch.randn(shape), "image_sizes": torch.tensor([[side, side]] * 2)}
        yield {name: torch.randn(2, _setting(config, "num_frames", 1), *image)}
    if "input_values" in takes:
        yield {"input_values": torch.randn(2, 8000)}
        yield {"input_values": torch.randn(2, _setting(config, "audio_channels", 1), 24000)}
        yield {"input_values": torch.randn(2, _setting(config, "max_length", 64), 128)}
    if "input_features" in takes:
        names = "num_mel_bins input_feat_per_channel feature_projection_input_dim input_dim"
        bins, frames = _setting(config, names, 80), 2 * _setting(config, "max_source_positions", 64)
        for shape in ((2, bins, frames), (2, 128, bins)):
            sound = {"input_features": torch.randn(shape)}
            yield sound
            for name in sorted({"input_features_mask", "feature_attention_mask"} & takes.keys()):
                for length in shape[1:]:
                    yield sound | {name: torch.ones(2, length, dtype=torch.long)}
    if "past_values" in takes:
        length = _setting(config, "context_length", 64)
        yield {"past_values": torch.randn(2, length, 1)}
        yield {
            "past_values": torch.randn(2, length + 2),
            "past_time_features": torch.randn(2, length + 2, 1),
            "past_observed_mask": torch.ones(2, length + 2),
            "future_values": torch.randn(2, WINDOW),
            "future_time_features": torch.randn(2, WINDOW, 1),
        }
        yield {"past_values": torch.randn(2, length), "freq": torch.zeros(2, dtype=torch.long)}


def _with_placeholders(model, media, tokens):
    """The tokens, after one placeholder for each feature of an image or a sound."""
    kind = "image" if "pixel_values" in media else "audio"
    features = getattr(model, f"get_{kind}_features")(**media)
    features = getattr(features, "pooler_output", features)
    count = sum(each.numel() // each.shape[-1] for each in features) // 2
    slots = torch.full((2, count), getattr(model.config, f"{kind}_token_id"))
    tokens = torch.cat([tokens[:, :2], slots, tokens[:, 2:]], 1)
    inputs = {"input_ids": tokens}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (tokens == slots[0, 0]).int()
    return inputs


def inputs(model):
    """For each kind of input, functions that guess at it. A model may take none of them."""
    takes = inspect.signature(model.forward).parameters
    tokens = torch.randint(3, 30, (2, LENGTH))
    text = {"input_ids": tokens} if "input_ids" in takes else {}
    others = {
        "decoder_input_ids": tokens.flip(1),
        "qformer_input_ids": tokens,
        "bbox": torch.arange(4).expand(2, LENGTH, 4),
        "image_attention_mask": torch.ones(2, LENGTH, 1, dtype=torch.bool),
    }
    target = {name: tensor for name, tensor in others.items() if name in takes}
    guesses = {"text": [lambda: text | target]} if text else {}
    for media in _media(model):
        given = media | target
        ways = guesses.setdefault(next(iter(media)), [])
        if text:
            ways.append(lambda m=media, g=given: g | _with_placeholders(model, m, tokens))
            ways.append(lambda given=given: given | text)
        ways.append(lambda given=given: given)
    return guesses
