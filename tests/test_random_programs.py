"""Random tile programs agree with a plain evaluation, with optimisations and without."""

import pytest
import torch

from helpers import on
from random_programs import draw_program
from tilelang_torch import _compiler, _ranking
from tilelang_torch._jit import launch

GROUP = 4  # Programs in a case.


def results_of(program, device, **options):
    """What each storage holds after a launch."""
    digest, writes = launch.register(program.ir)
    storages = [storage.to(device, copy=True) for storage in program.storages]
    tensors = [tensor.view_of(storages) for tensor in program.tensors]
    read, written = (
        [t for t, w in zip(tensors, writes, strict=True) if w == kind] for kind in (False, True)
    )
    trial = _compiler.Trial()
    for name, value in options.items():
        setattr(trial.options, name, value)
    with _ranking.trial(trial):
        launch.launch(digest, read, written, [], [])
    return [storage.cpu().double() for storage in storages]


def check(seed, device):
    """Returns False if the target refuses the program, for want of shared memory."""
    program = draw_program(seed)
    for options in (program.options, {"optimizes": False}):
        try:
            results = results_of(program, device, **options)
        except RuntimeError as error:
            if "Use smaller tiles or fewer stages" in str(error):
                return False
            raise
        for storage, (found, wanted) in enumerate(zip(results, program.expected, strict=True)):
            names = [tensor.name for tensor in program.tensors if tensor.storage == storage]
            assert torch.equal(found, wanted), f"{names} differ under {options}:\n{program.ir}"
    return True


@pytest.mark.sweep(keep=3, per=["place"])
@pytest.mark.parametrize("first_seed", range(0, 2000, GROUP))
@on("cpu", "gfx942", "sm_90a", "sm_80")
def test_random_programs(place, first_seed):
    assert sum(check(seed, place.device) for seed in range(first_seed, first_seed + GROUP)) > 0


@pytest.mark.parametrize("first_seed", range(0, 200, GROUP))
@on("gpu")
def test_random_programs_on_a_gpu(place, first_seed):
    assert sum(check(seed, place.device) for seed in range(first_seed, first_seed + GROUP)) > 0
