"""Published models' sizes: whole architectures to run, and a table to draw shapes from."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

from attention_cases import AttentionCase
from attention_shapes import AttentionShape
from contest import Case
from gemm_cases import ProductCase
from model_cases import Architecture


class Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    size: int
    context: int  # The longest length to draw. An image or sound encoder has no other.
    kind: str = "decoder"
    value_size: int = 0


MODELS = {
    "Llama-2-7B": Model(4096, 11008, 32, 32, 128, 4096),
    "Llama-2-13B": Model(5120, 13824, 40, 40, 128, 4096),
    "Llama-3-8B": Model(4096, 14336, 32, 8, 128, 8192),
    "Llama-3-70B": Model(8192, 28672, 64, 8, 128, 8192),
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64, 16384),
    "Llama-3.2-3B": Model(3072, 8192, 24, 8, 128, 16384),
    "Llama-4-Scout": Model(5120, 8192, 40, 8, 128, 8192),
    "Qwen2.5-0.5B": Model(896, 4864, 14, 2, 64, 16384),
    "Qwen2.5-7B": Model(3584, 18944, 28, 4, 128, 16384),
    "Qwen3-30B": Model(2048, 6144, 32, 4, 128, 16384),
    "Qwen3-Next": Model(2048, 5632, 16, 2, 256, 16384),
    "Gemma-7B": Model(3072, 24576, 16, 16, 256, 8192),
    "Gemma-2-2B": Model(2304, 9216, 8, 4, 256, 8192),
    "Phi-1": Model(2048, 8192, 32, 32, 64, 2048),
    "Phi-3-mini": Model(3072, 8192, 32, 32, 96, 4096),
    "gpt-oss": Model(2880, 2880, 64, 8, 64, 16384),
    "DeepSeek-V3": Model(7168, 18432, 128, 128, 192, 4096, "latent", 128),
    "GLM-4.5-Air": Model(4096, 10944, 96, 8, 128, 16384),
    "Seed-OSS-36B": Model(5120, 27648, 80, 8, 128, 16384),
    "SmolLM3": Model(2048, 11008, 16, 4, 128, 16384),
    "StarCoder2-3B": Model(3072, 12288, 24, 2, 128, 4096),
    "StableLM-3B": Model(2560, 6912, 32, 32, 80, 4096),
    "Falcon-7B": Model(4544, 18176, 71, 1, 64, 2048),
    "GPT-NeoX-20B": Model(6144, 24576, 64, 64, 96, 2048),
    "GPT-J": Model(4096, 16384, 16, 16, 256, 2048),
    "GPT-2": Model(768, 3072, 12, 12, 64, 1024),
    "BERT-large": Model(1024, 4096, 16, 16, 64, 512, "text encoder"),
    "ModernBERT": Model(768, 1152, 12, 12, 64, 8192, "text encoder"),
    "ViT-B/16": Model(768, 3072, 12, 12, 64, 197, "encoder"),
    "ViT-H/14": Model(1280, 5120, 16, 16, 80, 257, "encoder"),
    "CLIP-L/14-336": Model(1024, 4096, 16, 16, 64, 577, "encoder"),
    "SigLIP-400M": Model(1152, 4304, 16, 16, 72, 729, "encoder"),
    "Whisper-large": Model(1280, 5120, 20, 20, 64, 1500, "encoder"),
}


def drawn(count: int, seed: int) -> list[Case]:
    """Each is a model, a kind of work that it does, and a batch. A longer draw begins the same."""
    draw = random.Random(seed)
    return [drawn_case(number, draw) for number in range(1, count + 1)]


def drawn_case(number: int, draw: random.Random) -> Case:
    def between(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    name, model = draw.choice(list(MODELS.items()))
    decodes = model.kind == "decoder"  # Latent attention decodes with other sizes.
    work = draw.choice(["forward", "training", "GEMM", *["decoding"] * decodes])
    name = f"{number}. {name} {work}"
    if work == "GEMM":
        projections = model.heads * model.size, (model.heads + 2 * model.kv_heads) * model.size
        wide = [(each, model.hidden) for each in (model.intermediate, projections[1])]
        narrow = [(model.hidden, each) for each in (model.intermediate, projections[0])]
        rows = between(1 if decodes else 256, 16384)
        case = ProductCase(rows, *draw.choice(wide + narrow), name=name)
        return replace(case, kind=draw.choice(["", "of x", "of w"])) if rows >= 1024 else case

    length = model.context if model.kind == "encoder" else between(128, model.context)
    shape = AttentionShape(1, model.heads, length, model.size, model.kv_heads, model.value_size)
    if work == "decoding":
        batch = between(1, min(256, 2**28 // (length * model.kv_heads * model.size)))
        return AttentionCase(replace(shape, batch=batch, queries=1, page=128), name=name)
    batch = max(between(2**23, 2**26) // (length * model.heads * model.size), 1)
    shape = replace(shape, batch=batch, causal="encoder" not in model.kind)
    return AttentionCase(shape, "training" if work == "training" else "forward", name)


def architecture_sizes(model: Model, **others: object) -> dict[str, object]:
    """Two layers. The vocabulary shrinks too, or the logits would outweigh them."""
    widths = {"hidden_size": model.hidden, "intermediate_size": model.intermediate}
    sizes = {**widths, "num_attention_heads": model.heads, "num_hidden_layers": 2}
    if model.kind == "decoder":
        sizes |= {"num_key_value_heads": model.kv_heads, "head_dim": model.size}
        sizes |= {"max_position_embeddings": 32768}
    return {**sizes, **({} if model.kind == "encoder" else {"vocab_size": 8192}), **others}


def llama(layers: int) -> Architecture:
    sizes = architecture_sizes(MODELS["Llama-3-8B"], num_hidden_layers=layers)
    return Architecture("Llama", "llama", sizes)


QWEN_MOE = Architecture(
    "Qwen3-MoE",
    "qwen3_moe",
    architecture_sizes(
        MODELS["Qwen3-30B"], moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8
    ),
)
GEMMA = Architecture(
    "Gemma",
    "gemma3_text",
    architecture_sizes(
        MODELS["Gemma-2-2B"],
        sliding_window=1024,
        layer_types=["sliding_attention", "full_attention"],
    ),
)
GPT_OSS = Architecture(
    "gpt-oss",
    "gpt_oss",
    architecture_sizes(
        MODELS["gpt-oss"],
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
        max_position_embeddings=131072,
    ),
    stock_attention="eager",
)
BERT = Architecture(  # Without dropout, so that results can be compared.
    "BERT",
    "bert",
    architecture_sizes(
        MODELS["BERT-large"], hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    ),
    "MaskedLM",
)
VIT = Architecture(
    "ViT", "vit", architecture_sizes(MODELS["ViT-B/16"], image_size=224), "ImageClassification"
)
WIDE_VIT = Architecture(  # DiT-XL's heads of 72, and about its 1,024 tokens.
    "ViT with heads of 72",
    "vit",
    architecture_sizes(MODELS["SigLIP-400M"], image_size=512),
    "ImageClassification",
)
