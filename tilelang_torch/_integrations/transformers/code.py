"""What a class's methods mention, read from their compiled code, so that no source is needed."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


@dataclass
class Mentions:
    """Of one method, and of the methods and functions that it names."""

    names: set[str] = field(default_factory=set)
    """Of globals and attributes."""
    strings: set[str] = field(default_factory=set)
    """The keywords of its calls are among them."""
    parameters: set[str] = field(default_factory=set)
    values: list[Any] = field(default_factory=list)
    """Of the globals, and of the variables that it closes over."""


def mentions(owner: type, method: str) -> Mentions:
    return _mentions(owner, getattr(owner, method, None))  # A scripted class has no `forward`.


@lru_cache(maxsize=1024)
def _mentions(owner: type, method: Any) -> Mentions:
    found, waiting, seen = Mentions(), [method], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not isinstance(function, FunctionType) or function in seen or _is_library(function):
            continue
        seen.add(function)
        parts = list(_parts(function.__code__))
        names = {name for part in parts if isinstance(part, CodeType) for name in part.co_names}
        values = [function.__globals__[name] for name in names & function.__globals__.keys()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                values.append(cell.cell_contents)

        found.names |= names
        found.strings |= {part for part in parts if isinstance(part, str)}
        found.parameters |= inspect.signature(function).parameters.keys()
        found.values += values
        waiting += [value for value in values if isinstance(value, FunctionType)]
        for name in names:
            members = [vars(base)[name] for base in owner.__mro__ if name in vars(base)]
            reached = members if "super" in names else members[:1]
            waiting += [each for each in reached if isinstance(each, FunctionType | staticmethod)]
    return found


def reads_variable(owner: type, method: str, word: str) -> bool:
    """Whether the method itself reads a variable whose name holds the word."""
    instructions = dis.get_instructions(inspect.unwrap(getattr(owner, method)))
    loads = (each for each in instructions if "LOAD_FAST" in each.opname)
    return any(word in each.argrepr for each in loads)


def uses_of_variables(function: Callable[..., Any]) -> list[tuple[str, str]]:
    """In the order of its code: "store", "load" or, to read only that, "shape"; and the name."""
    uses: list[tuple[str, str]] = []
    follows_load = False
    for each in dis.get_instructions(function):
        if follows_load and (each.opname, each.argval) == ("LOAD_ATTR", "shape"):
            uses[-1] = "shape", uses[-1][1]
        # From Python 3.13, one instruction may take two variables.
        actions = re.findall("(LOAD|STORE)_(?:FAST|DEREF|CLOSURE)", each.opname)
        names = each.argval if isinstance(each.argval, tuple) else [each.argval]
        uses += zip(map(str.lower, actions), names, strict=False)
        follows_load = actions[-1:] == ["LOAD"]
    return uses


def _parts(constant: Any) -> Iterator[Any]:
    """The constant, and all that are nested in it."""
    yield constant
    inner = constant.co_consts if isinstance(constant, CodeType) else constant
    if isinstance(inner, tuple | frozenset):
        for each in inner:
            yield from _parts(each)


def _is_library(function: FunctionType) -> bool:
    package, _, rest = (function.__module__ or "").partition(".")
    return package == "torch" or (package == "transformers" and not rest.startswith("models."))
