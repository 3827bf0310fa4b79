"""What `inspect` adds for an AMD target: each kernel's hot loop, and the bank conflicts."""

from functools import partial

import torch

from .. import _compiler
from .._base import cycle_model
from .._base.cases import Sample
from .._base.cycle_model import SIMDS
from .._base.disassembly import disassemble
from .._base.ranking import trial
from .._base.state import simulate
from . import hot_loop


def simulate_one_block(sample: Sample, task: _compiler.Task) -> dict[str, int]:
    """The simulator's statistics for a few steps of one block, in the task's configuration."""
    subject, tile, ones = sample.subject, task.chosen(), partial(torch.ones, dtype=sample.dtype)
    assert subject.one_block is not None
    call = subject.one_block(tile, ones, *sample.shape, **sample.options)
    setting = _compiler.Trial(task, tile)
    setting.splits_sums = False
    with simulate(task.fields()["target"]), trial(setting):
        _compiler.take_simulator_statistics()
        subject.operator(*subject.arguments(**call))
        return _compiler.take_simulator_statistics()


def describe(
    build: _compiler.Build, target: str, sample: Sample, task: _compiler.Task | None
) -> str:
    """A part whose tool is missing gives the reason instead."""
    lines = []
    try:
        for kernel in build.kernels:
            counted = hot_loop.profile(disassemble(kernel.binary), target)
            lines.append(f"{kernel.name}, counted from its machine code for one wave (not timed):")
            lines += [f"  {line}" for line in hot_loop.describe(counted)]
            if used := kernel.resources:
                threads = cycle_model.resident_blocks(kernel, target) * kernel.threads
                waves = threads / _compiler.ComputeUnit(target).lanes / SIMDS
                lines.append(f"  {used.registers} registers, occupancy {waves:g} waves a SIMD")
            lines += cycle_model.describe(kernel, target)
    except RuntimeError as error:
        lines.append(f"The hot loop was not counted: {error}")
    try:
        if task and sample.subject.one_block:
            totals = simulate_one_block(sample, task)
            lines.append(
                f"{totals['bank_conflicts']} bank conflicts in the {totals['shared_reads']} LDS "
                f"reads and {totals['shared_writes']} writes of one simulated block"
            )
    except RuntimeError as error:
        lines.append(f"Bank conflicts were not counted: {error}")
    return "".join(f"{line}\n" for line in lines)
