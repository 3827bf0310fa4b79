"""The autotuner: it times the best-ranked tiles, and then the other knobs of the fastest."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _compiler
from .._base import ranking, search, timing, tuning_file
from .._base.cases import Inputs, Subject
from .._base.ranking import Configuration
from .._base.references import judge_of
from .._compiler import Until
from .._families import SUBJECTS

MOST_TILES = 12
TILES_TO_VARY = 2
MOST_VARIANTS = 24
FINALISTS = 3

_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. Times are those of one call."""

    configuration: dict[str, int]
    microseconds: float
    recommended_microseconds: float | None
    """None if the recommended configuration failed."""


def tune(
    operator: str,
    *inputs: Tensor | None,
    seconds: float = 60.0,
    file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Tuning:
    """Finds the fastest configuration for one call, uses it from now on, and saves it in `file`.

    `operator` is a name such as "gemm" or "flash_attn_backward". `inputs` and `options` are its
    arguments in `torch.ops.tilelang`, or its forward's. No candidate starts after `seconds`.
    """
    if not seconds >= 0:
        raise ValueError(f"tune: seconds is {seconds}. Give 0 or more.")
    if operator not in SUBJECTS:
        raise ValueError(f"tune: operator is {operator!r}. Give one of {', '.join(SUBJECTS)}.")
    deadline = time.monotonic() + seconds
    path = tuning_file.default_path() if file is None else Path(file)
    tuning_file.prepare(path)  # A fault of the file should not cost the whole search.

    with _one_at_a_time, torch.no_grad(), torch._C._DisableAutocast():
        subject = SUBJECTS[operator]
        arguments = subject.arguments(*inputs, **options)
        with torch.cuda.device(arguments[0].device if arguments[0].is_cuda else -1):
            tasks = ranking.tasks_of(partial(subject.operator, *arguments))
            found = []
            for done, task in enumerate(tasks):
                share = (deadline - time.monotonic()) / (len(tasks) - done)
                results = Search(subject, arguments, task, time.monotonic() + share).run()
                found.append(_keep(task, results, path))
    return replace(found[-1], recommended_microseconds=found[0].recommended_microseconds)


def _keep(task: _compiler.Task, results: dict[str, Any], path: Path) -> Tuning:
    task.adopt(results["configuration"])
    tuning_file.save(path, task, results)
    found = Tuning(*(results[name] for name in Tuning.__dataclass_fields__))
    before = found.recommended_microseconds
    gain = f"{before / found.microseconds:.2f}x the recommendation" if before else None
    winner = f"{ranking.spelled(found.configuration)}, {found.microseconds:.1f} us"
    _say(f"Saved in {path}: {winner}; {gain or 'the recommendation FAILED'}")
    return found


class Search(search.Search[Configuration]):
    def __init__(
        self, subject: Subject, arguments: Inputs, task: _compiler.Task, deadline: float
    ) -> None:
        super().__init__(deadline)
        self.operator = partial(subject.operator, *arguments)
        self.device = arguments[0].device
        self.task = task
        self.ranking = ranking.candidates(self.task)
        if (self.task.fields()["target"] in _compiler.flagship_gpus()) != arguments[0].is_cuda:
            raise RuntimeError("tune cannot time a simulated or offloaded call. Use GPU tensors.")
        self.judge = judge_of(subject.operator, arguments)
        self.rival = subject.rival(*arguments)
        self.tried: list[Configuration] = []
        self.planned = 0

    def run(self) -> dict[str, Any]:
        """The fields that the tuning file keeps."""
        _say(f"Tuning {self.task.fields()}; {len(self.ranking)} configurations fit")
        tiles = ranking.best_of_each_tile(self.ranking)[:MOST_TILES]
        self.try_all([each.configuration for each in tiles])
        fastest = [ranking.tile_of(each) for each in self.fastest(TILES_TO_VARY)]
        variants = [
            each.configuration
            for each in self.ranking
            if ranking.tile_of(each.configuration) in fastest
            and each.configuration not in self.tried
        ]
        self.try_all(variants[:MOST_VARIANTS])
        if not self.timed:
            raise RuntimeError("tune: no candidate passed. Please report the lines above.")
        return self.hold_final()

    def try_all(self, candidates: Sequence[Configuration]) -> None:
        self.planned = len(self.tried) + len(candidates)
        super().try_all(candidates)
        if len(self.tried) < self.planned:
            _say(f"  The time is up, after {len(self.tried)} of {self.planned}.")

    def call(self, configuration: Configuration, until: Until = Until.LAUNCHED) -> Any:
        trial = _compiler.Trial(self.task, configuration, until)
        trial.only = self.task
        with ranking.trial(trial):
            return self.operator()

    def compile(self, configuration: Configuration) -> None:
        self.call(configuration, Until.COMPILED)

    def measure(self, configuration: Configuration) -> float:
        call = partial(self.call, configuration)
        self.judge(_into_nan(call))
        return timing.race({"ours": call}, self.device, rounds=2)["ours"]

    def report(self, configuration: Configuration, outcome: float | Exception) -> None:
        self.tried.append(configuration)
        text = f"{outcome * 1e6:.1f} us" if isinstance(outcome, float) else f"skipped: {outcome}"
        line = f"  {len(self.tried):2}/{self.planned} {ranking.spelled(configuration)}: {text}"
        _say(line.partition("\n")[0])

    def hold_final(self) -> dict[str, Any]:
        """One interleaved race, since the fastest of many single timings is partly luck."""
        recommended = self.ranking[0].configuration
        passed = [each for _, each in self.timed if each == recommended] + self.fastest(FINALISTS)
        finalists = {ranking.spelled(each): each for each in passed}
        calls: dict[str, timing.Call] = {
            name: partial(self.call, each) for name, each in finalists.items()
        }
        if self.rival is not None:
            calls["pytorch"] = self.rival
        times = {
            name: round(seconds * 1e6, 3)
            for name, seconds in timing.race(calls, self.device).items()
        }
        winner = min(finalists, key=times.__getitem__)
        return {
            "configuration": finalists[winner],
            "microseconds": times[winner],
            "recommended_microseconds": times.get(ranking.spelled(recommended)),
            "pytorch_microseconds": times.get("pytorch"),
        }


def _into_nan(call: timing.Call) -> Any:
    """New results are first filled with NaN, or one could pass on the last candidate's bytes."""
    if torch.are_deterministic_algorithms_enabled():
        return call()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
