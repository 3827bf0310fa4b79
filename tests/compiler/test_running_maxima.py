"""A running maximum may lag only where no result depends on its exact value."""

import math
import re

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on

ROWS, COLUMNS, STEPS = 64, 64, 6
LAGS = "`top` moves only when a weight would pass"

# What the kernel stores, from its maximum, its sum of weights and its weighted sum.
HARMLESS = {
    "ratio": lambda f, top, weights, total: total / weights,
    "log_sum_exp": lambda f, top, weights, total: top * 0.5 + f.log(weights),
    "unshifted": lambda f, top, weights, total: weights * f.exp(top * 0.5) / 1e9,
    "guarded": lambda f, top, weights, total: f.where(weights == 0, 0, total / weights),
    "squares": lambda f, top, weights, total: total * total / (weights * weights),
}
TELLING = {
    "maximum": lambda f, top, weights, total: top,
    "sum": lambda f, top, weights, total: weights,
    "epsilon": lambda f, top, weights, total: total / (weights + 0.5),
    "clamped": lambda f, top, weights, total: total / f.maximum(weights, weights * 0 + 2),
    "other_scale": lambda f, top, weights, total: top + f.log(weights),
    "square": lambda f, top, weights, total: total / (weights * weights),
    "compared": lambda f, top, weights, total: f.where(top > 9, total / weights, 0),
}


class InKernel:
    exp, log, where, maximum = map(staticmethod, (T.exp, T.log, T.if_then_else, T.max))


@tlt.jit
def softmax_rows(x, result, flaw=None, dtype="float16"):
    x: T.Tensor((STEPS, ROWS, COLUMNS), T.float32)
    out = T.empty((ROWS,), T.float32)
    with T.Kernel(1, threads=128):
        scores = T.alloc_fragment((ROWS, COLUMNS), T.float32)
        rounded = T.alloc_fragment((ROWS, COLUMNS), dtype)
        top, old, weights, total = [T.alloc_fragment(ROWS, T.float32) for _ in range(4)]
        T.fill(top, -T.infinity(T.float32))
        T.clear(weights)
        T.clear(total)
        for step in T.Pipelined(STEPS, num_stages=2):
            T.copy(x[step, :, :], scores)
            T.copy(top, old)
            T.reduce_max(scores, top, dim=1, clear=False)
            for i in T.Parallel(ROWS):
                weights[i] *= T.exp((old[i] - top[i]) * 0.5)
                if flaw != "unscaled":
                    total[i] *= T.exp((old[i] - top[i]) * 0.5)
            for i, j in T.Parallel(ROWS, COLUMNS):
                rounded[i, j] = T.exp((scores[i, j] - top[i]) * 0.5 + (9 if flaw == "large" else 0))
                scores[i, j] = rounded[i, j]
            T.reduce_sum(scores, weights, dim=1, clear=False)
            for i, j in T.Parallel(ROWS, COLUMNS):
                scores[i, j] *= j
            T.reduce_sum(scores, total, dim=1, clear=False)
        for i in T.Parallel(ROWS):
            out[i] = result(InKernel, top[i], weights[i], total[i])
    return out


def expected(x, result, flaw):
    top, weights, total = torch.full((ROWS,), -math.inf), 0, 0
    for scores in x.double().cpu():
        old, top = top, top.maximum(scores.amax(1))
        decay = ((old - top) * 0.5).exp()
        new = ((scores - top[:, None]) * 0.5 + 9 * (flaw == "large")).exp()
        weights = weights * decay + new.sum(1)
        total = total * (1 if flaw == "unscaled" else decay) + new @ torch.arange(COLUMNS).double()
    return result(torch, top, weights, total).float()


def check(place, result, flaw=None):
    """Some rows' maxima rise by less than the slack in each step, and some by far more."""
    rises = torch.arange(STEPS)[:, None, None] * torch.logspace(-1, 1.3, ROWS)[:, None]
    x = (torch.randn(STEPS, ROWS, COLUMNS) + rises).to(place.device)
    found = softmax_rows(x, result, flaw).cpu()
    torch.testing.assert_close(found, expected(x, result, flaw), rtol=2e-3, atol=0)


def report_of(result, flaw=None, dtype="float16"):
    x = torch.empty(STEPS, ROWS, COLUMNS)
    return softmax_rows.compile(x, result, flaw, dtype).explain("sm_90a").report


@each("name", HARMLESS)
def test_it_lags_where_that_cannot_show(name):
    assert LAGS in report_of(HARMLESS[name])


@pytest.mark.parametrize(
    ("name", "flaw"),
    [*((name, None) for name in TELLING), ("ratio", "unscaled"), ("ratio", "large")],
)
def test_the_report_names_the_line_that_needs_it_exact(name, flaw):
    report = report_of((HARMLESS | TELLING)[name], flaw)
    assert LAGS not in report
    assert re.search(
        r"declined to let `top` lag .*maxima.py:\d+: this needs its exact value", report
    )


def test_a_large_weight_is_safe_in_bfloat16():
    assert LAGS in report_of(HARMLESS["ratio"], "large", "bfloat16")


@pytest.mark.sweep(keep=1, per=["place"])
@pytest.mark.parametrize(
    ("name", "flaw"),
    [*((name, None) for name in HARMLESS | TELLING), ("ratio", "unscaled"), ("ratio", "large")],
)
@on("gfx942", "sm_90a", "gpu")
def test_the_result_is_that_of_the_exact_maximum(place, name, flaw):
    check(place, (HARMLESS | TELLING)[name], flaw)
