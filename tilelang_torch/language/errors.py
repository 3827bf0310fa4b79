"""Source locations, and the errors that name them."""

import inspect
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller() -> Location:
    """The line of the author's code that is running.

    A file goes by its folder and its name, so that a program's text is the same on every machine.
    """
    frame = inspect.currentframe()
    while frame is not None:
        path = Path(frame.f_code.co_filename)
        if not path.is_relative_to(_PACKAGE) and frame.f_globals.get("__name__") != "contextlib":
            return Location(Path(path.parent.name, path.name).as_posix(), frame.f_lineno)
        frame = frame.f_back
    return Location("<unknown>", 0)


class TraceError(Exception):
    """A tile program cannot be traced. The message starts with the file and the line."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{caller()}: {message}")


def not_built(feature: str, remedy: str) -> TraceError:
    return TraceError(f"{feature} is not supported. {remedy}")
