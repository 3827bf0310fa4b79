"""Runs one file of a project: its tests under pytest, or the file itself as a script."""

import contextlib
import importlib
import os
import random
import re
import runpy
import signal
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..._base.state import simulate
from ..._switch import alias_tilelang
from . import absent_gpu
from .journal import Event, Journal, Settings
from .watch import Watch

FINISHED, NEEDS_A_NEW_PROCESS = 74, 75
ENDING_SIGNALS = signal.SIGTERM, signal.SIGHUP
_PYTEST_DID_NOT_START = 3, 4
_OF_A_GPU = re.compile("CUDA|dummy base class|dispatch mode present")
_PACKAGE = Path(__file__).parents[2]


def is_test(file: Path) -> bool:
    return file.name.startswith("test_") or file.stem.endswith("_test")


def work(file: Path, settings: Settings, journal: Journal) -> None:
    os.setsid()  # The census ends the whole group.
    try:
        _work(file, settings, journal)
    except Exception as error:
        journal.write(Event("case", str(file), "failed", detail=f"{type(error).__name__}: {error}"))
    os._exit(FINISHED)  # Without waiting for the project's threads and children.


def _work(file: Path, settings: Settings, journal: Journal) -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    for each in signal.SIGALRM, *ENDING_SIGNALS:
        signal.signal(each, signal.SIG_DFL)
    root = next((x for x in file.parents if (x / "pyproject.toml").exists()), file.parent)
    # A checkout of TileLang itself is no trouble: the alias comes before any search of the path.
    sys.path[:0] = map(str, (file.parent, root, root / "src"))
    sys.dont_write_bytecode = True
    watch = Watch(settings, journal)
    cases = _Cases(watch, file)
    with contextlib.ExitStack() as stack:
        os.chdir(stack.enter_context(tempfile.TemporaryDirectory(dir=journal.path.parent)))
        if settings.place != "gpu":
            if settings.place not in (None, "cpu"):
                stack.enter_context(simulate(str(settings.place)))
            stack.enter_context(absent_gpu.pretended(watch))
        watch.install()
        alias_tilelang(replace=True)
        cases.start(str(file))
        if is_test(file):
            options = ["-pno:cacheprovider", "-pno:xdist", "--tb=no", "-s", "-o", "addopts="]
            status = importlib.import_module("pytest").main([str(file), *options], [cases.plugin()])
            if status in _PYTEST_DID_NOT_START:
                detail = "pytest could not start, as when a conftest.py fails to import"
                journal.write(Event("case", str(file), "failed", detail=detail))
        else:
            cases.run_script()


class _Cases:
    def __init__(self, watch: Watch, file: Path) -> None:
        self.watch, self.file = watch, file
        self.done = {each.case for each in watch.journal.read() if each.kind == "case"}

    def name_of(self, item: Any) -> str:
        """pytest's own name is relative to a root, so two files could share it."""
        return f"{self.file}::{item.nodeid.partition('::')[2]}"

    def start(self, case: str) -> None:
        self.watch.begin(case)
        signal.alarm(self.watch.settings.seconds)

    def finish(self, error: BaseException | None) -> None:
        watch = self.watch
        fault = _gpu_fault() if watch.settings.place == "gpu" else None
        outcome, detail = self._verdict(error or fault)
        watch.journal.write(Event("case", watch.case, outcome, detail=detail[:2000]))
        if fault and "::" in watch.case:
            os._exit(NEEDS_A_NEW_PROCESS)

    def _verdict(self, error: BaseException | None) -> tuple[str, str]:
        watch = self.watch
        unjudged = "compiled" if watch.launches else "without a kernel"
        if error is None:
            return "passed" if watch.launches and watch.has_values else unjudged, ""
        if type(error).__name__ in ("Skipped", "XFailed"):
            return "skipped", str(error)
        if watch.failure:
            return "failed", watch.failure
        place = traceback.extract_tb(error.__traceback__)[-1]
        detail = f"{type(error).__name__}: {error}\nat {place.filename}:{place.lineno}"
        if watch.launches and isinstance(error, AssertionError):
            return ("wrong", detail) if watch.has_values else (unjudged, "")
        in_pytorch = Path(place.filename).is_relative_to(Path(torch.__file__).parent)
        if watch.settings.place != "gpu" and in_pytorch and _OF_A_GPU.search(str(error)):
            return "skipped", f"it needs a GPU: {detail}"
        is_ours = Path(place.filename).is_relative_to(_PACKAGE) and "census" not in place.filename
        is_of_a_name = isinstance(error, AttributeError | ImportError | NameError | TypeError)
        may_lack_values = watch.launches or isinstance(error, AssertionError | IndexError)
        if may_lack_values and not (watch.has_values or is_ours or is_of_a_name):
            return unjudged, ""  # The project's own code has tripped over missing values.
        return "failed", detail

    def run_script(self) -> None:
        sys.argv = [str(self.file)]
        try:
            runpy.run_path(str(self.file), run_name="__main__")
        except (Exception, SystemExit) as error:
            self.finish(None if getattr(error, "code", 1) in (0, None) else error)
        else:
            self.finish(None)

    def sample(self, items: list[Any]) -> list[Any]:
        """The same cases of each test function in every run, less those that are done."""
        functions = defaultdict(list)
        for item in items:
            functions[item.nodeid.partition("[")[0]].append(item)
        count = self.watch.settings.cases
        for name, cases in functions.items():
            random.Random(name.rpartition("/")[2]).shuffle(cases)
        chosen = (item for cases in functions.values() for item in cases[:count])
        return [item for item in chosen if self.name_of(item) not in self.done]

    def plugin(self) -> object:
        cases, hook = self, importlib.import_module("pytest").hookimpl

        class Plugin:
            error: BaseException | None = None

            @hook(trylast=True)  # type: ignore[untyped-decorator]
            def pytest_collection_modifyitems(self, items: list[Any]) -> None:
                items[:] = cases.sample(items)

            def pytest_exception_interact(self, call: Any) -> None:
                if call.when == "collect":
                    cases.finish(call.excinfo.value.__cause__ or call.excinfo.value)

            def pytest_runtest_makereport(self, call: Any) -> None:
                self.error = self.error or (call.excinfo and call.excinfo.value)

            @hook(wrapper=True)  # type: ignore[untyped-decorator]
            def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
                cases.start(cases.name_of(item))
                yield
                cases.finish(self.error)
                self.error = None

        return Plugin()


def _gpu_fault() -> RuntimeError | None:
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError as error:
        return error
    return None
