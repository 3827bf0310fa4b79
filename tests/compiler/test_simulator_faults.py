"""The simulator fails a generated kernel from which any one barrier, wait or fence is removed.

That also shows that the compiler emits none that the kernel could do without. AMD's scheduler
copies a loop's barriers into its prologue and epilogue, needed or not, so those are left out.
"""

import itertools
import re

import pytest
import torch

from support.programs import attention_program, gemm_program
from tilelang_torch import _compiler
from tilelang_torch._base import accuracy, ranking
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._families.gemm.formulas import plain_gemm

SYNCHRONISATION = re.compile(r"^ *(sync_\w+|fence_async|\w+_wait\w*)[<(].*;$", re.MULTILINE)
HOPPER_ONLY = {"sync_warp", "fence_async", "mbarrier_wait", "wgmma_wait", "tma_wait_read"}
EXPECTED = {"gfx942": {"sync_block"}, "sm_90a": {"sync_block", *HOPPER_ONLY}}

# A wait for a free buffer matters only once its ring wraps. So the shapes have many steps and
# several tiles, and one processor takes all the tiles of a persistent kernel.
PROCESSORS = 1


def randn(*shape):
    return torch.randn(shape).bfloat16()


def specialized(specialize, changes):
    with ranking.trial(_compiler.Trial()) as seen:
        specialize()
    with ranking.trial(_compiler.Trial(seen.task, seen.task.chosen() | changes)):
        return specialize()


def attention(target):
    q, k, v = randn(1, 4, 60, 64), randn(1, 4, 600, 64), randn(1, 4, 600, 64)
    out, scale = torch.empty_like(q), 64**-0.5
    tensors = [q, k, v, out, torch.empty(1, 4, 60), torch.empty(1, 4, 60)]
    program = specialized(
        lambda: attention_program(target, q, k, v, False, scale),
        # A held tile's release matters only if the loop is too short to order the next load.
        {"sm_90a": {"held_operands": 0, "stages": 2, "occupancy": 1, "cluster_x": 1}}.get(
            target, {}
        ),
    )
    (kernel,) = _compiler.build(*program, target, binaries=False).kernels
    # There is no mask, seed or route, so any tensor can stand in their places.
    tensors, reals = [q, k, v, q, q, *tensors[3:], q], [scale, 0, 0, 1, 40]
    kernel.simulate(kernel.body, tensors, reals, PROCESSORS)
    accuracy.check(out, plain_attention, q, k, v)
    return kernel, tensors, reals


def gemm(target, **changes):
    a, b = randn(1, 136, 640), randn(1, 640, 136)
    out = torch.empty(1, 136, 136, dtype=torch.bfloat16)
    program = specialized(lambda: gemm_program(target, a, b), changes)
    (kernel,) = _compiler.build(*program, target, binaries=False).kernels
    tensors = [a, b, out, out]  # The kernel has no bias, so any tensor can stand in its place.
    kernel.simulate(kernel.body, tensors, [], PROCESSORS)
    accuracy.check(out, plain_gemm, a, b, None)
    return kernel, tensors, []


def clustered_gemm(target):
    return gemm(target, cluster_x=2, cluster_y=1)


@pytest.mark.parametrize(
    ("sound_kernel", "target"),
    [*itertools.product([attention, gemm], EXPECTED), (clustered_gemm, "sm_90a")],
)
def test_every_synchronisation_is_needed_and_missed(sound_kernel, target):
    kernel, tensors, reals = sound_kernel(target)
    body = kernel.body
    statements = list(SYNCHRONISATION.finditer(body))
    kinds = {statement[1].replace("cluster", "block") for statement in statements}
    assert kinds >= EXPECTED[target]

    if target == "gfx942":
        [loop] = re.finditer(r"(?ms)^( *)NO_UNROLL for .*?^\1}", body)
        statements = [each for each in statements if loop.start() < each.start() < loop.end()]
        assert statements

    # The one after the producer's work only brings its warp together again.
    statements = [x for x in statements if not re.match(r"\s*}\n  } else {", body[x.end() :])]

    unnoticed = []
    for statement in statements:
        edited = body[: statement.start()] + body[statement.end() :]
        try:
            kernel.simulate(edited, tensors, reals, PROCESSORS)
        except RuntimeError as error:
            assert re.match(r"simulated kernel \w+, block \d+: .*\.(cu|hip):\d+", str(error), re.S)
        else:
            line = body.count("\n", 0, statement.start()) + 1
            unnoticed.append(f"line {line} of the body: {statement[0].strip()}")
    assert not unnoticed
