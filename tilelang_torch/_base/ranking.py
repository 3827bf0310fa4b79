"""The recommendation as Python sees it: a call's task, its candidates, and trials of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from .. import _compiler
from .state import exchanged

Configuration = dict[str, int]

TILE_FIELDS = ("block_m", "block_n", "block_k", "threads", "splits")
MOST_ROWS = 12


class Candidate(NamedTuple):
    configuration: Configuration
    microseconds: float
    limit: str
    waves: float
    registers: int
    shared_bytes: int
    objection: str


def trial(setting: _compiler.Trial) -> AbstractContextManager[_compiler.Trial]:
    """Applies to this thread's calls."""
    return exchanged(_compiler.exchange_trial, setting)


def tasks_of(call: Callable[[], object]) -> list[_compiler.Task]:
    """Those of the programs that `call` would run. No kernel does."""
    with trial(_compiler.Trial(_compiler.Until.CHOSEN)) as setting:
        call()
    if not setting.tasks:
        raise ValueError(
            "There is nothing to tune: the result is empty, or its kernel has no knobs."
        )
    return setting.tasks


def task_of(call: Callable[[], object]) -> _compiler.Task:
    return tasks_of(call)[-1]


def candidates(task: _compiler.Task) -> list[Candidate]:
    """The best-ranked first, and without those that do not fit."""
    first, *others = (Candidate(*row) for row in task.ranking())
    return [first, *(each for each in others if not each.objection)]


def tile_of(configuration: Configuration) -> tuple[int | None, ...]:
    return tuple(map(configuration.get, TILE_FIELDS))


def best_of_each_tile(ranking: list[Candidate]) -> list[Candidate]:
    best: dict[object, Candidate] = {}
    for candidate in ranking:
        best.setdefault(tile_of(candidate.configuration), candidate)
    return list(best.values())


def spelled(configuration: Configuration) -> str:
    return " ".join(f"{name}={value}" for name, value in configuration.items())


def describe(task: _compiler.Task) -> str:
    """The ranking and its reasons, as `inspect` prints them."""
    ranking = [Candidate(*row) for row in task.ranking()]
    tiles = best_of_each_tile(ranking)
    fitting = [each for each in tiles if not each.objection]
    shown = fitting[:MOST_ROWS] + [each for each in tiles if each.objection][:2]
    on_gpu = "threads" in ranking[0].configuration
    table = [[*ranking[0].configuration, "us", "waves", *["registers", "shared"] * on_gpu]]
    reasons = [""]
    for each in shown:
        figures = f"{each.microseconds:.1f}", f"{each.waves:.2f}"
        sizes = [each.registers, each.shared_bytes] * on_gpu
        table.append([*map(str, each.configuration.values()), *figures, *map(str, sizes)])
        reasons.append(each.objection or f"limited by {each.limit}")

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    legal = sum(not each.objection for each in ranking)
    lines = [f"{legal} of {len(ranking)} configurations fit. The best of each tile, by estimate:"]
    for cells, reason in zip(table, reasons, strict=True):
        lines.append(f"  {' '.join(map(str.rjust, cells, widths))}  {reason}".rstrip())
    source = "recommended" if task.chosen() == ranking[0].configuration else "tuned"
    lines.append(f"Using the {source} configuration: {spelled(task.chosen())}")
    return "".join(f"{line}\n" for line in lines)
