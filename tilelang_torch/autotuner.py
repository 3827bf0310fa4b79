"""Choosing a kernel's compile-time values by timing them, with TileLang's names."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from . import _compiler, _ranking
from ._jit.function import JITFunction
from ._jit.kernel import JITKernel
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


@dataclass
class _Search:
    """How candidates are checked and timed. The last three fields have no effect."""

    warmup: float = 25
    rep: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Sequence[Any]] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., object] | None = None
    early_stop: bool = False
    early_stop_factor: float = 2.0
    timeout: object = None
    cache_input_tensors: object = None
    backend: object = None

    def best(
        self,
        make: Callable[[Config], JITKernel],
        configs: list[Config],
        operands: Sequence[Any] = (),
    ) -> JITKernel:
        """A configuration that does not compile, or whose results are wrong, is passed over."""
        failures: list[str] = []

        @contextmanager
        def attempting(config: Config) -> Iterator[None]:
            try:
                yield
            except _FAILURES as error:
                failures.append(f"{config}: {error}")
                _log.info("skipped %s", failures[-1])

        candidates = []
        for config in configs:
            with attempting(config):
                candidates.append(make(config))
                candidates[-1].config = config
        inputs = self._supplier(operands)
        _compile_together(candidates, inputs)
        winner = None
        for kernel in candidates:
            with attempting(kernel.config or {}):
                kernel.latency = self._measure(kernel, inputs(kernel), winner)
                _log.info("%s: %.4f ms", kernel.config, kernel.latency)
                winner = min(filter(None, [winner, kernel]), key=lambda each: each.latency or 0)
        if winner is None:
            raise RuntimeError(
                f"none of the {len(configs)} configurations works:\n  " + "\n  ".join(failures[:5])
            )
        if self.ref_prog is not None:
            profiler = winner.get_profiler()
            winner.ref_latency = profiler.do_bench(
                self.ref_prog, self.warmup, self.rep, input_tensors=inputs(winner)
            )
        return winner

    def _supplier(self, operands: Sequence[Any]) -> Callable[[JITKernel], list[Any]]:
        """Kernels with one signature share their inputs. The caller's own are never written to."""
        is_real = not any(isinstance(x, Tensor) and (x.is_meta or is_fake(x)) for x in operands)
        given = _given_inputs.get() or (operands if is_real and not self.supply_prog else ())
        made: dict[str, list[Any]] = {}

        def make(kernel: JITKernel) -> Sequence[Any]:
            if given:
                pairs = zip(kernel.inputs, given, strict=True)
                return [value.clone() if name in kernel.mutated else value for name, value in pairs]
            if self.supply_prog is not None:
                return self.supply_prog(kernel.inputs)
            return kernel.get_profiler(self.supply_type)._get_inputs()

        def inputs(kernel: JITKernel) -> list[Any]:
            signature = repr((kernel.inputs, kernel.mutated))
            if signature not in made:
                made[signature] = list(make(kernel))
            return made[signature]

        return inputs

    def _measure(self, kernel: JITKernel, inputs: list[Any], winner: JITKernel | None) -> float:
        profiler = kernel.get_profiler()
        if self.ref_prog is not None and not self.skip_check:
            if self.manual_check_prog is not None:
                profiler.manual_assert_close(self.ref_prog, inputs, self.manual_check_prog)
            else:
                tolerances = self.atol, self.rtol, self.max_mismatched_ratio
                profiler.assert_allclose(self.ref_prog, inputs, *tolerances)
        best = winner.latency if winner and self.early_stop else None
        latency: float = profiler.do_bench(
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

    def compile_one(kernel: JITKernel, arguments: list[Any]) -> None:
        # A kernel's turn to be timed will report its failure.
        with suppress(*_FAILURES), _ranking.trial(_compiler.Trial(_compiler.Until.COMPILED)):
            kernel(*arguments)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
        list(pool.map(compile_one, kernels, [inputs(kernel) for kernel in kernels]))


class _TunedFunction(JITFunction):
    def __init__(
        self, inner: JITFunction, configs: Configs, search: _Search, unspecialized: Sequence[str]
    ) -> None:
        super().__init__(inner.func, inner.out_idx, inner.target, inner.debug_root_path)
        self._configs, self._search, self._unspecialized = configs, search, unspecialized
        self._chosen: dict[str, Config] = {}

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
            return JITFunction.build(self, args, kwargs | config, operands)

        values = dict(zip(self._names, args, strict=False)) | kwargs
        problem = repr({k: v for k, v in values.items() if k not in self._unspecialized})
        configs = self._open_configs(args, kwargs)
        if configs == [{}] or (self._unspecialized and problem in self._chosen):
            kernel = make(self._chosen.get(problem, {}))
            kernel.config = self._chosen.get(problem)
            return kernel
        with _disable_current_modes():  # A fake kernel may be the first to ask.
            kernel = self._search.best(make, configs, operands)
        self._chosen[problem] = kernel.config or {}
        return kernel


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
        self, out_idx: Sequence[int] | int | None = None, target: object = None, **ignored: object
    ) -> "AutoTuner":
        self._compile_options = {"out_idx": out_idx, "target": target}
        return self

    def set_profile_args(self, **options: Any) -> "AutoTuner":
        self._options |= options
        return self

    def run(self, **options: Any) -> AutotuneResult:
        function = self._function
        if not isinstance(function, JITFunction):
            function = JITFunction(function, **self._compile_options)
        kernel = autotune(function, configs=self._configs, **self._options | options).compile()
        return AutotuneResult(kernel, kernel.config, kernel.latency, kernel.ref_latency)
