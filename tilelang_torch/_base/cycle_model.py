"""Prices an AMD kernel's hot loop on the model of csrc/analysis/compute_unit.h, with no GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .. import _compiler
from .disassembly import ACCESSES, Instruction, disassemble, parse
from .flow_graph import FlowGraph

SIMDS = 4
LARGEST_COUNTS = {"vmcnt": 63, "lgkmcnt": 15}


class Timed(NamedTuple):
    """An instruction, as the model takes it."""

    kind: str
    size: int = 0
    memory_left: int = 0
    shared_left: int = 0


@dataclass(frozen=True)
class Modelled:
    alone: _compiler.LoopPrice
    """The loop's shortest lap, with one block on the compute unit."""
    slow_memory: _compiler.LoopPrice
    """The same, with the latencies of loads, stores and atomics doubled."""
    every_access: _compiler.LoopPrice
    """The lap that takes each branch with an access in it, such as a mask's loads."""
    blocks: int
    """That the unit's registers and LDS have room for."""
    together: _compiler.LoopPrice
    """With that many."""


def timed(instruction: Instruction, unit: _compiler.ComputeUnit) -> Timed:
    match kind := instruction.kind:
        case "matrix":
            return Timed(kind, instruction.mfma_cycles(unit))
        case "wait":
            counts = ((instruction.leaves(name), most) for name, most in LARGEST_COUNTS.items())
            return Timed(kind, 0, *(most if left is None else left for left, most in counts))
        case "nop":
            return Timed(kind, unit.turn * (1 + int(instruction.operands, 0)))
        case "priority":
            return Timed(kind, int(instruction.operands, 0))
    return Timed(kind, instruction.dwords if kind in ACCESSES else 0)


def timed_lap(graph: FlowGraph, lap: list[int], unit: _compiler.ComputeUnit) -> list[Timed]:
    next_in_memory = dict(zip(graph.blocks, list(graph.blocks)[1:], strict=False))
    loop = []
    for block, following in zip(lap, lap[1:] + lap[:1], strict=True):
        loop += [timed(each, unit) for each in graph.blocks[block] if each.kind != "hint"]
        if following != next_in_memory.get(block):
            loop[-1] = Timed("jump")
    return loop


def resident_blocks(kernel: _compiler.Kernel, target: str) -> int:
    used, unit = kernel.resources, _compiler.ComputeUnit(target)
    return unit.resident_blocks(kernel.threads, used.registers, used.shared_bytes) if used else 1


def model(kernel: _compiler.Kernel, target: str) -> Modelled | None:
    """None if no loop of the kernel multiplies matrices."""
    unit = _compiler.ComputeUnit(target)
    graph = FlowGraph(parse(disassemble(kernel.binary)))
    lap = graph.hot_lap(unit)
    if not lap:
        return None
    loop = timed_lap(graph, lap, unit)
    steady = timed_lap(graph, graph.steady_lap(*graph.loop_around(lap)), unit)
    waves, blocks = -(-kernel.threads // unit.lanes), max(resident_blocks(kernel, target), 1)
    return Modelled(
        alone=unit.price(loop, waves),
        slow_memory=unit.price(loop, waves, latency_factor=2),
        every_access=unit.price(steady, waves),
        blocks=blocks,
        together=unit.price(loop, waves, blocks),
    )


def describe(kernel: _compiler.Kernel, target: str) -> list[str]:
    modelled = model(kernel, target)
    if modelled is None:
        return []
    alone = modelled.alone
    causes = sorted(alone.idle.items(), key=lambda cause: -cause[1])
    idle = ", ".join(f"{cycles:.0f} for {cause}" for cause, cycles in causes if cycles >= 1)
    lines = [
        f"{kernel.name}'s hot loop, modelled with one block on a compute unit (not timed):",
        f"  the matrix pipes work in {alone.matrix_share:.1%} of the cycles, "
        f"{alone.matrix_cycles:.0f} of a step's {alone.cycles:.0f}",
        f"  {modelled.slow_memory.matrix_share:.1%} with memory's latencies doubled",
    ]
    if modelled.every_access.cycles > 1.01 * alone.cycles:
        lines.append(f"  {modelled.every_access.matrix_share:.1%} if no branch skips an access")
    if modelled.blocks > 1:
        lines.append(
            f"  {modelled.together.matrix_share:.1%} with the {modelled.blocks} blocks that fit"
        )
    return [*lines, f"  idle cycles: {idle or 'none'}"]
