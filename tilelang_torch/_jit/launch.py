"""The operator that runs users' programs, which csrc/ops/user_program.cpp defines.

Its first argument is the program itself, so a graph needs nothing else to run it.
"""

import functools
import hashlib
import re
import urllib.parse
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._base.library import define, library
from .._base.written_views import pin_offsets
from . import no_derivative

run_program = torch.ops.tilelang._run_program.default

# What the tracer adds to a program that the exports which hold a hash did not have.
_NOT_HASHED = re.compile(r" independent(?= @| while )|^ *fill \w+, \(0\) .*\n", re.MULTILINE)
_MOST_DIGESTS = 4096
_by_digest: OrderedDict[int, str] = OrderedDict()


def encode(ir: str) -> str:
    """The operator's first argument. Inductor pastes it into source, so it has no quote in it."""
    program = urllib.parse.quote(ir, safe=" !&()*+,:<=>@[]|")
    hashed = _NOT_HASHED.sub("", ir)
    digest = int.from_bytes(hashlib.sha256(hashed.encode()).digest()[:8], "little") >> 2
    _by_digest.pop(digest, None)
    _by_digest[digest] = program
    if len(_by_digest) > _MOST_DIGESTS:
        _by_digest.popitem(last=False)
    return program


def _fake(program: str, read: list[Tensor], written: list[Tensor], *others: object) -> None:
    """The caller allocates the results. A single meta tensor among real ones comes here too."""
    pin_offsets(*written)
    devices = {str(tensor.device) for tensor in (*read, *written)}
    if len(devices) > 1:
        places = " and ".join(sorted(devices))
        raise RuntimeError(f"a kernel's tensors are on {places}. Move them to one device.")


def _under_autograd(
    operator: Any, program: object, read: list[Tensor], written: list[Tensor], *others: Any
) -> None:
    sources = no_derivative.sources(read, written)
    with torch._C._AutoDispatchBelowAutograd():
        operator(program, read, written, *others)
    torch.autograd.graph.increment_version(written)
    if sources:
        name = program.split(" ", 2)[1] if isinstance(program, str) else str(program)
        no_derivative.mark(written, sources, name)


def launch(
    program: str, read: list[Tensor], written: list[Tensor], mutated: list[Tensor], *others: Any
) -> None:
    """Calls the operator. Where autograd has nothing to record, its kernel is stepped over."""
    if torch.compiler.is_compiling():
        # AOTInductor cannot pass an empty list.
        read = read or [torch.empty(0, device=each.device) for each in written[:1]]
        run_program(program, read, written, *others)
    elif (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or (torch.is_grad_enabled() and torch._C._any_requires_grad(read, mutated))
    ):
        run_program(program, read, written, *others)
    else:
        with torch._C._AutoDispatchBelowAutograd():
            run_program(program, read, written, *others)
        if mutated:
            torch.autograd.graph.increment_version(mutated)


torch.library.register_fake(run_program, _fake, lib=library)
library.impl(run_program, functools.partial(_under_autograd, run_program), "Autograd")


def _launch_by_digest(
    digest: int, read: list[Tensor], written: list[Tensor], integers: list[int], reals: list[float]
) -> None:
    """For exported programs that name a kernel by a hash of its IR, and do not carry it."""
    if digest not in _by_digest:
        raise RuntimeError(
            f"this graph launches a tile program ({digest}) that this process has not traced. "
            "Define and compile the same kernel before you run the graph, or export it again."
        )
    _by_digest.move_to_end(digest)
    run_program(_by_digest[digest], read, written, [0, *integers], reals)


_launch = define(
    "_launch(int digest, Tensor[] read, Tensor(a!)[] written, SymInt[] integers, float[] reals)"
    " -> ()",
    _launch_by_digest,
    _fake,
)
library.impl(_launch, functools.partial(_under_autograd, _launch), "Autograd")
