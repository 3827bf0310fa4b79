"""Runs a function on many seeds in worker processes, and outlives those that crash or hang."""

import argparse
import contextlib
import math
import multiprocessing
import os
import re
import signal
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from multiprocessing.connection import wait

import torch

from support.helpers import Place


@dataclass
class Failure:
    note: str
    """What the seed last said that it was doing."""
    reason: str


class Worker:
    def __init__(self, function):
        self.pipe, other_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self.serve, args=(function, other_end))
        self.process.start()
        os.setpgid(self.process.pid, 0)  # So that its compilers end with it.
        other_end.close()

    def serve(self, function, pipe):
        self.pipe.close()
        while True:
            seed = pipe.recv()
            try:
                pipe.send(("result", function(seed, lambda note: pipe.send(("note", note)))))
            except Exception as error:
                pipe.send(("error", f"{type(error).__name__}: {error}"))

    def start(self, seed):
        self.seed, self.note, self.heard = seed, "", time.monotonic()
        self.pipe.send(seed)

    def outcome(self, patience):
        """None while it still works."""
        while self.pipe.poll():
            try:
                kind, content = self.pipe.recv()
            except (EOFError, ConnectionError):
                self.stop()
                return Failure(self.note, f"the worker died with status {self.process.exitcode}")
            if kind != "note":
                return content if kind == "result" else Failure(self.note, content)
            self.note, self.heard = content, time.monotonic()
        is_hung = time.monotonic() - self.heard > patience
        return Failure(self.note, f"no progress in {patience} s") if is_hung else None

    def stop(self):
        if not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.join()
            self.pipe.close()


def outcomes(function, seeds, processes, patience):
    """Yields each seed with the result of `function(seed, note)`, or with a Failure.

    The function calls `note(text)` at least every `patience` seconds. After a failure its worker
    is replaced, since a fault on a GPU spoils the whole process.
    """
    seeds, workers = iter(seeds), []
    try:
        for _, seed in zip(range(processes), seeds, strict=False):
            workers.append(Worker(function))
            workers[-1].start(seed)
        while busy := [worker for worker in workers if not worker.pipe.closed]:
            wait([worker.pipe for worker in busy], timeout=min(patience, 1))
            for worker in busy:
                if (outcome := worker.outcome(patience)) is None:
                    continue
                yield worker.seed, outcome
                seed = next(seeds, None)
                if seed is None or isinstance(outcome, Failure):
                    worker.stop()
                if seed is not None:
                    if worker.pipe.closed:
                        workers.append(worker := Worker(function))
                    worker.start(seed)
    finally:
        for worker in workers:
            worker.stop()


def run_command(check_seed, description, **numbers):
    """Adds up the Counters of `check_seed(place, seed, note, **numbers)`, and prints failures."""
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--place", default="cpu", help="cpu, gpu, or a target to simulate")
    parser.add_argument("--seeds", default="0:16", help="FIRST:END, or a list such as 3,17")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--patience", type=float, default=60, help="seconds for one launch")
    parser.add_argument("--seconds", type=float, default=math.inf, help="no seed starts later")
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="for each seed")
    options = parser.parse_args()
    given = map(int, re.split("[:,]", options.seeds))
    seeds = range(*given) if ":" in options.seeds else list(given)

    torch.set_num_threads(1)
    start, totals = time.monotonic(), Counter()
    in_time = takewhile(lambda _: time.monotonic() - start < options.seconds, seeds)
    check = partial(check_seed, Place(options.place), **{n: vars(options)[n] for n in numbers})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # An interrupted run still counts.
    found = outcomes(check, in_time, options.processes, options.patience)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(found):
        for seed, outcome in found:
            if isinstance(outcome, Failure):
                print(
                    f"seed {seed} FAILED: {outcome.reason:.1000}\n  at {outcome.note}", flush=True
                )
                outcome = Counter(failures=1)
            totals += outcome + Counter(seeds=1)
    count, failures = totals.pop("seeds", 0), totals.pop("failures", 0)
    counts = "".join(f", {number} {name}" for name, number in totals.items())
    print(f"{count} seeds, {failures} failed{counts}, in {time.monotonic() - start:.0f} s")
    return failures > 0
