"""PyTorch's own flex_attention under enable(), and ours under torch.compile."""

from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilelang_torch as tlt
from support import flex
from support.flex import block_mask, causal, check_flex, plain_flex, plain_scores
from support.helpers import each, on, our_kernels
from tilelang_torch._base.cases import Sample
from tilelang_torch._families.flex import FAMILY

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

SCORES = flex.scores(2, 150)


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def inputs(device="cpu", length=150):
    q, (k, v) = torch.randn(1, 2, length, 32), torch.randn(2, 1, 1, length, 32)
    return q.to(device), k.to(device), v.to(device)


@pytest.mark.sweep(keep=2, per=["place"])
@each("backend", [None, "aot_eager", "inductor"])
@each("name", ["alibi", "slopes", "buckets", "one number"])
@on("cpu", "gpu")
def test_pytorchs_function_trains_on_our_kernels(place, name, backend):
    q, k, v = inputs(place.device)
    score_of, shapes = SCORES[name]
    mask = block_mask(flex.masks(150, place.device)["documents"], q, k)
    attention = pytorch.flex_attention
    attention = torch.compile(attention, backend=backend, fullgraph=True) if backend else attention
    with tlt.enabled(strict=True):
        learned = [torch.randn(shape).to(q) for shape in shapes]
        check_flex(q, k, v, score_of, mask, learned, attention)


@each("backend", ["eager", "aot_eager"])
def test_ours_compiles_whole_without_the_switch(backend):
    q, k, v = inputs()
    attention = torch.compile(tlt.flex_attention, backend=backend, fullgraph=True)
    check_flex(q, k, v, SCORES["slopes"][0], block_mask(causal, q, k), [torch.randn(2)], attention)
    with pytest.raises(Exception, match="uses lgamma"):
        attention(q, k, v, lambda s, *_: s.lgamma(), enable_gqa=True)


@each("function", [pytorch.flex_attention, tlt.flex_attention])
def test_the_log_sum_exp_is_in_natural_units(function):
    q, k, v = inputs()
    attention = torch.compile(function, backend="aot_eager", fullgraph=True)
    with tlt.enabled(strict=True), torch.inference_mode(), our_kernels():
        _, aux = attention(q, k, v, enable_gqa=True, return_aux=pytorch.AuxRequest(lse=True))
    torch.testing.assert_close(aux.lse, plain_scores(q, k).logsumexp(-1))


def test_numbers_and_lengths_that_change_compile_no_kernel():
    attention = torch.compile(pytorch.flex_attention, backend="aot_eager", fullgraph=True)

    def call(length, window, gain):
        q, k, v = inputs(length=length)
        mask = block_mask(lambda b, h, i, j: (i - j) // window == 0, q, k)
        functions = (lambda s, b, h, i, j: s * gain), mask
        with our_kernels():
            out = attention(q, k, v, *functions, enable_gqa=True)
        torch.testing.assert_close(out, plain_flex(q, k, v, *functions))
        return tlt.stats().compiles + tlt.stats().disk_hits

    with tlt.enabled(strict=True):
        call(150, 20, 0.5)  # Dynamo then moves the float into a tensor.
        assert call(155, 33, 1.5) == call(160, 7, 0.25)


@each("backend", [None, "aot_eager"])
def test_what_we_cannot_translate_goes_to_pytorch_and_is_counted(backend):
    q, k, v = inputs(length=20)
    attention = pytorch.flex_attention
    attention = torch.compile(attention, backend=backend) if backend else attention

    def score_mod(score, *_):
        return score.abs().add(1).lgamma()

    with tlt.enabled():
        for _ in range(2):
            before = tlt.stats()
            out = attention(q, k, v, score_mod, enable_gqa=True)
            assert (tlt.stats().fallbacks, tlt.stats().launches) == (
                before.fallbacks + 1,
                before.launches,
            )
    torch.testing.assert_close(out, plain_flex(q, k, v, score_mod))
    with tlt.enabled(strict=True), pytest.raises(Exception, match="uses lgamma"):
        attention(q, k, v, score_mod, enable_gqa=True)


def without_gradient(score, b, h, i, j):
    with torch.no_grad():
        bias = (i - j) / 9
    return score + bias


@each("score_mod", [without_gradient, lambda s, b, h, i, j: s + torch.as_tensor(j) / 9])
def test_a_fallback_still_trains(score_mod):
    q, k, v = inputs(length=20)
    before = tlt.stats().fallbacks
    with tlt.enabled():
        out = pytorch.flex_attention(q.requires_grad_(), k, v, score_mod, enable_gqa=True)
    assert tlt.stats().fallbacks == before + 1
    assert out.requires_grad and torch.is_grad_enabled()


def test_a_policy_that_saves_pytorchs_operator_saves_ours():
    q, k, v = inputs(length=20)

    def launches(saved):
        def policy(context, operator, *arguments, **options):
            return operator in saved

        before = tlt.stats().launches
        contexts = partial(create_selective_checkpoint_contexts, policy)
        attention = partial(tlt.flex_attention, enable_gqa=True)
        checkpoint(
            attention, q.requires_grad_(), k, v, use_reentrant=False, context_fn=contexts
        ).sum().backward()
        return tlt.stats().launches - before

    assert launches([torch.ops.higher_order.flex_attention]) == launches([]) - 1


def test_disabling_gives_the_calls_back():
    q, k, v = inputs(length=20)
    attention = torch.compile(pytorch.flex_attention, backend="aot_eager")
    before = pytorch._validate_device
    with tlt.enabled(), our_kernels():
        attention(q, k, v, enable_gqa=True)
    launches = tlt.stats().launches
    attention(q, k, v, enable_gqa=True)
    assert tlt.stats().launches == launches
    assert pytorch._validate_device is before


@pytest.mark.sweep(keep=1, per=[])
@each("name", ["activation", "buckets", "sides", "hiding"])
def test_verify_agrees(name, caplog):
    q, k, v = (x.bfloat16() for x in inputs())
    score_of, shapes = SCORES[name]
    mask = block_mask(flex.masks(150, "cpu")["dilated"], q, k)
    with caplog.at_level("INFO", "tilelang_torch"), tlt.enabled(verify=True):
        check_flex(q, k, v, score_of, mask, [torch.randn(shape) for shape in shapes])
    assert sum("agrees" in line for line in caplog.messages) == 2


@each("case", FAMILY.large)
def test_the_cases_of_selftest(case):
    small = Sample(case.subject, (1, 2, 330, 16))
    tensors = small.inputs(torch.device("cpu"))
    assert all(each.share <= 1 for each in small.judge(tensors)(small.run(tensors)))


def test_an_exported_program_holds_the_functions(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Parameter(torch.randn(2))

        def forward(self, q, k, v):
            return tlt.flex_attention(q, k, v, SCORES["slopes"][0](self.slopes), enable_gqa=True)

    model, tensors = Model(), inputs()
    torch.export.save(torch.export.export(model, tensors), tmp_path / "model.pt2")
    with our_kernels():
        out = torch.export.load(tmp_path / "model.pt2").module()(*tensors)
    assert torch.equal(out, model(*tensors))


@pytest.mark.sweep(keep=1, per=[])
@each("family", ["Llama", "Gemma2"])
def test_a_transformers_model_trains_as_with_eager(transformers, family):
    """Gemma has a cap and a window."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    if family != "Llama":
        sizes["sliding_window"] = 30
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{family}Config")(**sizes)
    )
    tokens, padding = torch.randint(99, (2, 140)), torch.arange(140) < torch.tensor([[140], [90]])

    def step(implementation):
        model.set_attn_implementation(implementation)
        loss = model(tokens, padding.long(), labels=tokens.where(padding, -100)).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    with tlt.enabled(strict=True), our_kernels():
        ours = step("flex_attention")
    torch.testing.assert_close(ours, step("eager"), atol=1e-5, rtol=1e-3)
