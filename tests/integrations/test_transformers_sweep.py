"""Every family of transformers' models equals "eager" with our attention, or is refused by name.

A class that cannot be built small, or that takes none of the guessed inputs, is skipped.
"""

import contextlib
import importlib.util
import inspect
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tilelang_torch as tlt

if importlib.util.find_spec("transformers") is None:
    pytest.skip("transformers is not installed", allow_module_level=True)

import transformers

from support import tiny_models

pytestmark = pytest.mark.model


def forward(model, inputs, padded=False, **options):
    """Every tensor that the model returns, but for the positions of padding."""
    first = inputs.get("input_ids", next(iter(inputs.values())))
    real = torch.ones(len(first), max(first.shape[1:3]), dtype=torch.long)
    if padded:
        real[1, -real.shape[1] // 4 :] = 0
        options["attention_mask"] = real
    output = model(**inputs, **options)
    if isinstance(output, dict):  # Only eager attention forms the weights.
        output = [value for name, value in output.items() if not name.endswith("attentions")]
    tensors = [each for each in tree_leaves(output) if isinstance(each, torch.Tensor)]
    return [x[real.bool()] if x.shape[:2] == real.shape else x for x in tensors]


def generate(model, inputs, padded=False, **options):
    """The logits of the prompt's last token, and of two steps from the cache."""
    inputs = {name: tensor for name, tensor in inputs.items() if name != "decoder_input_ids"}
    if "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][1, :2] = not padded
    output = model.generate(
        **inputs,
        **options,
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        prefix_allowed_tokens_fn=lambda _, text: [5 + len(text) % 7],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return list(output.logits)


def uses(model):
    takes = inspect.signature(model.forward).parameters
    if "attention_mask" in takes:
        yield "padded", partial(forward, padded=True)
    if "logits_to_keep" in takes:
        yield "last logits", partial(forward, logits_to_keep=3)
    if model.can_generate():
        yield "cached", generate
        yield "cached and padded", partial(generate, padded=True)
        yield "static cache", partial(generate, cache_implementation="static")


def result_of(use, model, inputs):
    torch.manual_seed(1)  # Some models draw even in evaluation.
    return use(model, inputs)


def eager_results(model):
    """Each use that the model allows: its name, its function, its inputs and its results."""
    found, errors = [], []
    for kind, guesses in tiny_models.inputs(model).items():
        for guess in guesses:
            try:
                inputs = guess()
                found.append((kind, forward, inputs, result_of(forward, model, inputs)))
            except Exception as error:
                errors.append(error)
                continue
            for name, use in uses(model):
                with contextlib.suppress(Exception):
                    found.append((f"{kind}, {name}", use, inputs, result_of(use, model, inputs)))
            break
    found = [each for each in found if each[3] and not any(x.isnan().any() for x in each[3])]
    if not found:
        raise errors[0] if errors else TypeError("it takes none of the inputs")
    return found


def small_copy(name):
    """The class, a configuration, and what eager attention gives with it."""
    reasons = []
    for configuration in tiny_models.configurations(name):
        try:
            model_class, config = getattr(transformers, name), configuration()
            assert tiny_models.is_small(model_class, config), "it stays large"
            eager = tiny_models.built(model_class, config, "eager")
            return model_class, config, eager_results(eager)
        except Exception as error:
            reasons.append(repr(error)[:200])
    pytest.skip(f"no small copy runs: {reasons[0]}")


@pytest.mark.sweep(keep=6, per=[])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", tiny_models.class_names())
@torch.no_grad()
def test_a_model_equals_eager_or_is_refused(name, record_property):
    model_class, config, expected = small_copy(name)
    try:
        model = tiny_models.built(model_class, config, "tilelang")
    except ValueError as error:
        refused, _, reason = str(error).partition(" does not support ")
        assert refused.isidentifier() and reason.startswith('attn_implementation="tilelang"')
        record_property("verdict", "refused")
        return

    before = tlt.stats()
    for label, use, inputs, tensors in expected:
        for ours, eager in zip(result_of(use, model, inputs), tensors, strict=True):
            # A wrong mask moves a result by a large part of its size, and rounding by 1e-6.
            sizes = eager.double().abs()
            size = float(sizes.where(sizes < 1e30, 0).max()) if sizes.numel() else 0
            torch.testing.assert_close(
                ours, eager, rtol=0, atol=1e-3 * size, msg=lambda text, at=label: f"{at}: {text}"
            )
    assert tlt.stats().fallbacks == before.fallbacks
    on_our_kernels = tlt.stats().launches > before.launches
    record_property("verdict", "equal" if on_our_kernels else "equal without our kernels")
    record_property("uses", "; ".join(label for label, *_ in expected))
