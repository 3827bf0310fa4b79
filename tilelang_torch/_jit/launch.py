"""The one operator that runs users' programs. csrc/ops/user_program.cpp defines it."""

import hashlib

import torch
from torch import Tensor

from .. import _compiler
from .._operators.library import library

launch = torch.ops.tilelang._launch.default


def register(ir: str) -> tuple[int, list[bool]]:
    """The number by which `launch` knows a program, and whether it writes each of its tensors."""
    digest = int.from_bytes(hashlib.sha256(ir.encode()).digest()[:8], "little") >> 2
    return digest, _compiler.register_program(digest, ir)


def _fake_launch(digest: int, read: list[Tensor], written: list[Tensor], *scalars: object) -> None:
    """The caller allocates the results. A single meta tensor among real ones comes here too."""
    devices = {str(tensor.device) for tensor in (*read, *written)}
    if len(devices) > 1:
        places = " and ".join(sorted(devices))
        raise RuntimeError(f"a kernel's tensors are on {places}. Move them to one device.")


torch.library.register_fake(launch, _fake_launch, lib=library)
library.impl(launch, torch.library.fallthrough_kernel, "Autograd")  # A kernel has no derivative.
