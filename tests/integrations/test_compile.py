"""Whole models under `torch.compile(backend="tilelang")`, through all of Inductor."""

import copy
import importlib.metadata
import re
import uuid

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

import tilelang_torch as tlt
from benchmarks.compiled import Block, turns_for
from support.compiling import reported
from support.helpers import ROOT, each, on, our_kernels, output_of, start_python
from tilelang_torch._base import accuracy

REPORT = {"tilelang.report": True}
FORCE = {"tilelang.force": True}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def compiled(function, **options):
    return torch.compile(function, backend="tilelang", fullgraph=True, **options)


def step(model, call, *inputs):
    """The result, and then the parameters' gradients."""
    out = call(model, *inputs)
    grad_out = (torch.arange(out.numel()) % 7 / 4 - 0.75).view(out.shape).to(out)
    return out.detach().clone(), *torch.autograd.grad(out, list(model.parameters()), grad_out)


def check_step(model, ours, call, *inputs):
    """By the accuracy rule, with eager PyTorch for the plain formula."""
    with our_kernels():
        results = step(model, ours, *inputs)
    plain = step(model, call, *inputs)
    exact = step(copy.deepcopy(model).double(), call, *map(accuracy.in_float64, inputs))
    accuracy.check_result(results[0], plain[0], exact[0])
    accuracy.check_gradients(results[1:], plain[1:], exact[1:])


def dtype_for(place):
    return torch.bfloat16 if place.name == "gpu" else torch.float32


def block_inputs(place, length):
    x = place.randn(2, length, 128, dtype=dtype_for(place))
    return x, turns_for(length, 16).to(x)


def llama_block(place):
    return Block(128, 16).to(place.device, dtype_for(place))


def forward(model, *inputs):
    return model(*inputs)


@pytest.mark.sweep(keep=1, per=[])
@each("dynamic", [None, True])
@on("cpu", "gpu")
def test_gpt2_in_one_graph_for_many_lengths(place, transformers, dynamic):
    sizes = {"vocab_size": 96, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 128}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(place.device, dtype_for(place)).eval()

    def logits(model, tokens):
        return model(tokens).logits

    ours = compiled(logits, dynamic=dynamic, options=REPORT)
    with reported() as report:
        for length in (70, 19, 100):
            tokens = torch.randint(96, (2, length)).to(place.device)
            if not dynamic:
                torch._dynamo.mark_dynamic(tokens, 1)
            check_step(model, ours, logits, tokens)
    assert counters["stats"]["unique_graphs"] == 1
    assert len(report.lines("lowered attention")) == 1
    assert "bias residual" in report.epilogues()
    assert dynamic or "bias gelu_tanh" in report.epilogues()


@on("cpu", "gpu")
def test_a_llama_block_in_one_graph_for_many_lengths(place):
    block, ours = llama_block(place), compiled(forward, dynamic=True, options=REPORT | FORCE)
    with reported() as report:
        for length in (70, 19, 100):
            check_step(block, ours, forward, *block_inputs(place, length))
    assert counters["stats"]["unique_graphs"] == 1
    assert (len(report.lines("lowered attention")), report.lines("left")) == (1, [])
    assert {"residual", "silu up"} <= set(report.epilogues()[:6])


@each("kind", ["checkpoint", "autocast"])
@on("cpu", "gpu")
def test_a_checkpoint_and_autocast(place, kind):
    def attend_and_project(layer, x):
        return F.silu(layer(F.scaled_dot_product_attention(x, x, x, is_causal=True))) @ layer.weight

    def call(layer, x):
        if kind == "checkpoint":
            return checkpoint(attend_and_project, layer, x, use_reentrant=False)
        return attend_and_project(layer, x)

    layer = torch.nn.Linear(16, 24, device=place.device)
    with torch.autocast(place.device.type, torch.bfloat16, enabled=kind == "autocast"):
        x = place.randn(1, 2, 9, 16, dtype=torch.float32)
        with reported() as report:
            # On a GPU, a timing decides which products Inductor pads.
            options = REPORT | FORCE | {"shape_padding": False}
            check_step(layer, compiled(call, options=options), call, x)
    assert report.epilogues().count("bias silu") >= 1
    assert report.lines("left") == []
    # A checkpoint computes the layer's product again.
    assert len(report.lines("lowered gemm")) == 5 + (kind == "checkpoint")


@on("cpu", "gpu")
def test_a_checkpoint_replays_dropout(place):
    def dropped(*inputs):
        return checkpoint(F.scaled_dot_product_attention, *inputs, None, 0.5, use_reentrant=False)

    q, k, v = (place.randn(1, 2, 9, 16, dtype=torch.float32).requires_grad_() for _ in range(3))
    ours = compiled(dropped, options=FORCE)
    with our_kernels():
        out = ours(q, k, v)
    assert not torch.equal(out, ours(q, k, v))
    # The result is linear in v, so this holds only if the backward drops the same weights.
    (dv,) = torch.autograd.grad(out.sum(), v)
    torch.testing.assert_close((dv * v).sum(), out.sum(), atol=1e-3, rtol=1e-4)


@on("cpu", "gpu")
def test_a_graph_that_we_cannot_lower_is_inductors_own(place):
    from torch._inductor.utils import run_and_get_code

    def function(x):
        return F.scaled_dot_product_attention(x, x, x)[0, 0] @ x[0, 0].T

    def body(code):
        return re.sub(r"#.*", "", code[code.index("def call(") :])

    x, before = place.randn(1, 2, 9, 16, dtype=torch.float64), tlt.stats()
    with reported() as report:
        ours, (our_code,) = run_and_get_code(compiled(function, options=REPORT | FORCE), x)
    theirs, (their_code,) = run_and_get_code(torch.compile(function), x)
    assert torch.equal(ours, theirs)
    assert body(our_code) == body(their_code)
    assert tlt.stats() == before
    calls = 4 if place.name == "gpu" else 2  # There, PyTorch's attention is two more products.
    assert [line.split(": ")[1] for line in report.lines()] == ["the dtype is float64"] * calls


def attend_and_multiply(x):
    """Inductor has no kernel of its own to build for this."""
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)[0, 0] @ x[0, 0].T


def launches_of(function, x):
    torch.compiler.reset()
    before = tlt.stats().launches
    torch.testing.assert_close(function(x), attend_and_multiply(x))
    return tlt.stats().launches - before


def test_inductors_caches_hold_our_graphs_apart():
    x = torch.randn(1, 2, 40, 16)
    compilers = [
        lambda: torch.compile(attend_and_multiply),
        lambda: compiled(attend_and_multiply),
        lambda: compiled(attend_and_multiply, options=FORCE),
    ]
    with torch.compiler.config.patch(cache_key_tag=str(uuid.uuid4())):
        for hits in (0, 3):
            assert [launches_of(make(), x) for make in compilers] == [0, 1, 2]
            assert counters["inductor"]["fxgraph_cache_hit"] == hits
            assert counters["aot_autograd"]["autograd_cache_hit"] == hits


def test_the_passes_as_options_of_inductor():
    function = torch.compile(attend_and_multiply, options=tlt.inductor_options(force=True))
    assert launches_of(function, torch.randn(1, 2, 40, 16)) == 2


@each("has_key", [False, True])
def test_a_pass_of_the_users_runs_first(has_key):
    seen = []

    class Theirs(CustomGraphPass):
        def __call__(self, graph):
            seen.append([node.target for node in graph.nodes].count(torch.ops.aten.mm.default))

        def uuid(self):
            return key

    key, x = str(uuid.uuid4()) if has_key else None, torch.randn(1, 2, 40, 16)
    options = {**FORCE, "post_grad_custom_post_pass": Theirs()}
    for _ in range(2):
        assert launches_of(compiled(attend_and_multiply, options=options), x) == 2
    assert seen == ([1] if has_key else [1, 1])


def test_a_mode():
    function = compiled(attend_and_multiply, mode="reduce-overhead")
    assert launches_of(function, torch.randn(1, 2, 40, 16)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tilelang.forse": True}, "no option 'tilelang.forse'. Give tilelang.force"),
        ({"tilelang.force": "no"}, "force is 'no'. Give True or False"),
        ({"no_such_option": True}, "Unexpected optimization option no_such_option"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(attend_and_multiply, options=options)(torch.randn(1, 2, 40, 16))


@on("gpu")
def test_cuda_graphs(place):
    block = llama_block(place)
    ours = compiled(forward, options={"triton.cudagraphs": True, **FORCE})
    for _ in range(3):  # A warm-up, a recording and a replay.
        torch.compiler.cudagraph_mark_step_begin()
        step(block, ours, *block_inputs(place, 70))
    inputs, before = block_inputs(place, 70), tlt.stats().launches
    torch.compiler.cudagraph_mark_step_begin()
    results = step(block, ours, *inputs)
    assert tlt.stats().launches == before  # A replay is not counted.
    assert counters["inductor"]["cudagraph_skips"] == 0
    exact = step(copy.deepcopy(block).double(), forward, *map(accuracy.in_float64, inputs))
    accuracy.check_gradients(results, step(block, forward, *inputs), exact)


@on("gpu")
def test_dropout_changes_between_replays(place):
    q = place.randn(1, 2, 70, 64)
    ours = compiled(F.scaled_dot_product_attention, mode="reduce-overhead")
    results = [ours(q, q, q, dropout_p=0.5).clone() for _ in range(5)]
    assert not torch.equal(results[-1], results[-2])
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_the_backend_is_found_without_an_import(tmp_path):
    """A checkout that is not installed gets the metadata that pip would write."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="tilelang"):
        section = (ROOT / "pyproject.toml").read_text().split("torch_dynamo_backends]\n")[1]
        folder = tmp_path / "tilelang_torch-0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: tilelang_torch\nVersion: 0\n")
        entry = section.splitlines()[0].replace('"', "")
        (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\n{entry}\n")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\n"
        "assert 'tilelang' in torch.compiler.list_backends()\n"
        "assert 'tilelang_torch' not in sys.modules\n"
        "x = torch.ones(4, 32)\n"
        "out = torch.compile(lambda x: x @ x.T, backend='tilelang')(x)\n"
        "print(out.sum().item(), sys.modules['tilelang_torch'].stats().launches)\n"
    )
    assert output_of(start_python(script)).split() == ["512.0", "1"]


def test_importing_the_package_loads_no_compiler():
    slow = "torch._dynamo", "torch._inductor.config", "torch.distributed.tensor", "sympy"
    code = f"import sys, tilelang_torch; print([name for name in {slow} if name in sys.modules])"
    assert output_of(start_python("-c", code)).strip() == "[]"


@on("cpu", "gpu")
@pytest.mark.sweep(keep=0, per=[])
def test_the_benchmark(place):
    dtype = str(dtype_for(place)).removeprefix("torch.")
    options = f"--device {place.device} --dtype {dtype} --hidden 64 --length 32 --rounds 1"
    output = output_of(start_python(ROOT / "benchmarks/compiled.py", *options.split()))
    assert re.search(r"\dx Inductor, with [1-9]\d* launches", output)
