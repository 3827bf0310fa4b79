"""The JSON file of tuned configurations. docs/tuning.md gives its format."""

import contextlib
import fcntl
import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from .. import _compiler

VERSION = 1
VARIABLE = "TILELANG_TORCH_TUNING_FILE"

Entry = dict[str, Any]

_logger = logging.getLogger("tilelang_torch")


def default_path() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen)
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(folder, "tilelang_torch", "tuning.json")


def adopt(path: Path) -> None:
    """Gives the usable configurations to later calls, and logs what is wrong with the rest."""
    usable, problems = survey(path)
    for task, entry in usable:
        task.adopt(entry["configuration"])
    if problems:
        others = f" It has {len(problems) - 1} more such." if len(problems) > 1 else ""
        _logger.warning("%s%s", problems[0], others)


def read(path: Path) -> list[tuple[_compiler.Task, Entry]]:
    """The entries that this release can use."""
    return survey(path)[0]


def survey(path: Path) -> tuple[list[tuple[_compiler.Task, Entry]], list[str]]:
    """The usable entries, and what is wrong with the others. Tuning only affects speed."""
    try:
        entries = _document(path)["entries"]
    except ValueError as error:
        return [], [str(error)]
    usable, problems = [], []
    for number, entry in enumerate(entries):
        try:
            usable.append((_task_of(entry, f"entries[{number}]"), entry))
        except ValueError as error:
            problems.append(f"The tuning file {path} has an entry that is not used: {error}")
    return usable, problems


def _document(path: Path) -> Entry:
    """A file that is missing or blank has no entries. A malformed one raises a ValueError."""
    try:
        # Path.exists raises in a forbidden folder.
        text = path.read_bytes() if os.path.exists(path) else b""  # noqa: PTH110
        document: Entry = json.loads(text) if text.strip() else {"version": VERSION, "entries": []}
        _expect(document, dict, "the document")
        if (version := _field(document, "version", int)) != VERSION:
            raise ValueError(f"version is {version}, and this release reads {VERSION}.")
        _field(document, "entries", list)
        return document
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
    _document(path)
    folder = path.resolve().parent
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(
            f"The tuning file {path} cannot be written. Name one in a folder of yours."
        )


def save(path: Path, task: _compiler.Task, results: Entry) -> None:
    """Replaces the entry that the task would use, and keeps all else. Tuners may share a file."""
    path = path.resolve()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        document = _document(path)
        entries = [entry for entry in document.pop("entries") if not _is_for(task, entry)]
        entries.append({**task.fields(), **results})
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
        _replace(path, f'{json.dumps(document)[:-1]}, "entries": [\n{lines}\n]}}\n')
    finally:
        os.close(folder)


def _is_for(task: _compiler.Task, entry: Any) -> bool:
    """One that this release cannot use may be a later one's."""
    try:
        return _task_of(entry, "").rounded().fields() == task.rounded().fields()
    except ValueError:
        return False


def _replace(path: Path, text: str) -> None:
    """Neither a full disk nor a crash leaves less than the whole of one version."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        with draft.open("w") as file:
            if path.exists():
                shutil.copymode(path, draft)
            print(text, end="", file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
        try:
            task.check(configuration)
        except RuntimeError as error:
            raise ValueError(f"configuration.{error}") from None
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{where}.{error}") from None
    except TypeError:  # The compiler takes only strings that UTF-8 can spell.
        raise ValueError(f"{where} has a name that is not valid Unicode.") from None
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
        wanted = {dict: "an object", list: "a list", str: "a string", int: "a plain whole number"}
        limit = " from 0 to 2**31 - 1" * (kind is int)
        raise ValueError(f"{name} is {json.dumps(value)[:60]}. Give {wanted[kind]}{limit}.")
