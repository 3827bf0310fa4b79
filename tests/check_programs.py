"""Runs random tile programs, with optimisations and without, beside their plain evaluation.

python tests/check_programs.py --place gpu --seeds 0:2000 --processes 14
"""

import sys
from collections import Counter

import torch

from support.random_programs import draw_program
from support.seed_workers import run_command
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._jit import launch

UNOPTIMIZED = {"optimizes": False}


def trial_of(options):
    trial = _compiler.Trial()
    for name, value in options.items():
        setattr(trial.options, name, value)
    return ranking.trial(trial)


def results_of(program, place, options):
    """What each storage holds after a launch."""
    writes = _compiler.UserProgram(program.ir).written()
    storages = [storage.to(place.device, copy=True) for storage in program.storages]
    tensors = [tensor.view_of(storages) for tensor in program.tensors]
    read, written = (
        [t for t, w in zip(tensors, writes, strict=True) if w == kind] for kind in (False, True)
    )
    with place.entered(), trial_of(options):
        launch.run_program(launch.encode(program.ir), read, written, [0], [])
    return [storage.cpu().double() for storage in storages]


def source_of(program, target, options=None):
    tensors = [tensor.view_of(program.storages) for tensor in program.tensors]
    with trial_of(options or program.options):
        specialization = _compiler.UserProgram(program.ir).specialization(tensors, [], [])
    return _compiler.sources(program.ir, specialization, target)[0]


def is_optimized(program, place):
    """False if the kernel is the same without optimisations, as it often is on a CPU."""
    if place.name != "cpu" or len(program.tensors) > len(program.storages):
        return True
    target = _compiler.host_target()[0]
    return source_of(program, target) != source_of(program, target, UNOPTIMIZED)


def lacks_shared_memory(error):
    return "Use smaller tiles or fewer stages" in str(error)


def check_seed(place, seed, note=print):
    """Raises at a wrong result. A target may refuse a program for want of shared memory."""
    program = draw_program(seed)
    for options in [program.options] + [UNOPTIMIZED] * is_optimized(program, place):
        note(f"seed {seed}, under {options}")
        try:
            results = results_of(program, place, options)
        except RuntimeError as error:
            if lacks_shared_memory(error):
                return Counter(refusals=1)
            raise
        for storage, (found, wanted) in enumerate(zip(results, program.expected, strict=True)):
            names = [tensor.name for tensor in program.tensors if tensor.storage == storage]
            assert torch.equal(found, wanted), f"{names} differ:\n{program.ir}"
    return Counter(programs=1)


if __name__ == "__main__":
    sys.exit(run_command(check_seed, __doc__))
