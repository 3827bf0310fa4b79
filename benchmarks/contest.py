"""How one call is measured: each rival enters, is compared with our result, and is timed."""

import gc
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tilelang_torch import _compiler
from tilelang_torch._base import accuracy, timing

OURS, FA4, TRITON = "ours", "FA4", "Triton"
FLASH, FIXED = "FLASH", "fixed"  # FlexAttention's back end on FA4, and our plain causal kernel.
# Not a rival that tunes itself: on a card that others use, it would keep a wrong choice.
COMPILED_AHEAD = OURS, FIXED, TRITON, FA4, FLASH
DIFFERS = "differs"

Row = dict[str, Any]
"""A comparison, as it is saved. docs/performance.md lists the keys."""


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    rounds: int
    sustained: bool = False
    triton: bool = False
    flash_attention_4: bool = False
    without: Sequence[str] = ()
    tuned: bool = False

    def enter(self) -> None:
        """Once in each process."""
        if not self.tuned:
            _compiler.forget_tuned_configurations()
        if self.on_gpu:
            gc.freeze()  # The collection after each case then skips all that was imported.
            if self.device.index is not None:
                torch.cuda.set_device(self.device)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def on_rocm(self) -> bool:
        return self.on_gpu and torch.version.hip is not None

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)


class Case(Protocol):
    """Only a description, so it can be listed, selected and sent to another process."""

    @property
    def label(self) -> str: ...

    def tiny(self) -> "Case":
        """A case that takes the same code, and is small enough for a test."""

    def compilations(self, setting: Setting) -> list[timing.Call]:
        """Jobs for other processes, which fill the disk caches that `measure` will read."""

    def measure(self, setting: Setting) -> list[Row]: ...


class Entry(NamedTuple):
    call: timing.Call  # What is timed.
    results: Callable[[], Sequence[Tensor]]  # In the layout that all entries share.


class Contest(NamedTuple):
    """An entrant lays the inputs out as it likes them, and raises if it cannot take the case."""

    entrants: Mapping[str, Callable[[], Entry]]
    check: Callable[[Sequence[Tensor]], object]  # Holds our results to the accuracy rule.
    work: float  # Floating-point operations, or bytes.
    counts_bytes: bool = False
    counts_memory: bool = False
    only_shown: Sequence[str] = (TRITON,)  # These neither confirm our result nor count as the best.
    has_each_ratio: bool = False


class CallCase(ABC):
    """One call of an operator, against every rival that takes it."""

    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def contest(self, setting: Setting) -> Contest: ...

    def compilations(self, setting: Setting) -> list[timing.Call]:
        return [partial(self._compile, setting)]

    def _compile(self, setting: Setting) -> None:
        for name, entrant in self.contest(setting).entrants.items():
            if name in COMPILED_AHEAD and name not in setting.without:
                entry = entrant()
                entry.results()
                entry.call()

    def measure(self, setting: Setting) -> list[Row]:
        # A backward runs on its forward's stream, and the default one cannot be captured.
        device = setting.device
        with torch.cuda.stream(timing.side_stream(device)) if setting.on_gpu else nullcontext():
            return [self._race(setting)]

    def _race(self, setting: Setting) -> Row:
        torch.manual_seed(0)
        contest = self.contest(setting)
        calls, absent = admitted(contest, setting)
        measured = calls if contest.counts_memory else {}
        peaks = {name: peak_bytes(call, setting.device) for name, call in measured.items()}
        seconds = timing.race(calls, setting.device, setting.rounds, setting.sustained)

        unit = "GB/s" if contest.counts_bytes else "TFLOP/s" if setting.on_gpu else "GFLOP/s"
        work = contest.work / (1e12 if unit == "TFLOP/s" else 1e9)
        rates = {name: work / each for name, each in seconds.items()}
        row = comparison(self.label, OURS, rates, unit, peaks, absent, contest.only_shown)
        if contest.has_each_ratio:
            row["ratios"] = {name: rates[OURS] / rates[name] for name in rates if name != OURS}
        return row


def comparison(
    label: str,
    contender: str,
    rates: Mapping[str, float],
    unit: str,
    peaks: Mapping[str, int],
    absent: Mapping[str, str],
    only_shown: Sequence[str] = (),
) -> Row:
    rivals = (name for name in rates if name not in (contender, *only_shown))
    best = max(rivals, key=rates.__getitem__)
    outcome = {"ratio": rates[contender] / rates[best], "best": best, "rates": rates, "unit": unit}
    return {"label": label, "contender": contender, **outcome, "peaks": peaks, "absent": absent}


def admitted(contest: Contest, setting: Setting) -> tuple[dict[str, timing.Call], dict[str, str]]:
    """Our call and those of the rivals whose results agree with it, and why the rest are absent."""
    ours = contest.entrants[OURS]()
    results = ours.results()
    if not all(each.isfinite().all() for each in results):
        raise AssertionError("our result is not finite")
    contest.check(results)

    calls, absent = {OURS: ours.call}, {}
    for name, entrant in contest.entrants.items():
        if name == OURS:
            continue
        if name in setting.without:
            absent[name] = "left out"
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA warns of each backend that is off.
                entry = entrant()
                theirs = entry.results()
                if setting.on_gpu:
                    timing.captured(entry.call, 1)
        except Exception as error:  # Libraries refuse with every type, assertions too.
            absent[name] = summary_of(error)
            continue
        try:
            for index, pair in enumerate(zip(results, theirs, strict=True)):
                accuracy.check_against(*pair, name=f"result {index}")
        except AssertionError as error:
            absent[name] = f"{DIFFERS}: {error}"
        else:
            calls[name] = entry.call
    if not calls.keys() - {OURS, *contest.only_shown}:
        raise AssertionError(f"no rival confirms our result: {absent}")
    return calls, absent


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def peak_bytes(call: timing.Call, device: torch.device) -> int:
    """The most that a call holds at once, beyond what was allocated before it."""
    call()  # A library keeps the workspace of its first call.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    recorded: Any = profile.kineto_results
    changes = [event for event in recorded.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(max(accumulate((event.nbytes() for event in changes), initial=0)))


@contextmanager
def preferring(choose: Callable[..., Any], library: str | None) -> Iterator[None]:
    """`choose` is one of PyTorch's switches between a vendor's libraries."""
    before = choose() if library else None
    try:
        if library:
            choose(library)
        yield
    finally:
        if library:
            choose(before)
