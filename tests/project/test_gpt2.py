"""A real model on our kernels, through examples/gpt2.py and examples/continuous_batching.py."""

import copy

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import on
from tilelang_torch._base import accuracy


@pytest.fixture
def example(transformers, lacking):
    try:
        from examples import gpt2
    except ModuleNotFoundError as error:
        lacking(f"the example needs {error.name}")
    return gpt2


def downloaded(example, lacking):
    try:
        tokenizer = example.transformers.AutoTokenizer.from_pretrained(example.MODEL)
        model = example.transformers.AutoModelForCausalLM.from_pretrained(example.MODEL).eval()
    except OSError as error:
        lacking(f"{example.MODEL} cannot be downloaded: {error}")
    return tokenizer, model


def launches_a_step(model):
    """Four products and an attention in each layer, and the product that gives the logits."""
    return 5 * model.config.n_layer + 1


@on("cpu")
def test_greedy_tokens_equal_pytorchs(place, example, lacking):
    tokenizer, model = downloaded(example, lacking)
    prompt = tokenizer("The history of the compiler began", return_tensors="pt").input_ids
    expected = example.generate(model, prompt, 24)

    example.use_our_kernels(model)
    before = tlt.stats()
    assert example.generate(model, prompt, 24) == expected
    assert tlt.stats().launches - before.launches == 24 * launches_a_step(model)
    assert tlt.stats().fallbacks == before.fallbacks


@on("cpu", "gfx942", "gpu")
def test_a_small_random_copy_matches_in_bfloat16(place, example):
    sizes = {"vocab_size": 512, "n_embd": 128, "n_layer": 2, "n_head": 2}
    config = example.transformers.GPT2Config(
        **sizes, initializer_range=0.1, bos_token_id=None, eos_token_id=None, pad_token_id=0
    )
    model = example.transformers.GPT2LMHeadModel(config).to(place.device, torch.bfloat16).eval()
    model.set_attn_implementation("eager")
    tokens = torch.randint(1, 512, (2, 74))
    prompt, steps = tokens[:, :70].to(place.device), 4

    @torch.inference_mode()
    def logits(model):
        """Of the prompt, then of decoding from the cache. Every model is fed the same tokens."""
        results = [model(prompt).logits]
        with model.register_forward_hook(lambda _, __, output: results.append(output.logits)):
            model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=steps,
                prefix_allowed_tokens_fn=lambda row, text: [int(tokens[row, len(text)])],
            )
        return torch.cat(results, dim=1)

    def pytorch_logits(like):
        return logits(copy.deepcopy(model).to(like.dtype))

    ours = copy.deepcopy(model)
    example.use_our_kernels(ours)
    before = tlt.stats().launches
    result = logits(ours)
    # A call that splits its work launches a second kernel, to merge it.
    assert 1 <= (tlt.stats().launches - before) / ((1 + steps) * launches_a_step(model)) <= 2
    accuracy.check(result, pytorch_logits, result.new_empty(0))


@on("cpu", "gpu")
def test_continuous_batching_gives_the_tokens_of_transformers(place, example, lacking):
    """The pool holds two requests at most, and a step less than one prompt."""
    from examples import continuous_batching as serve

    tokenizer, model = downloaded(example, lacking)
    prompts = tokenizer(list(serve.PROMPTS)).input_ids
    server = serve.Server(model.to(place.device), pages=10, page_size=3, budget=5)
    assert server.generate(prompts, 6) == serve.one_by_one(model, prompts, 6)
