"""The lines that say what was lowered, and why the rest was not."""

import re
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import Node

# Dynamo may trace a graph and start again, so lines wait for the last pass. It compiles one graph
# at a time.
_lines: list[str] = []


def start_again() -> None:
    _lines.clear()


def add(place: str, subject: str, reason: str | None) -> None:
    outcome = f"lowered {subject}" if reason is None else f"left {subject}: {reason}"
    _lines.append(f"tilelang: {place}: {outcome}")


def finish() -> None:
    for line in _lines:
        print(line, file=sys.stderr, flush=True)
    _lines.clear()


def place_of(node: Node) -> str:
    """The innermost line that the node came from, outside PyTorch if there is one."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    pytorch = Path(torch.__file__).parent
    frames = [frame for frame in frames if pytorch not in Path(frame[0]).parents] or frames
    place = f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else node.name
    return f"{place}, backward" if node.meta.get("partitioner_tag") == "is_backward" else place


def described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
