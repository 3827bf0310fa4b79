"""Tests of a clamped integer, which ptxas miscompiles if it sees the clamp."""

import re

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on
from support.wgmma_operands import compiled, machine_code_of
from tilelang_torch import _compiler

FAULT = re.compile(r"VIMNMX\.RELU R\d+, P\d")


def by_bounds(x, n):
    return T.max(0, T.min(x, n))


def by_selections(x, n):
    least = T.if_then_else(x > n, n, x)
    return T.if_then_else(least < 0, 0, least)


def make_kernel(clamp):
    @T.prim_func
    def mark_short(
        x: T.Tensor((128,), T.int32), n: T.Tensor((128,), T.int32), y: T.Tensor((2, 128), T.int32)
    ):
        with T.Kernel(1):
            for i in T.Parallel(128):
                limit = n[i]
                clamped = clamp(x[i], limit)
                y[0, i] = clamped
                if clamped != limit:
                    y[1, i] = 1

    return tlt.compile(mark_short)


@on("cpu", "gpu")
@each("clamp", [by_bounds, by_selections])
def test_a_clamped_integer_is_compared_with_its_bound(place, clamp):
    x, n = torch.cartesian_prod(torch.arange(-8, 8), torch.arange(-3, 5)).int().T.contiguous()
    y = torch.zeros(2, 128, dtype=torch.int32, device=place.device)
    make_kernel(clamp)(x.to(place.device), n.to(place.device), y)
    clamped = torch.minimum(x, n).clamp(min=0)
    assert torch.equal(y.cpu(), torch.stack([clamped, clamped != n]))


@each("clamp", [by_bounds, by_selections])
def test_no_predicate_comes_from_a_clamp(nvrtc, clamp):
    ir = make_kernel(clamp).prim_func.ir
    tensors = [torch.empty(shape, dtype=torch.int32) for shape in (128, 128, (2, 128))]
    specialization = _compiler.UserProgram(ir).specialization(tensors, [], [])
    (kernel,) = _compiler.build(ir, specialization, "sm_90a").kernels
    assert not FAULT.search(machine_code_of(kernel.binary))
    has_fault = bool(FAULT.search(machine_code_of(compiled(kernel.source)[1])))
    assert ("-O0" in kernel.log) == (has_fault and clamp is by_selections)
