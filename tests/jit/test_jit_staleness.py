"""A kernel follows the Python values that its function reads, and `jit` keeps no argument."""

import dataclasses
import enum
import functools
import gc
import os
import sys
import threading
import types
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on
from tilelang_torch._jit import variants

GAIN = 2.0
SIZE = 8
THIS = sys.modules[__name__]
needs_new_dynamo = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="Dynamo refuses such a value as a constant"
)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(THIS, "GAIN", 2.0)
    monkeypatch.setattr(THIS, "SIZE", 8)
    monkeypatch.setenv("TEST_GAIN", "2")
    torch._dynamo.reset()


def eager(read):
    @tlt.jit
    def scaled(x):
        x: T.Tensor((8,))
        out = T.empty((8,))
        with T.Kernel(1):
            for j in T.Parallel(8):
                out[j] = x[j] * float(read())
        return out

    return scaled


def nested(read):
    @tlt.jit(out_idx=-1)
    def make():
        @T.prim_func
        def scaled(x: T.Tensor((8,)), out: T.Tensor((8,))):
            with T.Kernel(1):
                for j in T.Parallel(8):
                    out[j] = x[j] * float(read())

        return scaled

    return lambda x: make()(x)


@tlt.jit
def applied(x, function):
    x: T.Tensor((8,))
    out = T.empty((8,))
    with T.Kernel(1):
        for j in T.Parallel(8):
            out[j] = function(x[j])
    return out


class Settings:
    def __init__(self, gain):
        self.gain = gain


def set_global(value):
    global GAIN
    GAIN = value


def setter(owner, name):
    return functools.partial(setattr, owner, name)


# Each gives a function that reads 2, and one that changes what that reads.


def a_global():
    return lambda: GAIN, set_global


def a_cell():
    gain = 2.0

    def write(value):
        nonlocal gain
        gain = value

    return lambda: gain, write


def a_module():
    module = types.ModuleType("settings")
    module.gain = 2.0
    return lambda: module.gain, setter(module, "gain")


def an_import():
    def read():
        from test_jit_staleness import GAIN

        return GAIN

    return read, set_global


def a_macro():
    @T.macro
    def read():
        return GAIN

    return read, set_global


def a_partial_of_a_table_of_helpers():
    table = {"gain": lambda: GAIN}
    return functools.partial(lambda name: table[name](), "gain"), set_global


def a_replaced_helper():
    holder = types.SimpleNamespace(helper=lambda: 2.0)
    return lambda: holder.helper(), lambda value: setattr(holder, "helper", lambda: value)


def a_default():
    def read(gain=2.0):
        return gain

    return read, lambda value: setattr(read, "__defaults__", (value,))


def a_threads_own():
    local = threading.local()
    local.gain = 2.0
    return lambda: local.gain, setter(local, "gain")


def a_bound_getter():
    table = {"gain": 2.0}
    return functools.partial(table.get, "gain"), functools.partial(table.__setitem__, "gain")


def a_weak_reference():
    settings = Settings(2.0)
    reference = weakref.ref(settings)
    return lambda: reference().gain, setter(settings, "gain")


def a_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=1.0)

    def write(value):
        optimizer.param_groups[0]["lr"] = value
        optimizer.step()
        scheduler.step()

    return lambda: scheduler.get_last_lr()[0], write


def containers():
    table = {"layers": [(1, {"gain": 2.0})]}
    inner = table["layers"][0][1]
    return lambda: table["layers"][0][1]["gain"], functools.partial(inner.__setitem__, "gain")


def an_instance_that_hides_its_class():
    class Config:
        gain = 2.0

    config = Config()
    return lambda: config.gain, setter(config, "gain")


def a_base_class():
    class Base:
        gain = 2.0

    config = type("Config", (Base,), {})()
    return lambda: config.gain, setter(Base, "gain")


def a_property_of_a_slot():
    class Config:
        __slots__ = ("_gain",)
        gain = property(lambda self: self._gain)

    config = Config()
    config._gain = 2.0
    return lambda: config.gain, setter(config, "_gain")


def a_callable_object():
    class Reader:
        def __call__(self):
            return self.own() * GAIN

        @staticmethod
        def own():
            return 1

    return Reader(), set_global


def a_constructor():
    class Config:
        def __init__(self):
            self.gain = GAIN

    return lambda: Config().gain, set_global


def a_name_that_is_put_together():
    config = types.SimpleNamespace(gain_1=2.0)
    return lambda n=1: getattr(config, f"gain_{n}"), setter(config, "gain_1")


def an_attribute_that_appears():
    config = types.SimpleNamespace()
    return lambda: getattr(config, "gain", 2.0), setter(config, "gain")


def a_dataclass_as_a_dictionary():
    config = dataclasses.make_dataclass("Config", ["gain"])(2.0)
    return lambda: sum(dataclasses.asdict(config).values()), setter(config, "gain")


def a_member_of_an_enumeration():
    kinds = enum.Enum("Kind", {"TWO": 2.0, "THREE": 3.0})
    held = [kinds.TWO]
    return lambda: held[0].value, lambda value: held.__setitem__(0, kinds(value))


def a_buffer_of_a_layer():
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].register_buffer("gain", torch.tensor(2.0))
    return lambda: model[0].gain.item(), lambda value: model[0].gain.data.fill_(value)


def a_large_tensor():
    table = torch.full((1000,), 2.0)
    return lambda: table.tolist()[7], table.fill_


def the_environment():
    return lambda: os.getenv("TEST_GAIN"), lambda value: os.environ.update(TEST_GAIN=str(value))


SOURCES = [
    *(a_global, a_cell, a_module, an_import, a_macro, a_partial_of_a_table_of_helpers),
    *(a_replaced_helper, a_default, containers, an_instance_that_hides_its_class, a_base_class),
    *(a_property_of_a_slot, a_callable_object, a_constructor, a_name_that_is_put_together),
    *(an_attribute_that_appears, a_dataclass_as_a_dictionary, a_member_of_an_enumeration),
    *(a_buffer_of_a_layer, a_large_tensor, the_environment, a_threads_own, a_bound_getter),
    *(a_weak_reference, a_scheduler),
]


@pytest.fixture
def traces(monkeypatch):
    """The names of the programs that the test has traced."""
    names, build = [], tlt.JITKernel.__init__

    def counted(self, program, *options):
        names.append(program.name)
        build(self, program, *options)

    monkeypatch.setattr(tlt.JITKernel, "__init__", counted)
    return names


@each("style", [eager, nested])
@each("source", SOURCES)
def test_a_changed_value_is_traced_again_and_an_unchanged_one_is_not(source, style, traces):
    read, write = source()
    kernel, x = style(read), torch.ones(8)
    assert [kernel(x)[0], kernel(x)[0], len(traces)] == [2, 2, 1]
    write(3.0)
    assert [kernel(x)[0], kernel(x)[0], len(traces)] == [3, 3, 2]


@each("style", [eager, nested])
@each("source", [a_global, a_cell, a_macro, containers, a_property_of_a_slot])
@on("cpu", "gpu")
def test_a_compiled_graph_follows_the_value(source, style, place):
    read, write = source()
    kernel, x = style(read), torch.ones(8, device=place.device)
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.compile(lambda x: kernel(x) + 1, fullgraph=True, backend=counter)
    for gain in (2.0, 2.0, 3.0, 3.0, 2.0):
        write(gain)
        assert model(x)[0] == gain + 1
    assert counter.frame_count == 2


@each("source", ["global", "attribute", "item", "cell"])
def test_a_value_that_the_compiled_function_itself_changes(source):
    config, table, cell = Settings(1.0), [1.0], 1.0
    kernel = eager(lambda: GAIN * config.gain * table[0] * cell / 2)

    def write(value):
        global GAIN
        nonlocal cell
        if source == "global":
            GAIN = 2 * value
        elif source == "attribute":
            config.gain = value
        elif source == "item":
            table[0] = value
        else:
            cell = value

    @torch.compile(backend="aot_eager")
    def model(x):
        write(3.0)
        y = kernel(x)
        write(2.0)
        return y + kernel(x)

    assert [model(torch.ones(8))[0] for _ in range(2)] == [5, 5]


def test_other_writes_and_a_checkpoint_leave_a_graph_whole():
    config, log = Settings(2.0), []
    kernel = eager(lambda: config.gain)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(x):
        config.last_input = x
        log.append(x)
        return checkpoint(lambda x: x * kernel(x.detach()), x, use_reentrant=False)

    x = torch.ones(8, requires_grad=True)
    model(x).sum().backward()
    assert x.grad.tolist() == [2] * 8


def test_a_compiled_graph_tells_two_closures_of_one_function_apart():
    def times(gain):
        return lambda value: value * gain

    model = torch.compile(lambda x, f: applied(x, f), fullgraph=True, backend="aot_eager")
    functions = [times(2.0), times(3.0)]
    functions += [functools.partial(each) for each in functions]
    assert [model(torch.ones(8), each)[0] for each in functions * 2] == [2, 3] * 4


@needs_new_dynamo
def test_a_lambda_that_a_compiled_function_makes():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(x):
        return applied(x, lambda value: value * GAIN)

    assert model(torch.ones(8))[0] == 2
    set_global(3.0)
    assert model(torch.ones(8))[0] == 3


def test_a_global_that_only_an_annotation_reads():
    @tlt.jit
    def cleared(x):
        x: T.Tensor((SIZE,))
        with T.Kernel(1):
            T.clear(x)

    for size in (8, 4):
        THIS.SIZE, x = size, torch.ones(size)
        cleared(x)
        assert not x.any()


def test_objects_that_cannot_be_inspected_are_known_by_identity(traces):
    class Secretive:
        def __getattribute__(self, name):
            raise KeyError(name)

    odd = [Secretive(), torch.ones(3).to_sparse(), torch.nn.LazyLinear(2).weight, iter([])]
    odd.append(odd)
    kernel = eager(lambda: len(odd))
    assert [kernel(torch.ones(8))[0], kernel(torch.ones(8))[0], len(traces)] == [5, 5, 1]


def test_a_log_that_the_function_only_adds_to_starts_no_trace():
    log = []
    kernel = eager(lambda: log.append("traced") or 2.0)
    for _ in range(3):
        kernel(torch.ones(8))
    assert len(log) == 1


def test_a_list_that_the_function_adds_to_and_reads_is_followed():
    log = []
    kernel = eager(lambda: log.append("traced") or len(log))
    assert [kernel(torch.ones(8))[0] for _ in range(3)] == [1, 2, 3]


def test_a_mutable_setting(traces):
    class Gain:
        def __call__(self, value):
            return value * self.factor

    gain, x = Gain(), torch.ones(8)
    for factor in (2.0, 3.0, 2.0):
        gain.factor = factor
        assert applied(x, gain)[0] == factor
        gain.calls = factor + len(traces)  # The kernel does not read it.
    assert len(traces) == 2


def test_a_list_that_changes_after_it_was_a_setting():
    @tlt.jit
    def filled(x, values):
        n = T.const("n")
        x: T.Tensor((n,))
        with T.Kernel(1):
            T.fill(x, values[0])

    values, x = [2.0], torch.zeros(8)
    filled(x, values)
    values[0] = 3.0
    filled(x[:4], [2.0])
    assert x.tolist() == [2] * 8
    filled(x, [-0.0])
    filled(x, [0.0])
    assert not x.signbit().any()


def test_a_training_step_does_not_trace_a_kernel_that_reads_a_shape(traces):
    layer = torch.nn.Linear(2, 500)
    kernel = eager(lambda: layer.weight.shape[1])
    for _ in range(3):
        assert kernel(torch.ones(8))[0] == 2
        layer.weight.detach().add_(1)
    assert len(traces) == 1


def test_a_tuned_kernel_follows_the_value_and_searches_only_for_new_programs():
    state = {"gain": 2.0, "unread": 0}

    @tlt.autotune(configs=[{"block": 4}, {"block": 8}], warmup=0, rep=0)
    @tlt.jit
    def filled(x, block):
        x: T.Tensor((8,))
        with T.Kernel(8 // block) as tile:
            T.fill(x[tile * block : (tile + 1) * block], state["gain"])

    x = torch.zeros(8)
    filled(x)
    state["unread"], launches = 1, tlt.stats().launches
    filled(x)
    assert tlt.stats().launches == launches + 1
    state["gain"] = 3.0
    filled(x)
    assert x.tolist() == [3] * 8


def test_inline_lambdas_share_a_kernel_by_their_closures(traces):
    def run(gain):
        return applied(torch.ones(8), lambda value: value * gain)[0]

    assert [run(gain) for gain in (2.0, 3.0) * 20] == [2, 3] * 20
    assert len(traces) == 2


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=needs_new_dynamo)])
def test_no_setting_is_kept_alive(is_compiled):
    class Model:
        def __call__(self, value):
            return value * self.weight.shape[0]

    def run(x, function):
        return applied(x, function)

    model = Model()
    model.weight = torch.ones(2)
    alive = weakref.ref(model), weakref.ref(model.weight)
    assert (torch.compile(run, backend="eager") if is_compiled else run)(torch.ones(8), model)[
        0
    ] == 2
    assert applied(torch.ones(8), lambda value, model=model: model(value))[0] == 2
    del model
    torch._dynamo.reset()
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_the_kernels_of_a_function_are_bounded_and_the_busy_one_stays(monkeypatch):
    monkeypatch.setattr(variants, "MOST_KERNELS", 4)

    @tlt.jit
    def filled(x, value):
        n = T.const("n")
        x: T.Tensor((n,))
        with T.Kernel(1):
            T.fill(x, value)

    busy, alive = filled.compile(value=-1, n=1), []
    for number in range(1, 20):
        alive.append(weakref.ref(filled.compile(value=number, n=1)))
        alive.append(weakref.ref(filled.compile(torch.ones(number), 0)))
        assert filled.compile(value=-1, n=1) is busy
    gc.collect()
    assert sum(each() is not None for each in alive) == 3
