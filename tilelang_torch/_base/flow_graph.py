"""The branches and loops of an AMD kernel's machine code."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from .. import _compiler
from .disassembly import ACCESSES, Instruction


class FlowGraph:
    """Basic blocks, each known by the address of its first instruction."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        targets = {each.target for each in instructions}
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

    def instructions(self, blocks: Iterable[int]) -> list[Instruction]:
        return [each for block in blocks for each in self.blocks[block]]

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

    def loop_around(self, lap: list[int]) -> tuple[int, set[int]]:
        return next(loop for loop in self.loops(set(self.blocks)) if loop[1] >= set(lap))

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
            accesses = sum(kind in ACCESSES and kind != "permute" for kind in kinds)
            return kinds.count("matrix"), accesses, divergent, -len(kinds)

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

    def shortest_lap(self, start: int) -> list[int]:
        """The way from a block back to it with the fewest instructions, if there is one.

        Of equal ways it takes the one that falls through first.
        """
        ways: list[tuple[int, list[int], list[int]]] = [(0, [], [start])]
        reached = set()
        while ways:
            length, turns, way = heapq.heappop(ways)
            if (block := way[-1]) == start and turns:
                return way[:-1]
            if block not in reached:
                reached.add(block)
                length += len(self.blocks[block])
                for turn, following in enumerate(self.successors[block]):
                    heapq.heappush(ways, (length, [*turns, turn], [*way, following]))
        return []

    def hot_lap(self, unit: _compiler.ComputeUnit) -> list[int]:
        """The shortest lap through the most MFMA cycles, from its lowest address.

        It takes whatever a branch can skip, such as a mask, to be rare. Where no MFMA is in a loop,
        it is empty.
        """
        cycles = {
            start: sum(each.mfma_cycles(unit) for each in block)
            for start, block in self.blocks.items()
        }
        laps: list[list[int]] = []
        for block in self.blocks:
            if cycles[block] and not any(block in lap for lap in laps):
                laps.append(self.shortest_lap(block))
        lap = max(
            laps,
            key=lambda lap: (sum(cycles[block] for block in lap), -len(self.instructions(lap))),
            default=[],
        )
        first = lap.index(min(lap)) if lap else 0
        return lap[first:] + lap[:first]
