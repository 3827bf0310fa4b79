"""Choosing a kernel's compile-time values by timing them, with TileLang's names."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from . import _compiler
from ._base import ranking
from ._jit.function import JITFunction
from ._jit.judge import Reference, check_agreement, outcome
from ._jit.kernel import JITKernel
from ._jit.reference import copies, generators_restored
from ._jit.snapshot import PLAIN_TYPES
from ._jit.tolerances import Tolerances
from ._jit.variants import MOST_KERNELS
from .language import TraceError
from .profiler import TensorSupplyType

__all__ = ["AutoTuner", "autotune", "set_autotune_inputs"]

Config = dict[str, Any]
Configs = Sequence[Mapping[str, Any]] | Callable[..., Sequence[Mapping[str, Any]]]

_FAILURES = (TraceError, AssertionError, RuntimeError, ValueError)
_MOST_COMPILERS = 16
_log = logging.getLogger(__name__)
_given_inputs: ContextVar[Sequence[Any]] = ContextVar("autotune_inputs", default=())


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Tuning inside this block times these arguments, given one by one or as a list."""
    is_list = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
    token = _given_inputs.set(inputs[0] if is_list else inputs)
    try:
        yield
    finally:
        _given_inputs.reset(token)


class _Disagreement(RuntimeError):
    """Ends a search: without a reference, nothing says which of two candidates is right."""


@contextmanager
def _attempting(config: Config | None, failures: list[str]) -> Iterator[None]:
    try:
        yield
    except _Disagreement:
        raise
    except _FAILURES as error:
        failures.append(f"{config}: {error}")
        _log.info("skipped %s", failures[-1])


@dataclass
class _Problem:
    """What the candidates with one signature share."""

    inputs: list[Any]
    scratch: list[Any]  # The same, with copies of those that the candidates write to.
    reference: Reference | None = None
    first: dict[tuple[str, torch.Size], tuple[JITKernel, Tensor]] = field(default_factory=dict)
    """For each result, the first candidate that gave it in that shape."""


@dataclass
class _Search:
    """How candidates are checked and timed. The last three fields have no effect."""

    warmup: float = 25
    rep: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Sequence[Any]] | None = None
    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    skip_check: bool = False
    manual_check_prog: Callable[..., object] | None = None
    early_stop: bool = False
    early_stop_factor: float = 2.0
    timeout: object = None
    cache_input_tensors: object = None
    backend: object = None

    def __post_init__(self) -> None:
        if self.manual_check_prog is not None and self.ref_prog is None and not self.skip_check:
            raise TypeError("autotune got manual_check_prog, but no ref_prog to compare with.")

    def best(
        self, candidates: list[JITKernel], failures: list[str], operands: Sequence[Any]
    ) -> JITKernel:
        """A candidate that does not compile, or differs from `ref_prog`, joins the `failures`."""
        count = len(candidates) + len(failures)
        problem = self._problems(operands)
        _compile_together(candidates, lambda kernel: problem(kernel).scratch)
        winner = None
        for kernel in candidates:
            with _attempting(kernel.config, failures):
                self._check(kernel, problem(kernel))
                kernel.latency = self._measure(kernel, problem(kernel).inputs, winner)
                _log.info("%s: %.4f ms", kernel.config, kernel.latency)
                winner = min(filter(None, [winner, kernel]), key=lambda each: each.latency or 0)
        if winner is None:
            raise RuntimeError(
                f"none of the {count} configurations works:\n  " + "\n  ".join(failures[:5])
            )
        if self.ref_prog is not None:
            winner.ref_latency = winner.get_profiler().do_bench(
                self.ref_prog, self.warmup, self.rep, input_tensors=copies(problem(winner).inputs)
            )
        return winner

    def _problems(self, operands: Sequence[Any]) -> Callable[[JITKernel], _Problem]:
        is_real = not any(isinstance(x, Tensor) and (x.is_meta or is_fake(x)) for x in operands)
        given = _given_inputs.get() or (operands if is_real and not self.supply_prog else ())
        made: dict[str, _Problem] = {}

        def make(kernel: JITKernel) -> Sequence[Any]:
            if given:
                return given
            if self.supply_prog is not None:
                return self.supply_prog(kernel.inputs)
            return kernel.get_profiler(self.supply_type)._get_inputs()

        def problem(kernel: JITKernel) -> _Problem:
            strides = [each.strides for each in kernel.inputs]
            signature = repr((kernel.inputs, strides, kernel.mutated))
            if signature not in made:
                inputs = list(make(kernel))
                made[signature] = _Problem(inputs, copies(inputs, kernel.mutated_positions))
            return made[signature]

        return problem

    def _check(self, kernel: JITKernel, problem: _Problem) -> None:
        if self.skip_check:
            return
        tolerances = Tolerances(self.atol, self.rtol, self.max_mismatched_ratio)
        if self.ref_prog is None:
            return self._compare_with_first(kernel, problem, tolerances)
        if problem.reference is None:
            problem.reference = Reference(self.ref_prog, problem.inputs, kernel.mutated_positions)
        if self.manual_check_prog is not None:
            self.manual_check_prog(*problem.reference.beside(kernel))
        else:
            problem.reference.check(kernel, tolerances)

    def _compare_with_first(
        self, kernel: JITKernel, problem: _Problem, tolerances: Tolerances
    ) -> None:
        for name, found in outcome(kernel, problem.inputs).items():
            first, other = problem.first.setdefault((name, found.shape), (kernel, found))
            try:
                if first is not kernel:
                    check_agreement(kernel, found, other, tolerances, name)
            except AssertionError as error:
                raise _Disagreement(
                    f"the configurations {first.config} and {kernel.config} of "
                    f"{kernel.prim_func.name} give different results: {error}. Remove the wrong "
                    "one, or give ref_prog to have it passed over. If results may differ, give "
                    "rtol and atol, or skip_check=True."
                ) from None

    @torch.no_grad()
    def _measure(self, kernel: JITKernel, inputs: list[Any], winner: JITKernel | None) -> float:
        best = winner.latency if winner and self.early_stop else None
        latency: float = kernel.get_profiler().do_bench(
            warmup=self.warmup,
            rep=self.rep,
            input_tensors=inputs,
            early_stop_baseline=best and best * self.early_stop_factor,
        )
        return latency


def _compile_together(kernels: list[JITKernel], inputs: Callable[[JITKernel], list[Any]]) -> None:
    """Fills the caches from several threads, before any timing starts."""
    if _compiler.host_target()[1]:
        return  # Other threads would neither simulate nor offload.

    @torch.no_grad()
    def compile_one(kernel: JITKernel, arguments: list[Any]) -> None:
        # A kernel's turn to be timed will report its failure.
        with suppress(*_FAILURES), ranking.trial(_compiler.Trial(_compiler.Until.COMPILED)):
            kernel(*arguments)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
        list(pool.map(compile_one, kernels, [inputs(kernel) for kernel in kernels]))


class _TunedFunction(JITFunction):
    def __init__(
        self, inner: JITFunction, configs: Configs, search: _Search, unspecialized: Sequence[str]
    ) -> None:
        values = [configs] if callable(configs) else [x for each in configs for x in each.values()]
        watched = [value for value in values if type(value) not in PLAIN_TYPES]
        super().__init__(inner.func, inner.out_idx, inner.target, inner.debug_root_path, watched)
        self._configs, self._search, self._unspecialized = configs, search, unspecialized
        self._chosen: dict[str, Config] = {}
        self._winners: dict[int, JITKernel] = {}  # By a hash of the candidates' programs.

    def _open_configs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Config]:
        """The distinct configurations, without the values that the call gives itself."""
        own = {name: value for name, value in kwargs.items() if name in self._names}
        configs = self._configs(*args, **own) if callable(self._configs) else self._configs
        if not configs:
            raise ValueError("autotune got no configurations. Give a list of dictionaries.")
        given = {*self._names[: len(args)], *kwargs, "pass_configs"}
        opened = ({k: v for k, v in config.items() if k not in given} for config in configs)
        return list({repr(config): config for config in opened}.values())

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | self._open_configs((), settings)[0]

    def build(
        self, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Any]
    ) -> JITKernel:
        def make(config: Config) -> JITKernel:
            kernel = JITFunction.build(self, args, kwargs | config, operands)
            kernel.config = config or None
            return kernel

        values = dict(zip(self._names, args, strict=False)) | kwargs
        problem = repr({k: v for k, v in values.items() if k not in self._unspecialized})
        configs = self._open_configs(args, kwargs)
        if configs == [{}] or (self._unspecialized and problem in self._chosen):
            return make(self._chosen.get(problem, {}))

        candidates, failures = list[JITKernel](), list[str]()
        for config in configs:
            with _attempting(config, failures):
                candidates.append(make(config))
        # A value that the function reads may have changed, and left the programs as they were.
        programs = hash(tuple((each.behaviour, repr(each.config)) for each in candidates))
        winner = self._winners.get(programs)
        if winner is None:
            # A fake kernel may be the first to ask.
            with _disable_current_modes(), generators_restored([*operands, *_given_inputs.get()]):
                winner = self._search.best(candidates, failures, operands)
            _remember(self._winners, programs, winner)
        if self._unspecialized:
            _remember(self._chosen, problem, winner.config or {})
        return winner


def _remember(table: dict[Any, Any], key: object, value: object) -> None:
    table[key] = value
    if len(table) > MOST_KERNELS:
        table.pop(next(iter(table)), None)


def autotune(
    func: JITFunction | None = None,
    *,
    configs: Configs,
    do_not_specialize: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Goes above `@jit`. For each choice of the other values it keeps the fastest of `configs`.

    `configs` is a list of keyword arguments, or a function of the call's arguments that gives one.
    A value that the call gives is not tuned. Calls that differ only in the arguments named in
    `do_not_specialize` share one search. docs/kernels.md lists the `options`.
    """
    search = _Search(**options)
    if func is None:
        return functools.partial(
            autotune, configs=configs, do_not_specialize=do_not_specialize, **options
        )
    if not isinstance(func, JITFunction):
        raise TypeError(f"autotune got {func!r}. Put @autotune above @jit.")
    return _TunedFunction(func, configs, search, do_not_specialize or ())


@dataclass(frozen=True)
class AutotuneResult:
    kernel: JITKernel
    config: Config | None
    latency: float | None
    ref_latency: float | None


class AutoTuner:
    """The same search without decorators, for a function from a configuration to a program."""

    def __init__(self, fn: Callable[..., Any], configs: Configs) -> None:
        self._function, self._configs = fn, configs
        self._compile_options: dict[str, Any] = {}
        self._options: dict[str, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs) -> "AutoTuner":
        return cls(kernel, configs)

    def set_compile_args(
        self,
        out_idx: Sequence[int] | int | None = None,
        target: object = None,
        execution_backend: object = None,
        target_host: object = None,
        verbose: object = None,
        pass_configs: object = None,
        compile_flags: object = None,
    ) -> "AutoTuner":
        options = {"out_idx": out_idx, "target": target}
        self._compile_options = {
            name: value for name, value in options.items() if value is not None
        }
        return self

    def set_profile_args(self, **options: Any) -> "AutoTuner":
        self._options |= options
        return self

    def run(self, **options: Any) -> AutotuneResult:
        inner = self._function
        inner = inner if isinstance(inner, JITFunction) else JITFunction(inner)
        own = {name: getattr(inner, name) for name in ("out_idx", "target", "debug_root_path")}
        function = JITFunction(inner.func, **own | self._compile_options)
        kernel = autotune(function, configs=self._configs, **self._options | options).compile()
        return AutotuneResult(kernel, kernel.config, kernel.latency, kernel.ref_latency)
