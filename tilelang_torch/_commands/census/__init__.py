"""`census`: runs a TileLang project's own tests on this compiler, and sorts failures by cause."""

import importlib.util
import multiprocessing
import os
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from ... import _compiler
from ..._base.state import simulate
from . import summary, worker
from .journal import Event, Settings
from .survey import survey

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
    files = list(dict.fromkeys(file for path in paths for file in _files(path, settings.scripts)))
    if not files:
        wanted = "script with a T.Kernel" if settings.scripts else "test_*.py"
        raise ValueError(
            f"{', '.join(map(str, paths))} has no {wanted}. Name a project's checkout."
        )
    _check(settings)
    if out:
        out.open("a").close()  # It raises now, and not after the first file.
    events: list[Event] = []
    try:
        with closing(survey(files, settings, jobs)) as results:
            for file, found in results:
                events += found
                print(f"{file}: {summary.outcomes(found)}", flush=True)
                if out:
                    summary.save(events, out)
    except KeyboardInterrupt:
        sys.exit("The census was interrupted. Its summary has only the files that had ended.")
    finally:
        print(summary.text(events))


def _files(path: Path, scripts: bool) -> list[Path]:
    if not path.is_dir():
        return [path.resolve(strict=True)]
    files = sorted(path.resolve().rglob("*.py"))
    if not scripts:
        return [file for file in files if worker.is_test(file)]
    texts = {file: file.read_text(errors="replace") for file in files if not worker.is_test(file)}
    return [file for file, text in texts.items() if _MAIN.search(text) and ".Kernel(" in text]
