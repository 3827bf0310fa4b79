"""Each route by which `enable()` is reached, and that `disable()` undoes it."""

import contextlib
import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nested._internal import ops as jagged_operators
from torch.nn.attention.bias import CausalBias, causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as bound_before

import tilelang_torch as tlt
from support.helpers import each, gemm, on, our_kernels, output_of, start_script
from support.oracle import with_gradients
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention import formulas, references
from tilelang_torch._families.attention.formulas import plain_attention

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    tlt.disable()


@contextlib.contextmanager
def none_of_our_kernels():
    before = tlt.stats()
    yield
    assert tlt.stats() == before


def in_a_thread(*arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(F.scaled_dot_product_attention, *arguments).result()


NAMES = {
    "functional": lambda *qkv: F.scaled_dot_product_attention(*qkv),
    "bound_before": bound_before,
    "keywords": lambda q, k, v: bound_before(value=v, key=k, query=q, attn_mask=None),
    "aten": torch.ops.aten.scaled_dot_product_attention,
    "thread": in_a_thread,
}


@each("mode", list(MODES))
@each("name", list(NAMES))
@on("cpu", "gpu")
def test_every_name_in_every_mode(place, name, mode):
    with MODES[mode]():
        qkv = place.randn(3, 1, 2, 9, 64)
        tlt.enable()
        with our_kernels():
            out = NAMES[name](*qkv)
        assert torch.equal(out, tlt.scaled_dot_product_attention(*qkv))
        tlt.disable()
        with none_of_our_kernels():
            NAMES[name](*qkv)


@each("make_bias", [causal_lower_right, causal_upper_left])
@on("cpu", "gpu")
def test_a_causal_bias(place, make_bias):
    q, k, bias = place.randn(1, 2, 9, 64), place.randn(1, 2, 12, 64), make_bias(9, 12)
    with tlt.enabled(), our_kernels():
        out = bound_before(q, k, k, attn_mask=bias)
    accuracy.check(out, plain_attention, q, k, k, bias._materialize(place.device))


@on("cpu", "gpu")
def test_autocast(place):
    qkv = place.randn(3, 1, 2, 9, 64, dtype=torch.float32)
    with tlt.enabled(), our_kernels(), torch.autocast(place.device.type, torch.bfloat16):
        out = bound_before(*qkv)
    accuracy.check(out, plain_attention, *qkv.bfloat16())


class Layers(torch.nn.Module):
    """One of PyTorch's modules, on a batch whose second sequence is padded."""

    def __init__(self, name):
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(128, 2, 64, dropout=0.0, batch_first=True)
        encoder = torch.nn.TransformerEncoder(layer, 2)
        self.inner = {"attention": layer.self_attn, "layer": layer, "encoder": encoder}[name]

    def forward(self, x):
        lengths = torch.tensor([[9], [6]], device=x.device)
        padding = torch.arange(9, device=x.device) >= lengths
        if isinstance(self.inner, torch.nn.MultiheadAttention):
            return self.inner(x, x, x, padding, need_weights=False)[0][:, :6]
        return self.inner(x, src_key_padding_mask=padding)[:, :6]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@each("mode", ["train", "eval"])
@each("name", ["attention", "layer", "encoder"])
@on("cpu", "gpu")
def test_pytorchs_modules(place, name, mode):
    def run(module, x):
        with torch.inference_mode(mode == "eval"):
            return module(x) if mode == "eval" else with_gradients(module, [x], x[:, :6])[1]

    module = Layers(name).to(place.device).train(mode == "train")
    x = place.randn(2, 9, 128, dtype=torch.float32)
    with tlt.enabled(strict=True), our_kernels():
        result = run(module, x)
    with none_of_our_kernels():
        accuracy.check(result, lambda x: run(copy.deepcopy(module).to(x.dtype), x), x)


def check_as_without_us(module, call, x):
    """Every position counts, padded or not."""
    with tlt.enabled(strict=True), our_kernels():
        out = call(module, x)
    with none_of_our_kernels():
        accuracy.check(out, lambda x: call(copy.deepcopy(module).to(x.dtype), x), x)
    return out


def encoder_layer(**options):
    return torch.nn.TransformerEncoderLayer(128, 2, 64, batch_first=True, **options)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@each("mode", ["no_grad", "inference"])
@each("case", ["plain", "norm", "hook", "not_nested", "padded_on_the_left", "transformer"])
@on("cpu", "gpu")
def test_an_encoder_gives_what_pytorchs_gives_at_padding(place, case, mode):
    def call(module, x):
        if case == "transformer":  # Its decoder reads the encoder's padding.
            return module(x, x, src_key_padding_mask=padding)
        return module(x, src_key_padding_mask=padding)

    norm = torch.nn.LayerNorm(128) if case == "norm" else None
    module = torch.nn.TransformerEncoder(encoder_layer(), 2, norm, case != "not_nested")
    if case == "norm":
        torch.nn.init.normal_(norm.bias)
    if case == "hook":  # The layer then calls its attention module, with a nested tensor.
        module.layers[0].register_forward_hook(lambda *_: None)
    if case == "transformer":
        module = torch.nn.Transformer(128, 2, 1, 1, 64, batch_first=True)
    padding = (torch.arange(10) >= torch.tensor([[9], [4], [1]])).to(place.device)
    padding = padding.flip(1) if case == "padded_on_the_left" else padding
    with MODES[mode]():
        x = place.randn(3, 10, 128, dtype=torch.float32)
        out = check_as_without_us(module.to(place.device).eval(), call, x)
    assert (out[padding] == 0).all() == (case in ("plain", "hook"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@on("cpu", "gpu")
def test_modules_take_nested_tensors_and_give_weights(place):
    def attend(module, x):
        nested = torch.nested.as_nested_tensor([x[0], x[1, :4]])
        return torch.cat(module(nested, nested, nested, need_weights=False)[0].unbind())

    module = encoder_layer().self_attn.to(place.device).eval()
    x = place.randn(2, 9, 128, dtype=torch.float32)
    with torch.no_grad():
        check_as_without_us(module, attend, x)
        expected = module(x, x, x), attend(copy.deepcopy(module).double(), x.double())
        before = tlt.stats().fallbacks
        with tlt.enabled():
            assert module(x, x, x, need_weights=False)[1] is None
            results = module(x, x, x), attend(module.double(), x.double())
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert tlt.stats().fallbacks == before + 1


@on("cpu", "gpu")
def test_a_layer_adds_a_float_mask_in_evaluation_as_in_training(place):
    layer = encoder_layer(dropout=0.0, norm_first=True, activation="gelu").to(place.device)
    x, mask = (place.randn(*shape, dtype=torch.float32) for shape in ((2, 9, 128), (9, 9)))
    with torch.no_grad():
        with tlt.enabled(), our_kernels():
            out = layer.eval()(x, mask)
        accuracy.check(out, lambda x, mask: layer.train().to(x.dtype)(x, mask), x, mask)


@each("mode", list(MODES))
@each("name", ["function", "module"])
@on("cpu", "gpu")
def test_code_that_was_compiled_before(place, name, mode):
    def function(x):
        return bound_before(x[None], x[None], x[None])

    if name == "module":
        function = Layers("layer").to(place.device).eval()
        x = place.randn(2, 9, 128, dtype=torch.float32)
    else:
        x = place.randn(2, 9, 64).requires_grad_()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with MODES[mode]():
        with none_of_our_kernels():
            expected = compiled(x)
        with tlt.enabled():
            with our_kernels():
                out = compiled(x)
            torch.testing.assert_close(out, function(x))
        if mode == "grad":
            with our_kernels():
                out.sum().backward()
        with none_of_our_kernels():
            assert torch.equal(compiled(x), expected)


@on("cpu", "gpu")
def test_inductors_disk_cache_keeps_the_two_apart(place, tmp_path, monkeypatch):
    def run():
        torch.compiler.reset()
        with ThreadPoolExecutor(1) as pool:  # The compiler's settings belong to each thread.
            return pool.submit(torch.compile(NAMES["functional"], fullgraph=True), *qkv).result()

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    qkv = place.randn(3, 1, 2, 9, 64)
    for _ in ("fill", "read"):
        with none_of_our_kernels():
            run()
        with tlt.enabled(), our_kernels():
            out = run()
        assert torch.equal(out, tlt.scaled_dot_product_attention(*qkv))


@on("cpu")
def test_an_exported_program(place):
    module, x = Layers("attention"), place.randn(2, 9, 128, dtype=torch.float32)
    exported = torch.export.export(module, (x,)).module()
    with tlt.enabled(), our_kernels():
        out = exported(x)
    torch.testing.assert_close(out, module(x))


@each("fast_path", [False, True])
def test_disable_restores_everything(fast_path):
    def state():
        operator = torch.ops.aten.scaled_dot_product_attention.default
        return (
            torch._C._dispatch_dump(operator.name()),
            torch._C._dispatch_dump("aten::_transformer_encoder_layer_fwd"),
            torch._C._dispatch_dump("tilelang::flash_attn_forward"),
            dict(operator.py_kernels),
            F.scaled_dot_product_attention,
            vars(CausalBias)["_dispatch"],
            jagged_operators.jagged_scaled_dot_product_attention,
            torch.backends.mha.get_fastpath_enabled(),
            torch.compiler.config.cache_key_tag,
        )

    torch.backends.mha.set_fastpath_enabled(fast_path)
    try:
        before = state()
        tlt.enable()
        tlt.enable(strict=True, verify=True)
        assert state() != before
        tlt.disable()
        tlt.disable()
        assert state() == before
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_a_block_restores_the_state_before_it_even_if_it_raises():
    q = torch.randn(1, 2, 5, 8, dtype=torch.float64)
    with tlt.enabled():
        with pytest.raises(RuntimeError, match="strict=True"), tlt.enabled(strict=True):
            bound_before(q, q, q)
        before = tlt.stats().fallbacks
        bound_before(q, q, q)
        assert tlt.stats().fallbacks == before + 1
    with none_of_our_kernels():
        bound_before(q, q, q)


def state_here():
    """The switch, as this thread's calls find it."""
    q, before = torch.ones(1, 1, 2, 8, dtype=torch.float64), tlt.stats().fallbacks
    try:
        bound_before(q, q, q)
    except RuntimeError:
        return "strict"
    return "on" if tlt.stats().fallbacks > before else "off"


STEPS = {
    "enter": lambda blocks: blocks.append(entered(tlt.enabled())),
    "strict": lambda blocks: blocks.append(entered(tlt.enabled(strict=True))),
    "leave": lambda blocks: blocks.pop().__exit__(None, None, None),
    "leave_outer": lambda blocks: blocks.pop(0).__exit__(None, None, None),
    "enable": lambda blocks: tlt.enable(),
    "enable_strict": lambda blocks: tlt.enable(strict=True),
    "disable": lambda blocks: tlt.disable(),
}


def entered(block):
    block.__enter__()
    return block


# Each line has a thread, its step, and the states of threads a and b after it.
SCRIPTS = {
    "overlapping": "a enter on on, b enter on on, a leave on on, b leave off off",
    "contained": "a enter on on, b strict on strict, b leave on on, a leave off off",
    "strict": "a strict strict on, b enter strict on, a leave on on, b leave off off",
    "enable_meanwhile": "a enter on on, b enable on on, a leave on on, a disable off off",
    "disable_meanwhile": "b enable on on, a strict strict on, b disable strict on, a leave off off",
    "strict_process": "b enable_strict strict strict, a enter on strict, a leave strict strict",
    "enable_within": "a enter on on, a enable_strict strict on, a leave off off",
    "disable_within": "a enable on on, a enter on on, a disable off off, a leave on on",
    "disable_within_one": "a enter on on, b enter on on, a disable off on, b leave off off,"
    "a leave off off",
    "out_of_order": "a enter on on, a strict strict on, a leave_outer strict on, a leave off off",
}


@each("script", list(SCRIPTS))
def test_blocks_and_switches_in_two_threads(script):
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
        threads, blocks = {"a": a, "b": b}, {"a": [], "b": []}
        for line in SCRIPTS[script].split(","):
            name, step, *states = line.split()
            threads[name].submit(STEPS[step], blocks[name]).result()
            assert [thread.submit(state_here).result() for thread in (a, b)] == states, line


@on("cpu", "gpu")
def test_strict_follows_a_call_to_the_thread_of_its_backward(place):
    q = place.randn(1, 2, 9, 64).requires_grad_()
    with tlt.enabled(strict=True), ThreadPoolExecutor(1) as other:
        (gradient,) = torch.autograd.grad(bound_before(q, q, q).sum(), q, create_graph=True)
        with pytest.raises(RuntimeError, match="second derivative"):
            other.submit(gradient.sum().backward).result()


def test_a_block_may_end_while_other_threads_are_in_a_call():
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        def attend():
            out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
            torch.testing.assert_close(out, q)

        def keep_attending():
            while not done.is_set():
                attend()

        q, done = torch.ones(1, 1, 4, 64), threading.Event()
        with tlt.enabled():
            attend()
        with ThreadPoolExecutor(3) as pool:
            callers = [pool.submit(keep_attending) for _ in range(3)]
            for _ in range(300):
                with tlt.enabled():
                    attend()
            done.set()
        print([caller.result() for caller in callers])
    """
    spoil_what_is_freed = {"MALLOC_PERTURB_": 165, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert output_of(start_script(script, **spoil_what_is_freed)).strip() == "[None, None, None]"


def test_enabling_first_in_a_new_process_is_silent():
    script = """
        import sys, warnings
        slow = {"transformers", "torch._dynamo", "torch.utils.flop_counter"}
        assert not slow & set(sys.modules)
        warnings.simplefilter("error", UserWarning)
        tlt.enable()
        q = torch.ones(1, 2, 9, 64, dtype=torch.bfloat16)
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
        print(tlt.stats().launches)
    """
    assert output_of(start_script(script)).strip() == "1"


# ---- verify=True ----


def verified(caplog):
    return [record.args[0] for record in caplog.records if record.name == "tilelang_torch"]


def test_verify_checks_each_kernel_once(place, caplog, monkeypatch):
    monkeypatch.setattr(references, "SCORES_AT_ONCE", 4000)  # Several blocks of rows.
    caplog.set_level(logging.INFO, "tilelang_torch")
    q, (k, v) = place.randn(2, 2, 70, 64), place.randn(2, 2, 1, 90, 64)
    mask, bias = place.randn(70, 90), causal_lower_right(70, 90)
    with tlt.enabled(verify=True):
        for _ in range(2):
            with_gradients(lambda *x: bound_before(*x, 0.25, enable_gqa=True), (q, k, v, mask), q)
            with_gradients(lambda *x: bound_before(*x, bias, enable_gqa=True), (q, k, v), q)
            with torch.inference_mode():
                bound_before(q, q, q)
                gemm(q, q.mT)
    forward, backward = "tilelang::flash_attn_forward", "tilelang::flash_attn_backward"
    assert verified(caplog) == [forward, backward, forward, backward, forward, "tilelang::gemm"]


@each("stage", ["forward", "backward"])
@each("compiled", [False, True])
@on("cpu", "gpu")
def test_verify_raises_as_long_as_results_differ(place, compiled, stage, monkeypatch):
    def with_another_scale(*inputs, **options):
        return formula(*inputs, **{**options, "scale": 0.1})

    name = {"forward": "plain_attention", "backward": "plain_attention_gradients"}[stage]
    formula = getattr(formulas, name)
    monkeypatch.setattr(references, name, with_another_scale)
    attention = NAMES["functional"]
    if compiled:
        attention = torch.compile(attention, backend="aot_eager", fullgraph=True)
    *qkv, grad_out = place.randn(4, 1, 2, 9, 64)
    tlt.enable(verify=True)
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=rf"{stage}\(.*\(1, 2, 9, 64\).* differs from PyTorch"
        ):
            with_gradients(attention, qkv, grad_out)


@on("cpu", "gpu")
def test_verify_accepts_a_nan_that_pytorch_gives_too(place):
    q = place.randn(1, 2, 9, 64)
    q[0, 0, 3] = torch.nan
    with tlt.enabled(verify=True):
        assert bound_before(q, q, q)[0, 0].isnan().all()
