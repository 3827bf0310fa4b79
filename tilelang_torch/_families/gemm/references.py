"""How the products' results are judged."""

import torch

from ..._base.library import Call
from ..._base.references import Precision, Reference, Results
from .formulas import plain_fused_gemm, plain_gemm, plain_grouped_gemm, plain_scaled_gemm
from .operators import gemm, gemm_forward, grouped_gemm, has_block_scales, scaled_gemm

# Hopper's matrix cores keep about 14 bits of a sum of 8-bit products. A step has this many.
NARROW_SUM_LENGTH, NARROW_SUM_PRECISION = 512, 2**-9


def _gemm(call: Call, precision: Precision) -> Results:
    inputs = (precision(call[name]) for name in ("a", "b", "bias", "residual", "up", "up_bias"))
    return {"the result": plain_fused_gemm(*inputs, activation=call["activation"])}


def _gemm_forward(call: Call, precision: Precision) -> Results:
    """With what the backward needs."""
    products = {
        name: plain_gemm(*(precision(call[each]) for each in ("a", right, bias)))
        for name, right, bias in (("product", "b", "bias"), ("up_product", "up", "up_bias"))
        if call[right] is not None
    }
    return _gemm(call, precision) | products


def _scaled_gemm(call: Call, precision: Precision) -> Results:
    inputs = (precision(call[name]) for name in ("a", "b", "scale_a", "scale_b", "bias", "offs"))
    return {
        "the result": plain_scaled_gemm(*inputs, out_dtype=call["out_dtype"] or call["a"].dtype)
    }


def _precision_of_narrow_sums(call: Call) -> float:
    if not call["a"].is_cuda or torch.version.hip is not None:
        return 0.0
    is_fast = call["use_fast_accum"] and not has_block_scales(call)
    steps: float = call["a"].shape[-1] / NARROW_SUM_LENGTH if is_fast else 1
    return NARROW_SUM_PRECISION * max(steps, 1)


REFERENCES = {
    gemm: Reference(_gemm),
    gemm_forward: Reference(_gemm_forward),
    grouped_gemm: Reference.of(plain_grouped_gemm),
    scaled_gemm: Reference(_scaled_gemm, least_precision=_precision_of_narrow_sums),
}
