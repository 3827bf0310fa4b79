"""The JSON file of tuned configurations. docs/tuning.md gives its format."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from . import _compiler

VERSION = 1
VARIABLE = "TILELANG_TORCH_TUNING_FILE"

Entry = dict[str, Any]


def default_path() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen)
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(folder, "tilelang_torch", "tuning.json")


def adopt(path: Path) -> None:
    """Gives the file's configurations to later calls. It takes all of them or none."""
    for task, entry in read(path):
        task.adopt(entry["configuration"])


def read(path: Path) -> list[tuple[_compiler.Task, Entry]]:
    """A file that does not exist is empty. A malformed one raises a ValueError."""
    if not os.path.exists(path):  # noqa: PTH110  # Path.exists raises in a forbidden folder.
        return []
    try:
        document = json.loads(path.read_bytes())
        _expect(document, dict, "the document")
        if (version := _field(document, "version", int)) != VERSION:
            raise ValueError(f"version is {version}, and this release reads {VERSION}.")
        entries = _field(document, "entries", list)
        return [(_task_of(entry, f"entries[{i}]"), entry) for i, entry in enumerate(entries)]
    except OSError as error:
        raise ValueError(
            f"The tuning file {path} cannot be read: {error.strerror}. Name another in {VARIABLE}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"The tuning file {path} is malformed: {str(error).rstrip('.')}. "
            f"Correct or delete it, or name another in {VARIABLE}."
        ) from None


def prepare(path: Path) -> None:
    """Raises unless `save` can be expected to succeed."""
    read(path)
    folder = path.resolve().parent
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(
            f"The tuning file {path} cannot be written. Name one in a folder of yours."
        )


def save(path: Path, task: _compiler.Task, results: Entry) -> None:
    """Replaces the entry that the task would use, and keeps the others. Tuners may share a file."""
    path = path.resolve()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        own = task.rounded().fields()
        entries = [entry for other, entry in read(path) if other.rounded().fields() != own]
        entries.append({**task.fields(), **results})
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_text(f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n')
        draft.replace(path)
    finally:
        os.close(folder)


def _task_of(entry: Any, where: str) -> _compiler.Task:
    _expect(entry, dict, where)
    try:
        operator, target, dtype = (
            _field(entry, name, str) for name in ("operator", "target", "dtype")
        )
        processors = _field(entry, "processors", int)
        shape = _field(entry, "shape", list, int)
        if len(shape) != 4:
            raise ValueError(f"shape is {shape}. Give four sizes.")
        traits = _field(entry, "traits", list, str)
        task = _compiler.Task(operator, target, processors, dtype, shape, traits)
        configuration = _field(entry, "configuration", dict, int)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{where}.{error}") from None
    try:
        task.check(configuration)
    except RuntimeError as error:
        raise ValueError(f"{where}.configuration.{error}") from None
    return task


def _field(record: Entry, name: str, kind: type, inner: type | None = None) -> Any:
    if name not in record:
        raise ValueError(f"{name} is missing.")
    value = record[name]
    _expect(value, kind, name)
    if inner is not None:
        for key, item in value.items() if kind is dict else enumerate(value):
            _expect(item, inner, f"{name}.{key}" if kind is dict else f"{name}[{key}]")
    return value


def _expect(value: Any, kind: type, name: str) -> None:
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**31):
        wanted = {dict: "an object", list: "a list", str: "a string", int: "a count below 2**31"}
        raise ValueError(f"{name} is {json.dumps(value)[:60]}. Give {wanted[kind]}.")
