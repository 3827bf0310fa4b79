"""A family's sample calls: for a shape from the command line, and for `selftest`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import flops
from .accuracy import Accuracy
from .library import Call, named
from .references import REFERENCES, judge_of

Inputs = Sequence[Any]
Judge = Callable[[Sequence[Tensor]], list[Accuracy]]
"""Takes a run's results on the CPU, and raises an AssertionError unless they meet the rule."""
Tensors = Callable[..., Tensor]
"""Makes a tensor from its sizes. The caller has chosen the dtype, the device and the contents."""

STEPS = 3
"""Enough for a loop to pass through its steady state."""


@dataclass(frozen=True)
class Subject:
    """An operator that launches kernels, as the commands know it."""

    name: str
    operator: Any
    sizes: str
    """What `--shape` gives, as in "M,N,K"."""
    sample: Callable[..., Call]
    """From `Tensors`, the sizes and any options, to a user's arguments. May raise a ValueError."""
    options: Mapping[str, type] = field(default_factory=dict)
    """Those that the command line offers. Each is a `bool` or an `int`."""
    translate: Callable[..., Inputs] | None = None
    """From a user's arguments to the operator's, if they differ."""
    rival: Callable[..., Callable[[], object] | None] = lambda *arguments: None
    """From the operator's arguments to PyTorch's way to the same result, if it has one."""
    one_block: Callable[..., Call] | None = None
    """Like `sample`, but is first given a configuration, and fills `STEPS` steps of one block."""

    def arguments(self, *inputs: Any, **options: Any) -> Inputs:
        """The operator's, from a user's."""
        if self.translate is not None:
            return self.translate(*inputs, **options)
        return list(bound(self.operator, inputs, options).values())


def bound(operator: Any, inputs: Inputs, options: Call) -> Call:
    """A user's call, which the dispatcher has not checked."""
    call = named(operator, inputs)
    if unknown := options.keys() - call.keys():
        raise TypeError(f"{operator._opname} has no argument {min(unknown)}. It has {list(call)}.")
    return call | options


class Case(ABC):
    """A call that `selftest` checks or times. Its `str` is its name in the report."""

    target: str | None = None
    """The only one that it runs on, if any."""

    @property
    @abstractmethod
    def flop(self) -> float: ...
    @abstractmethod
    def inputs(self, device: torch.device) -> Inputs: ...
    @abstractmethod
    def run(self, inputs: Inputs) -> Sequence[Tensor]: ...
    @abstractmethod
    def run_pytorch(self, inputs: Inputs) -> object: ...
    @abstractmethod
    def judge(self, inputs: Inputs) -> Judge: ...

    def common_results(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those of a run that `run_pytorch` gives too."""
        return results


class Sample(Case):
    """A subject's sample of one shape, which its operator's reference judges."""

    def __init__(
        self,
        subject: Subject,
        shape: Sequence[int],
        dtype: torch.dtype = torch.bfloat16,
        target: str | None = None,
        **options: Any,
    ) -> None:
        self.subject, self.shape, self.dtype = subject, shape, dtype
        self.target, self.options = target, options

    def __str__(self) -> str:
        flags = {k if v is True else f"{k}={v}": True for k, v in self.options.items()}
        return describe(self.subject.name, self.shape, self.dtype, flags)

    def call(self, make: Tensors, device: torch.device | str) -> Call:
        """A user's arguments. `make` is a function such as `torch.empty`."""
        tensor = partial(make, dtype=self.dtype, device=device)
        return self.subject.sample(tensor, *self.shape, **self.options)

    def arguments(self, make: Tensors, device: torch.device | str) -> Inputs:
        return self.subject.arguments(**self.call(make, device))

    @property
    def flop(self) -> float:
        return float(flops.count(self.subject.operator, *self.arguments(torch.empty, "meta")))

    def inputs(self, device: torch.device) -> Inputs:
        return self.arguments(random_tensors(self.dtype, device), device)

    def run(self, inputs: Inputs) -> Sequence[Tensor]:
        results = self.subject.operator(*inputs)
        return [results] if isinstance(results, Tensor) else list(results)

    def run_pytorch(self, inputs: Inputs) -> object:
        rival = self.subject.rival(*inputs)
        return rival() if rival else by_formula(self.subject.operator, inputs)

    def judge(self, inputs: Inputs) -> Judge:
        return judge_of(self.subject.operator, inputs)


def by_formula(operator: Any, arguments: Inputs) -> list[Tensor]:
    return [*REFERENCES[operator].formula(named(operator, arguments), lambda x: x).values()]


def describe(name: str, shape: Sequence[int], dtype: torch.dtype, flags: dict[str, bool]) -> str:
    start = f"{name} {'x'.join(map(str, shape))} {dtype}"
    flags_set = (flag for flag, is_set in flags.items() if is_set)
    return ", ".join([start, *flags_set]).replace("torch.", "")


def random_tensors(dtype: torch.dtype, device: torch.device) -> Tensors:
    generator = torch.Generator(device).manual_seed(0)
    return partial(torch.randn, generator=generator, dtype=dtype, device=device)
