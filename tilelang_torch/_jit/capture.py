"""Finding a function's kernel while `torch.compile` or `torch.export` traces the caller.

Dynamo runs `_publish` instead of tracing it, and guards on its arguments, which must be constants.
It can only use an object that it can find again, so the result is a name in `_published`. Dynamo's
guards look that name up before each run of the graph, and it is missing once the function would
give another result.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch

from .._base.imports import after_import
from ..language.expressions import DType
from .kinds import definer
from .snapshot import reach

Sizes = tuple[int, ...] | None
"""Of the constants, to ask for a kernel. None asks where a call's tensors hold them."""

_DTYPE_MARK = "<element type>"
_serials = itertools.count()
_functions: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_requests: weakref.WeakValueDictionary[str, "Request"] = weakref.WeakValueDictionary()


def enrol(function: object) -> str:
    """The label by which `captured` knows a `JITFunction`."""
    label = f"function {next(_serials)}"
    _functions[label] = function
    return label


def captured(label: str, sizes: Sizes, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    flat = (tuple(kwargs), *[_specialized(value) for value in (*args, *kwargs.values())])
    if not torch.compiler.is_dynamo_compiling():
        return Request(label, sizes, *flat).answer
    torch._dynamo.comptime.comptime(_guard_closures)
    if _reads_a_deferred_write(label, *flat[1:]):
        torch._dynamo.graph_break("a kernel reads a Python value that this function has changed")
    return getattr(_published, _publish(label, sizes, *flat))


class Request:
    """What a graph asked of a function, and the answer that it was compiled with."""

    def __init__(self, label: str, sizes: Sizes, keywords: tuple[str, ...], *values: Any) -> None:
        self._function, self._sizes, self._keywords = _functions[label], sizes, keywords
        self._values = list(map(_Held, _restored(values)))
        self.answer = self._ask()

    def _ask(self) -> Any:
        values = [each.get() for each in self._values]
        count = len(values) - len(self._keywords)
        args, kwargs = values[:count], dict(zip(self._keywords, values[count:], strict=True))
        variant = self._function.variants.find(args, kwargs)
        if self._sizes is None:
            return self._function.readings(variant, kwargs)
        return self._function.kernel(variant, self._sizes, args, kwargs)

    def is_current(self) -> bool:
        if self._sizes is None:
            return True  # The request for the kernel speaks for both.
        now, then = self._ask(), self.answer
        return now is then or now.behaviour == then.behaviour


class _Held:
    """Refers weakly to an object such as a model. Dynamo may have just made any other value."""

    def __init__(self, value: Any) -> None:
        kind = type(value)
        is_made = definer(kind, "__eq__") is not object or kind in (FunctionType, functools.partial)
        self.get = weakref.ref(value) if kind.__weakrefoffset__ and not is_made else lambda: value


def _publish(label: str, sizes: Sizes, *flat: Any) -> str:
    name, request = f"answer_{next(_serials)}", Request(label, sizes, *flat)
    _requests[name] = request
    _functions[label].requests.append(request)
    return name


def _look_up(name: str) -> Any:
    request = _requests.get(name)
    if request is None or not request.is_current():
        raise AttributeError(name)
    return request.answer


_published = ModuleType(f"{__name__}._published")
vars(_published)["__getattr__"] = _look_up


def _guard_closures(context: Any) -> None:
    """Dynamo knows a function by its code, and guards a closure only where it traces a call."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.variables import UserFunctionVariable, UserMethodVariable, VariableTracker

    def guard(variable: Any) -> None:
        if type(variable) is UserMethodVariable:
            variable = variable.obj
        elif type(variable) is not UserFunctionVariable or not (
            variable.fn.__closure__ or variable.fn.__defaults__ or variable.fn.__kwdefaults__
        ):
            return
        if variable.source:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))

    VariableTracker.visit(
        guard, context.get_local("flat")._i_will_not_complain_if_bc_breaks_VariableTracker()
    )


def _reads_a_deferred_write(label: str, *values: Any) -> bool:
    """Dynamo carries out assignments to Python objects only where a graph ends."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import PythonModuleVariable

    translator = InstructionTranslator.current_tx()
    effects = translator.output.side_effects
    changed = {
        key: each for key, each in effects.id_to_variable.items() if effects.is_modified(each)
    }
    if not changed:
        return False
    addresses, read = reach(_functions[label].variants.functions, _restored(values))
    addresses |= set(map(id, translator.symbolic_globals.values()))
    for address, variable in changed.items():
        names = effects.store_attr_mutations.get(variable)  # None of a container.
        is_reached = address in addresses or type(variable) is PythonModuleVariable
        if is_reached and (not names or not names.keys().isdisjoint({*read, "cell_contents"})):
            return True
    return False


def _specialized(value: Any) -> Any:
    """A size that PyTorch has made symbolic gets its value back, under a guard."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import.

    if type(value) in (tuple, list, torch.Size):
        return tuple([_specialized(item) for item in value])
    if isinstance(value, DType):
        return _DTYPE_MARK, value._name
    is_number = type(value) in (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
    return guard_scalar(value) if is_number else value


def _restored(value: Any) -> Any:
    """The element types that `_specialized` spelt out are objects again."""
    if type(value) is not tuple:
        return value
    if value and isinstance(value[0], str) and value[0] == _DTYPE_MARK:
        return DType(value[1])
    return tuple(map(_restored, value))


def _mark_for_dynamo(dynamo: Any) -> None:
    for function in (_publish, _reads_a_deferred_write):
        dynamo.assume_constant_result(function)


after_import("torch._dynamo", _mark_for_dynamo)
