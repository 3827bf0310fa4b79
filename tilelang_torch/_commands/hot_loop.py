"""Counts what an AMD kernel's hot loop executes, from its disassembled code object.

Every figure is a static count for one wave and one iteration. None is a timing. docs/amd.md
defines the ratios.
"""

import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

LANES = 64
SIMDS = 4
REGISTERS_OF_A_SIMD = 512
MOST_WAVES_OF_A_SIMD = 8
ISSUE_CYCLES = 4
TRANSCENDENTAL_CYCLES = 16


@dataclass(frozen=True)
class Architecture:
    lds_bytes: int
    lds_bytes_per_cycle: int
    slowness: int
    """Multiplies the cycles that gfx942 takes for an MFMA on 16-bit operands."""


ARCHITECTURES = {
    "gfx90a": Architecture(64 << 10, 128, 2),
    "gfx942": Architecture(64 << 10, 128, 1),
    "gfx950": Architecture(160 << 10, 256, 1),
}

KINDS = {
    "mfma": r"v_mfma",
    "transcendental": r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_",
    "valu": r"v_",
    "lds_write": r"ds_write",
    "lds_read": r"ds_",  # A shuffle goes through the same crossbar.
    "global": r"(buffer|global|flat|scratch)_",
    "wait": r"s_waitcnt",
    "barrier": r"s_barrier",
    "scalar": r"",
}
MEMORY = ("lds_read", "lds_write", "global")


@dataclass(frozen=True)
class Instruction:
    address: int
    name: str
    operands: str = ""
    target: int | None = None
    """Where it branches to."""

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @property
    def lds_bytes(self) -> int:
        """For the whole wave."""
        bits = re.match(r"ds_.*?_[biuf](\d+)", self.name)
        pieces = 2 if re.match(r"ds_(read|write)2", self.name) else 1
        return LANES * pieces * max(4, int(bits[1]) // 8) if bits else 0

    def mfma_cycles(self, architecture: Architecture) -> int:
        shape = re.match(r"v_mfma_f32_(\d+)x", self.name)
        if not shape:
            return 0
        return int(shape[1]) * (2 if self.name.endswith("f32") else architecture.slowness)


@cache
def kind_of(name: str) -> str:
    return next(kind for kind, pattern in KINDS.items() if re.match(pattern, name))


@dataclass(frozen=True)
class Path:
    """Instructions in the order in which a wave runs them."""

    instructions: Sequence[Instruction]
    architecture: Architecture

    def count(self, *kinds: str) -> int:
        return sum(each.kind in kinds for each in self.instructions)

    def count_named(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, each.name)) for each in self.instructions)

    @property
    def mfma_cycles(self) -> int:
        return sum(each.mfma_cycles(self.architecture) for each in self.instructions)

    @property
    def valu_per_cycle(self) -> float:
        return self.count("valu") / self.mfma_cycles

    @property
    def issue_load(self) -> float:
        slow = TRANSCENDENTAL_CYCLES * self.count("transcendental")
        return (ISSUE_CYCLES * self.count("mfma", "valu") + slow) / self.mfma_cycles

    @property
    def lds_load(self) -> float:
        moved = SIMDS * sum(each.lds_bytes for each in self.instructions)
        return moved / self.architecture.lds_bytes_per_cycle / self.mfma_cycles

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
                wait = re.search(r"vmcnt\((\d+)\)", each.operands)
                if each.kind == "mfma":
                    uncovered = 0
                elif each.kind == "global" and "load" in each.name:
                    uncovered += 1
                elif wait and int(wait[1]) < uncovered:
                    exposed += lap
                    uncovered = int(wait[1])
        return exposed

    @property
    def longest_memory_burst(self) -> int:
        """The most memory instructions that stand between two MFMAs, round a loop."""
        longest = burst = 0
        for each in [*self.instructions, *self.instructions]:
            burst = 0 if each.kind == "mfma" else burst + (each.kind in MEMORY)
            longest = max(longest, burst)
        return longest


@dataclass(frozen=True)
class Profile:
    steady: Path | None
    """One iteration of the loop with the most MFMA cycles. A pre-pass has no such loop."""
    branches: Sequence[Path]
    """The parts of that loop which a branch of the whole wave skips, such as a mask."""
    outside: Path


def find_objdump() -> str | None:
    names = [f"llvm-objdump-{release}" for release in range(30, 18, -1)]
    names += ["/opt/rocm/llvm/bin/llvm-objdump", "llvm-objdump"]
    return next(filter(None, map(shutil.which, names)), None)


def disassemble(code_object: bytes) -> str:
    objdump = find_objdump()
    if objdump is None:
        raise RuntimeError("disassembling AMD's code needs llvm-objdump 19 or later. Install LLVM.")
    result = subprocess.run([objdump, "--disassemble", "-"], input=code_object, capture_output=True)
    if result.returncode != 0:
        raise RuntimeError(f"{objdump} failed: {result.stderr.decode().strip()}")
    return result.stdout.decode()


def parse(listing: str) -> list[Instruction]:
    """The listing's one kernel, without the padding after it."""
    instructions = []
    for name, operands, digits in re.findall(r"^\t(\w+) *(.*?) *// ([0-9A-F]+):", listing, re.M):
        address, target = int(digits, 16), None
        if re.match(r"s_c?branch", name):  # The operand counts words, in 16 bits with a sign.
            target = address + 4 + 4 * ((int(operands) + 0x8000) % 0x10000 - 0x8000)
        instructions.append(Instruction(address, name, operands, target))
    while instructions and instructions[-1].name in ("s_nop", "s_code_end"):
        instructions.pop()
    return instructions


class FlowGraph:
    """Basic blocks, each known by the address of its first instruction."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        targets = {each.target for each in instructions}
        self.entry = instructions[0].address
        self.blocks: dict[int, list[Instruction]] = {}
        block: list[Instruction] = []
        for each in instructions:
            if not block or each.address in targets:
                block = self.blocks[each.address] = []
            block.append(each)
            if each.target is not None or each.name == "s_endpgm":
                block = []
        self.successors: dict[int, list[int]] = {}
        for start, following in zip(self.blocks, [*list(self.blocks)[1:], None], strict=True):
            last = self.blocks[start][-1]
            falls = None if last.name in ("s_branch", "s_endpgm") else following
            self.successors[start] = [each for each in (falls, last.target) if each is not None]

    def reachable(self, starts: Iterable[int], allowed: set[int]) -> set[int]:
        seen: set[int] = set()
        waiting = list(starts)
        while waiting:
            if (block := waiting.pop()) in allowed and block not in seen:
                seen.add(block)
                waiting += self.successors[block]
        return seen

    def loops(self, within: set[int]) -> Iterator[tuple[int, set[int]]]:
        """The header and the blocks of each loop, inner ones first."""
        reach = {block: self.reachable(self.successors[block], within) for block in within}
        cycles = {frozenset(b for b in reach[a] if a in reach[b]) for a in within if a in reach[a]}
        for body in sorted(cycles, key=min):
            entries = {b for a in self.blocks.keys() - body for b in self.successors[a]} & body
            header = min(entries or body)
            yield from self.loops(set(body) - {header})
            yield header, set(body)

    def steady_lap(self, header: int, body: set[int]) -> list[int]:
        """The way round a loop with the most MFMAs, then the most memory instructions, then the
        fewest others. Code that some lanes skip counts as run, since the others wait for it."""

        def merit(lap: list[int]) -> tuple[int, int, int, int]:
            kinds = [each.kind for block in lap for each in self.blocks[block]]
            divergent = sum(
                (self.blocks[a][-1].name, b == self.blocks[a][-1].target)
                in (("s_cbranch_execz", False), ("s_cbranch_execnz", True))
                for a, b in pairwise(lap)
            )
            return kinds.count("mfma"), sum(map(kinds.count, MEMORY)), divergent, -len(kinds)

        best: dict[int, list[int]] = {}

        def onward(block: int) -> list[int]:
            if block not in best:
                best[block] = []  # An inner loop is passed through once.
                ways = [
                    [header] if each == header else onward(each)
                    for each in self.successors[block]
                    if each in body
                ]
                best[block] = max(([block, *way] for way in ways if way), key=merit, default=[])
            return best[block]

        return onward(header)[:-1]


def profile(listing: str, target: str) -> Profile:
    graph = FlowGraph(parse(listing))

    def path(blocks: Iterable[int]) -> Path:
        return Path(
            [each for block in blocks for each in graph.blocks[block]], ARCHITECTURES[target]
        )

    loops = [loop for loop in graph.loops(set(graph.blocks)) if path(loop[1]).mfma_cycles > 0]
    innermost = [a for a in loops if not any(b[1] < a[1] for b in loops)]
    if not innermost:
        return Profile(None, [], path(graph.blocks))
    header, body = max(innermost, key=lambda loop: path(loop[1]).mfma_cycles)
    lap = graph.steady_lap(header, body)
    skipped = body - set(lap)
    branches = []
    for block in lap:
        if branch := graph.reachable(graph.successors[block], skipped):
            branches.append(path(sorted(branch)))
            skipped -= branch
    return Profile(path(lap), branches, path(sorted(graph.blocks.keys() - body)))


def waves_per_simd(target: str, registers: int, lds_bytes: int, threads: int) -> float:
    """The occupancy that whole blocks reach on one compute unit."""
    by_registers = min(MOST_WAVES_OF_A_SIMD, REGISTERS_OF_A_SIMD // (-(-registers // 8) * 8))
    waves = threads // LANES
    blocks = min(
        by_registers * SIMDS // waves, ARCHITECTURES[target].lds_bytes // max(lds_bytes, 1)
    )
    return blocks * waves / SIMDS


COLUMNS = {
    "MFMA": "mfma",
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
    lines = [f"{'':18}MFMA cycles" + "".join(f"  {title:>4}" for title in COLUMNS)]
    for name, path in rows:
        cells = (f"  {path.count(kind):{max(4, len(title))}}" for title, kind in COLUMNS.items())
        lines.append(f"{name:18}{path.mfma_cycles:11}" + "".join(cells))
    if steady:
        lines += [
            f"VALU per MFMA cycle {steady.valu_per_cycle:.3f}, issue load {steady.issue_load:.3f}, "
            f"LDS load {steady.lds_load:.3f}",
            f"{steady.register_copies} copies to or from AGPRs, {steady.packed_float32} packed "
            f"float32 instructions, {steady.exposed_loads} waits directly after a global load",
            f"at most {steady.longest_memory_burst} memory instructions between two MFMAs",
        ]
    return lines
