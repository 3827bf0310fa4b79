"""An author's own CUDA functions."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on

PORTABLE = """
// Nothing here reads threadIdx.
template <typename Code>
__device__ void split(Code* bytes, int* halves, int count) {
  for (int i = 0; i < 2 * count; ++i) halves[i] = bytes[i / 2] >> i % 2 * 4 & 15;
}
__device__ uint twice(uint x) { return 2 * x; }
"""
IN_PTX = PORTABLE.replace("return 2 * x;", 'asm("shl.b32 %0, %0, 1;\\n" : "+r"(x)); return x;')


def make_unpack(source):
    @T.prim_func
    def unpack(codes: T.Tensor((64, 4), T.uint8), y: T.Tensor((64, 8), T.int32)):
        with T.Kernel(1, threads=64, prelude=source):
            t = T.get_thread_binding()
            held, halves = T.alloc_local((4,), T.uint8), T.alloc_local((2, 8), T.int32)
            T.copy(codes[t, :], held)
            T.call_extern("handle", "split", T.access_ptr(held), T.address_of(halves[1, 0]), 4)
            for i in T.serial(8):
                y[t, i] = T.call_extern("twice", halves[1, i], dtype=T.uint32)

    return tlt.compile(unpack, 1)


@on("sm_90a", "gpu")
def test_a_function_takes_scalars_and_pointers_into_local_arrays(place):
    codes = torch.arange(256, device=place.device).to(torch.uint8).view(64, 4)
    y = make_unpack(PORTABLE if place.simulated else IN_PTX)(codes)
    assert torch.equal(y, 2 * torch.stack([codes & 15, codes >> 4], 2).flatten(1).int())


def test_the_simulator_says_that_it_cannot_run_ptx():
    with tlt.simulate("sm_90a"), pytest.raises(RuntimeError, match="inline PTX, which the simul"):
        make_unpack(IN_PTX)(torch.zeros(64, 4, dtype=torch.uint8))


def test_a_function_in_ptx_compiles(nvrtc):
    explanation = make_unpack(IN_PTX).explain("sm_90a")
    assert "shl.b32" in explanation.source and "registers" in explanation.compile()


@pytest.mark.parametrize("target", ["gfx942", "avx2"])
def test_other_vendors_refuse_it_with_its_line(target):
    with pytest.raises(RuntimeError, match=r"test_cuda_source.py:\d+: this calls CUDA source"):
        make_unpack(PORTABLE).explain(target)


@pytest.mark.parametrize(
    ("body", "message"),
    [("*x = threadIdx.y;", "uses `threadIdx`"), ("*x = 1;", "Copy that to a T.alloc_local")],
)
def test_a_function_that_reaches_beyond_its_thread_is_refused(body, message):
    def calls(x: T.Tensor((4,), T.int32)):
        with T.Kernel(1):
            T.import_source(f"__device__ void mark(int* x) {{ {body} }}")
            T.call_extern("handle", "mark", T.access_ptr(x))

    with pytest.raises(T.TraceError, match=rf"test_cuda_source.py:\d+: .*{message}"):
        T.prim_func(calls)
