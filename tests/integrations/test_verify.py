"""`verify=True` checks every result of every operator."""

import logging
from functools import partial

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import each, gemm, on
from support.language_models import integers
from tilelang_torch._base import references
from tilelang_torch._families.gemm.operators import scaled_gemm


def product(place, activation=None, is_gated=False, trains=False):
    a, residual = place.randn(2, 40, 72)
    b, up = place.randn(2, 72, 72) / 8
    bias, up_bias = place.randn(2, 72)
    gate = (up, up_bias) if is_gated else ()
    out = gemm(a.requires_grad_(trains), b, bias, activation, residual, *gate)
    if trains:
        out.backward(residual)


def float8_product(place, out_dtype=torch.float32, k=128, **options):
    is_mi300 = place.name == "gpu" and "gfx942" in torch.cuda.get_device_properties(0).gcnArchName
    dtype = torch.float8_e4m3fnuz if place.name == "gfx942" or is_mi300 else torch.float8_e4m3fn
    a, b = place.randn(2, 48, k, dtype=dtype)
    scales = place.randn(48, 1, dtype=torch.float32).abs()
    scaled_gemm(a, b.T, scales, scales.T, place.randn(48), out_dtype, **options)


def training(place):
    inputs = *place.randn(3, 2, 2, 40, 64), place.randn(40, 40), place.randn(2)
    q, k, v, mask, sinks = (tensor.requires_grad_() for tensor in inputs)
    torch.ops.tilelang.flash_attn(q, k, v, mask, sinks=sinks).backward(torch.randn_like(q))


def decoding(place, paged=False):
    q, (k, v) = place.randn(2, 3, 4, 64), place.randn(2, 2, 3, 2, 64)
    caches, angles = place.randn(2, 4, 16 if paged else 32, 2, 64), 3 * place.randn(32, 8)
    layout = {"cache_batch_idx": [3, 1], "cache_leftpad": [2, 0]}
    layout = {"block_table": [[2, 0], [1, 3]]} if paged else layout
    tlt.flash_attn_with_kvcache(
        *(q, *caches, k, v, angles.cos(), angles.sin(), integers([15, 29], place)),
        **{name: integers(values, place) for name, values in layout.items()},
        causal=paged,
        rotary_interleaved=paged,
        sinks=place.randn(4),
    )


def plain_decoding(place):
    tlt.flash_attn_with_kvcache(place.randn(2, 1, 4, 64), *place.randn(2, 2, 50, 2, 64))


ATTENTION = {
    "flash_attn_forward": ["out", "the log-sum-exp"],
    "flash_attn_backward": ["dq", "dk", "dv", "dmask"],
    "flash_attn_sinks_backward": ["dsinks"],
}
STEP = ["out", "the log-sum-exp", "the appended k", "the appended v"]
# Each call, with the results of each operator that it runs.
CALLS = {
    "gemm": (partial(product, activation="relu", is_gated=True), {"gemm": ["the result"]}),
    "gelu in training": (
        partial(product, activation="gelu", trains=True),
        {"gemm_forward": ["the result", "product"], "gemm": ["the result"]},
    ),
    "SwiGLU in training": (
        partial(product, activation="silu", is_gated=True, trains=True),
        {"gemm_forward": ["the result", "product", "up_product"], "gemm": ["the result"]},
    ),
    "scaled_gemm": (float8_product, {"scaled_gemm": ["the result"]}),
    "8-bit result": (partial(float8_product, out_dtype=None), {"scaled_gemm": ["the result"]}),
    "attention": (training, ATTENTION),
    "decoding": (decoding, {"flash_attn_with_kvcache": STEP}),
    "paged decoding": (partial(decoding, paged=True), {"flash_attn_with_kvcache": STEP}),
    "decoding with no new keys": (plain_decoding, {"flash_attn_with_kvcache": STEP[:2]}),
}


def verified(caplog):
    records = (record for record in caplog.records if record.name == "tilelang_torch")
    return {record.args[0].removeprefix("tilelang::") for record in records}


def test_every_operator_with_a_kernel_of_ours_has_a_reference():
    with_kernels = {
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("tilelang::")
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    }
    with_kernels.remove("tilelang::flash_attn")  # It is checked as flash_attn_forward.
    assert with_kernels == {operator.name() for operator in references.REFERENCES}


@pytest.mark.sweep(keep=2, per=["place"])
@each("name", CALLS)
def test_right_results_pass(place, name, caplog):
    caplog.set_level(logging.INFO, "tilelang_torch")
    call, operators = CALLS[name]
    with tlt.enabled(verify=True):
        call(place)
    assert verified(caplog) == set(operators)


@on("cpu", "gpu")
def test_sinks_with_less_weight_than_the_sums_can_show_pass(place, caplog):
    caplog.set_level(logging.INFO, "tilelang_torch")
    q, k, v, grad_out = place.randn(4, 1, 4, 200, 64, dtype=torch.float32)
    sinks = torch.linspace(-1, 15, 4, device=place.device)
    with tlt.enabled(verify=True):
        torch.ops.tilelang.flash_attn(10 * q, k.requires_grad_(), v, sinks=sinks).backward(grad_out)
    assert verified(caplog) == {"flash_attn_forward", "flash_attn_backward"}


@each("fast", [False, True])
@each("k", [32, 512, 16384])
@on("gpu")
def test_the_narrow_sums_of_8_bit_products_pass(place, k, fast, caplog):
    caplog.set_level(logging.INFO, "tilelang_torch")
    with tlt.enabled(verify=True):
        float8_product(place, k=k, use_fast_accum=fast)
    assert verified(caplog) == {"scaled_gemm"}


@pytest.mark.parametrize(
    ("name", "operator", "result"),
    [
        (name, operator, result)
        for name, (_, operators) in CALLS.items()
        for operator, results in operators.items()
        for result in results
    ],
)
@on("cpu")
def test_one_wrong_row_of_any_result_raises(place, name, operator, result, monkeypatch):
    def judge_of(subject, arguments, **unseen):
        def spoil_and_judge(results):
            tensors = [results] if isinstance(results, torch.Tensor) else list(results)
            if subject.name() == f"tilelang::{operator}":
                if result.startswith("the appended"):
                    arguments[1 if result.endswith("k") else 2].neg_()
                else:
                    tensor = tensors[CALLS[name][1][operator].index(result)]
                    row = tensor[(-1,) * (tensor.dim() - 1)]
                    row.copy_(-2 * row.float())
            return judge(results)

        judge = real_judge_of(subject, arguments, **unseen)
        return spoil_and_judge

    real_judge_of = references.judge_of
    monkeypatch.setattr(references, "judge_of", judge_of)
    message = rf"{operator}\(.* differs from PyTorch: the error of {result} is"
    with tlt.enabled(verify=True), pytest.raises(RuntimeError, match=message):
        CALLS[name][0](place)
