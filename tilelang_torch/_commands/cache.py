"""The `cache` command, which lists and clears the disk cache."""

import os
import time
from collections.abc import Sequence

from .. import _compiler

MEGABYTE = 2**20


def folder() -> str:
    """Raises a RuntimeError if the cache cannot be used."""
    return os.fsdecode(_compiler.cache_folder())


def summary(entries: Sequence[_compiler.Entry]) -> str:
    megabytes = sum(entry.bytes for entry in entries) / MEGABYTE
    return f"{len(entries)} program{'s' * (len(entries) != 1)}, {megabytes:.1f} MB"


def describe(entries: Sequence[_compiler.Entry]) -> str:
    return f"{folder()}: {summary(entries)} of at most {_compiler.cache_limit() // MEGABYTE} MB"


def show() -> None:
    entries = _compiler.list_cache()
    for entry in reversed(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.time))
        print(f"{used}  {entry.bytes / 1024:6.0f} kB  {entry.name}")
    print(describe(entries))


def clear() -> None:
    entries = _compiler.list_cache()
    _compiler.clear_cache()
    left = {entry.name for entry in _compiler.list_cache()}
    print(f"{folder()}: removed {summary([each for each in entries if each.name not in left])}")
    if any(entry.name in left for entry in entries):
        raise RuntimeError(f"{len(left)} could not be removed. Check who owns the folder.")
