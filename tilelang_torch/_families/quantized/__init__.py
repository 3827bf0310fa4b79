"""Products with 4-bit weights, and the quantising of activations to 8 bits."""

import torch

from ..._base.cases import Sample
from ..._base.family import Family
from ..._base.library import Call
from ..._base.references import Precision, Reference, Results
from .formulas import plain_gemm_4bit, plain_quantize
from .operators import gemm_4bit, quantize_float8
from .samples import GEMM_4BIT, QUANTIZE


def _quantized(call: Call, precision: Precision) -> Results:
    values, scales = plain_quantize(precision(call["x"]), call["dtype"] or torch.float8_e4m3fn)
    return {"the values": values, "the scales": scales}


FAMILY = Family(
    references={gemm_4bit: Reference.of(plain_gemm_4bit), quantize_float8: Reference(_quantized)},
    flops={
        gemm_4bit: lambda call: 2 * call["x"].numel() * call["codes"].shape[-2],
        quantize_float8: lambda call: 0,
    },
    subjects=[GEMM_4BIT],
    quick=[
        Sample(GEMM_4BIT, (10, 136, 544)),
        Sample(GEMM_4BIT, (70, 72, 160), mxfp4=True, experts=3),
        Sample(QUANTIZE, (70, 200)),
    ],
    large=[
        Sample(GEMM_4BIT, (8, 4096, 4096), torch.float16),
        Sample(GEMM_4BIT, (2000, 4088, 640)),
        Sample(GEMM_4BIT, (2000, 2880, 544), mxfp4=True, experts=8),
    ],
)
