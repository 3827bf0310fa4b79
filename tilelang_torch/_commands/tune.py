"""The autotuner: it times the best-ranked tiles, and then the other knobs of the fastest."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compiler
from .._base import ranking, timing, tuning_file
from .._base.ranking import Configuration
from .._base.references import judge_of
from .._compiler import Until
from .._families.attention.operators import flash_attn_backward, flash_attn_forward
from .._families.gemm.operators import gemm

MOST_TILES = 12
TILES_TO_VARY = 2
MOST_VARIANTS = 24
FINALISTS = 3
MOST_COMPILERS = 16

_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. Times are those of one call."""

    configuration: dict[str, int]
    microseconds: float
    recommended_microseconds: float | None
    """None if the recommended configuration failed."""


def tune(
    operator: str,
    *inputs: Tensor | None,
    seconds: float = 60.0,
    file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Tuning:
    """Finds the fastest configuration for one call, uses it from now on, and saves it in `file`.

    `operator` is "gemm", "flash_attn" or "flash_attn_backward". `inputs` and `options` are the
    arguments of `torch.ops.tilelang.gemm` or `flash_attn`. No candidate starts after `seconds`.
    """
    if not seconds >= 0:
        raise ValueError(f"tune: seconds is {seconds}. Give 0 or more.")
    if operator not in _SUBJECTS:
        raise ValueError(f"tune: operator is {operator!r}. Give one of {', '.join(_SUBJECTS)}.")
    deadline = time.monotonic() + seconds
    path = tuning_file.default_path() if file is None else Path(file)
    tuning_file.prepare(path)  # A fault of the file should not cost the whole search.

    with _one_at_a_time, torch.no_grad(), torch._C._DisableAutocast():
        subject = _SUBJECTS[operator](*inputs, **options)
        with torch.cuda.device(subject.device if subject.device.type == "cuda" else -1):
            search = Search(subject, deadline)
            results = search.run()
    search.task.adopt(results["configuration"])
    tuning_file.save(path, search.task, results)
    found = Tuning(*(results[name] for name in Tuning.__dataclass_fields__))
    before = found.recommended_microseconds
    gain = (
        f"{before / found.microseconds:.2f}x the recommendation"
        if before
        else "the recommendation FAILED"
    )
    _say(
        f"Saved in {path}: {ranking.spelled(found.configuration)}, "
        f"{found.microseconds:.1f} us; {gain}"
    )
    return found


@dataclass
class Subject:
    operator: Any
    arguments: tuple[Any, ...]
    rival: timing.Call | None  # PyTorch's way to the same result.

    @property
    def device(self) -> torch.device:
        return torch.device(self.arguments[0].device)

    def __call__(self) -> Any:
        return self.operator(*self.arguments)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Subject:
    if bias is None:
        return Subject(gemm, (a, b, None), partial(torch.matmul, a, b))
    is_linear = b.dim() == 2 and bias.shape == b.shape[1:]
    return Subject(gemm, (a, b, bias), partial(F.linear, a, b.T, bias) if is_linear else None)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    lower_right: bool = False,
) -> Subject:
    seed = torch.zeros(1, dtype=torch.int64, device=q.device) if dropout_p else None
    arguments = q, k, v, attn_mask, dropout_p, seed, is_causal, scale, lower_right
    return Subject(flash_attn_forward, arguments, None)


def _backward(*inputs: Any, **options: Any) -> Subject:
    forward = _forward(*inputs, **options)
    results = forward()
    q, k, v, mask, *rest = forward.arguments
    flags = mask is not None and mask.requires_grad, torch.are_deterministic_algorithms_enabled()
    arguments = torch.randn_like(results[0]), q, k, v, *results, mask, *rest, *flags
    return Subject(flash_attn_backward, arguments, None)


_SUBJECTS: dict[str, Any] = {
    "gemm": _product,
    "flash_attn": _forward,
    "flash_attn_backward": _backward,
}


class Search:
    def __init__(self, subject: Subject, deadline: float) -> None:
        self.subject = subject
        self.deadline = deadline
        self.task = ranking.task_of(subject)
        self.ranking = ranking.candidates(self.task)
        if ("threads" in self.ranking[0].configuration) != (subject.device.type == "cuda"):
            raise RuntimeError("tune cannot time a simulated or offloaded call. Use GPU tensors.")
        self.judge = judge_of(subject.operator, subject.arguments)
        self.tried: list[Configuration] = []
        self.timed: list[tuple[float, Configuration]] = []

    def run(self) -> dict[str, Any]:
        """The fields that the tuning file keeps."""
        _say(f"Tuning {self.task.fields()}; {len(self.ranking)} configurations fit")
        tiles = ranking.best_of_each_tile(self.ranking)[:MOST_TILES]
        self.try_all([each.configuration for each in tiles])
        fastest = [ranking.tile_of(each) for each in self.fastest(TILES_TO_VARY)]
        variants = [
            each.configuration
            for each in self.ranking
            if ranking.tile_of(each.configuration) in fastest
            and each.configuration not in self.tried
        ]
        self.try_all(variants[:MOST_VARIANTS])
        if not self.timed:
            raise RuntimeError("tune: no candidate passed. Please report the lines above.")
        return self.hold_final()

    def fastest(self, count: int) -> list[Configuration]:
        return [each for _, each in sorted(self.timed, key=lambda pair: pair[0])[:count]]

    def is_over(self) -> bool:
        """The search goes on until it has one result, whatever the budget."""
        return bool(self.timed) and time.monotonic() >= self.deadline

    def try_all(self, configurations: Sequence[Configuration]) -> None:
        """Compilers and timings take turns, so that neither disturbs the other."""
        workers = min(len(os.sched_getaffinity(0)), MOST_COMPILERS)
        total = len(self.tried) + len(configurations)
        for start in range(0, len(configurations), workers):
            batch = configurations[start : start + workers]
            if not self.is_over():
                with ThreadPoolExecutor(workers) as pool:
                    list(pool.map(self.compile, batch))
            for configuration in batch:
                if self.is_over():
                    return _say(f"  The time is up, after {len(self.tried)} of {total}.")
                self.tried.append(configuration)
                outcome = self.measure(configuration)
                _say(f"  {len(self.tried):2}/{total} {ranking.spelled(configuration)}: {outcome}")

    def call(self, configuration: Configuration, until: Until = Until.LAUNCHED) -> Any:
        with ranking.trial(_compiler.Trial(self.task, configuration, until)):
            return self.subject()

    def compile(self, configuration: Configuration) -> None:
        with contextlib.suppress(RuntimeError), torch.no_grad():  # Its turn will report it.
            self.call(configuration, Until.COMPILED)

    def measure(self, configuration: Configuration) -> str:
        call = partial(self.call, configuration)
        try:
            self.judge(_into_nan(call))
            seconds = timing.race({"ours": call}, self.subject.device, rounds=2)["ours"]
        except (AssertionError, RuntimeError) as error:
            first_line, *_ = str(error).partition("\n")
            return f"skipped: {first_line}"
        self.timed.append((seconds, configuration))
        return f"{seconds * 1e6:.1f} us"

    def hold_final(self) -> dict[str, Any]:
        """One interleaved race, since the fastest of many single timings is partly luck."""
        recommended = self.ranking[0].configuration
        passed = [each for _, each in self.timed if each == recommended] + self.fastest(FINALISTS)
        finalists = {ranking.spelled(each): each for each in passed}
        calls: dict[str, timing.Call] = {
            name: partial(self.call, each) for name, each in finalists.items()
        }
        if self.subject.rival is not None:
            calls["pytorch"] = self.subject.rival
        times = {
            name: round(seconds * 1e6, 3)
            for name, seconds in timing.race(calls, self.subject.device).items()
        }
        winner = min(finalists, key=times.__getitem__)
        return {
            "configuration": finalists[winner],
            "microseconds": times[winner],
            "recommended_microseconds": times.get(ranking.spelled(recommended)),
            "pytorch_microseconds": times.get("pytorch"),
        }


def _into_nan(call: timing.Call) -> Any:
    """New results are first filled with NaN, or one could pass on the last candidate's bytes."""
    if torch.are_deterministic_algorithms_enabled():
        return call()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
