"""What a census asks of each process, and what comes back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Settings:
    place: str | None
    """Where kernels run: "gpu", "cpu", a target to simulate, or nowhere."""
    targets: tuple[str, ...]
    """Each kernel is also compiled for these."""
    binaries: bool
    """By the vendor's compiler too."""
    scripts: bool
    cases: int
    """For each test function."""
    seconds: int
    """For each case."""
    largest: int
    """Without a GPU, a case with a tensor of more elements is only compiled."""


class Event(NamedTuple):
    kind: Literal["start", "kernel", "case"]
    case: str
    outcome: str = ""
    """Of a case. Of a kernel, the stage that it reached, or that it failed in if `detail` says."""
    kernel: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Journal:
    """A file of events, which outlives the process that writes it."""

    path: Path

    def write(self, event: Event) -> None:
        with self.path.open("a") as file:
            print(json.dumps(event), file=file)

    def read(self) -> list[Event]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [Event(*json.loads(line)) for line in lines]
