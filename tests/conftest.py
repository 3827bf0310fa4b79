"""The suite's options, its sampling of sweeps, and the places where an operator is tested."""

import gc
import os
import random
import subprocess
import tempfile
from collections import defaultdict

import pytest
import torch

from support import rocm_releases
from support.helpers import CACHE_VARIABLE, PLACES, ROOT, Place
from tilelang_torch import _compiler
from tilelang_torch._base import tuning_file


def commit():
    """Each commit draws its own sample. A tree that has no history draws that of seed 0."""
    head = ["git", "-C", ROOT, "rev-parse", "--short=8", "HEAD"]
    return subprocess.check_output(head, text=True).strip() if (ROOT / ".git").exists() else "0"


def pytest_report_header(config):
    return f"sweeps: --sweep-seed {config.getoption('sweep_seed')}"


def pytest_addoption(parser):
    parser.addoption("--whole-sweeps", action="store_true", help="run every case, not a sample")
    parser.addoption("--nvidia", default="sm_90a", help="the target to simulate in place of sm_90a")
    parser.addoption("--amd", default="gfx942", help="the target to simulate in place of gfx942")
    parser.addoption("--sweep-seed", default=commit(), help="draws another sample")
    parser.addoption(
        "--rocm",
        default=f"{rocm_releases.OLDEST},{rocm_releases.NEWEST}",
        help="the releases for the fixture `rocm`, or `all`",
    )
    parser.addoption(
        "--require-tools", action="store_true", help="fail a test that lacks a compiler or a model"
    )


def pytest_configure(config):
    # One cold cache, which the workers inherit and share.
    if CACHE_VARIABLE not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tilelang-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ[CACHE_VARIABLE] = folder.name
    os.environ[tuning_file.VARIABLE] = f"{os.environ[CACHE_VARIABLE]}/no tuning"
    _compiler.forget_tuned_configurations()  # Those of whoever runs the tests.
    # On the tests' shapes, a simulated kernel takes longer to optimise than to run.
    os.environ.setdefault("TILELANG_TORCH_SIMULATOR_OPTIMIZE", "0")
    gc.set_threshold(100_000)  # Frequent collections are slow among PyTorch's many objects.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_generate_tests(metafunc):
    """A test that has the fixture `rocm` runs for each release, unless it names its own."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "rocm" in metafunc.fixturenames and not any(mark.args[0] == "rocm" for mark in marks):
        metafunc.parametrize("rocm", chosen_releases(metafunc.config), indirect=True)


def chosen_releases(config):
    known, given = list(rocm_releases.RELEASES), config.getoption("rocm")
    names = known if given == "all" else given.split(",")
    if not set(names) <= set(known):
        raise pytest.UsageError(f"--rocm is {given}. Give `all`, or some of {','.join(known)}.")
    return names


def pytest_itemcollected(item):
    """Marks what a test needs. Its fixtures show that."""
    if "transformers" in item.fixturenames or item.get_closest_marker("model"):
        item.add_marker("model")
    elif "lacking" in item.fixturenames:
        item.add_marker("tools")
    elif not item.get_closest_marker("gpu"):
        item.add_marker("bare")


def pytest_collection_modifyitems(config, items):
    """Samples each sweep. A real GPU is fast and rarely at hand, so it runs every case."""
    if config.getoption("whole_sweeps"):
        return
    groups = defaultdict(list)
    for item in items:
        sweep = item.get_closest_marker("sweep")
        if sweep and not item.get_closest_marker("gpu"):
            values = [str(item.callspec.params[name]) for name in sweep.kwargs["per"]]
            groups[sweep.kwargs["keep"], item.originalname, " ".join(values)].append(item)
    left_out = set()
    for (keep, *name), group in groups.items():
        random.Random(f"{config.getoption('sweep_seed')} {name}").shuffle(group)
        left_out.update(group[keep:])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # The modules and the tests stay to the end, so no collection need visit them.


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def lacking(request):
    """Call it with the reason when a compiler or a model is absent."""
    return pytest.fail if request.config.getoption("require_tools") else pytest.skip


@pytest.fixture
def nvrtc(lacking):
    """Its name."""
    try:
        return _compiler.toolchain("sm_90a").name
    except RuntimeError as error:
        lacking(str(error))


@pytest.fixture
def use_rocm(monkeypatch, lacking):
    """Call it with a release's name, to compile with that LLVM. It gives the `Release`."""

    def use(name):
        release = rocm_releases.RELEASES[name]
        if not release.is_installed:
            lacking(f"ROCm {name}'s LLVM needs `python tests/support/rocm_releases.py {name}`")
        for variable, value in release.settings().items():
            monkeypatch.setenv(variable, value)
        return release

    return use


@pytest.fixture
def rocm(request, use_rocm):
    """Each release that --rocm names, as the compiler for AMD's targets."""
    return use_rocm(request.param)


@pytest.fixture
def transformers(lacking):
    try:
        import transformers
    except ModuleNotFoundError:
        lacking("transformers is not installed")
    return transformers


@pytest.fixture(params=PLACES)
def place(request):
    """The CPU, each simulated GPU and a real GPU. Parametrise it with `on(...)` for fewer."""
    option = {"sm_90a": "nvidia", "gfx942": "amd"}.get(request.param)
    place = Place(request.config.getoption(option) if option else request.param)
    if place.name == "gpu" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    with place.entered():
        yield place
    if place.name == "gpu":
        torch.cuda.empty_cache()  # The workers share one card.
