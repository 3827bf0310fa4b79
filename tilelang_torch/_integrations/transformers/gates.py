"""Finds out whether our expert layer has a model's gate, and with which options.

Models spell one gate in many ways, and name its numbers as they like. So we call the gate: a few
values give its numbers, and a wide grid of others must then agree with our formula.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..._families.experts.formulas import plain_gate
from ..._families.gemm.formulas import ACTIVATIONS

SMALL, HUGE = 0.25, 2.0**20  # Below any limit, and above it.
PROJECTIONS = {f"{name}_proj{end}" for name in ("gate_up", "up", "down") for end in ("", "_bias")}
WIDTH = 2  # The least in which interleaving shows.


class Gate(NamedTuple):
    """The last arguments of `experts`."""

    activation: str
    interleaved: bool
    alpha: float
    limit: float | None
    offset: float


_known: WeakKeyDictionary[Any, tuple[list[Any], tuple[Any, ...] | None]] = WeakKeyDictionary()


_traced: list[Any] = []  # Of the layer that Dynamo is tracing: its gate, and its numbers.


def gate_of(module: Any) -> tuple[Any, ...] | None:
    """A `Gate`'s fields, or None if the kernels lack this one."""
    if not torch.compiler.is_dynamo_compiling():
        return _probe(module)
    from torch._dynamo.comptime import comptime

    # Layers that are alike must share a graph, so the guards go on what decides the gate. Passing
    # the module to a constant function would guard on its identity.
    comptime(_probe_traced)
    gate, numbers = _last_traced()
    # These always hold while tracing. Dynamo guards on whatever they read.
    parts = {"": module, **module._modules}
    is_same = all(type(part) is not None for part in parts.values())
    is_same &= all(getattr(parts[part], name) == value for part, name, value in numbers)
    return gate if is_same else None


def _probe_traced(context: Any) -> None:
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    module = variable.realize().value
    _traced[:] = _probe(module), _numbers_of(module)


def _last_traced() -> tuple[tuple[Any, ...] | None, tuple[Any, ...]]:
    return _traced[0], _traced[1]


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo.
vars(_last_traced)["_dynamo_marked_constant"] = True


def _numbers_of(module: Any) -> tuple[tuple[str, str, float], ...]:
    return tuple(
        (part, name, value)
        for part, owner in {"": module, **module._modules}.items()
        for name, value in vars(owner).items()
        if isinstance(value, int | float) and name != "layer_idx"
    )


def _probe(module: Any) -> tuple[Any, ...] | None:
    function = module._apply_gate if module.has_gate else module.act_fn
    settings = [getattr(function, "__func__", function), getattr(module, "act_fn", None)]
    settings += _numbers_of(module)
    if module not in _known or _known[module][0] != settings:
        tensors = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
        with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C._DisableAutocast():
            gate = _identify(function, module.has_gate) if tensors <= PROJECTIONS else None
        _known[module] = settings, gate and tuple(gate)
    return _known[module][1]


def _identify(function: Callable[[Tensor], Tensor], has_gate: bool) -> Gate | None:
    sizes = torch.logspace(-10, 16, 53, base=2, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    pairs = torch.cartesian_prod(values, values)
    grid = torch.cat([pairs, pairs.flip(0) * 0.75], 1) if has_gate else pairs
    with suppress(RuntimeError, ArithmeticError, ValueError):  # It may need its real width.
        found = function(grid.clone())
        for gate in _guesses(function, has_gate):
            ours = plain_gate(grid, WIDTH, *gate)
            noise = 1e-6 * grid.abs().amax(1, keepdim=True)  # Some models compute in float32.
            if (
                found.shape == ours.shape
                and ((found - ours).abs() <= 1e-5 * ours.abs() + noise).all()
            ):
                return gate
    return None


def _guesses(function: Callable[[Tensor], Tensor], has_gate: bool) -> Iterator[Gate]:
    def at(up: float) -> float:
        row = [[SMALL, up] if has_gate else [SMALL]]
        return float(function(torch.tensor(row, dtype=torch.float64, device="cpu")))

    opened = (at(SMALL) - at(0)) / SMALL if has_gate else at(0)
    offset = _rounded(at(0) / opened) if has_gate else 0.0
    top = _rounded(at(HUGE) / opened - offset)
    limit = top if has_gate and top < HUGE / 2 else None
    choices = [(name, 1.0) for name in ACTIVATIONS if name is not None]
    if 0 < opened < SMALL:
        choices.append(("silu", _rounded(math.log(opened / (SMALL - opened)) / SMALL)))
    for activation, alpha in choices:
        for interleaved in (False, True)[: 1 + has_gate]:
            yield Gate(activation, interleaved, alpha, limit, offset)


def _rounded(number: float) -> float:
    return float(f"{number:.6g}")
