"""What is timed: each suite's cases."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import real_models
from attention_cases import AttentionCase, Work
from attention_shapes import AttentionShape
from contest import Case
from expert_cases import ExpertCase
from flex_cases import VARIANTS, FlexCase
from gemm_cases import GroupedCase, ProductCase
from model_cases import ModelCase
from quantized_cases import QuantizedCase

Shape = tuple[int, ...]


@dataclass
class ShapedSuite:
    """One that takes `--shape`."""

    cases: Callable[[Shape], Sequence[Case]]
    gpu_shapes: list[Shape]
    cpu_shapes: list[Shape]


# ---- Round shapes: batch, heads, length and head size, or the M, N and K of x @ w.T. ----


def attention(
    work: Work, shape: Shape, causality: Sequence[bool] = (False, True), **options: Any
) -> list[Case]:
    plain = replace(AttentionShape(shape[0], shape[1], shape[2], shape[3]), **options)
    return [AttentionCase(replace(plain, causal=causal), work) for causal in causality]


def decode(shape: Shape) -> list[Case]:
    """One query a head. The length is that of the keys, which four heads share."""
    kv_heads = max(shape[1] // 4, 1)
    return attention("forward", shape, [False], heads=4 * kv_heads, kv_heads=kv_heads, queries=1)


def grouped_products(shape: Shape) -> list[Case]:
    experts, rows, n, k = shape
    return [GroupedCase(experts, rows, n, k, trains) for trains in (False, True)]


def products(kinds: Sequence[Any], shape: Shape) -> list[Case]:
    return [ProductCase(shape[0], shape[1], shape[2], kind) for kind in kinds]


def quantized(kinds: Sequence[Any], shape: Shape) -> list[Case]:
    return [QuantizedCase(shape[0], shape[1], shape[2], kind) for kind in kinds]


def of_16384_tokens(sizes: Shape, lengths: Shape = (1024, 4096, 16384)) -> list[Shape]:
    return [(16384 // each, 2048 // size, each, size) for size in sizes for each in lengths]


CUBES: list[Shape] = [(size, size, size) for size in (1024, 2048, 4096, 8192)]
LAYERS = (6144, 4096), (28672, 4096), (4096, 14336)  # Of an 8B Llama.
GPT_2: list[Shape] = [(1, 12, 1024, 64)]
GPT_2_MLP: list[Shape] = [(1024, 3072, 768)]
SHAPED = {
    "forward": ShapedSuite(partial(attention, "forward"), of_16384_tokens((64, 128, 256)), GPT_2),
    "backward": ShapedSuite(partial(attention, "backward"), of_16384_tokens((64, 128)), GPT_2),
    "training": ShapedSuite(
        partial(attention, "training"), of_16384_tokens((64, 128, 256), (4096, 16384)), GPT_2
    ),
    "models": ShapedSuite(
        partial(attention, "forward", causality=[False]),
        [
            *((4, 48, 2**power, 64) for power in range(10, 15)),
            (32, 12, 512, 64),
            (2, 8, 4096, 40),
            (1, 8, 4096, 128),
        ],
        [(1, 12, 128, 64), (1, 4, 2048, 128)],
    ),
    "mask": ShapedSuite(
        partial(attention, "forward", causality=[False], mask="causal mask"),
        [(4, 16, 4096, 128)],
        GPT_2,
    ),
    "decode": ShapedSuite(
        decode,
        [
            (batch, 32, keys, 128)
            for batch, keys in ((1, 2**13), (1, 2**17), (16, 2**12), (64, 2**13))
        ],
        [(1, 32, 4096, 128)],
    ),
    "gemm": ShapedSuite(
        partial(products, [""]),
        CUBES + [(m, n, k) for m in (16, 128, 4096) for n, k in LAYERS],
        [(1024, 1024, 1024), (128, 3072, 768), (1, 3072, 768)],
    ),
    "logits": ShapedSuite(partial(products, [""]), [(4096, 50257, 768)], [(16, 50257, 768)]),
    "gradients": ShapedSuite(
        partial(products, ["of x", "of w"]), [(8192, 4096, 4096), (8192, 14336, 4096)], GPT_2_MLP
    ),
    "silu": ShapedSuite(partial(products, ["silu"]), [(4096, 14336, 4096)], GPT_2_MLP),
    "swiglu": ShapedSuite(
        partial(products, ["swiglu"]), [(4096, 14336, 4096), (16, 14336, 4096)], GPT_2_MLP
    ),
    "float8": ShapedSuite(
        partial(products, ["float8", "float8 fast"]),
        [CUBES[-1], CUBES[-2], (16, 14336, 4096)],
        [(256, 256, 256)],
    ),
    "float8-rows": ShapedSuite(
        partial(quantized, ["rows"]), [CUBES[-1], CUBES[-2], (16, 14336, 4096)], [(256, 256, 256)]
    ),
    "float8-blocks": ShapedSuite(
        partial(quantized, ["blocks"]),
        [(4096, 7168, 16384), (4096, 24576, 1536), (4096, 4096, 7168), (64, 7168, 16384)],
        [(256, 256, 256)],
    ),
    "4bit": ShapedSuite(
        partial(quantized, ["int4", "int4 with zeros", "mxfp4"]),
        [(rows, 8192, 8192) for rows in (1, 8, 16, 64, 4096)],
        [(1, 2048, 2048), (256, 1024, 1024)],
    ),
    "grouped": ShapedSuite(  # Experts, rows, N and K.
        grouped_products,
        [
            *((8, 16384, 14336, 4096), (128, 65536, 1536, 2048), (128, 65536, 2048, 768)),
            *((32, 32768, 5760, 2880), (128, 2048, 1536, 2048)),
        ],
        [(8, 1024, 1024, 512), (64, 128, 512, 1024)],
    ),
}


# ---- Models' shapes ----


def uneven(count: int, least: int, most: int, heads: int, size: int, **rest: Any) -> AttentionShape:
    """The longest sequence is the last, which the accuracy rule checks."""
    draw = random.Random(0)
    lengths = least, *(draw.randint(least, most) for _ in range(count - 2)), most
    return AttentionShape(count, heads, most, size, lengths=lengths, **rest)


TRAINED = [
    ("Llama", AttentionShape(2, 32, 8192, 128, kv_heads=8, causal=True)),
    ("Qwen", AttentionShape(4, 28, 3000, 128, kv_heads=4, causal=True)),
    ("DeepSeek", AttentionShape(1, 32, 8192, 192, value_size=128, causal=True)),
    ("Gemma", AttentionShape(2, 16, 4096, 256, kv_heads=4, causal=True)),
    ("Phi", AttentionShape(4, 32, 2048, 96, causal=True)),
    ("StarCoder2", AttentionShape(2, 24, 4096, 128, kv_heads=2, causal=True)),
    ("Falcon", AttentionShape(4, 71, 2048, 64, kv_heads=1, causal=True)),
    ("DiT", AttentionShape(32, 16, 1024, 72)),
    ("Flux", AttentionShape(1, 24, 4608, 128)),
    ("Whisper", AttentionShape(16, 20, 1500, 64)),
    ("ViT", AttentionShape(256, 12, 197, 64)),
    ("Swin", AttentionShape(4096, 4, 49, 32, mask="learned bias")),
    ("BEiT", AttentionShape(128, 12, 197, 64, mask="learned bias")),
    ("T5", AttentionShape(8, 12, 1024, 64, mask="learned bias")),
    ("BERT", AttentionShape(32, 12, 512, 64, mask="padding", dropout=0.1)),
    ("", AttentionShape(4, 16, 2048, 64, float32=True)),
    ("", AttentionShape(4, 16, 4096, 128, spread=8)),
    ("", uneven(128, 20, 500, 32, 128, kv_heads=8, causal=True)),
    ("", uneven(8, 300, 8000, 32, 128, kv_heads=8, causal=True)),
    ("ModernBERT", uneven(64, 30, 1000, 12, 64)),
]
ONLY_TRAINED = [("", AttentionShape(4, 32, 4096, 128, kv_heads=8, causal=True, deterministic=True))]
ONLY_FORWARD = [
    ("", AttentionShape(1, 32, 32768, 128, kv_heads=8, queries=32)),
    ("", AttentionShape(1, 32, 32768, 128, kv_heads=8, queries=128)),
    ("", AttentionShape(1, 28, 16384, 128, kv_heads=4, queries=512, causal=True)),
]


def paged(batch: int, length: int, heads: Shape = (32, 8, 128), queries: int = 1) -> AttentionShape:
    shape = AttentionShape(batch, heads[0], length, heads[2], heads[1], page=128)
    return replace(shape, queries=queries, causal=queries > 1)


PAGED = [
    paged(1, 512),
    paged(1, 8192),
    paged(8, 1024),
    paged(256, 512),
    paged(32, 4096, (64, 8, 64)),
    paged(16, 8192, (8, 1, 128)),
    paged(16, 8192, (16, 2, 256)),
    paged(24, 3000, (28, 4, 128)),
    uneven(64, 100, 12288, 32, 128, kv_heads=8, queries=1, page=128),
    replace(paged(64, 65536), lengths=(512,) * 63 + (65536,)),
    paged(16, 8192, queries=4),
    paged(16, 8192, queries=16),
]

ROWS = 1, 8, 32, 64, 96, 200, 384, 700, 1100, 2500
WEIGHTS = (4096, 4096), (18944, 3584), (5120, 13824)
PRODUCTS = [
    *(ProductCase(m, n, k) for n, k in WEIGHTS for m in ROWS),
    ProductCase(8192, 50257, 768, "of x"),
    ProductCase(8192, 50257, 768, "of w"),
    ProductCase(3000, 18944, 3584, "of x"),
    ProductCase(3000, 18944, 3584, "of w"),
    ProductCase(16384, 768, 3072, "of x"),
    ProductCase(16384, 768, 3072, "of w"),
    ProductCase(8192, 16, 4096, name="LoRA"),
    ProductCase(8192, 4096, 16, name="LoRA"),
    ProductCase(16384, 128, 2048, name="router"),
    ProductCase(512, 512, 64, batch=(384,)),
    ProductCase(128, 512, 128, batch=(128,)),
    ProductCase(1024, 14336, 4096, batch=(8,)),
]

STEPS = [
    ModelCase(real_models.llama(2), 1, 4096),
    ModelCase(real_models.llama(1), 1, 32768),
    ModelCase(real_models.QWEN_MOE, 1, 4096),
    ModelCase(real_models.BERT, 32, 512),
    ModelCase(real_models.VIT, 256),
    ModelCase(real_models.WIDE_VIT, 32),
]
ONLY_EAGER_STEPS = [
    ModelCase(real_models.llama(2), 4, 2048, "padded"),
    ModelCase(real_models.llama(2), 1, 16384, "packed"),
    ModelCase(real_models.GEMMA, 2, 4096),
    ModelCase(real_models.GPT_OSS, 1, 4096),
]
GENERATIONS = [ModelCase(real_models.llama(4), batch, 1024, new_tokens=32) for batch in (1, 16)]

LISTED: dict[str, Sequence[Case]] = {
    "model-forward": [AttentionCase(x, "forward", name) for name, x in TRAINED + ONLY_FORWARD],
    "model-training": [AttentionCase(x, "training", name) for name, x in TRAINED + ONLY_TRAINED],
    "paged": [AttentionCase(shape) for shape in PAGED],
    "model-gemm": PRODUCTS,
}
FLEX_SHAPE = AttentionShape(2, 16, 8192, 128)
FLEX: dict[str, Sequence[Case]] = {
    "flex-forward": [FlexCase(FLEX_SHAPE, "forward", name) for name in VARIANTS],
    "flex-training": [FlexCase(FLEX_SHAPE, "training", name) for name in VARIANTS],
}
EXPERTS = [
    ExpertCase(32768, 2048, 768, 128, 8),
    ExpertCase(32768, 2048, 768, 128, 8, trains=True),
    ExpertCase(32768, 4096, 1024, 128, 8),
    ExpertCase(8192, 2880, 2880, 32, 4, is_gpt_oss=True),
    ExpertCase(8192, 2880, 2880, 32, 4, is_gpt_oss=True, trains=True),
    ExpertCase(4096, 4096, 14336, 8, 2),
    ExpertCase(64, 2048, 768, 128, 8),
    ExpertCase(1, 2048, 768, 128, 8),
]
WHOLE_MODELS: dict[str, Sequence[Case]] = {
    "steps": STEPS + ONLY_EAGER_STEPS,
    "generation": GENERATIONS,
    "compiled-steps": [replace(case, compiled=True) for case in STEPS],
    "compiled-generation": [replace(case, compiled=True) for case in GENERATIONS],
}
