"""Finds the calls whose kernels AMD's compiler spills to scratch memory, and what runs instead."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .. import _compiler
from .._base.ranking import Configuration, trial
from .._base.search import compilers
from .._base.state import offloading
from . import cache


class Spill(NamedTuple):
    task: _compiler.Task
    is_tuned: bool
    first: Configuration
    first_bytes: int
    used: Configuration
    used_bytes: int

    def __str__(self) -> str:
        fields = self.task.fields()
        call = f"{fields['operator']} {'x'.join(map(str, fields['shape']))} {fields['dtype']}"
        origin = "tuned" if self.is_tuned else "recommended"
        start = f"{', '.join([call, *fields['traits']])}: the {origin} tile {_tile(self.first)}"
        start += f" spills {self.first_bytes} bytes"
        if self.is_tuned:
            return f"{start}. It runs as it is; `tune` would choose again for this compiler."
        if self.used == self.first:
            return f"{start}. It runs, since no other is much better."
        rest = f"{self.used_bytes} bytes" if self.used_bytes else "nothing"
        return f"{start}, so {_tile(self.used)} runs in its place, and spills {rest}."


def _tile(configuration: Configuration) -> str:
    return f"{configuration['block_m']}x{configuration['block_n']}"


def compile_calls(
    gpu: _compiler.Device,
    calls: Iterable[Callable[[], object]],
    ignored: tuple[type[Exception], ...] = (),
) -> list[str]:
    """Compiles and loads in parallel what calls on CPU tensors need, and launches nothing.

    Gives a sentence for each spill.
    """

    def compile_call(call: Callable[[], object]) -> list[str]:
        setting = _compiler.Trial(_compiler.Until.COMPILED)
        with contextlib.suppress(*ignored), offloading(gpu), trial(setting):
            call()
        return [str(Spill(*row)) for row in setting.spills()]

    with ThreadPoolExecutor(compilers()) as pool:
        return list(
            dict.fromkeys(line for lines in pool.map(compile_call, calls) for line in lines)
        )


def in_cache() -> Iterator[tuple[str, int]]:
    """The disk cache's AMD entries that have scratch, with its bytes, the newest first."""
    for entry in _compiler.list_cache():
        if re.search(r"-gfx\w+-\w+$", entry.name):
            with contextlib.suppress(OSError):  # Another process may have just removed it.
                report = Path(cache.folder(), entry.name, "report").read_bytes()
                if most := max(map(int, re.findall(rb"(\d+) bytes of scratch", report)), default=0):
                    yield entry.name, most
