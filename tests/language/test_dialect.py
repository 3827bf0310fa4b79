"""What `tilelang.language` rounds differently from our own language."""

from types import SimpleNamespace

import torch

import tilelang_torch as tlt
from support.helpers import on
from tilelang_torch._switch import dialect

THEIRS = SimpleNamespace(**dialect.members())


def product_of(T):
    @T.prim_func
    def multiply(
        a: T.Tensor((16, 16), T.float32),
        b: T.Tensor((16, 16), T.float32),
        c: T.Tensor((16, 16), T.float32),
    ):
        with T.Kernel(1, threads=32):
            left, right = T.alloc_shared((16, 16), T.float32), T.alloc_shared((16, 16), T.float32)
            total = T.alloc_fragment((16, 16), T.float32)
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, total, clear_accum=True)
            T.copy(total, c)

    return tlt.compile(multiply, out_idx=-1)


@on("sm_90a", "gpu")
def test_only_tilelangs_gemm_truncates_float32_on_nvidia(place):
    a, one = torch.randn(16, 16, device=place.device), torch.eye(16, device=place.device)
    truncated = (a.view(torch.int32) & ~0x1FFF).view(torch.float32)
    assert torch.equal(product_of(THEIRS)(a, one), a if torch.version.hip else truncated)
    torch.testing.assert_close(product_of(tlt.language)(a, one), a, rtol=1e-6, atol=0)


@on("sm_90a", "gpu")
def test_the_accuracy_rule_allows_for_tf32(place):
    inputs = list(torch.rand(2, 16, 16, device=place.device))
    product_of(THEIRS).get_profiler().assert_allclose(torch.matmul, inputs)


def functions_of(T):
    @T.prim_func
    def functions(x: T.Tensor((1024,), T.float32), y: T.Tensor((3, 1024), T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                y[0, i], y[1, i], y[2, i] = T.exp(x[i]), T.log(T.abs(x[i])), T.sigmoid(x[i])

    return tlt.compile(functions, out_idx=-1)


@on("cpu", "sm_90a", "gfx942", "gpu")
def test_tilelangs_exponentials_have_the_bits_of_pytorchs_on_nvidia(place):
    x = 4 * torch.randn(1024, device=place.device)
    error = 0 if x.is_cuda and not torch.version.hip else 1e-5
    expected = torch.stack([x.exp(), x.abs().log(), x.sigmoid()])
    torch.testing.assert_close(functions_of(THEIRS)(x), expected, rtol=error, atol=error)


def test_only_tilelangs_exponential_calls_cudas_library():
    for T, calls in (THEIRS, 2), (tlt.language, 0):
        assert functions_of(T).get_kernel_source(target="sm_90a").count("expf(") == calls
