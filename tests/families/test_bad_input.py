"""Each error names the argument, its value and the remedy, and leaves the process usable."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import tilelang_torch as tlt
from support.helpers import (
    CACHE_VARIABLE,
    each,
    flash_attn,
    gemm,
    on,
    output_of,
    start_python,
    start_script,
)
from support.processes import run_alone
from tilelang_torch import _compiler


def raises(*parts, kind=RuntimeError):
    return pytest.raises(kind, match="(?s)" + ".*".join(map(re.escape, parts)))


def zeros(*shape, **kind):
    return torch.zeros(shape, **kind)


GOOD = (2, 4, 8, 16)


@pytest.mark.parametrize(
    ("q", "k", "v", "message"),
    [
        ((4, 8, 16), GOOD, GOOD, ["q has shape (4, 8, 16)", "Give it 4 dimensions"]),
        (GOOD, GOOD, (16,), ["v has shape (16,)", "Give it 4 dimensions"]),
        (GOOD, (3, 4, 8, 16), GOOD, ["k has shape (3, 4, 8, 16)", "same batch size"]),
        (GOOD, (2, 4, 8, 32), GOOD, ["k has shape (2, 4, 8, 32)", "same head size"]),
        (GOOD, GOOD, (2, 4, 9, 16), ["v has shape (2, 4, 9, 16)", "same length"]),
        (GOOD, GOOD, (2, 2, 8, 16), ["v has shape (2, 2, 8, 16)", "same number of heads"]),
        (GOOD, (2, 3, 8, 16), (2, 3, 8, 16), ["k has 3 heads and q has 4", "divides"]),
        (GOOD, (2, 0, 8, 16), (2, 0, 8, 16), ["k has 0 heads and q has 4", "divides"]),
        (GOOD, GOOD, (2, 4, 8, 513), ["v has head size 513", "limit is 512", "Use PyTorch"]),
        (*[(1, 1, 1, 513)] * 3, ["q has head size 513", "limit is 512", "Use PyTorch"]),
    ],
)
def test_attention_shapes(q, k, v, message):
    with raises("flash_attn: ", *message):
        flash_attn(zeros(*q), zeros(*k), zeros(*v))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(8,), (8, 4)], ["a has shape (8,)", "unsqueeze"]),
        ([(4, 8), ()], ["b has shape ()", "at least 2 dimensions"]),
        ([(4, 8), (4, 8)], ["a has shape (4, 8) and b has shape (4, 8)", "weight.T"]),
        ([(2, 4, 8), (3, 8, 4)], ["a has shape (2, 4, 8)", "(3, 8, 4)", "equal or 1"]),
        ([(4, 8), (8, 5), (4,)], ["bias has shape (4,)", "(4, 5)", "such as (5,)"]),
        ([(4, 8), (8, 5), (1, 4, 5)], ["bias has shape (1, 4, 5)", "broadcasts"]),
        ([(1,) * 9, (1, 1)], ["a has 9 dimensions", "limit is 8", "Flatten"]),
    ],
)
def test_gemm_shapes(shapes, message):
    with raises("gemm: ", *message):
        gemm(*(zeros(*shape) for shape in shapes))


def test_the_shapes_of_the_function():
    q, k = zeros(*GOOD), zeros(2, 2, 8, 16)
    with raises("query has shape (2, 4, 8, 16), key (2, 2, 8, 16)", "enable_gqa=True"):
        tlt.scaled_dot_product_attention(q, k, k)
    with raises("value (16,)", "at least 2 dimensions"):
        tlt.scaled_dot_product_attention(q, q, zeros(16))


def test_a_dimension_too_long_to_count():
    with raises("a has shape (1, 2147483648)", "limit", "Split"):
        gemm(zeros(1, 1).expand(1, 2**31), zeros(1, 1).expand(2**31, 1))


def test_a_result_too_large_for_memory():
    with raises("out of memory", "(1073741824, 1073741824)", "split"):
        gemm(zeros(1, 1).expand(2**30, 1), zeros(1, 1).expand(1, 2**30))


@each("dtype", [torch.float64, torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn])
def test_unsupported_dtypes(dtype):
    q, name = zeros(*GOOD, dtype=dtype), str(dtype).removeprefix("torch.")
    with raises(f"q has dtype {name}.", "Convert it to float16"):
        flash_attn(q, q, q)
    with raises(f"a has dtype {name}.", "Convert it to float16"):
        gemm(q, q.mT)


def test_mismatched_dtypes():
    q = zeros(*GOOD)
    with raises("v has dtype float16, but q has float32", "Convert"):
        flash_attn(q, q, q.half())
    with raises("bias has dtype bfloat16, but a has float32", "Convert"):
        gemm(q, q.mT, zeros(8).bfloat16())


def test_a_meta_tensor_among_real_ones():
    q = zeros(*GOOD)
    with raises("k is on meta", "Move them to one device"):
        flash_attn(q, q.to("meta"), q)
    with raises("b is on meta", "Move them to one device"):
        gemm(q, q.mT.to("meta"))


@on("gpu")
def test_mismatched_devices(place):
    q = place.randn(*GOOD)
    with raises("k is on cpu, but q is on cuda:0", "Move them to one device"):
        flash_attn(q, q.cpu(), q)
    with raises("b is on cuda:0, but a is on cpu", "Move them to one device"):
        gemm(q.cpu(), q.mT)


@pytest.mark.parametrize(
    "attention", [flash_attn, tlt.scaled_dot_product_attention], ids=["operator", "function"]
)
def test_masks_and_probabilities(attention):
    q = zeros(*GOOD)
    with raises("attn_mask has shape (8, 7)", "broadcasts to the scores' (2, 4, 8, 8)"):
        attention(q, q, q, zeros(8, 7))
    with raises("attn_mask has dtype float16", "Convert"):
        attention(q, q, q, zeros(8, 8).half())
    with raises("dropout_p is 1.5", "from 0 to 1"):
        attention(q, q, q, dropout_p=1.5)


def bad_calls():
    """Each is a change to a good call."""
    good, rank_3, rank_5 = zeros(*GOOD), zeros(4, 8, 16), zeros(3, *GOOD)

    def all_three(tensor):
        return {"query": tensor, "key": tensor, "value": tensor}

    def kv(*shape):
        return {"key": zeros(*shape), "value": zeros(*shape)}

    return {
        "a list for a tensor": {"key": [1.0]},
        "None for a tensor": {"value": None},
        "a number for a mask": {"attn_mask": 1.0},
        "an int for is_causal": {"is_causal": 1},
        "None for is_causal": {"is_causal": None},
        "an int for enable_gqa": {"enable_gqa": 1},
        "a string for scale": {"scale": "1"},
        "a vector for scale": {"scale": zeros(2)},
        "None for dropout_p": {"dropout_p": None},
        "an unknown keyword": {"softmax_scale": 1.0},
        "dropout above one": {"dropout_p": 1.1},
        "dropout below zero": {"dropout_p": -0.1},
        "vectors": all_three(zeros(16)),
        "scalars": all_three(zeros()),
        "integers": all_three(good.long()),
        "complex numbers": all_three(good.to(torch.complex64)),
        "float8": all_three(good.to(torch.float8_e4m3fn)),
        "two dtypes": {"value": good.half()},
        "float64 among float32": {"query": good.double()},
        "two devices": {"key": good.to("meta")},
        "two head sizes": {"key": zeros(2, 4, 8, 32)},
        "two lengths": {**all_three(rank_3), "value": zeros(1, 9, 16)},
        "two batch sizes": kv(3, 4, 8, 16),
        "fewer heads without enable_gqa": kv(2, 2, 8, 16),
        "heads that do not divide": {**kv(2, 3, 8, 16), "enable_gqa": True},
        "value heads that do not divide": {"value": zeros(2, 3, 8, 16), "enable_gqa": True},
        "more KV heads": {"query": zeros(2, 1, 8, 16), "enable_gqa": True},
        "groups without heads": {**all_three(zeros(8, 16)), "enable_gqa": True},
        "an integer mask": {"attn_mask": zeros(8, 8).long()},
        "a mask of another float": {"attn_mask": zeros(8, 8).half()},
        "a float64 mask": {"attn_mask": zeros(8, 8).double()},
        "a short mask": {"attn_mask": zeros(8, 7)},
        "a mask for each batch in the heads' place": {"attn_mask": zeros(2, 8, 8)},
        "a mask that adds a dimension": {"attn_mask": zeros(1, 2, 4, 8, 8)},
        "a mask that adds a dimension to three": {
            **all_three(rank_3),
            "attn_mask": zeros(2, 4, 8, 8),
        },
        "a mask that only the values fit": {"value": rank_5, "attn_mask": zeros(3, 1, 1, 8, 8)},
        "a mask with is_causal": {**all_three(rank_5), "attn_mask": zeros(8, 8), "is_causal": True},
        "a bias with is_causal": {"attn_mask": causal_lower_right(8, 8), "is_causal": True},
        "a bias of other lengths": {"attn_mask": causal_lower_right(5, 7)},
    }


@pytest.mark.parametrize("name", bad_calls())
def test_the_drop_in_raises_what_pytorch_raises(name):
    call = {**dict.fromkeys(["query", "key", "value"], zeros(*GOOD)), **bad_calls()[name]}
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as expected:
        F.scaled_dot_product_attention(**call)
    # PyTorch reports a dtype that it has no kernel for with this kind of RuntimeError.
    kind = RuntimeError if expected.type is NotImplementedError else expected.type
    before = tlt.stats()
    with pytest.raises(kind):
        tlt.scaled_dot_product_attention(**call)
    with tlt.enabled(), pytest.raises(kind):
        F.scaled_dot_product_attention(**call)
    assert tlt.stats() == before


def test_a_mask_with_a_batch_of_one_joins_rank_3_where_pytorch_lets_it():
    q, mask = torch.randn(4, 8, 16), torch.randn(1, 4, 8, 8)
    try:
        expected = F.scaled_dot_product_attention(q, q, q, mask)
    except RuntimeError:
        with raises("attn_mask has shape"):
            tlt.scaled_dot_product_attention(q, q, q, mask)
    else:
        torch.testing.assert_close(tlt.scaled_dot_product_attention(q, q, q, mask), expected)


def test_scale_is_not_positional():
    q = zeros(*GOOD)
    with pytest.raises(TypeError):
        tlt.scaled_dot_product_attention(q, q, q, None, 0.0, False, 1.0)


def test_targets_that_cannot_be_simulated():
    with raises("gfx1030", "gfx942"), tlt.simulate("gfx1030"):
        pass
    with raises("target is 'avx2'", "gfx942"), tlt.simulate("avx2"):
        pass


@pytest.mark.parametrize(
    ("target", "variable", "remedy"),
    [
        ("generic", "TILELANG_TORCH_CXX", "path of a compiler"),
        ("sm_90a", "TILELANG_TORCH_NVRTC", "path of libnvrtc"),
        ("gfx942", "TILELANG_TORCH_HIPRTC", "path of libhiprtc"),
        ("gfx942", "TILELANG_TORCH_HIP_COMPILER", "hiprtc or clang"),
    ],
)
def test_a_setting_that_names_no_compiler(monkeypatch, target, variable, remedy):
    monkeypatch.delenv("TILELANG_TORCH_HIP_COMPILER", raising=False)
    monkeypatch.setenv(variable, "no such thing")
    with raises(f"{variable} is 'no such thing'", remedy):
        _compiler.toolchain(target)


def test_the_simulators_level_changes_no_result_and_is_0_or_1():
    results = [run_alone(simulated_product, TILELANG_TORCH_SIMULATOR_OPTIMIZE=n) for n in (0, 1)]
    assert results[0] == results[1]
    with raises("TILELANG_TORCH_SIMULATOR_OPTIMIZE is 'fast'", "0 or 1"):
        run_alone(simulated_product, TILELANG_TORCH_SIMULATOR_OPTIMIZE="fast")


def simulated_product():
    a = torch.arange(64 * 64).view(64, 64).sin().bfloat16()
    with tlt.simulate("gfx942"):
        return gemm(a, a).tolist()


def test_a_missing_compiler_until_it_is_installed(tmp_path):
    script = """
        import os
        one, path = torch.ones(1, 1), os.environ["PATH"]
        os.environ["PATH"] = os.environ["TILELANG_TORCH_CACHE_DIR"]
        try:
            torch.ops.tilelang.gemm(one, one)
        except RuntimeError as error:
            print(error)
        os.environ["PATH"] = path
        print(torch.ops.tilelang.gemm(one, one))
    """
    output = output_of(start_script(script, TILELANG_TORCH_CXX="", **{CACHE_VARIABLE: tmp_path}))
    assert re.search(r"need a C\+\+ compiler.*Install one, or set TILELANG_TORCH_CXX", output)
    assert "tensor([[1.]])" in output


def test_an_old_pytorch():
    code = "import torch; torch.__version__ = '2.9.1+cpu'; import tilelang_torch"
    _, errors = start_python("-c", code).communicate()
    assert "needs PyTorch 2.10 or later, and this is 2.9.1+cpu. Upgrade" in errors
