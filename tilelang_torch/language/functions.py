"""Scalar functions as values, and their derivatives."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .buffers import Buffer, Variable
from .builder import Builder, building, current
from .expressions import Expr, Scalar, call, text_of
from .frame import Frame
from .parameters import declare_parameter, is_parameter_type
from .rewrite import annotations_of, rewrite
from .text import Name, commas


class Function:
    """What `@T.function` makes. It also annotates a program's parameter that takes one.

    Its parameters that have a type of the language are its own: a program does not pass them, and
    each launch does.
    """

    def __init__(self, python: Callable[..., Any]) -> None:
        functools.update_wrapper(self, python)
        self.python = python
        self._body = rewrite(python)
        self._annotations = annotations_of(python)

    def __call__(self, *arguments: object, **named: object) -> Any:
        bound = inspect.signature(self.python).bind(*arguments, **named)
        bound.apply_defaults()
        with building(self.python.__name__):  # Outside a kernel, no assignment becomes a `let`.
            frame = Frame()
            values = {
                name: Expr(x.text, x.precedence, x.known_type) if isinstance(x, Variable) else x
                for name, x in bound.arguments.items()
            }
            return self._body(frame, *(frame.bind(*each) for each in values.items()))

    def define(self) -> tuple[Builder, str]:
        """Its own parameters, and the IR with which a call fills a program's `function`."""
        with building(self.python.__name__) as builder:
            passed: list[Name] = []
            arguments: list[object] = []
            for name in inspect.signature(self.python).parameters:
                if is_parameter_type(annotation := self._annotations.get(name)):
                    arguments.append(declare_parameter(f"{builder.name}_{name}", annotation))
                else:
                    passed.append(Name(name))
                    arguments.append(Expr((passed[-1],)))
            value = text_of(self(*arguments))
            head = commas((name,) for name in passed)
            return builder, builder.definition_text(("(", *head, ") = ", *value))


function = Function


class OpenFunction:
    """A program's parameter that each call fills with any number of functions.

    Each gets the one before's result as its first argument, so none at all leave that as it is.
    """

    def __init__(self, name: str) -> None:
        self.name = Name(name)
        self.presence = Expr(("given(", self.name, ")"), dtype="bool")
        current().functions.append(self.name)

    def __call__(self, *arguments: Scalar) -> Expr:
        return Expr((self.name, *call("", *arguments).text))


def is_given(parameter: object) -> Any:
    """Whether the call has a `T.Optional` tensor, or a `T.Function`. The compiler knows."""
    if isinstance(parameter, Buffer | OpenFunction):
        return parameter.presence
    return parameter is not None


def derivative(function: Callable[..., Any]) -> Callable[..., Expr]:
    """The slope of a scalar function with respect to its first argument."""

    def slope(at: Scalar, *others: object) -> Expr:
        name = Name("x")
        with building("derivative"):
            value = text_of(function(Expr((name,), dtype="float32"), *others))
        return Expr(("derivative(", name, " = ", *text_of(at), ", ", *value, ")"), dtype="float32")

    return slope
