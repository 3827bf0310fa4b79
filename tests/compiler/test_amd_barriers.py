"""No access to LDS may be in flight at a barrier, whichever compiler placed the waits."""

import re

from support.programs import meta, operators, programs_for
from tilelang_torch import _compiler
from tilelang_torch._base.disassembly import disassemble


def test_each_barrier_of_the_large_gemm_follows_a_full_wait(rocm):
    square = meta(8192, 8192)
    [program] = programs_for("gfx942", operators.gemm.default, square, square.T)
    [kernel] = _compiler.build(*program, "gfx942").kernels
    events = re.findall(r"\bds_\w+|lgkmcnt\(\d+\)|s_barrier", disassemble(kernel.binary))
    assert {events[i - 1] for i, x in enumerate(events) if x == "s_barrier"} == {"lgkmcnt(0)"}
