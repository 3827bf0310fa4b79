"""The names that Python functions mention, from their bytecode and their annotations."""

import ast
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType

WHOLE = ""
"""Stands among a name's uses where the value itself is used, and not one of its attributes."""

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")


@dataclass
class Mentions:
    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    """The strings that could be names."""
    uses: set[tuple[str, str]] = field(default_factory=set)
    """Each variable or attribute, with an attribute that is taken of it, or `WHOLE`."""

    def update(self, other: "Mentions") -> None:
        for name, items in vars(self).items():
            items.update(getattr(other, name))

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))


def mentions_of(function: FunctionType) -> Mentions:
    """Those of the functions that it defines count too."""
    return _analysed(function.__code__, id(function.__code__))


@functools.lru_cache(maxsize=1024)
def _analysed(code: CodeType, address: int) -> Mentions:
    """Equal code may have other annotations, so its address is part of the key."""
    found = Mentions()
    for each in (code, *_annotations(code)):
        _add(found, each)
    return found


def _add(found: Mentions, code: CodeType) -> None:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _add(found, constant)
        items = constant if isinstance(constant, tuple | frozenset) else (constant,)
        found.words.update(x for x in items if isinstance(x, str) and x.isidentifier())
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, following in itertools.pairwise(steps):
        if step.opname == "IMPORT_NAME":
            found.imports.add(step.argval)
        elif step.opname in _ATTRIBUTE_LOADS:
            found.attributes.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.globals.add(step.argval)
        elif step.opname == "MATCH_CLASS":  # It reads attributes by the strings that name them.
            found.globals.add("getattr")
            continue
        elif "LOAD_FAST" not in step.opname and "DEREF" not in step.opname:
            continue
        *others, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        found.uses.update((other, WHOLE) for other in others)
        found.uses.add((name, following.argval if following.opname in _ATTRIBUTE_LOADS else WHOLE))


def _annotations(code: CodeType) -> Iterator[CodeType]:
    """The tracer evaluates those in a body, which Python leaves out of the bytecode."""
    with suppress(OSError, SyntaxError):  # Then the tracer cannot read them either.
        source = "" if code.co_name == "<lambda>" else inspect.getsource(code)
        for node in ast.walk(ast.parse("if True:\n" * source[:1].isspace() + source)):
            if isinstance(node, ast.AnnAssign | ast.arg) and (annotation := node.annotation):
                is_quoted = isinstance(annotation, ast.Constant)
                with suppress(SyntaxError):
                    text = ast.literal_eval(annotation) if is_quoted else ast.unparse(annotation)
                    yield compile(str(text), "<annotation>", "eval")
