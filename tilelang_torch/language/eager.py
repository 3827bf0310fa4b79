"""The eager style: a function that takes tensors, annotates them in its body and returns results.

It runs twice. The first run, on made-up sizes, finds the dimension that each T.const stands for,
and stops once every tensor is annotated. The second has the real sizes, and traces the program.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, overload

from .buffers import Buffer
from .builder import Builder, Parameter, building
from .errors import TraceError
from .frame import Frame
from .parameters import declare_parameter, is_parameter_type
from .program import PrimFunc, finish, trace
from .rewrite import annotations_of, own_nodes, parse, rewrite


class EagerFunc:
    """Its operands are the parameters that stay open until a launch: tensors and scalars.

    The others are its settings. Calling it with those, and with its constants, traces it.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.signature = inspect.signature(function)
        self._body = rewrite(function)
        self._annotations = {
            name: annotation
            for name, annotation in annotations_of(function).items()
            if is_parameter_type(annotation)
        }
        annotated = {*self._annotations, *_annotated_in_body(parse(function))}
        self.operands = tuple(name for name in self.signature.parameters if name in annotated)

    def probe(self, settings: Mapping[str, object]) -> tuple[list[Parameter], dict[int, str]]:
        """The operands, on made-up sizes, and the constant that each of those stands for.

        An operand that is in `settings`, as None, is absent.
        """
        made_up = _MadeUpSizes(self._constants(settings))
        with building(self.function.__name__) as builder, suppress(_Annotated):
            if any(name not in settings for name in self.operands):
                self._run(builder, settings, made_up, is_probe=True)
        return [each for each in self._in_order(builder) if each.role == "argument"], made_up.names

    def result_count(self) -> int:
        returns = [
            x.value for x in own_nodes(parse(self.function).body) if isinstance(x, ast.Return)
        ]
        counts = {len(x.elts) if isinstance(x, ast.Tuple | ast.List) else 1 for x in returns if x}
        if len(counts) > 1:
            raise TraceError(
                f"`{self.function.__name__}` may return any of {sorted(counts)} tensors. "
                "Call it from a function whose annotation says how many, and use that."
            )
        return max(counts, default=0)

    def __call__(self, **settings: object) -> PrimFunc:
        with building(self.function.__name__) as builder:
            constants = _RealSizes(self._constants(settings))
            returned = self._run(builder, settings, constants, is_probe=False)
            if unused := constants.keys() - constants.used:
                raise TypeError(f"{builder.name}() got the unexpected argument {min(unused)!r}")
            builder.parameters = self._in_order(builder)
            return finish(builder, _results(builder, returned))

    def _in_order(self, builder: Builder) -> list[Parameter]:
        """The operands as the signature has them, and then what the body allocates."""
        order = {name: place for place, name in enumerate(self.operands)}
        return sorted(
            builder.parameters,
            key=lambda each: order[each.name] if each.role == "argument" else len(order),
        )

    def _constants(self, settings: Mapping[str, object]) -> dict[str, object]:
        return {name: x for name, x in settings.items() if name not in self.signature.parameters}

    def _run(
        self,
        builder: Builder,
        settings: Mapping[str, object],
        constants: Mapping[str, object],
        is_probe: bool,
    ) -> object:
        builder.constants = constants
        values = {name: _Unannotated(name) for name in self.operands} | {
            name: value for name, value in settings.items() if name in self.signature.parameters
        }
        bound = self.signature.bind_partial()
        bound.arguments.update(values)
        bound.apply_defaults()
        if missing := [name for name in self.signature.parameters if name not in bound.arguments]:
            raise TypeError(f"{builder.name}() lacks the argument {missing[0]!r}")

        pending = {name for name, value in values.items() if isinstance(value, _Unannotated)}
        frame = _EagerFrame(pending, is_probe)
        arguments = [
            frame.declare(name, self._annotations.get(name), bound.arguments[name])
            if name in self._annotations
            else frame.bind(name, bound.arguments[name])
            for name in self.signature.parameters
        ]
        returned = self._body(frame, *arguments)
        if pending:
            _Unannotated(min(pending)).refuse()
        return returned


@overload
def prim_func(func: Callable[..., object]) -> PrimFunc: ...
@overload
def prim_func(*, eager_jit: bool = False) -> Callable[[Callable[..., object]], Any]: ...
def prim_func(func: Callable[..., object] | None = None, *, eager_jit: bool = False) -> Any:
    """Traces a function whose parameters are annotated as tensors and scalars.

    With `eager_jit` the function is in the eager style, and the result traces it when called.
    """
    if func is None:
        return functools.partial(prim_func, eager_jit=eager_jit)
    return EagerFunc(func) if eager_jit else trace(func)


def is_eager(function: Callable[..., object]) -> bool:
    """Whether a function is a program itself, rather than one that makes programs."""
    try:
        definition = parse(function)
    except TraceError:
        # Only the eager style needs this function's own source, and will say so.
        return "Kernel" in getattr(getattr(function, "__code__", None), "co_names", ())
    nodes = list(own_nodes(definition.body))
    called = {_last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
    inner = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    if any(_last_name(each) == "prim_func" for node in inner for each in node.decorator_list):
        return False
    takes_operands = any(map(is_parameter_type, annotations_of(function).values()))
    return "Kernel" in called or takes_operands or bool(_annotated_in_body(definition))


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _annotated_in_body(definition: ast.FunctionDef) -> set[str]:
    parameters = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
    return parameters & {
        ast.unparse(node.target)
        for node in own_nodes(definition.body)
        if isinstance(node, ast.AnnAssign) and node.value is None
    }


def _results(builder: Builder, returned: object) -> tuple[int, ...]:
    values = (
        returned if isinstance(returned, tuple | list) else () if returned is None else (returned,)
    )
    places = {each.handle: n for n, each in enumerate(builder.parameters) if each.role == "result"}
    handles = [value.name if isinstance(value, Buffer) else None for value in values]
    if len(handles) != len(places) or set(handles) != set(places):
        made = ", ".join(f"`{handle.hint}`" for handle in places) or "none"
        raise TraceError(
            f"`{builder.name}` returns {returned!r}. Return each tensor that T.empty made "
            f"({made}), and nothing else."
        )
    return tuple(places[handle] for handle in handles if handle)


class _Annotated(Exception):
    """Ends the first run."""


class _EagerFrame(Frame):
    def __init__(self, pending: set[str], is_probe: bool) -> None:
        super().__init__()
        self._pending = pending
        self._is_probe = is_probe

    def declare(self, name: str, annotation: object, value: object) -> object:
        if name not in self._pending:
            return value
        self._pending.remove(name)
        value = self.bind(name, declare_parameter(name, annotation))
        if self._is_probe and not self._pending:
            raise _Annotated
        return value

    def asserted(self, condition: Callable[[], object], message: Callable[[], object]) -> None:
        if not self._is_probe:
            super().asserted(condition, message)


class _Unannotated:
    """What an operand holds until its annotation."""

    def __init__(self, name: str) -> None:
        self._name = name

    def refuse(self, *_: object) -> NoReturn:
        raise TraceError(
            f"`{self._name}` has no annotation yet. Write `{self._name}: T.Tensor(shape, dtype)` "
            "before its first use."
        )

    __getattr__ = __getitem__ = __setitem__ = refuse

    def __repr__(self) -> str:
        return self._name


class _MadeUpSizes(dict[str, Any]):
    """Gives each constant a round number that no other size is likely to equal."""

    def __init__(self, given: Mapping[str, object]) -> None:
        super().__init__(given)
        self.names: dict[int, str] = {}

    def __missing__(self, name: str) -> int:
        self[name] = size = (1009 + 30 * len(self)) * 1024
        self.names[size] = name
        return size


class _RealSizes(dict[str, Any]):
    def __init__(self, given: Mapping[str, object]) -> None:
        super().__init__(given)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise TraceError(
                f"T.const `{name}` has no value. Use it alone as a size or a stride of a tensor "
                f"that you pass, or pass `{name}=...`."
            )
        self.used.add(name)
        return super().__getitem__(name)
