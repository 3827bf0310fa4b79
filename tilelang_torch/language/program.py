"""Programs, macros, and the symbols that programs are written in."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from .builder import Assertion, Builder, Parameter, building, tracing
from .errors import TraceError
from .expressions import Expr, TypeConstant
from .first_uses import clear_tiles_read_unset, overwritten
from .frame import Frame
from .functions import Function, OpenFunction
from .parameters import declare_parameter
from .rewrite import annotations_of, rewrite
from .text import KEYWORDS, MODIFIERS, Name, Symbol, identifier, names_in


@dataclass(frozen=True)
class PrimFunc:
    """A traced tile program."""

    name: str
    ir: str
    parameters: tuple[Parameter, ...] = field(default=(), compare=False, repr=False)
    results: tuple[int, ...] = field(default=(), repr=False)
    """The parameters that an eager function returns."""
    assertions: tuple[Assertion, ...] = field(default=(), compare=False, repr=False)
    failures: tuple[str, ...] = field(default=(), repr=False)
    """The message for each parameter that is a status."""
    overwritten: frozenset[Name] = field(default=frozenset(), compare=False, repr=False)
    """The tensors whose every element it surely sets before it reads any."""
    layouts: Mapping[Name, int] = field(default_factory=dict, compare=False, repr=False)
    """The fingerprint of each tensor's layout, if it has one."""
    symbols: tuple[Symbol, ...] = field(default=(), compare=False, repr=False)
    functions: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The parameters that take a `T.Function`."""
    knobs: Mapping[str, Sequence[int]] = field(default_factory=dict, compare=False, repr=False)
    """In the eager style, the choices of each `T.knob`."""

    used: frozenset[Name] = field(default=frozenset(), compare=False, repr=False)
    """The tensors and the symbols that its kernels mention."""
    uses_addresses: bool = field(default=False, compare=False, repr=False)
    """Whether it calls `T.make_tensor`."""

    def without(self, tensors: Set[Parameter]) -> "PrimFunc":
        """The program less some tensors that it never uses, and the sizes that only they have."""
        for each in tensors:
            if each.handle in self.used:
                raise TypeError(f"{self.name} uses `{each.name}`, but got None. Pass a tensor.")
        kept = tuple(each for each in self.parameters if each not in tensors)
        names = self.used.union(*(names_in(each.declaration) for each in kept))
        needed = {name.hint for name in names if isinstance(name, Symbol)}
        lines = self.ir.split("\n")
        declarations = (line for line in lines if line.startswith("  tensor "))
        declared = zip((each for each in self.parameters if each.shape), declarations, strict=False)
        gone = {line for each, line in declared if each in tensors}
        gone |= {f"  {each.declaration}" for each in self.symbols if each.hint not in needed}
        return replace(
            self,
            ir="\n".join(line for line in lines if line not in gone),
            parameters=kept,
            results=tuple(kept.index(self.parameters[each]) for each in self.results),
            symbols=tuple(each for each in self.symbols if each.hint in needed),
        )

    @property
    def params(self) -> list[Parameter]:
        """Those that a call passes or gets back."""
        return [each for each in self.parameters if each.role in ("argument", "result")]

    @property
    def buffer_map(self) -> dict[Parameter, Parameter]:
        """TileLang's way to ask for a tensor parameter's `shape` and `dtype`."""
        return {each: each for each in self.params if each.shape}

    def script(self) -> str:
        return self.ir

    __str__ = script


class Ref:
    """Annotates a macro's parameter that stands for the caller's variable or element."""


def trace(func: Callable[..., object]) -> PrimFunc:
    body = rewrite(func)
    annotations = annotations_of(func)
    with building(func.__name__) as builder:
        frame = Frame()
        arguments = [
            frame.bind(name, _parameter(name, annotations.get(name)))
            for name in inspect.signature(func).parameters
        ]
        if body(frame, *arguments) is not None:
            raise TraceError(
                f"`{builder.name}` returns a value. Write to a parameter, and name it in out_idx."
            )
        return finish(builder)


def _parameter(name: str, annotation: object) -> object:
    return OpenFunction(name) if annotation is Function else declare_parameter(name, annotation)


def finish(builder: Builder, results: tuple[int, ...] = ()) -> PrimFunc:
    if not builder.kernels:
        raise TraceError(f"`{builder.name}` launches nothing. Add `with T.Kernel(...)`.")
    for kernel in builder.kernels:
        clear_tiles_read_unset(kernel)
    shapes = {each.handle: each.shape for each in builder.parameters if each.shape}
    lines = (line for kernel in builder.kernels for line in kernel.lines(0))
    texts = (*(line.text for line in lines), *(x.declaration for x in builder.addressed.values()))
    mentioned = {name for text in texts for name in names_in(text)}
    return PrimFunc(
        builder.name,
        builder.program_text(),
        tuple(builder.parameters),
        results,
        tuple(builder.assertions),
        tuple(builder.failures),
        frozenset(overwritten(builder.kernels, shapes)),
        builder.layouts,
        tuple(builder.symbols.values()),
        tuple(str(name.hint) for name in builder.functions),
        builder.knobs,
        frozenset(x for x in mentioned if isinstance(x, Symbol) or x in shapes),
        bool(builder.addressed),
    )


def macro(func: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a helper whose statements are traced into each caller. Scalars pass by value."""
    body = rewrite(func)
    signature = inspect.signature(func)
    references = {
        name
        for name, annotation in func.__annotations__.items()
        if annotation is Ref or str(annotation).rpartition(".")[2] == "Ref"
    }

    @functools.wraps(func)
    def expand(*args: object, **kwargs: object) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        frame = Frame()
        arguments = [
            frame.bind(name, value, is_reference=True)
            if name in references
            else frame.argument(name, value)
            for name, value in bound.arguments.items()
        ]
        return body(frame, *arguments)

    return expand


def const(name: str, dtype: object = "int32") -> Any:
    """Values fixed when the program is compiled, one for each word of `name`.

    `dtype` is "int32", "bool", or "type" for a constant that stands for an element type. In the
    eager style each is a plain Python value, from the call's tensors or from its keywords.
    """
    builder = tracing()
    if builder is not None and builder.constants is not None:
        values = tuple(builder.constants[word] for word in _words(name))
        return values[0] if len(values) == 1 else values
    for word in _words(name):
        if word != identifier(word) or word in KEYWORDS | MODIFIERS:
            raise TraceError(f"T.const got {word!r}, which the IR cannot use. Rename it.")
    return _symbols("const", name, dtype, ("int32", "bool", "type"))


def knob(name: str, choices: Sequence[int]) -> Any:
    """A constant that changes only the speed, so that a tuner may pick any of its `choices`.

    Without one, it is the first.
    """
    if not choices or not all(type(each) is int for each in choices):
        raise TraceError(f"T.knob `{name}` has the choices {choices!r}. Give some integers.")
    builder = tracing()
    if builder is not None and builder.constants is not None:
        builder.knobs[name] = choices
        return builder.constants[name] if name in builder.constants else choices[0]
    constant = const(name)
    constant.name.choices = choices
    return constant


def dynamic(name: str, dtype: object = "int32") -> Any:
    """Sizes or strides that each call reads from its tensors, one for each word of `name`."""
    return _symbols("dynamic", name, dtype, ("int32", "int64"))


def _words(names: str) -> list[str]:
    words = names.replace(",", " ").split()
    for word in words or [names]:
        if not word.isidentifier():
            raise TraceError(f'{word!r} is not a name. Give identifiers, such as "m, n".')
    return words


def _symbols(keyword: str, names: str, dtype: object, allowed: tuple[str, ...]) -> Any:
    if dtype not in allowed:
        raise TraceError(f"T.{keyword} got dtype={dtype!r}. Use one of {', '.join(allowed)}.")
    symbols = []
    for word in _words(names):
        spelling = identifier(word) + "_" * (word in KEYWORDS | MODIFIERS)
        text = (Symbol(spelling, keyword=keyword, dtype=str(dtype)),)
        symbols.append(TypeConstant(text) if dtype == "type" else Expr(text, dtype=dtype))
    return symbols[0] if len(symbols) == 1 else tuple(symbols)
