"""PyTorch's `grouped_mm`, under `enable()` and under the compile backend."""

import pytest
import torch
import torch.nn.functional as F

import tilelang_torch as tlt
from support.compiling import evaluated, passes_only, reported
from support.helpers import each, on, our_kernels
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import plain_grouped_gemm


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def experts(place, dtype=torch.bfloat16, width=32):
    """A function of two products, and its inputs. No group takes the last rows."""
    offs = torch.tensor([5, 5, 38], dtype=torch.int32, device=place.device)

    def layer(x, up, down, product=lambda a, b, offs: F.grouped_mm(a, b, offs=offs)):
        return product(F.silu(product(x, up.mT, offs)), down.mT, offs)

    shapes = (40, 32), (3, 24, 32), (3, width, 24)
    return layer, [place.randn(*shape, dtype=dtype) / 4 for shape in shapes]


def check(function, layer, inputs):
    def plain(*inputs):
        return layer(*inputs, product=plain_grouped_gemm)

    with our_kernels():
        (out,), gradients = evaluated(function, inputs, True)
    expected, exact = (
        evaluated(plain, x, True) for x in (inputs, map(accuracy.in_float64, inputs))
    )
    accuracy.check_result(out, expected[0][0], exact[0][0])
    accuracy.check_gradients(gradients, expected[1], exact[1])


@each("dtype", [torch.bfloat16, torch.float32])
@on("cpu", "gpu")
def test_enable_takes_the_product_and_its_gradients(place, dtype):
    layer, inputs = experts(place, dtype)
    with tlt.enabled(strict=True):
        check(layer, layer, inputs)
        with (
            torch.inference_mode(),
            torch.autocast(place.device.type, torch.float16),
            our_kernels(),
        ):
            assert layer(*inputs).dtype == dtype
    launches = tlt.stats().launches
    layer(*inputs)
    assert tlt.stats().launches == launches


@on("cpu", "gpu")
def test_enable_takes_it_from_plain_inductor(place):
    layer, inputs = experts(place)
    with tlt.enabled(strict=True):
        check(torch.compile(layer), layer, inputs)
        layer, inputs = experts(place, width=12)  # Inductor expects padded rows.
        torch.testing.assert_close(torch.compile(layer)(*inputs), layer(*inputs))


@on("cpu", "gpu")
def test_the_backend_lowers_all_six_products(place):
    layer, inputs = experts(place)
    with reported() as report:
        check(passes_only(layer), layer, inputs)
    assert len(report.lines("lowered grouped_gemm")) == 6


def test_what_we_do_not_run_is_counted_and_left_to_pytorch():
    a, offs = torch.ones(8, 8, dtype=torch.float64), torch.tensor([8], dtype=torch.int32)
    before = tlt.stats().fallbacks
    with tlt.enabled(), pytest.raises(RuntimeError, match="Double"):
        F.grouped_mm(a, a[None], offs=offs)
    assert tlt.stats().fallbacks == before + 1
    with tlt.enabled(strict=True), pytest.raises(RuntimeError, match="has a bias"):
        F.grouped_mm(a.float(), a[None].float(), offs=offs, bias=a[0].float())


@each(
    "shapes", [[(16, 8), (2, 12, 8)], [(2, 5, 8), (13, 8)], [(8, 16), (9, 16)], [(8, 24), (8, 16)]]
)
def test_a_result_has_pytorchs_values_and_strides(shapes):
    a, b = (torch.randint(-3, 4, shape).float() for shape in shapes)
    offs = torch.tensor([4, 13 if a.dim() == 3 else 16], dtype=torch.int32)
    expected = F.grouped_mm(a, b.mT, offs=offs)
    with tlt.enabled():
        torch.testing.assert_close(F.grouped_mm(a, b.mT, offs=offs), expected, check_stride=True)


@pytest.mark.model
@each("family", ["Qwen3Moe", "Mixtral", "GptOss"])
def test_a_mixture_of_experts_trains_as_with_eager_experts(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 24, "head_dim": 8}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    routing = {"num_experts": 6, "num_local_experts": 6, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, **sizes, **counts, **routing)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.set_attn_implementation("eager")
    tokens = torch.randint(50, (2, 9))

    def step(implementation):
        model.set_experts_implementation(implementation)
        result = model(tokens, labels=tokens)
        return result.logits, torch.autograd.grad(result.loss, list(model.parameters()))

    expected = step("eager")
    with tlt.enabled(strict=True), our_kernels():
        torch.testing.assert_close(step("grouped_mm"), expected)
