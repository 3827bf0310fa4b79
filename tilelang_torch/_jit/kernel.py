"""A traced program as a function of tensors."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compiler
from ..language import PrimFunc
from ..language.builder import Parameter
from ..language.expressions import DType
from . import tensor_layouts
from .by_address import call_by_address
from .explanation import Explanation
from .launch import encode, launch
from .profiler import Profiler, TensorSupplyType
from .sizes import Allocation, Sizes, evaluator, key_of, keys_in, readings_of
from .targets import default_device, resolve_target

_TYPICAL_SIZE = 1024


class JITKernel:
    """Takes the program's parameters, less those in `out_idx`, which it allocates and returns.

    The tensors' device decides where it runs, and its first call there compiles it.
    """

    latency: float | None = None
    """In milliseconds, if the autotuner chose this kernel."""
    ref_latency: float | None = None
    config: dict[str, Any] | None = None

    def __init__(
        self, func: PrimFunc, out_idx: Sequence[int] | int | None = None, target: object = None
    ) -> None:
        if not isinstance(func, PrimFunc):
            raise TypeError(f"{func!r} is not a tile program. Mark it with @T.prim_func.")
        optional = [each.name for each in func.parameters if each.presence is not True]
        for name in (*func.functions, *optional):
            raise TypeError(
                f"{func.name} leaves `{name}` open, but a @T.prim_func is traced only once. "
                "Use the eager style, or decide in the function that makes the program."
            )
        self.prim_func = func
        self._target = target
        is_written = _compiler.UserProgram(func.ir).written()
        self._program = encode(func.ir)

        # A call has a list of values: its arguments, and then the tensors that it allocates.
        self.params = func.params
        self.out_idx = _result_indices(func, self.params, out_idx)
        results = [self.params[index] for index in self.out_idx]
        self.inputs = [each for each in self.params if each not in results]
        allocated = [each for each in func.parameters if each not in self.inputs]
        place = {each: number for number, each in enumerate([*self.inputs, *allocated])}

        tensors = [each for each in func.parameters if each.shape]
        written = [each for each, flag in zip(tensors, is_written, strict=True) if flag]
        scalars = [each for each in func.parameters if not each.shape]
        self._read = [place[each] for each in tensors if each not in written]
        self._written = [place[each] for each in written]
        self._integers = [place[each] for each in scalars if not DType(each.dtype).is_float]
        self._reals = [place[each] for each in scalars if DType(each.dtype).is_float]
        self._results = [place[each] for each in results]
        statuses = [place[each] for each in allocated if each.role == "status"]
        self._statuses = list(zip(statuses, func.failures, strict=True))
        self._given_tensors = [place[each] for each in self.inputs if each.shape]
        self.mutated = [each for each in self.inputs if each in written]
        self.mutated_positions = [place[each] for each in self.mutated]

        readings = readings_of(self.inputs)
        is_set = zip(tensors, _compiler.overwritten_tensors(func.ir), strict=True)
        overwritten = {each for each, flag in is_set if flag or each.handle in func.overwritten}
        allocations = {
            each: Allocation(each, set(readings), each in overwritten) for each in allocated
        }
        self._allocations = list(allocations.values())
        unset = [each for each, allocation in allocations.items() if allocation.is_unset]
        self._unset = sum(1 << number for number, each in enumerate(written) if each in unset)
        conditions = [assertion.condition for assertion in func.assertions]
        self._conditions = evaluator(conditions) if conditions else None
        needed = keys_in(conditions).union(*(each.keys for each in self._allocations))
        if unknown := needed - readings.keys():
            raise ValueError(
                f"{func.name}: no argument gives `{min(unknown)}` a value. Use it alone as a size "
                "of a tensor that you pass, or pass the result yourself."
            )
        self._readings = [readings[key] for key in sorted(needed)]
        self._layouts_read = {
            place[each]: (each, func.layouts.get(each.handle))
            for each in self.inputs
            if each.shape and each.handle not in func.overwritten
        }
        self._layouts_written = {place[each]: func.layouts.get(each.handle) for each in written}
        self._has_layouts = bool(func.layouts)
        self._ranks = [len(each.shape) for each in self.inputs]
        self._coded = any(each.coded for each in self.inputs)
        self._coded_results = [(place[x], x.coded.as_torch()) for x in results if x.coded]
        self._uses_addresses = func.uses_addresses
        self._lesser: dict[frozenset[Parameter], JITKernel] = {}

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != len(self._ranks):
            arguments = self._in_order(arguments, named)
        if self._uses_addresses:
            return call_by_address(self.prim_func.name, self._call, self.inputs, arguments)
        return self._call(arguments)

    def _call(self, arguments: Sequence[Any], *anchor: Tensor) -> Any:
        """An `anchor` is unused, but names the device where no argument may do so."""
        for position in self._given_tensors:
            tensor = arguments[position]
            if not isinstance(tensor, Tensor) or tensor.dim() != self._ranks[position]:
                if tensor is None:
                    return self._call_without(arguments)
                raise self._mismatch(position, tensor)
        if self._coded:
            arguments = tuple(map(_as_declared, self.inputs, arguments))
        sizes = {}
        for reading in self._readings:
            sizes[reading.key] = reading.read(arguments)
        if self._conditions is not None:
            self._check(self._conditions(sizes), sizes)

        values = list(arguments)
        given = self._given_tensors
        first = arguments[given[0]] if given else anchor[0] if anchor else None
        device = default_device() if first is None else first.device
        for allocation in self._allocations:
            values.append(allocation(sizes, device))
        for position, _ in self._statuses:
            values[position].fill_(1)
        minds_layouts = not torch.compiler.is_compiling() and (
            self._has_layouts or tensor_layouts.laid_out
        )
        if minds_layouts:
            tensor_layouts.check(self.prim_func.name, self._layouts_read, values)
        integers, mutated = [self._unset], self.mutated_positions
        for position in self._integers:
            integers.append(self._integer(position, values[position]))
        launch(
            self._program,
            [*[values[position] for position in self._read], *anchor],
            [values[position] for position in self._written],
            [values[position] for position in mutated] if mutated else [],
            integers,
            self._reals and [self._real(each, values[each]) for each in self._reals],
        )
        if minds_layouts:
            tensor_layouts.note(self.prim_func.name, self._layouts_written, values)
        for position, message in self._statuses:
            torch._assert_async(values[position], message)
        for position, dtype in self._coded_results:
            values[position] = values[position].view(dtype)
        if len(self._results) == 1:
            return values[self._results[0]]
        return tuple([values[position] for position in self._results]) or None

    def _call_without(self, arguments: Sequence[Any]) -> Any:
        """None may stand for a tensor that the program never uses."""
        pairs = list(zip(self.inputs, arguments, strict=True))
        absent = frozenset(each for each, value in pairs if each.shape and value is None)
        if absent not in self._lesser:
            kept = [each for each in self.params if each not in absent]
            out_idx = [kept.index(self.params[index]) for index in self.out_idx]
            self._lesser[absent] = JITKernel(self.prim_func.without(absent), out_idx, self._target)
        return self._lesser[absent](*(value for each, value in pairs if each not in absent))

    @property
    def behaviour(self) -> Hashable:
        """Equal for two kernels that do the same."""
        return self.prim_func, repr(self.prim_func.assertions), tuple(self.out_idx)

    def _in_order(self, arguments: Sequence[Any], named: dict[str, Any]) -> tuple[Any, ...]:
        names = [each.name for each in self.inputs]
        if len(arguments) > len(names) or set(named) != set(names[len(arguments) :]):
            raise TypeError(
                f"{self.prim_func.name} takes ({', '.join(names)}), but got {len(arguments)} "
                f"positional arguments and the keywords {list(named)}"
            )
        return (*arguments, *[named[name] for name in names[len(arguments) :]])

    def _mismatch(self, position: int, value: object) -> Exception:
        start = f"{self.prim_func.name}: {self.inputs[position].name}"
        declared = f"is declared as `{self.inputs[position]}`"
        rank = self._ranks[position]
        if rank and isinstance(value, Tensor):
            return RuntimeError(
                f"{start} has shape {tuple(value.shape)}, but {declared}. "
                f"Give it {rank} dimensions."
            )
        remedy = "Pass a tensor." if rank else "Pass a Python number of that kind."
        return TypeError(f"{start} is a {type(value).__name__}, but {declared}. {remedy}")

    def _integer(self, position: int, value: Any) -> Any:
        if not isinstance(value, (int, torch.SymInt, numbers.Integral)):
            raise self._mismatch(position, value)
        return value + 0  # A bool is no SymInt.

    def _real(self, position: int, value: Any) -> float:
        if not isinstance(value, (float, torch.SymFloat, torch.SymInt, numbers.Real)):
            raise self._mismatch(position, value)
        return float(value)

    def _check(self, outcomes: Sequence[bool], sizes: Sizes) -> None:
        for holds, assertion in zip(outcomes, self.prim_func.assertions, strict=True):
            if not holds:
                raise AssertionError(f"{assertion.location}: {assertion.message}, with {sizes}")

    def explain(self, target: str | None = None, **sizes: int) -> Explanation:
        """What the compiler makes of the program for a target. Needs no GPU.

        It assumes fresh tensors, whose dynamic sizes are those in `sizes`, or else 1,024.
        """
        parameters = self.prim_func.parameters
        keys = keys_in([size for each in parameters for size in each.shape])
        values = dict.fromkeys(keys, _TYPICAL_SIZE) | sizes
        tensors = [
            Allocation(each, set(values))(values, torch.device("meta"))
            for each in parameters
            if each.shape
        ]
        integers = [values.get(key_of(self.inputs[each].handle), 1) for each in self._integers]
        reals = [1.0] * len(self._reals)
        program = _compiler.UserProgram(self.prim_func.ir)
        specialization = program.specialization(tensors, integers, reals)
        return Explanation(
            self.prim_func.ir, specialization, resolve_target(target or self._target)
        )

    def get_kernel_source(self, kernel_only: bool = True, *, target: str | None = None) -> str:
        """The HIP, CUDA or C++ of each kernel."""
        return self.explain(target).source

    def get_profiler(
        self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto
    ) -> Profiler:
        return Profiler(self, tensor_supply_type)

    def __repr__(self) -> str:
        results = ", ".join(repr(self.params[index]) for index in self.out_idx) or "None"
        return f"<kernel {self.prim_func.name}({', '.join(map(repr, self.inputs))}) -> {results}>"


def _as_declared(parameter: Parameter, value: Any) -> Any:
    """A tensor of a type that the IR lacks, as its bytes. Packed types also come in integers."""
    if not parameter.coded:
        return value
    wanted = parameter.coded.as_torch()
    is_packed = parameter.coded.bits < 8 and value.dtype in (torch.int8, torch.uint8)
    if value.dtype != wanted and not is_packed:
        raise RuntimeError(f"{parameter.name} has dtype {value.dtype}. Convert it to {wanted}.")
    return value.view(torch.uint8)


def _result_indices(
    program: PrimFunc, parameters: list[Parameter], out_idx: Sequence[int] | int | None
) -> list[int]:
    indices = [out_idx] if isinstance(out_idx, int) else list(out_idx or [])
    count = len(parameters)
    for index in indices:
        if not -count <= index < count or not parameters[index].shape:
            raise ValueError(
                f"out_idx has {index}, which is no tensor of {program.name}"
                f"({', '.join(each.name for each in parameters)}). Count from 0, or from -1."
            )
    returned = [parameters.index(program.parameters[index]) for index in program.results]
    return returned or [index % count for index in indices]
