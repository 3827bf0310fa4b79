"""The search of `tune` and `autotune`: compile in parallel, check, time, and keep the fastest."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

import torch

from .. import _compiler

MOST_COMPILERS = 16

Candidate = TypeVar("Candidate")


def compilers() -> int:
    """How many threads may compile at once."""
    return min(len(os.sched_getaffinity(0)), MOST_COMPILERS)


class Search(ABC, Generic[Candidate]):
    failures: tuple[type[Exception], ...] = (AssertionError, RuntimeError)
    """Those that only rule a candidate out."""

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline
        self.timed: list[tuple[float, Candidate]] = []

    @abstractmethod
    def compile(self, candidate: Candidate) -> None:
        """Runs in another thread, and launches nothing."""

    @abstractmethod
    def measure(self, candidate: Candidate) -> float:
        """Checks its results, and then gives its time."""

    @abstractmethod
    def report(self, candidate: Candidate, outcome: float | Exception) -> None: ...

    def try_all(self, candidates: Sequence[Candidate]) -> None:
        """Compilers and timings take turns, so that neither disturbs the other."""
        workers = compilers()
        for number, candidate in enumerate(candidates):
            # Other threads would neither simulate nor offload.
            if number % workers == 0 and not (self._is_over() or _compiler.host_target()[1]):
                with ThreadPoolExecutor(workers) as pool:
                    list(pool.map(self._compile_quietly, candidates[number : number + workers]))
            if self._is_over():
                return
            try:
                self.timed.append((self.measure(candidate), candidate))
            except self.failures as error:
                self.report(candidate, error)
            else:
                self.report(candidate, self.timed[-1][0])

    def fastest(self, count: int) -> list[Candidate]:
        return [each for _, each in sorted(self.timed, key=lambda pair: pair[0])[:count]]

    def _is_over(self) -> bool:
        """The search goes on until it has one result, whatever the budget."""
        return bool(self.timed) and time.monotonic() >= self.deadline

    def _compile_quietly(self, candidate: Candidate) -> None:
        with suppress(*self.failures), torch.no_grad():  # Its turn will report a failure.
            self.compile(candidate)
