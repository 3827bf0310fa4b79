"""Runs PyTorch's own samples of each operator through ours, and prints how many there were.

    python tests/op_db_samples.py DEVICE [--strided]

Importing op_db freezes the flags of `torch.backends`, so this needs a process of its own.
"""

import json
import sys
from collections import Counter
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db

from support.helpers import gemm, our_kernels
from support.oracle import check_training, check_with_gradients, with_gradients


def addmm(bias, a, b, beta=1, alpha=1):
    return gemm(a * alpha, b, bias * beta)


def linear(x, weight, bias=None):
    out = gemm(torch.atleast_2d(x), torch.atleast_2d(weight).mT, bias)
    return out.view((*x.shape[:-1], *weight.shape[:-1]))


PRODUCTS = {"mm": gemm, "bmm": gemm, "addmm": addmm, "nn.functional.linear": linear}
ATTENTION = "nn.functional.scaled_dot_product_attention"


def check_product(info, inputs, options):
    theirs = partial(info.op, **options)
    grad_out = torch.randn_like(theirs(*inputs))
    results = with_gradients(partial(PRODUCTS[info.name], **options), inputs, grad_out)
    check_with_gradients(results, theirs, theirs, inputs, grad_out)


def check_attention(info, inputs, options):
    options = dict(options)
    check_training(*inputs, options.pop("attn_mask", None), **options)


def main(device, strided):
    counts = Counter()
    for info in op_db:
        if info.name not in (*PRODUCTS, ATTENTION) or "triton" in info.variant_test_name:
            continue
        check = check_attention if info.name == ATTENTION else check_product
        with our_kernels():
            for packed in info.sample_inputs(device, torch.float32):
                for sample in (packed, packed.noncontiguous()) if strided else (packed,):
                    print(info.name, sample.summary(), file=sys.stderr)
                    check(info, (sample.input, *sample.args), sample.kwargs)
                    counts[info.name] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(sys.argv[1], "--strided" in sys.argv)
