"""Random tile programs agree with a plain interpretation of them, on every target."""

import pytest
import torch

from helpers import on
from random_programs import RandomProgram
from tilelang_torch._jit import launch

GROUP = 4  # Programs in a case.


def check(program, device):
    digest, writes = launch.register(program.ir)
    tensors = [tensor.value.to(device, copy=True) for tensor in program.tensors]
    read, written = (
        [t for t, w in zip(tensors, writes, strict=True) if w == kind] for kind in (False, True)
    )
    launch.launch(digest, read, written, [], [])
    expected = program.expected()
    for declared, tensor in zip(program.tensors, tensors, strict=True):
        assert torch.equal(tensor.cpu().double(), expected[declared.name]), (
            declared.name,
            program.ir,
        )


@pytest.mark.sweep(keep=3, per=["place"])
@pytest.mark.parametrize("first_seed", range(0, 2000, GROUP))
@on("cpu", "gfx942", "sm_90a", "sm_80")
def test_random_programs(place, first_seed):
    for seed in range(first_seed, first_seed + GROUP):
        check(RandomProgram(seed), place.device)


@pytest.mark.parametrize("seed", [75, 401, 1422, 1758, 1980])
@on("gfx942")
def test_programs_whose_temporaries_nearly_fill_shared_memory(place, seed):
    check(RandomProgram(seed), place.device)


@pytest.mark.parametrize("first_seed", range(0, 200, GROUP))
@on("gpu")
def test_random_programs_on_a_gpu(place, first_seed):
    for seed in range(first_seed, first_seed + GROUP):
        check(RandomProgram(seed), place.device)
