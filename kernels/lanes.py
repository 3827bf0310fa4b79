"""Deals the keys of a batch out in equal runs, however uneven its sequences are.

Each sequence has tiles of queries, and each tile takes some steps over keys. Laid end to end, the
tiles make one line of work, which is cut into an equal run for each lane of blocks:

    tiles    |a0|b0|c0|d0                              |e0   |e1   |
    lanes    |0            |1            |2            |3          |

A tile that a cut crosses is shared: each of its lanes stores a part, and a second kernel merges
them. A lane has at most two parts, one of a tile that comes in and one of a tile that goes on.
"""

from dataclasses import dataclass
from typing import Any

import tilelang_torch.language as T

USUAL_RUN = 1 << 16  # In units of the line.
MOST_LANES = 1 << 12  # So that a place on the line has 28 bits.
CHUNK = 128  # The sequences, or the lanes, that a block of the plan takes in a step.
TILE_STEPS = 1.5  # What a tile's start and end cost.
FEWEST_STEPS = 3.0  # Of a run. With less work than that, some lanes stay idle.
# Of a sequence on the line, whose tiles are equally wide. PER_WIDTH has the bits of 1 / WIDTH:
# after a division of floats, ptxas would no longer know that all threads take the same steps.
# RUN is the same for all.
START, TILES, WIDTH, PER_WIDTH, RUN, FIELDS = range(6)

cuts_tiles = T.const("cuts_tiles", "bool")  # Otherwise a tile falls to the lane where it starts.
lanes, entries = T.dynamic("lanes, entries")

Line = T.Workspace[T.Tensor((entries, FIELDS), T.int32)]
Firsts = T.Workspace[T.Tensor((lanes,), T.int32)]  # The sequence in which each lane starts.


@T.macro
def sum_over(count: Any, term: Any, dtype: Any) -> Any:
    parts, total = T.alloc_fragment((CHUNK,), dtype), T.alloc_fragment((1,), dtype)
    T.clear(parts)
    for chunk in T.serial(T.ceildiv(count, CHUNK)):
        for i in T.Parallel(CHUNK):
            if chunk * CHUNK + i < count:
                parts[i] += term(chunk * CHUNK + i)
    T.reduce_sum(parts, total, dim=0)
    return total[0]


@T.macro
def place_on_line(line: Any, firsts: Any, entry: Any, work_of: Any) -> None:
    """The job of one block for each sequence. `work_of` gives one's tiles, and their mean steps."""

    def steps_of(other: Any) -> Any:
        tiles, steps = work_of(other)
        return tiles * (steps + TILE_STEPS)

    all_steps = sum_over(entries, steps_of, T.float32)
    units = USUAL_RUN / T.max(all_steps / lanes, FEWEST_STEPS)

    def extent_of(other: Any) -> Any:
        tiles, steps = work_of(other)
        return tiles, T.max(T.int32((steps + TILE_STEPS) * units), 1)

    def length_of(other: Any) -> Any:
        tiles, width = extent_of(other)
        return tiles * width

    start = sum_over(entry, length_of, T.int32)
    # Taken from the rounded widths, so that equal tiles which divide among the lanes are not cut.
    exact_run = T.max(T.ceildiv(sum_over(entries, length_of, T.int32), lanes), 1)
    run = USUAL_RUN if all_steps < FEWEST_STEPS * lanes else exact_run
    tiles, width = extent_of(entry)
    line[entry, START], line[entry, TILES], line[entry, WIDTH] = start, tiles, width
    line[entry, PER_WIDTH], line[entry, RUN] = T.reinterpret(1 / T.float32(width), T.int32), run
    first = T.ceildiv(start, run)
    end = lanes if entry == entries - 1 else T.min(T.ceildiv(start + tiles * width, run), lanes)
    for chunk in T.serial(T.ceildiv(T.max(end - first, 0), CHUNK)):
        for i in T.Parallel(CHUNK):
            if first + chunk * CHUNK + i < end:
                firsts[first + chunk * CHUNK + i] = entry


def entries_of(firsts: Any, lane: Any) -> tuple[Any, Any]:
    """The range of sequences that a lane may meet."""
    last = T.if_then_else(lane + 1 < lanes, firsts[lane + 1], entries - 1)
    return T.max(firsts[lane], 0), last + 1


@dataclass
class Stretch:
    """A sequence's part of the line, as a lane sees it. The last lane takes all that is left."""

    tiles: Any
    width: Any
    per_width: Any
    run: Any
    lane: Any
    begin: Any  # Of the lane's run, from the sequence's start.

    @property
    def end(self) -> Any:
        return T.if_then_else(self.lane + 1 < lanes, self.begin + self.run, self.tiles * self.width)

    @property
    def turns(self) -> tuple[Any, Any]:
        begin = T.max(self.begin, 0)
        first = T.if_then_else(cuts_tiles, begin // self.width, T.ceildiv(begin, self.width))
        return first, T.min(T.ceildiv(T.max(self.end, 0), self.width), self.tiles)

    def tile_at(self, turn: Any) -> Any:
        """First, last, second and so on, so that under a causal mask no pair is light."""
        return T.if_then_else(turn % 2 == 0, turn // 2, T.max(self.tiles - 1 - turn // 2, 0))

    def comes_in(self, turn: Any) -> Any:
        return cuts_tiles & (turn * self.width < self.begin)

    def goes_on(self, turn: Any) -> Any:
        return cuts_tiles & ((turn + 1) * self.width > self.end)

    def share_of(self, turn: Any, first: Any, end: Any) -> tuple[Any, Any]:
        """The lane's steps among a tile's."""

        def step_at(place: Any) -> Any:
            share = T.float32(place - turn * self.width) * self.per_width
            return first + T.clamp(T.int32(share * (end - first) + 0.5), 0, end - first)

        return (
            T.if_then_else(self.comes_in(turn), step_at(self.begin), first),
            T.if_then_else(self.goes_on(turn), step_at(self.end), end),
        )

    def slot_of(self, turn: Any) -> Any:
        """Where the lane stores its part of a shared tile."""
        return 2 * self.lane + T.if_then_else(self.comes_in(turn), 0, 1)


@T.macro
def stretch_of(line: Any, entry: Any, lane: Any) -> Any:
    tiles, width = T.max(line[entry, TILES], 0), T.max(line[entry, WIDTH], 1)
    per_width, run = T.reinterpret(line[entry, PER_WIDTH], T.float32), T.max(line[entry, RUN], 1)
    return Stretch(tiles, width, per_width, run, lane, lane * run - line[entry, START])


@T.macro
def shared_tile(line: Any, firsts: Any, lane: Any) -> Any:
    """The sequence, the tile and the number of parts of a tile that starts in this lane and goes
    on. Without one there are no parts."""
    entry = T.max(firsts[lane + 1], 0)
    stretch = stretch_of(line, entry, lane)
    turn = T.max(stretch.end - 1, 0) // stretch.width
    is_own = (stretch.end > 0) & (turn < stretch.tiles) & stretch.goes_on(turn)
    reach = T.min(T.ceildiv((turn + 1) * stretch.width - stretch.begin, stretch.run), lanes - lane)
    parts = reach if is_own and not stretch.comes_in(turn) else 0
    return entry, stretch.tile_at(turn), parts


@T.macro
def lane_of_cut(line: Any, tiles_of_each: Any, tile: Any) -> Any:
    """The lane in which a tile of the line starts, if it goes on from there. Otherwise -1."""
    stretch = stretch_of(line, tile // tiles_of_each, 0)
    start = tile % tiles_of_each * stretch.width - stretch.begin
    lane = start // stretch.run
    return lane if start + stretch.width > (lane + 1) * stretch.run and lane + 1 < lanes else -1


def slot_of_part(lane: Any, part: Any) -> Any:
    return 2 * (lane + part) + T.if_then_else(part == 0, 1, 0)
