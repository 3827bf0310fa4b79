"""Times a user's kernel, and checks it, on made-up inputs."""

import enum
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import timing
from ..language.expressions import Address, DType
from .judge import Kernel, Reference, outcome
from .reference import copies
from .sizes import Allocation, key_of
from .targets import default_device
from .tolerances import Tolerances

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
}
_MOST_REPEATS = 10_000


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: torch.device | str | int | None = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
) -> Any:
    """Calls `fn` for about `warmup` ms, and then times calls for about `rep` ms.

    On a GPU each call is timed by events, after `cache_size` MiB of writes have emptied the L2
    cache. A first estimate above `early_stop_baseline` is returned at once.
    """
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode is {return_mode!r}. Use one of {', '.join(_SUMMARIES)}.")
    place = default_device() if device is None else torch.device(device)

    def run(count: int) -> list[float]:
        return [1000 * each for each in timing.single_calls(fn, count, place, cache_size << 20)]

    def count_for(milliseconds: float) -> int:
        return min(int(milliseconds / max(estimate, 1e-6)), _MOST_REPEATS)

    fn()  # Compiles.
    estimate = min(run(3 if place.type == "cuda" else 1))
    times = [estimate]
    if early_stop_baseline is None or estimate <= early_stop_baseline:
        for _ in range(_n_warmup or count_for(warmup)):
            fn()
        times = run(_n_repeat or max(count_for(rep), 1))
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = torch.tensor(times).quantile(torch.tensor(quantiles, dtype=torch.float32)).tolist()
    return found[0] if len(found) == 1 else found


class TensorSupplyType(enum.Enum):
    """How made-up inputs are drawn. `Auto` is `Uniform`, and integer tensors get small integers.

    `Normal` has the mean -1, as in TileLang, and `Randn` has 0.
    """

    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


def _draw(kind: TensorSupplyType, like: Tensor, generator: torch.Generator) -> Tensor:
    values = torch.empty_like(like, dtype=torch.float32)
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        return values.fill_(kind is TensorSupplyType.One)
    if kind is TensorSupplyType.Integer or not like.is_floating_point():
        is_signed = like.dtype != torch.bool and like.dtype.is_signed
        return values.random_(*((-2, 3) if is_signed else (0, 2)), generator=generator)
    if kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        return values.normal_(-1 if kind is TensorSupplyType.Normal else 0, generator=generator)
    return values.uniform_(-1, 1, generator=generator)


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer,
) -> Callable[[Any], Tensor]:
    """A function that makes up a tensor for a parameter, from its `shape` and its `dtype`."""

    def supply(parameter: Any) -> Tensor:
        device, dtype = default_device(), DType(parameter.dtype).as_torch()
        generator = torch.Generator(device).manual_seed(torch.initial_seed())
        like = torch.empty(tuple(parameter.shape), dtype=dtype, device=device)
        return like.copy_(_draw(supply_type, like, generator))

    return supply


class Profiler:
    """What `kernel.get_profiler()` returns. Each method makes up inputs unless it is given some.

    The kernel writes only to copies of those, and no generator of PyTorch's moves.
    """

    def __init__(self, kernel: Kernel, supply_type: TensorSupplyType) -> None:
        self.func = kernel
        self.supply_type = supply_type

    def _get_inputs(
        self, dynamic_symbolic_constraints: Mapping[str, int] | None = None
    ) -> list[Any]:
        if any(isinstance(each.dtype, Address) for each in self.func.inputs):
            raise ValueError("no address can be made up for a T.ptr. Give input tensors.")
        sizes = dict(dynamic_symbolic_constraints or {})
        scalars = {each: sizes.get(each.name, 1) for each in self.func.inputs if not each.shape}
        sizes |= {key_of(each.handle): value for each, value in scalars.items()}
        device = default_device()
        generator = torch.Generator(device).manual_seed(torch.initial_seed())
        inputs: list[Any] = []
        for parameter in self.func.inputs:
            if not parameter.shape:
                inputs.append(
                    (float if DType(parameter.dtype).is_float else int)(scalars[parameter])
                )
                continue
            allocation = Allocation(parameter, set(sizes))
            if unknown := allocation.keys - sizes.keys():
                raise ValueError(
                    f"`{parameter}` has the dynamic size `{min(unknown)}`, so no input can be made "
                    "up for it. Give input tensors, or sizes as dynamic_symbolic_constraints."
                )
            tensor = allocation(sizes, device)
            if parameter.coded and parameter.coded.bits == 8:
                tensor = tensor.view(parameter.coded.as_torch())
            inputs.append(tensor.copy_(_draw(self.supply_type, tensor, generator)))
        return inputs

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        """Times the kernel, or `func` on the kernel's inputs. `options` go to `do_bench`."""
        inputs = input_tensors or self._get_inputs(dynamic_symbolic_constraints)
        inputs = copies(inputs, self.func.mutated_positions)
        devices = [each.device for each in inputs if isinstance(each, Tensor)]
        options.setdefault("device", devices[0] if devices else None)
        timed = func or self.func
        return do_bench(lambda: timed(*inputs), warmup, rep, n_warmup, n_repeat, **options)

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        max_mismatched_ratio: float | None = None,
    ) -> None:
        """Judges by the accuracy rule, or element by element if any tolerance is given.

        A result that the reference gives as None is not compared.
        """
        tolerances = Tolerances(atol, rtol, max_mismatched_ratio)
        self._reference(reference_program, input_tensors).check(self.func, tolerances)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[..., object] | None = None,
    ) -> None:
        """`manual_check_prog` gets a list of the kernel's results, and one of the reference's."""
        if manual_check_prog is None:
            raise TypeError("manual_assert_close lacks manual_check_prog. Or use assert_allclose.")
        manual_check_prog(*self._reference(reference_program, input_tensors).beside(self.func))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Looks for a race: every run on the same inputs must give the same results."""
        inputs = self._get_inputs()
        first = outcome(self.func, inputs)
        for _ in range(repeat):
            torch.testing.assert_close(outcome(self.func, inputs), first, equal_nan=True)

    def _reference(self, function: Callable[..., Any], inputs: Sequence[Any] | None) -> Reference:
        return Reference(function, inputs or self._get_inputs(), self.func.mutated_positions)
