"""The accuracy rule passes right results, and notices small faults in a few rows."""

import math
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

from support.helpers import DTYPES, HALF_DTYPES, each, flash_attn
from support.oracle import rounding_terms, with_gradients
from tilelang_torch._base.accuracy import check_against, check_gradients, check_result
from tilelang_torch._families.attention import formulas
from tilelang_torch._families.attention.formulas import plain_attention

LENGTH = 600
causal = partial(plain_attention, is_causal=True)


@cache
def training(dtype, steepness=1):
    """The inputs, and the result and gradients: ours, the plain formula's and float64's."""
    torch.manual_seed(0)
    q, k, v, grad_out = torch.randn(4, 1, 2, LENGTH, 64).to(dtype)
    inputs = q * steepness, k, v
    wide = [tensor.double() for tensor in (*inputs, grad_out)]
    ours = with_gradients(partial(flash_attn, is_causal=True), inputs, grad_out)
    plain, exact = (
        with_gradients(causal, inputs, grad_out),
        with_gradients(causal, wide[:3], wide[3]),
    )
    terms = formulas.rounding_terms(wide[3], exact[0], *wide[:2], is_causal=True)
    return (*inputs, grad_out), ours, plain, exact, terms


def judge(results, plain, exact, terms):
    accuracies = check_gradients(results[1:], plain[1:], exact[1:], terms)
    return max(each.share for each in [check_result(results[0], plain[0], exact[0]), *accuracies])


def without_own_keys(out, inputs):
    seen = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(-1)
    out[..., -100:, :] = plain_attention(*(x.float() for x in inputs[:3]), seen)[..., -100:, :]


# Each spoils one of the result, dQ, dK and dV.
FAULTS = {
    "the last rows miss their own key": (0, without_own_keys),
    "one row is 8% too large": (0, lambda out, _: out[0, 0, -1].mul_(1.08)),
    "one element is NaN": (0, lambda out, _: out[0, 1, 7, 3].fill_(math.nan)),
    "one element is infinite": (0, lambda out, _: out[0, 1, 7, 3].fill_(math.inf)),
    "the last rows of dQ are 8% too small": (1, lambda dq, _: dq[..., -8:, :].mul_(0.92)),
    "the last keys have no dK": (2, lambda dk, _: dk[..., -8:, :].zero_()),
    "the last keys have no dV": (3, lambda dv, _: dv[..., -8:, :].zero_()),
}


@each("fault", FAULTS)
@each("dtype", DTYPES)
def test_a_fault_in_rows_of_small_values_is_noticed(dtype, fault):
    inputs, ours, *references = training(dtype)
    assert judge(ours, *references) <= 1
    spoilt, (index, spoil) = [tensor.clone() for tensor in ours], FAULTS[fault]
    spoil(spoilt[index], inputs)
    name = f"gradient {index - 1}" if index else "the result"
    with pytest.raises(AssertionError, match=rf"error of {name} is .* in row \[0, .* rule allows"):
        judge(spoilt, *references)


@each("dtype", HALF_DTYPES)
def test_fused_gradients_of_almost_one_hot_rows_pass(dtype):
    (*inputs, grad_out), ours, *references = training(dtype, steepness=8)
    attention = partial(F.scaled_dot_product_attention, is_causal=True)
    assert judge(ours, *references) <= 1
    assert judge(with_gradients(attention, inputs, grad_out), *references) <= 1


def test_only_the_term_for_the_rounded_output_allows_a_gradient_that_should_be_zero():
    """With one key, the plain formula's dQ and dK are exactly zero."""
    q, k, v, grad_out = torch.randn(4, 1, 1, 1, 64, dtype=torch.float64)
    zeros = [torch.zeros_like(q, dtype=torch.bfloat16)] * 2
    slip = (v * grad_out).norm() * 2**-9 / 8  # Half an epsilon on each product, and the scale.
    results, exact = [(slip * k).bfloat16(), (slip * q).bfloat16()], [q * 0, k * 0]
    terms = formulas.rounding_terms(grad_out, v, q, k)[:2]
    shares = [accuracy.share for accuracy in check_gradients(results, zeros, exact, terms)]
    assert shares == pytest.approx([0.25, 0.25], rel=0.01)
    with pytest.raises(AssertionError):
        check_gradients(results, zeros, exact)


def test_the_terms_are_the_gradient_of_signed_log_sum_exps():
    q, grad_out = torch.randn(2, 2, 4, 9, 16, dtype=torch.float64)
    k, v = torch.randn(2, 2, 2, 12, 16, dtype=torch.float64)
    mask = torch.randn(4, 1, 12, dtype=torch.float64)
    options = {"softcap": 2.0, "is_causal": True, "diagonal": 3, "scale": 0.4}
    formula = partial(plain_attention, **options)
    closed = formulas.rounding_terms(grad_out, formula(q, k, v, mask), q, k, mask, **options)
    drawn = rounding_terms(formula, (q, k, v, mask), grad_out, draws=500)
    torch.testing.assert_close(closed, drawn, rtol=0.1, atol=0)


def test_the_allowance_of_a_row():
    exact = torch.tensor([[3.0, 4.0], [0.0, 1.0]], dtype=torch.float64)
    plain, result = exact.half(), exact.half()
    plain[1, 0], result[1, 0] = 0.25, 0.5
    assert check_result(result, plain, exact) == (0.5, 3 * 0.25 + 2**-10 * (1 + 3))
    assert check_result(result.float(), plain.float(), exact).allowed == 0.75 + 1e-5 * 4


def test_an_overflow_of_the_plain_formula_allows_nothing():
    exact = torch.ones(2, 4, dtype=torch.float64)
    with pytest.raises(AssertionError, match="2 of 2 rows"):
        check_result(2 * exact.half(), math.inf * exact.half(), exact)


@each("shape", [(), (0,), (3, 0), (0, 3), (2, 3)])
def test_zeros_of_any_shape_pass(shape):
    zeros = torch.zeros(shape)
    assert check_result(zeros, zeros, zeros.double()).share == 0


def test_another_shape_or_dtype_fails():
    ones = torch.ones(2, 3)
    for wrong in (ones[:1], ones.half()):
        with pytest.raises(AssertionError, match="and should be"):
            check_result(wrong, ones, ones.double())


# ---- With only one reference ----


@each("fault", [fault for fault, (index, _) in FAULTS.items() if index != 1])
@each("dtype", DTYPES)
def test_one_reference_in_any_dtype_shows_the_faults(dtype, fault):
    inputs, ours, plain, exact, _ = training(dtype)
    index, spoil = FAULTS[fault]
    spoilt = ours[index].clone()
    spoil(spoilt, inputs)
    for reference in (plain[index], exact[index].float()):
        assert check_against(ours[index], reference).share <= 1
        with pytest.raises(AssertionError, match="the rule allows"):
            check_against(spoilt, reference)


def test_what_is_not_finite_must_be_as_in_the_one_reference():
    reference = torch.tensor([1, math.inf, math.nan])
    assert check_against(reference.half(), reference).error == 0
    for wrong in ([1, -math.inf, math.nan], [1, math.inf, 0], [2, math.inf, math.nan]):
        with pytest.raises(AssertionError):
            check_against(torch.tensor(wrong), reference)


def test_integers_must_equal_the_one_reference():
    reference = torch.tensor([2**60, 5])
    assert check_against(reference.clone(), reference).error == 0
    with pytest.raises(AssertionError):
        check_against(torch.tensor([2**60 + 1, 5]), reference)
