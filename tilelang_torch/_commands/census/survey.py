"""Runs each of a project's files in a process of its own, which writes a journal.

If a case ends that process, hangs or leaves the GPU unusable, another goes on with the next case.
"""

import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from . import worker
from .journal import Event, Journal, Settings

_POLL_SECONDS = 0.5


class _Run:
    """A worker, and every process that the project starts from it."""

    def __init__(self, file: Path, settings: Settings, journal: Journal) -> None:
        self.file, self.journal, self._seconds = file, journal, settings.seconds
        journal.path.touch()
        self.process = multiprocessing.get_context("fork").Process(
            target=worker.work, args=(file, settings, journal)
        )
        self.process.start()

    @property
    def is_over(self) -> bool:
        """A worker's own alarm usually ends it first, but the project may have taken that over."""
        silence = time.time() - self.journal.path.stat().st_mtime
        return not self.process.is_alive() or silence > self._seconds + _POLL_SECONDS

    def end(self) -> None:
        self.process.kill()
        if self.process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()

    def conclude(self) -> bool:
        """Ends it, and blames the case that was under way. Returns whether others may be left."""
        code = self.process.exitcode
        self.end()
        if code == worker.NEEDS_A_NEW_PROCESS:
            return True
        events = self.journal.read()
        case = events[-1].case if events and events[-1].kind != "case" else str(self.file)
        if code in (None, -signal.SIGALRM):
            self.journal.write(Event("case", case, "timed out", detail=f"after {self._seconds} s"))
        elif code != worker.FINISHED:
            self.journal.write(
                Event("case", case, "failed", detail=f"the process ended with {code}")
            )
        elif case != str(self.file):
            self.journal.write(Event("case", case, "failed", detail="it stopped pytest"))
        return case != str(self.file)


@contextmanager
def _ending_as_an_interrupt() -> Iterator[None]:
    before = {each: signal.getsignal(each) for each in worker.ENDING_SIGNALS}
    for each, handler in before.items():
        if handler == signal.SIG_DFL:
            signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def survey(
    files: Sequence[Path], settings: Settings, jobs: int
) -> Generator[tuple[Path, list[Event]], None, None]:
    """Each file's events, as it ends. No process outlives this generator."""
    running: list[_Run] = []
    with _ending_as_an_interrupt(), tempfile.TemporaryDirectory() as folder:
        waiting = [(file, Journal(Path(folder, f"{n}.json"))) for n, file in enumerate(files)][::-1]
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    file, journal = waiting.pop()
                    running.append(_Run(file, settings, journal))
                sentinels = [each.process.sentinel for each in running]
                multiprocessing.connection.wait(sentinels, _POLL_SECONDS)
                for run in [each for each in running if each.is_over]:
                    goes_on = run.conclude()
                    running.remove(run)
                    if goes_on:
                        waiting.append((run.file, run.journal))
                    else:
                        yield run.file, run.journal.read()
        finally:
            for run in running:
                run.end()
