"""Writes a function that compares values with those of today, as straight-line Python."""

import weakref
from types import ModuleType
from typing import Any


class Checks:
    """Names and values reach the source as constants, never as text."""

    def __init__(self, **parameters: object) -> None:
        self._parameters = list(parameters)
        self._values = parameters
        self._constants: dict[str, Any] = {}
        self._lines: list[str] = []

    def constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def read(self, source: str) -> tuple[str, Any]:
        """A variable that holds the expression's value, and that value today."""
        value = eval(source, self._constants, self._values)
        name = f"v{len(self._values)}"
        self._values[name] = value
        self._lines.append(f"{name} = {source}")
        return name, value

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return False")

    def require_same(self, variable: str, value: object) -> None:
        is_weak = type(value).__weakrefoffset__ and not isinstance(value, ModuleType)
        known = self.constant(weakref.ref(value) if is_weak else value)
        self.require(
            f"{variable} is {known}() is not None" if is_weak else f"{variable} is {known}"
        )

    def require_spelling(self, variable: str, value: object) -> None:
        """Unlike equality, this tells 1 from 1.0 and 0.0 from -0.0, and knows a NaN."""
        kind, text = self.constant(type(value)), self.constant(repr(value))
        self.require(
            f"{variable} is {self.constant(value)} or "
            f"type({variable}) is {kind} and repr({variable}) == {text}"
        )

    def compiled(self) -> Any:
        body = "".join(f"  {line}\n" for line in self._lines)
        source = (
            f"def holds({', '.join(self._parameters)}):\n try:\n{body}  return True\n"
            " except Exception:\n  return False\n"
        )
        exec(source, self._constants)
        return self._constants.pop("holds")
