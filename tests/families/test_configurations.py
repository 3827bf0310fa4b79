"""Every configuration that the recommendation or the tuner can choose, on ragged little shapes."""

import contextlib

import pytest
import torch

from support.helpers import (
    DTYPES,
    HALF_DTYPES,
    amid_nan,
    check_attention,
    check_gemm,
    our_kernels_into_nan,
    place_parameters,
)
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._base.references import judge_of

TARGETS = {"cpu": _compiler.runnable_cpu_targets()[0], "gpu": "sm_90a"}
PLACES = ["cpu", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_90a", "gpu"]
HEAD_SIZES = [24, 64, 80, 128, 160, 192, 224, 256]
# Between them they are offered every tile and every knob's values.
PRODUCTS = [(1, 8192, 8192, 8192), (1, 512, 512, 1024), (1, 512, 16, 1024), (1, 8192, 32, 512)]


def cases(operator, shapes, kinds):
    """Each distinct configuration. Successive ones take the 16-bit dtypes in turn."""
    for place in PLACES:
        target, seen = TARGETS.get(place, place), set()
        for dtype, traits in kinds:
            for shape in shapes:
                task = _compiler.Task(operator, target, 132, str(dtype)[6:], shape, traits)
                size = shape[3] if operator.startswith("flash_attn") else None
                for candidate in ranking.candidates(task):
                    settings = dict(candidate.configuration)
                    key = dtype, str(traits), size, essence(settings)
                    if key in seen:
                        continue
                    seen.add(key)
                    own = HALF_DTYPES[len(seen) % 2] if dtype in HALF_DTYPES else dtype
                    name = "-".join(
                        map(str, [place, str(own)[6:], *traits, size, *settings.values()])
                    )
                    marks = place_parameters(place)[0].marks
                    yield pytest.param(place, task, settings, own, id=name, marks=marks)


def essence(settings):
    """A ring's depth, the blocks' order and a hint about registers leave the code's form alone."""
    alike = {"stages": 0, "band": 0, "waves_per_simd": 0, "xcd_order": 0}
    return str(settings | alike | {"splits": settings.get("splits", 1) > 1})


def each_configuration(operator, shapes, *more_traits):
    kinds = [(dtype, traits) for dtype in DTYPES[1:] for traits in (["aligned"], [])]
    kinds += [(torch.bfloat16, ["aligned", trait]) for trait in more_traits]
    parameters = list(cases(operator, shapes, kinds))
    names = "place", "task", "settings", "dtype"
    return pytest.mark.parametrize(names, parameters, indirect=["place"])


def forced(task, settings):
    return ranking.trial(_compiler.Trial(task, settings))


def laid_out(tensor, task):
    return amid_nan(tensor, offset=int("aligned" not in task.fields()["traits"]))


def sides_for(settings):
    """Three tiles leave a cluster of two with one over."""
    return (
        settings[name] * (3 if settings.get(cluster, 1) > 1 else 1) + 40 * (settings[name] < 64) - 8
        for name, cluster in (("block_m", "cluster_y"), ("block_n", "cluster_x"))
    )


@pytest.mark.sweep(keep=1, per=["place"])
@each_configuration("gemm", PRODUCTS)
def test_gemm(place, task, settings, dtype):
    m, n = sides_for(settings)
    k, form = 520, sum(settings.values()) // 16
    a = place.randn(k, m, dtype=dtype) if form % 4 == 1 else place.randn(m, k, dtype=dtype)
    b = place.randn(k, n, dtype=dtype) if form % 3 == 1 else place.randn(n, k, dtype=dtype)
    a, b = laid_out(a, task), laid_out(b, task)
    with forced(task, settings):
        check_gemm(
            a.T if form % 4 == 1 else a, b if form % 3 == 1 else b.T, place.randn(n, dtype=dtype)
        )


def check_grouped(task, settings, a, b, sizes):
    arguments = a, b, torch.tensor(sizes, device=a.device).cumsum(0, dtype=torch.int32)
    operator = torch.ops.tilelang.grouped_gemm.default
    with forced(task, settings), our_kernels_into_nan():
        out = operator(*arguments)
    judge_of(operator, arguments)(out)


@pytest.mark.sweep(keep=3, per=[])
@each_configuration("grouped_gemm", PRODUCTS)
def test_grouped_gemm(place, task, settings, dtype):
    m, n = sides_for(settings)
    sizes, by_rows = [3, 0, m + 9], sum(settings.values()) // 16 % 2
    a = laid_out(place.randn(sum(sizes) + 5, 200, dtype=dtype), task)
    b = laid_out(place.randn(3, *((200, n) if by_rows else (n, 200)), dtype=dtype), task)
    check_grouped(task, settings, a, b if by_rows else b.mT, sizes)


@pytest.mark.sweep(keep=3, per=[])
@each_configuration("grouped_sums", PRODUCTS)
def test_grouped_sums(place, task, settings, dtype):
    a, b = (laid_out(place.randn(285, side, dtype=dtype), task) for side in sides_for(settings))
    check_grouped(task, settings, a.T, b, [3, 0, 277])


def attention_inputs(place, task, queries, keys, dtype):
    size = task.fields()["shape"][3]
    shapes = (1, 2, queries, size), (1, 1, keys, size), (1, 1, keys, size)
    inputs = [laid_out(place.randn(*shape, dtype=dtype), task) for shape in shapes]
    masked = "mask_or_dropout" in task.fields()["traits"]
    return inputs, place.random_mask(queries, keys) if masked else None


@pytest.mark.sweep(keep=1, per=["place"])
@each_configuration(
    "flash_attn",
    [
        (heads, m, size, size)
        for size in [*HEAD_SIZES, 320, 512]
        for heads, m in ((64, 4096), (2, 4))
    ],
    "mask_or_dropout",
)
def test_forward(place, task, settings, dtype):
    clustered = settings.get("cluster_x", 1) > 1
    queries = 4 if settings.get("splits", 1) > 1 else settings["block_m"] * (1 + clustered) + 14
    inputs, mask = attention_inputs(place, task, queries, 2 * settings["block_n"] + 22, dtype)
    with forced(task, settings):
        check_attention(*inputs, attn_mask=mask, is_causal=not clustered and queries > 100)


@pytest.mark.sweep(keep=1, per=["place"])
@pytest.mark.parametrize("deterministic", [False, True])
@each_configuration(
    "flash_attn_backward", [(64, 4096, size, size) for size in HEAD_SIZES], "mask_or_dropout"
)
def test_backward(place, task, settings, dtype, deterministic):
    keys = min(2 * settings["block_n"] + 22, 150)
    inputs, mask = attention_inputs(place, task, 2 * settings["block_m"] + 18, keys, dtype)
    options = mask, 0.0, None, mask is None and deterministic, None, False
    # The forward is not the subject, and on the CPU its kernels are few and quick.
    with off_the_simulator():
        results = torch.ops.tilelang.flash_attn_forward(*inputs, *options)
    arguments = torch.randn_like(results[0]), *inputs, *results, *options, False, deterministic
    backward = torch.ops.tilelang.flash_attn_backward.default
    with forced(task, settings), our_kernels_into_nan():
        gradients = backward(*arguments)
    judge_of(backward, arguments)(gradients)


@contextlib.contextmanager
def off_the_simulator():
    target = _compiler.exchange_simulated_target(None)
    try:
        yield
    finally:
        _compiler.exchange_simulated_target(target)
