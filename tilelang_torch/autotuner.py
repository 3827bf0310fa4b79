"""Choosing a kernel's compile-time values by timing them, with TileLang's names."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from . import _compiler
from ._base import ranking
from ._base.search import Search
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


@dataclass
class _Problem:
    """What the candidates with one signature share."""

    inputs: list[Any]
    scratch: list[Any]  # The same, with copies of those that the candidates write to.
    reference: Reference | None = None
    first: dict[tuple[str, torch.Size], tuple[JITKernel, Tensor]] = field(default_factory=dict)
    """For each result, the first candidate that gave it in that shape."""


@dataclass
class _Options:
    """How candidates are checked and timed. The last five fields have no effect."""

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
    use_pipeline: object = None
    enable_grouped_compile: object = None

    def __post_init__(self) -> None:
        if self.manual_check_prog is not None and self.ref_prog is None and not self.skip_check:
            raise TypeError("autotune got manual_check_prog, but no ref_prog to compare with.")


class _Search(Search[JITKernel]):
    failures = (TraceError, AssertionError, RuntimeError, ValueError)

    def __init__(self, options: _Options) -> None:
        super().__init__()
        self.options = options
        self.skipped: list[str] = []
        self.problems: dict[JITKernel, _Problem] = {}

    def best(self, candidates: list[JITKernel], operands: Sequence[Any]) -> JITKernel:
        self._pose_problems(candidates, operands)
        self.try_all(candidates)
        if not self.timed:
            reasons = "\n  ".join(self.skipped[:5])
            raise RuntimeError(
                f"none of the {len(self.skipped)} configurations works:\n  {reasons}"
            )
        (winner,), options = self.fastest(1), self.options
        if options.ref_prog is not None:
            inputs = copies(self.problems[winner].inputs)
            winner.ref_latency = winner.get_profiler().do_bench(
                options.ref_prog, options.warmup, options.rep, input_tensors=inputs
            )
        return winner

    def _pose_problems(self, candidates: list[JITKernel], operands: Sequence[Any]) -> None:
        supply, made = self.options.supply_prog, dict[str, _Problem]()
        is_real = not any(isinstance(x, Tensor) and (x.is_meta or is_fake(x)) for x in operands)
        given = _given_inputs.get() or (operands if is_real and not supply else ())
        for kernel in candidates:
            if kernel.prim_func.uses_addresses:
                raise ValueError(
                    f"{kernel.prim_func.name} uses T.make_tensor, so autotune can neither check "
                    "nor restore what it writes. Time each configuration with `do_bench`."
                )
            strides = [each.strides for each in kernel.inputs]
            signature = repr((kernel.inputs, strides, kernel.mutated))
            if signature not in made:
                draw = kernel.get_profiler(self.options.supply_type)._get_inputs
                inputs = list(given or (supply(kernel.inputs) if supply else draw()))
                made[signature] = _Problem(inputs, copies(inputs, kernel.mutated_positions))
            self.problems[kernel] = made[signature]

    def compile(self, kernel: JITKernel) -> None:
        with ranking.trial(_compiler.Trial(_compiler.Until.COMPILED)):
            kernel(*self.problems[kernel].scratch)

    def measure(self, kernel: JITKernel) -> float:
        options, problem = self.options, self.problems[kernel]
        if not options.skip_check:
            self._check(kernel, problem)
        best = self.fastest(1)[0].latency if self.timed and options.early_stop else None
        with torch.no_grad():
            latency: float = kernel.get_profiler().do_bench(
                warmup=options.warmup,
                rep=options.rep,
                input_tensors=problem.inputs,
                early_stop_baseline=best and best * options.early_stop_factor,
            )
        kernel.latency = latency
        return latency

    def report(self, kernel: JITKernel, outcome: float | Exception) -> None:
        if isinstance(outcome, _Disagreement):
            raise outcome
        if isinstance(outcome, Exception):
            self.skip(kernel.config, outcome)
        else:
            _log.info("%s: %.4f ms", kernel.config, outcome)

    def skip(self, config: Config | None, error: Exception) -> None:
        self.skipped.append(f"{config}: {error}")
        _log.info("skipped %s", self.skipped[-1])

    def _check(self, kernel: JITKernel, problem: _Problem) -> None:
        options = self.options
        tolerances = Tolerances(options.atol, options.rtol, options.max_mismatched_ratio)
        if options.ref_prog is None:
            return _compare_with_first(kernel, problem, tolerances)
        if problem.reference is None:
            mutated = kernel.mutated_positions
            problem.reference = Reference(options.ref_prog, problem.inputs, mutated)
        if options.manual_check_prog is not None:
            options.manual_check_prog(*problem.reference.beside(kernel))
        else:
            problem.reference.check(kernel, tolerances)


def _compare_with_first(kernel: JITKernel, problem: _Problem, tolerances: Tolerances) -> None:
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


class _TunedFunction(JITFunction):
    def __init__(
        self,
        inner: JITFunction,
        configs: Configs | None,
        options: _Options,
        unspecialized: Sequence[str],
    ) -> None:
        values = (
            [configs] if callable(configs) else [x for each in configs or () for x in each.values()]
        )
        watched = [value for value in values if type(value) not in PLAIN_TYPES]
        super().__init__(inner.func, inner.out_idx, inner.target, inner.debug_root_path, watched)
        self._configs, self._options, self._unspecialized = configs, options, unspecialized
        self._chosen: dict[str, Config] = {}
        self._winners: dict[int, JITKernel] = {}  # By a hash of the candidates' programs.

    def _open_configs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Config]:
        """The distinct configurations, without the values that the call gives itself."""
        own = {name: value for name, value in kwargs.items() if name in self._names}
        configs = self._configs(*args, **own) if callable(self._configs) else self._configs
        if configs is None:
            knobs = getattr(self.func(*args, **kwargs), "knobs", {})
            configs = [dict(zip(knobs, x, strict=True)) for x in product(*knobs.values()) if x]
        if not configs:
            raise ValueError("autotune got no configurations. Give dictionaries, or use T.knob.")
        given = {*self._names[: len(args)], *kwargs, "pass_configs"}
        seeds = set(kwargs).intersection(self._unspecialized)
        if all(given.issuperset(config) for config in configs):
            given -= seeds  # Nothing else is open, so those are only where the search starts.
        opened = ({k: v for k, v in config.items() if k not in given} for config in configs)
        return list({repr(config): config for config in opened}.values())

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings if self._configs is None else settings | self._open_configs((), settings)[0]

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

        candidates, search = list[JITKernel](), _Search(self._options)
        for config in configs:
            try:
                candidates.append(make(config))
            except search.failures as error:
                search.skip(config, error)
        # A value that the function reads may have changed, and left the programs as they were.
        programs = hash(tuple((each.behaviour, repr(each.config)) for each in candidates))
        winner = self._winners.get(programs)
        if winner is None:
            # A fake kernel may be the first to ask.
            with _disable_current_modes(), generators_restored([*operands, *_given_inputs.get()]):
                winner = search.best(candidates, operands)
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
    configs: Configs | None = None,
    do_not_specialize: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Goes above `@jit`. For each choice of the other values it keeps the fastest of `configs`.

    `configs` is a list of keyword arguments, or a function of the call's arguments that gives one.
    By default it has every combination of the function's `T.knob`s. A value that the call gives is
    not tuned. Calls that differ only in the arguments named in `do_not_specialize` share one
    search. docs/kernels.md lists the `options`.
    """
    checked = _Options(**options)
    if func is None:
        return functools.partial(
            autotune, configs=configs, do_not_specialize=do_not_specialize, **options
        )
    if not isinstance(func, JITFunction):
        raise TypeError(f"autotune got {func!r}. Put @autotune above @jit.")
    return _TunedFunction(func, configs, checked, do_not_specialize or ())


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
