"""Builds kernels ahead of time into a bundle, for a card that need not be present."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from .. import _compiler
from .._base import ranking
from .._base.cases import Sample
from .._base.search import compilers
from .._base.state import exchanged
from . import cache

CPU_TARGETS = ("avx2", "avx512", "avx512_bf16", "neon", "generic")
MOST_SHAPES = 2**21


@contextmanager
def warm(
    folder: str | os.PathLike[str], card: str, *, processors: int | None = None
) -> Iterator[None]:
    """Adds to the bundle in `folder` the kernels that this thread's calls would need on `card`.

    In the block, calls on CPU tensors run nothing, and their results are all NaN. The kernels
    are compiled at its end. `card` is a flagship such as "H100" or "MI300X", a target such as
    "gfx942" or "avx2", or "cpu" for this one. `processors` gives the SMs or compute units of a card
    that is not its target's flagship, or a CPU's threads.
    """
    target, usual_processors = _find_card(card)
    if processors is not None and not 0 < processors < 2**16:
        raise ValueError(f"warm: processors is {processors}. Give 1 to 65535.")
    path = os.fsencode(Path(folder).absolute())
    warming = _compiler.Warming(target, processors or usual_processors, path)
    with exchanged(_compiler.exchange_warming, warming):
        yield
    count = len(warming.programs())
    if count == 0:
        raise RuntimeError(
            "warm: no kernel was called. Make the calls on CPU tensors, in this thread."
        )
    with ThreadPoolExecutor(compilers()) as pool:
        for done, name in enumerate(pool.map(warming.store, range(count)), 1):
            print(f"  {done:2}/{count} {name}", file=sys.stderr, flush=True)


def run(
    sample_of: Callable[[Sequence[int]], Sample],
    shapes: Sequence[Sequence[range]],
    folder: Path,
    card: str,
    processors: int | None,
) -> None:
    """The command. It tries every shape, since neighbours may differ in their tiles."""
    count = sum(math.prod(map(len, ranges)) for ranges in shapes)
    if count > MOST_SHAPES:
        raise ValueError(
            f"--shape covers {count} shapes; the limit is {MOST_SHAPES}. Narrow its ranges."
        )
    for ranges in shapes:  # A mistake in any size shows before the folder is made.
        for step in range(max(map(len, ranges))):
            sample_of([sizes[step % len(sizes)] for sizes in ranges]).call(torch.empty, "meta")
    unfilled = _compiler.Trial(_compiler.Until.COMPILED)  # So nothing touches memory.
    with warm(folder, card, processors=processors), ranking.trial(unfilled):
        for shape in itertools.chain(*(itertools.product(*ranges) for ranges in shapes)):
            sample = sample_of(shape)
            sample.run(sample.arguments(torch.empty, "cpu"))
    held = cache.summary(_compiler.list_bundle(bytes(folder)))
    print(f"{folder} holds {held}. To use it, name it in TILELANG_TORCH_BUNDLE.")


def _find_card(card: str) -> tuple[str, int]:
    """Its target, and its number of processors."""
    cards = {"cpu": (_compiler.cpu_target(), torch.get_num_threads())}
    cards |= {target: (target, torch.get_num_threads()) for target in CPU_TARGETS}
    for target, (flagship, processors) in _compiler.flagship_gpus().items():
        cards[flagship] = cards[target] = target, processors
    for name, found in cards.items():
        if name.lower() == card.lower():
            return found
    raise ValueError(
        f"warm: card is {card!r}. Give one of {', '.join(cards)}. "
        "`python -m tilelang_torch doctor` names the cards of the machine that it runs on."
    )
