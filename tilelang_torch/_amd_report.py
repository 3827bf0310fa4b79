"""What `inspect` adds for an AMD target: each kernel's hot loop, and the bank conflicts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import _compiler, _hot_loop
from ._operators import flash_attn_forward, gemm
from ._state import simulate

STEPS = 3
"""Enough for a loop to pass through its steady state."""


@contextmanager
def simulate_one_processor(target: str) -> Iterator[None]:
    """Here a problem of one tile gets that tile, however large it is."""
    with simulate(target):
        _compiler.simulate_one_processor(target)
        yield


def simulate_one_tile(
    operator: str, target: str, dtype: torch.dtype, shape: tuple[int, ...], build: _compiler.Build
) -> dict[str, int]:
    """The simulator's statistics for a few steps of one block, with the build's tile sizes."""
    sizes = dict(build.specialization.constants)

    def alike(length: int, most: int) -> int:
        """A length of nearly `most` that is as well aligned as `length`."""
        return most - -length % 8

    def ones(*extents: int) -> torch.Tensor:
        return torch.ones(extents, dtype=dtype)

    rows, columns = sizes["block_m"], sizes["block_n"]
    with simulate_one_processor(target):
        _compiler.take_simulator_statistics()
        if operator == "gemm":
            depth = alike(shape[2], STEPS * sizes["block_k"])
            gemm(ones(rows, depth), ones(alike(shape[1], columns), depth).T)
        else:
            backward = operator == "flash_attn_backward"
            q = ones(1, 1, STEPS * rows if backward else rows, shape[3])
            k = ones(1, 1, columns if backward else STEPS * columns, shape[3])
            options = None, 0.0, None, bool(sizes["causal"]), None, False
            results = flash_attn_forward(q, k, k, *options)
            if backward:
                _compiler.take_simulator_statistics()
                torch.ops.tilelang.flash_attn_backward(q, q, k, k, *results, *options, False, False)
        return _compiler.take_simulator_statistics()


def describe(
    operator: str, target: str, dtype: torch.dtype, shape: tuple[int, ...], build: _compiler.Build
) -> str:
    """A part whose tool is missing gives the reason instead."""
    lines = []
    try:
        for kernel in build.kernels:
            counted = _hot_loop.profile(_hot_loop.disassemble(kernel.binary), target)
            lines.append(f"{kernel.name}, counted from its machine code for one wave (not timed):")
            lines += [f"  {line}" for line in _hot_loop.describe(counted)]
            if used := kernel.resources:
                waves = _hot_loop.waves_per_simd(
                    target, used.registers, used.shared_bytes, kernel.threads
                )
                lines.append(f"  {used.registers} registers, occupancy {waves:g} waves a SIMD")
    except RuntimeError as error:
        lines.append(f"The hot loop was not counted: {error}")
    try:
        totals = simulate_one_tile(operator, target, dtype, shape, build)
        lines.append(
            f"{totals['bank_conflicts']} bank conflicts in the {totals['shared_reads']} LDS reads "
            f"and {totals['shared_writes']} writes of one simulated block"
        )
    except RuntimeError as error:
        lines.append(f"Bank conflicts were not counted: {error}")
    return "".join(f"{line}\n" for line in lines)
