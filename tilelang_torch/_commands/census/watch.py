"""Notes how far each kernel gets. It patches this package, in a process that ends afterwards."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ... import _compiler, autotuner, profiler
from ..._jit import kernel as kernels
from ..._jit import profiler as profiling
from ...language import PrimFunc, eager
from .journal import Event, Journal, Settings

_MOST_CONFIGS = 3


class Watch:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.settings, self.journal = settings, journal
        self._kernels: dict[str, str] = {}  # Where each program's text came from.
        self._programs: dict[str, PrimFunc] = {}  # By the operator's first argument.
        self._builds: dict[object, str] = {}
        self.begin("")

    def begin(self, case: str) -> None:
        self.case, self.launches, self.failure = case, 0, ""
        self.has_values = True
        """Whether everything that the case asked for has been computed."""
        self._noted: set[Event] = set()
        if case:
            self.journal.write(Event("start", case))

    def install(self) -> None:
        def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
            inner = getattr(owner, name)
            outer = functools.wraps(inner)(lambda *given, **named: wrapper(inner, *given, **named))
            mock.patch.object(owner, name, outer).start()

        wrap(eager, "trace", lambda trace, function: self._trace(function, lambda: trace(function)))
        wrap(eager.EagerFunc, "__call__", self._trace_eagerly)
        wrap(PrimFunc, "without", self._shorten)
        wrap(kernels.JITKernel, "__init__", self._make)
        wrap(kernels, "launch", self._launch)
        wrap(autotuner._TunedFunction, "_open_configs", _a_few)
        wrap(autotuner._Search, "_check", lambda check, *given: self.has_values and check(*given))
        for module in profiling, profiler:
            wrap(module, "do_bench", _time_once)

    def _note(self, kernel: str, stage: str, detail: str = "") -> None:
        event = Event("kernel", self.case, stage, kernel, detail[:2000])
        if event not in self._noted:
            self._noted.add(event)
            self.journal.write(event)

    @contextmanager
    def _stage(self, kernel: str, stage: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            self._note(kernel, stage, self.failure)
            raise
        self._note(kernel, stage)

    def _trace(self, function: Any, trace: Callable[[], PrimFunc]) -> PrimFunc:
        kernel = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        with self._stage(kernel, "traced"):
            program = trace()
        self._kernels[program.ir] = kernel
        return program

    def _trace_eagerly(self, trace: Any, function: eager.EagerFunc, **settings: Any) -> PrimFunc:
        return self._trace(function.function, lambda: trace(function, **settings))

    def _shorten(self, without: Any, whole: PrimFunc, tensors: object) -> PrimFunc:
        program: PrimFunc = without(whole, tensors)
        self._kernels[program.ir] = self._kernels.get(whole.ir, whole.name)
        return program

    def _make(
        self, make: Any, kernel: kernels.JITKernel, func: Any, *rest: Any, **named: Any
    ) -> None:
        with self._stage(self._kernels.get(getattr(func, "ir", ""), repr(func)), "traced"):
            make(kernel, func, *rest, **named)
        self._programs[kernel._program] = func

    def _launch(
        self, launch: Any, text: str, read: list[Tensor], written: list[Tensor], *others: Any
    ) -> None:
        if torch.compiler.is_compiling():  # A graph cannot write to the journal.
            launch(text, read, written, *others)
            return
        ir = self._programs[text].ir
        kernel = self._kernels.get(ir, self._programs[text].name)
        for target in self.settings.targets:
            detail = self._compile(ir, target, read, written, *others[1:])
            self._note(kernel, f"compiled for {target}", detail)
            if detail and self.settings.place is None and target == self.settings.targets[0]:
                self.failure = detail
                raise RuntimeError(detail)
        if self.settings.place != "gpu":
            is_small = all(each.numel() <= self.settings.largest for each in (*read, *written))
            self.has_values &= is_small and self.settings.place is not None
        if self.has_values:
            with self._stage(kernel, "ran"):
                launch(text, read, written, *others)
        self.launches += 1

    def _compile(
        self,
        ir: str,
        target: str,
        read: list[Tensor],
        written: list[Tensor],
        integers: list[int],
        reals: list[float],
    ) -> str:
        """The compiler's objection, if it has one."""
        key = ir, target, tuple((each.shape, each.stride()) for each in (*read, *written))
        if key not in self._builds:
            self._builds[key] = ""
            try:
                program, sides = _compiler.UserProgram(ir), (iter(read), iter(written))
                tensors = [next(sides[is_written]) for is_written in program.written()]
                specialization = program.specialization(tensors, integers[1:], reals)
                _compiler.build(ir, specialization, target, binaries=self.settings.binaries)
            except RuntimeError as error:
                self._builds[key] = f"RuntimeError: {error}"
        return self._builds[key]


def _a_few(configs_of: Any, *arguments: Any) -> Any:
    configs = configs_of(*arguments)
    return configs[:: -(-len(configs) // _MOST_CONFIGS) or 1]


def _time_once(do_bench: Any, fn: Callable[[], object], *_: Any, **options: Any) -> Any:
    """A census times nothing, so each time is 1 ms."""
    fn()
    count = len(options.get("quantiles") or ())
    return [1.0] * count if count > 1 else 1.0
