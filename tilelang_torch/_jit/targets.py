"""The device and the target to use when no tensor names one."""

import torch

from .. import _compiler

_FLAGSHIPS = {"cuda": "sm_90a", "hip": "gfx942", "rocm": "gfx942"}


def default_device() -> torch.device:
    """The current GPU, unless there is none or this thread simulates or offloads."""
    _, host_acts_as_gpu = _compiler.host_target()
    if host_acts_as_gpu or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def resolve_target(target: object) -> str:
    """One of our targets, from its own name or from one of TileLang's, such as "cuda"."""
    kind = "auto" if target is None else str(target).partition(" ")[0]
    if kind in ("cpu", "c", "llvm"):
        return _compiler.runnable_cpu_targets()[0]
    device = default_device()
    if device.type == "cpu":
        present, _ = _compiler.host_target()
    else:
        present = _compiler.Device("hip" if torch.version.hip else "cuda", device.index).target
    if kind in _FLAGSHIPS:
        return present if present[:2] == _FLAGSHIPS[kind][:2] else _FLAGSHIPS[kind]
    return present if kind == "auto" else kind
