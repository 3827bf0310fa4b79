"""`census`: runs a TileLang project's own tests on this compiler, and sorts failures by cause.

Each file runs in a process of its own, which writes a journal. If a case ends that process, or
leaves the GPU unusable, another process goes on with the next case.
"""

import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import _compiler
from ..._base.state import simulate
from . import summary, worker
from .journal import Event, Journal, Settings

__all__ = ["Settings", "has_gpu", "run"]

_EMPTY_PROGRAM = "program empty { kernel empty grid [block < 1] threads 64 { } }"
_MAIN = re.compile(r"^if __name__ == .__main__.", re.MULTILINE)


def has_gpu() -> bool:
    """Another process asks, since one that has started the driver cannot fork."""
    process = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not torch.cuda.is_available())
    )
    process.start()
    process.join()
    return process.exitcode == 0


def _check(settings: Settings) -> None:
    if settings.place == "gpu" and not has_gpu():
        raise RuntimeError("PyTorch finds no GPU. Pass --on cpu, or a target to simulate.")
    if not settings.scripts and not importlib.util.find_spec("pytest"):
        raise RuntimeError("a census of tests needs pytest. Install it, or pass --scripts.")
    if settings.place not in (None, "gpu", "cpu"):
        with simulate(str(settings.place)):
            pass  # It raises for an unknown target.
    for target in settings.targets:
        _compiler.sources(_EMPTY_PROGRAM, _compiler.Specialization([], []), target)


def run(paths: Sequence[Path], settings: Settings, jobs: int, out: Path | None) -> None:
    files = [file for path in paths for file in _files(path, settings.scripts)]
    if not files:
        wanted = "script with a T.Kernel" if settings.scripts else "test_*.py"
        raise ValueError(
            f"{', '.join(map(str, paths))} has no {wanted}. Name a project's checkout."
        )
    _check(settings)
    events: list[Event] = []
    with tempfile.TemporaryDirectory() as folder:
        for file, found in _survey(files, settings, jobs, Path(folder)):
            events += found
            print(f"{file}: {summary.outcomes(found)}", flush=True)
            if out:
                summary.save(events, out)
    print(summary.text(events))


def _files(path: Path, scripts: bool) -> list[Path]:
    if not path.is_dir():
        return [path.resolve(strict=True)]
    files = sorted(path.resolve().rglob("*.py"))
    if not scripts:
        return [file for file in files if worker.is_test(file)]
    texts = {file: file.read_text(errors="replace") for file in files if not worker.is_test(file)}
    return [file for file, text in texts.items() if _MAIN.search(text) and ".Kernel(" in text]


def _survey(
    files: Sequence[Path], settings: Settings, jobs: int, folder: Path
) -> Iterator[tuple[Path, list[Event]]]:
    waiting = [(file, Journal(folder / f"{n}.json")) for n, file in enumerate(files)][::-1]
    running: dict[Any, tuple[Any, Path, Journal]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            file, journal = waiting.pop()
            process = multiprocessing.get_context("fork").Process(
                target=worker.work, args=(file, settings, journal)
            )
            process.start()
            running[process.sentinel] = process, file, journal
        for sentinel in multiprocessing.connection.wait(list(running)):
            process, file, journal = running.pop(sentinel)
            process.join()
            if process.exitcode and _note_death(journal, file, process.exitcode, settings):
                waiting.append((file, journal))
            else:
                yield file, journal.read()


def _note_death(journal: Journal, file: Path, code: int, settings: Settings) -> bool:
    """Blames the case that was under way. Returns whether the file may have others."""
    if code == worker.NEEDS_A_NEW_PROCESS:
        return True
    events = journal.read()
    case = events[-1].case if events and events[-1].kind != "case" else str(file)
    if code == -signal.SIGALRM:
        journal.write(Event("case", case, "timed out", detail=f"after {settings.seconds} s"))
    else:
        journal.write(Event("case", case, "failed", detail=f"the process ended with {code}"))
    return case != str(file)
