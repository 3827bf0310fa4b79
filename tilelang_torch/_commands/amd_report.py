"""What `inspect` adds for an AMD target: each kernel's hot loop, and the bank conflicts."""

import torch

from .. import _compiler
from .._base.ranking import trial
from .._base.state import simulate
from .._families.attention.operators import flash_attn_backward, flash_attn_forward
from .._families.gemm.operators import gemm
from . import hot_loop

STEPS = 3
"""Enough for a loop to pass through its steady state."""


def simulate_one_tile(task: _compiler.Task, shape: tuple[int, ...]) -> dict[str, int]:
    """The simulator's statistics for a few steps of one block, in the task's configuration."""
    fields, sizes = task.fields(), task.chosen()
    operator, dtype = fields["operator"], getattr(torch, fields["dtype"])

    def alike(length: int, most: int) -> int:
        """A length of nearly `most` that is as well aligned as `length`."""
        return most - -length % 8

    def ones(*extents: int) -> torch.Tensor:
        return torch.ones(extents, dtype=dtype)

    rows, columns = sizes["block_m"], sizes["block_n"]
    with simulate(fields["target"]), trial(_compiler.Trial(task, sizes)):
        _compiler.take_simulator_statistics()
        if operator == "gemm":
            depth = alike(shape[2], STEPS * sizes["block_k"])
            gemm(ones(rows, depth), ones(alike(shape[1], columns), depth).T)
        else:
            backward = operator == "flash_attn_backward"
            q = ones(1, 1, STEPS * rows if backward else rows, shape[3])
            k = ones(1, 1, columns if backward else STEPS * columns, shape[3])
            options = None, 0.0, None, "causal" in fields["traits"], None, False
            if backward:
                results = q, *(torch.ones(q.shape[:3]) for _ in range(2))
                flash_attn_backward(q, q, k, k, *results, *options, False, False)
            else:
                flash_attn_forward(q, k, k, *options)
        return _compiler.take_simulator_statistics()


def describe(task: _compiler.Task, shape: tuple[int, ...], build: _compiler.Build) -> str:
    """A part whose tool is missing gives the reason instead."""
    lines, target = [], task.fields()["target"]
    try:
        for kernel in build.kernels:
            counted = hot_loop.profile(hot_loop.disassemble(kernel.binary), target)
            lines.append(f"{kernel.name}, counted from its machine code for one wave (not timed):")
            lines += [f"  {line}" for line in hot_loop.describe(counted)]
            if used := kernel.resources:
                waves = hot_loop.waves_per_simd(
                    target, used.registers, used.shared_bytes, kernel.threads
                )
                lines.append(f"  {used.registers} registers, occupancy {waves:g} waves a SIMD")
    except RuntimeError as error:
        lines.append(f"The hot loop was not counted: {error}")
    try:
        totals = simulate_one_tile(task, shape)
        lines.append(
            f"{totals['bank_conflicts']} bank conflicts in the {totals['shared_reads']} LDS reads "
            f"and {totals['shared_writes']} writes of one simulated block"
        )
    except RuntimeError as error:
        lines.append(f"Bank conflicts were not counted: {error}")
    return "".join(f"{line}\n" for line in lines)
