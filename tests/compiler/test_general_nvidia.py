"""The path by mma.sync, ldmatrix and cp.async, which NVIDIA's cards other than Hopper take.

`--nvidia sm_80` runs every test of an operator on it.
"""

import re

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import check_attention, check_gemm, each, on
from tilelang_torch import _compiler


@on("sm_80")
def test_gemm_has_no_bank_conflict(place):
    _compiler.take_simulator_statistics()
    check_gemm(place.randn(200, 328), place.randn(328, 136), place.randn(136))
    assert _compiler.take_simulator_statistics()["bank_conflicts"] == 0


@on("sm_86")
def test_attention(place):
    q, k, v = (place.randn(1, 2, length, 128) for length in (150, 200, 200))
    check_attention(q, k, v, is_causal=True)


@T.prim_func
def product(
    a: T.Tensor((64, 256), T.int8), b: T.Tensor((64, 256), T.int8), c: T.Tensor((64, 64), T.int32)
):
    with T.Kernel(1):
        a_tile, b_tile = (T.alloc_shared((64, 64), T.int8) for _ in "ab")
        total = T.alloc_fragment((64, 64), T.int32)
        T.fill(total, 2**30 + 1)  # Beyond what a float holds.
        for step in T.Pipelined(4, num_stages=3):
            T.copy(a[0, step * 64], a_tile)
            T.copy(b[0, step * 64], b_tile)
            T.gemm(a_tile, b_tile, total, transpose_B=True)
        T.copy(total, c)


@on("cpu", "gfx90a", "gfx942", "sm_80", "sm_90a", "gpu")
def test_int8_sums_are_exact(place):
    a, b = torch.randint(-128, 128, (2, 64, 256), dtype=torch.int8)
    c = tlt.compile(product, out_idx=-1)(a.to(place.device), b.to(place.device))
    assert torch.equal(c.cpu(), a.int() @ b.int().T + 2**30 + 1)


@each("target", ["gfx90a", "gfx942", "sm_80"])
def test_int8_compiles_to_matrix_instructions(target, lacking):
    try:
        _compiler.toolchain(target)
    except RuntimeError as error:
        lacking(str(error))
    build = _compiler.build(product.ir, _compiler.Specialization([], []), target)
    assert (
        re.search(r"uses \w+_i8 on", build.report) and build.kernels[0].resources.scratch_bytes == 0
    )


@each("line", ["copy_async_wait<2>();", "sync_block();"])
def test_a_fault_in_the_pipeline_names_the_line_in_python(line):
    classes = [_compiler.TensorClass(aligned=True)] * 3
    (kernel,) = _compiler.build(
        product.ir, _compiler.Specialization([], classes), "sm_80", binaries=False
    ).kernels
    assert line in kernel.body
    a, c = torch.zeros(64, 256, dtype=torch.int8), torch.zeros(64, 64, dtype=torch.int32)
    gemm_line = product.ir.split("transpose_b")[1].split(":")[1].split()[0]
    with pytest.raises(RuntimeError, match=rf"(?s)from \S*test_general_nvidia.py:{gemm_line}"):
        kernel.simulate(kernel.body.replace(line, "", 1), [a, a, c], [], 1)
