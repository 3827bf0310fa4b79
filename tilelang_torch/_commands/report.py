"""`selftest`'s report: Markdown, for the terminal and a file."""

import os
import re
from typing import TextIO


class Report:
    """Writes at once, since a fault on the GPU may end the process: the last line then names it."""

    def __init__(self, file: TextIO) -> None:
        self.file = file

    def write(self, text: str, end: str = "\n") -> None:
        print(text, end=end, flush=True)
        print(text, end=end, flush=True, file=self.file)

    def heading(self, title: str) -> None:
        self.write(f"\n### {title}\n")


def quoted(foreign: object) -> str:
    """An error or a path, fit for a table's cell, and with ~ for the home folder."""
    text = str(foreign)
    if home := os.path.expanduser("~").rstrip("/"):  # noqa: PTH111 (It does not raise.)
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text)
    return re.sub(r"[\\|<*`~]", r"\\\g<0>", " ".join(text.split()))
