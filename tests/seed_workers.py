"""Runs a function on many seeds in worker processes, and outlives those that crash or hang."""

import contextlib
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import wait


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
