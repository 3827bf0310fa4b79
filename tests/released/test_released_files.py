"""The release's operators, exported programs, tuning file and bundle."""

import gc
import json
import runpy
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tilelang_torch as tlt
from released import calls
from released.calls import DATA
from support.helpers import CACHE_VARIABLE, each, our_kernels, output_of, start_script
from support.processes import run_alone

SCHEMAS = [torch._C.parse_schema(line) for line in (DATA / "schemas.txt").read_text().splitlines()]
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4, check_dtype=False)

# ---- Exported programs ----


def described(arguments):
    def alias(info):
        return info and (info.is_write, info.before_set)

    return [
        (str(each.real_type), each.name, each.kwarg_only, alias(each.alias_info))
        + (each.default_value,) * each.has_default_value()
        for each in arguments
    ]


@pytest.mark.parametrize("released", SCHEMAS, ids=lambda schema: schema.name)
def test_a_schema_has_only_gained_arguments_with_defaults_at_its_end(released):
    present = getattr(torch.ops.tilelang, released.name.partition("::")[2]).default._schema
    count = len(released.arguments)
    assert described(present.arguments[:count]) == described(released.arguments)
    assert all(each.has_default_value() for each in present.arguments[count:])
    assert described(present.returns) == described(released.returns)


def test_the_exported_programs_hold_every_operator():
    archives = b"".join(path.read_bytes() for path in DATA.glob("*.pt2"))  # Not compressed.
    names = [schema.name.replace("::", ".") for schema in SCHEMAS]
    assert [name for name in names if f"torch.ops.{name}.default".encode() not in archives] == []


@each("name", calls.EXPORTED)
def test_an_exported_program_equals_plain_pytorch(name):
    call, program = calls.EXPORTED[name], torch.export.load(DATA / f"{name}.pt2").module()
    inputs = call.inputs()
    wide = [x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True) for x in inputs]
    before = tlt.stats()
    with calls.group_of_one():
        results = program(*inputs)
    counter = "fallbacks" if name == "fallback" else "launches"
    assert getattr(tlt.stats(), counter) > getattr(before, counter)
    assert_close(results, tuple(call.plain(*wide)))
    assert_close([x.double() for x in inputs], wide)  # A cache is written.


def test_an_exported_program_that_names_a_users_kernel_by_a_hash():
    model = torch.export.load(DATA / "launch_by_digest.pt2").module()
    x = torch.ones(3, 16)
    with pytest.raises(RuntimeError, match="that this process has not traced"):
        model(x)
    runpy.run_path(str(DATA / "exported_kernel.py"))["shifted"].compile()
    gc.collect()
    assert torch.equal(model(x), x + 1.5)
    assert torch.equal(torch.compile(model, backend="aot_eager")(x), x + 1.5)


# ---- The tuning file ----


def check_tuned_calls():
    from tilelang_torch._base.ranking import task_of

    entries = json.loads((DATA / "tuning.json").read_text())["entries"]
    assert len(entries) == len(calls.TUNED_TARGETS) * len(calls.TUNED_OPERATORS)
    for entry in entries:
        call = partial(calls.tuned_call, entry["operator"], getattr(torch, entry["dtype"]))
        with calls.running_as(entry["target"]):
            assert task_of(call).chosen().items() >= entry["configuration"].items(), entry
        if entry["target"] == "generic":
            with our_kernels():
                assert_close(call(), call(torch.matmul, F.scaled_dot_product_attention))


def test_each_entry_of_a_tuning_file_steers_its_call():
    script = f"""
        import sys
        sys.path.append({str(DATA.parents[1])!r})
        from released.test_released_files import check_tuned_calls
        check_tuned_calls()
    """
    output_of(
        start_script(script, TILELANG_TORCH_TUNING_FILE=DATA / "tuning.json", **calls.ON_ANY_CPU)
    )


# ---- The bundle ----


@pytest.fixture
def bundle(tmp_path):
    """Only its owner can write it, whatever the checkout allows."""
    folder = shutil.copytree(DATA / "bundle", tmp_path / "bundle")
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    return folder


def check_bundled_call():
    assert_close(*calls.bundled_call())
    return tlt.stats().compiles, tlt.stats().disk_hits


def serve(bundle, has_compiler):
    settings = {"TILELANG_TORCH_BUNDLE": bundle, CACHE_VARIABLE: "/dev/null/cache"}
    if not has_compiler:
        settings |= {"TILELANG_TORCH_CXX": "", "PATH": "/nowhere"}
    return run_alone(check_bundled_call, **settings, **calls.ON_ANY_CPU)


def warm(bundle):
    with tlt.warm(bundle, "generic", processors=1):
        calls.bundled_call()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_kernels_of_a_bundle_are_compiled_again(bundle):
    assert serve(bundle, has_compiler=True) == (1, 0)
    with pytest.raises(RuntimeError, match=r"no kernels of this release\. Add them with `warm`"):
        serve(bundle, has_compiler=False)


def test_warming_adds_to_a_bundle_and_keeps_what_the_release_needs(bundle):
    released = files_in(bundle)
    warm(bundle)
    assert serve(bundle, has_compiler=False) == (0, 1)
    assert files_in(bundle).items() > released.items()


def test_a_released_kernel_is_not_run_even_under_a_present_name(bundle):
    warm(bundle)
    (released,), (present,) = bundle.glob("kernels/*/build"), bundle.glob("kernels-*/*/build")
    released.replace(present)
    with pytest.raises(RuntimeError, match="is damaged"):
        serve(bundle, has_compiler=False)
