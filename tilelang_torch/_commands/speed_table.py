"""`selftest`'s timings: ours, and beside them each rival's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _compiler
from .._base import timing
from .._base.cases import Case, Inputs
from .._base.state import offload
from .report import quoted

OFFLOADED_ROUNDS = 5
LARGEST_DIFFERENCE = 0.05
"""Of two results' norm. Rounding to bfloat16 accounts for about a tenth of that."""

Rival = Callable[[Case, Inputs], timing.Call | None]
"""Gives its call for a case, or None if it has no such operation."""


def pytorch(case: Case, inputs: Inputs) -> timing.Call:
    return partial(case.run_pytorch, inputs)


class SpeedTable:
    """Gives a row's cells, and counts the comparisons."""

    def __init__(self, runtime: str, device: torch.device | None, rivals: dict[str, Rival]) -> None:
        self.runtime, self.device, self.rivals = runtime, device, rivals
        self.ratios: dict[str, list[float]] = {name: [] for name in rivals}

    def introduction(self) -> str:
        if self.device:
            method = "Medians of graph replays. A ratio is our speed over the rival's."
        else:
            method = "The best single calls, by the host's clock."
        titles = ["Case", "Ours", *self.rivals]
        rows = f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|"
        return f"{method} A backward includes its forward.\n\n{rows}"

    def cells(self, case: Case) -> str:
        return self._race(case, self.device) if self.device else self._time_alone(case)

    def conclusion(self) -> str:
        return " ".join(
            f"We are slower than {name} in {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} "
            f"cases, and at worst {min(ratios):.2f}x its speed."
            for name, ratios in self.ratios.items()
            if ratios
        )

    def _race(self, case: Case, device: torch.device) -> str:
        inputs = case.inputs(device)
        ours = case.common_results(case.run(inputs))
        calls: dict[str, timing.Call] = {"ours": partial(case.run, inputs)}
        cells, differences = dict.fromkeys(self.rivals, "has no such call"), {}
        for name, rival in self.rivals.items():
            try:
                if call := rival(case, inputs):
                    differences[name] = _difference(ours, call())
                    timing.race({name: call}, device, rounds=1)  # It may refuse to be captured.
                    calls[name] = call
            except Exception as error:  # Another library's fault is no reason to stop.
                cells[name] = f"failed: {type(error).__name__}: {quoted(error)}"
        if differences and not any(each <= LARGEST_DIFFERENCE for each in differences.values()):
            found = (f"{name}'s by {each:.1e}" for name, each in differences.items())
            raise AssertionError(f"our results differ from {' and '.join(found)}")

        seconds = timing.race(calls, device)
        for name in calls.keys() - {"ours"}:
            ratio = seconds[name] / seconds["ours"]
            verdict = f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x, we lose**"
            if differences[name] <= LARGEST_DIFFERENCE:
                self.ratios[name].append(ratio)
            else:
                verdict = "not comparable"
            difference = f"results differ by {differences[name]:.1e}"
            cells[name] = f"{_speed(case, seconds[name])}; {verdict}; {difference}"
        return " | ".join([_speed(case, seconds["ours"]), *cells.values()])

    def _time_alone(self, case: Case) -> str:
        inputs = case.inputs(torch.device("cpu"))

        def seconds() -> float:
            _compiler.take_offloaded_seconds()
            case.run(inputs)
            return _compiler.take_offloaded_seconds()

        with offload(self.runtime):
            return _speed(case, min(seconds() for _ in range(OFFLOADED_ROUNDS)))


def _difference(ours: Sequence[Tensor], theirs: object) -> float:
    """The largest among the results, as a share of the rival's norm. NaN if either has one."""
    others: Sequence[Any] = theirs if isinstance(theirs, Sequence) else [theirs]
    pairs = ((a.float(), b.detach().float()) for a, b in zip(ours, others, strict=True))
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def _speed(case: Case, seconds: float) -> str:
    return f"{1000 * seconds:.3f} ms, {case.flop / seconds / 1e12:.0f} TFLOP/s"
