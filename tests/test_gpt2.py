"""A real model on our kernels, through examples/gpt2.py."""

import copy

import pytest
import torch

import tilelang_torch as tlt
from helpers import on
from tilelang_torch import _accuracy


@pytest.fixture
def example(lacking):
    try:
        from examples import gpt2
    except ModuleNotFoundError as error:
        lacking(f"the example needs {error.name}")
    return gpt2


def launches_a_step(model):
    """Four products and an attention in each layer, and the product that gives the logits."""
    return 5 * model.config.n_layer + 1


@on("cpu")
def test_greedy_tokens_equal_pytorchs(place, example, lacking):
    try:
        tokenizer = example.transformers.AutoTokenizer.from_pretrained(example.MODEL)
        model = example.transformers.AutoModelForCausalLM.from_pretrained(example.MODEL).eval()
    except OSError as error:
        lacking(f"{example.MODEL} cannot be downloaded: {error}")
    prompt = tokenizer("The history of the compiler began", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]

    example.use_our_kernels(model)
    before = tlt.stats()
    assert example.generate(model, prompt, 24) == expected.tolist()
    assert tlt.stats().launches - before.launches == 24 * launches_a_step(model)
    assert tlt.stats().fallbacks == before.fallbacks


@on("gfx942", "gpu")
def test_a_small_random_copy_matches_in_bfloat16(place, example):
    config = example.transformers.GPT2Config(
        vocab_size=512, n_embd=128, n_layer=2, n_head=2, initializer_range=0.1
    )
    config._attn_implementation = "eager"
    model = example.transformers.GPT2LMHeadModel(config).to(place.device, torch.bfloat16).eval()
    tokens = torch.randint(512, (2, 73)).to(place.device)
    steps = tokens.split([70, 1, 1, 1], dim=1)  # A prompt, then decoding from the cache.

    @torch.inference_mode()
    def logits(model):
        cache, results = None, []
        for step in steps:
            output = model(step, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            results.append(output.logits)
        return torch.cat(results, dim=1)

    def pytorch_logits(like):
        return logits(copy.deepcopy(model).to(like.dtype))

    ours = copy.deepcopy(model)
    example.use_our_kernels(ours)
    before = tlt.stats().launches
    result = logits(ours)
    assert tlt.stats().launches - before == len(steps) * launches_a_step(model)
    _accuracy.check(result, pytorch_logits, result.new_empty(0))
