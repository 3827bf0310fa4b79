"""Counts what an AMD kernel's hot loop executes, from its disassembled code object.

Every figure is a static count for one wave and one iteration. None is a timing. docs/amd.md
defines the ratios.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .. import _compiler
from .._base.cycle_model import SIMDS
from .._base.disassembly import ACCESSES, Instruction, parse
from .._base.flow_graph import FlowGraph

TRANSCENDENTAL_TURNS = 4

GROUPS = {
    "mfma": ("matrix",),
    "transcendental": ("transcendental",),
    "valu": ("vector", "packed"),
    "lds_write": ("shared_write",),
    "lds_read": ("shared_read", "permute"),  # A shuffle goes through the same crossbar.
    "global": ("load", "store", "atomic"),
    "wait": ("wait",),
    "barrier": ("barrier",),
    "scalar": ("scalar", "nop", "priority"),
}


@dataclass(frozen=True)
class Path:
    """Instructions in the order in which a wave runs them."""

    instructions: Sequence[Instruction]
    unit: _compiler.ComputeUnit

    def count(self, *kinds: str) -> int:
        """`kinds` are keys of `GROUPS`."""
        return sum(each.kind in GROUPS[kind] for each in self.instructions for kind in kinds)

    def count_named(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, each.name)) for each in self.instructions)

    @property
    def mfma_cycles(self) -> int:
        return sum(each.mfma_cycles(self.unit) for each in self.instructions)

    @property
    def valu_per_cycle(self) -> float:
        return self.count("valu") / self.mfma_cycles

    @property
    def issue_load(self) -> float:
        turns = self.count("mfma", "valu") + TRANSCENDENTAL_TURNS * self.count("transcendental")
        return self.unit.turn * turns / self.mfma_cycles

    @property
    def issue_share(self) -> float:
        """The matrix instructions' part of the cycles, if no instruction overlaps another."""
        return self._share_beside(*GROUPS.keys() - {"mfma", "transcendental"})

    @property
    def vector_share(self) -> float:
        """The same, if other waves hide all but the vector instructions."""
        return self._share_beside("valu")

    def _share_beside(self, *kinds: str) -> float:
        turns = self.count(*kinds) + TRANSCENDENTAL_TURNS * self.count("transcendental")
        return self.mfma_cycles / (self.mfma_cycles + self.unit.turn * turns)

    @property
    def lds_load(self) -> float:
        dwords = sum(each.dwords for each in self.instructions if each.name.startswith("ds_"))
        moved = SIMDS * self.unit.lanes * 4 * dwords
        return moved / self.unit.shared_bytes_per_cycle / self.mfma_cycles

    @property
    def register_copies(self) -> int:
        return self.count_named(r"v_accvgpr_")

    @property
    def packed_float32(self) -> int:
        return self.count_named(r"v_pk_\w+_f32")

    @property
    def exposed_loads(self) -> int:
        """The waits, round a loop, for a global load that no MFMA has followed yet."""
        exposed = uncovered = 0
        for lap in range(2):
            for each in self.instructions:
                left = each.leaves("vmcnt")
                if each.kind == "matrix":
                    uncovered = 0
                elif each.kind == "load":
                    uncovered += 1
                elif left is not None and left < uncovered:
                    exposed += lap
                    uncovered = left
        return exposed

    @property
    def longest_memory_burst(self) -> int:
        """The most memory instructions that stand between two MFMAs, round a loop."""
        longest = burst = 0
        for each in [*self.instructions, *self.instructions]:
            burst = 0 if each.kind == "matrix" else burst + (each.kind in ACCESSES)
            longest = max(longest, burst)
        return longest


@dataclass(frozen=True)
class Profile:
    steady: Path | None
    """One iteration of the loop with the most MFMA cycles. A pre-pass has no such loop."""
    branches: Sequence[Path]
    """The parts of that loop which a branch of the whole wave skips, such as a mask."""
    outside: Path
    usual: Path | None = None
    """The shortest lap of that loop, which takes no branch that it can skip."""


def profile(listing: str, target: str) -> Profile:
    graph, unit = FlowGraph(parse(listing)), _compiler.ComputeUnit(target)

    def path(blocks: Iterable[int]) -> Path:
        return Path(graph.instructions(blocks), unit)

    shortest = graph.hot_lap(unit)
    if not shortest:
        return Profile(None, [], path(graph.blocks))
    header, body = graph.loop_around(shortest)
    lap = graph.steady_lap(header, body)
    skipped = body - set(lap)
    branches = []
    for block in lap:
        if branch := graph.reachable(graph.successors[block], skipped):
            branches.append(path(sorted(branch)))
            skipped -= branch
    return Profile(path(lap), branches, path(sorted(graph.blocks.keys() - body)), path(shortest))


COLUMNS = {
    "matrix": "mfma",
    "VALU": "valu",
    "exp": "transcendental",
    "LDS reads": "lds_read",
    "LDS writes": "lds_write",
    "global": "global",
    "waits": "wait",
    "barriers": "barrier",
}


def describe(counted: Profile) -> list[str]:
    """A table with a row for each part of the kernel, and the steady loop's ratios."""
    steady = counted.steady
    rows = [("steady loop", steady)] if steady else []
    rows += [(f"skipped branch {i}", each) for i, each in enumerate(counted.branches, 1)]
    rows.append(("outside the loop" if steady else "whole kernel", counted.outside))
    lines = [f"{'':16}matrix cycles" + "".join(f"  {title:>4}" for title in COLUMNS)]
    for name, path in rows:
        cells = (f"  {path.count(kind):{max(4, len(title))}}" for title, kind in COLUMNS.items())
        lines.append(f"{name:18}{path.mfma_cycles:11}" + "".join(cells))
    if (usual := counted.usual) and not usual.unit.matrix_overlaps:
        lines += [
            f"WMMA takes {usual.issue_share:.1%} of the issue cycles, "
            f"and {usual.vector_share:.1%} of the vector unit's",
            f"LDS load {usual.lds_load:.3f}, "
            f"{usual.exposed_loads} waits directly after a global load",
        ]
    elif steady:
        lines += [
            f"VALU per MFMA cycle {steady.valu_per_cycle:.3f}, issue load {steady.issue_load:.3f}, "
            f"LDS load {steady.lds_load:.3f}",
            f"{steady.register_copies} copies to or from AGPRs, {steady.packed_float32} packed "
            f"float32 instructions, {steady.exposed_loads} waits directly after a global load",
            f"at most {steady.longest_memory_burst} memory instructions between two MFMAs",
        ]
    return lines
