"""Random tile programs agree with a plain evaluation, with optimisations and without."""

import contextlib

import pytest

from check_programs import check_seed, lacks_shared_memory, source_of
from support import wgmma_operands
from support.helpers import on
from support.random_programs import draw_program

GROUP = 4  # Programs in a case.
SOURCES = 50  # In a case that runs none of them.


def sources(seeds, target):
    for seed in seeds:
        try:
            yield seed, source_of(draw_program(seed), target)
        except RuntimeError as error:
            assert lacks_shared_memory(error), f"seed {seed}"


@pytest.mark.sweep(keep=1, per=["place"])
@pytest.mark.parametrize("first_seed", range(0, 2000, GROUP))
@on("cpu", "gfx942", "gfx1100", "gfx1201", "sm_90a", "sm_80")
def test_random_programs(place, first_seed):
    assert sum(check_seed(place, first_seed + i)["programs"] for i in range(GROUP)) > 0


@pytest.mark.parametrize("first_seed", range(0, 200, GROUP))
@on("gpu")
def test_random_programs_on_a_gpu(place, first_seed):
    assert sum(check_seed(place, first_seed + i)["programs"] for i in range(GROUP)) > 0


@pytest.mark.sweep(keep=1, per=["target"])
@pytest.mark.parametrize("first_seed", range(0, 2000, SOURCES))
@pytest.mark.parametrize("target", ["gfx942", "sm_90a"])
def test_every_pass_leaves_a_program_that_the_verifier_accepts(target, first_seed):
    assert len(list(sources(range(first_seed, first_seed + SOURCES), target))) > 0.9 * SOURCES


@pytest.mark.sweep(keep=1, per=[])
@pytest.mark.parametrize("first_seed", range(0, 2000, SOURCES))
def test_ptxas_keeps_the_register_operands_of_random_programs(nvrtc, first_seed):
    compared = 0
    # Few programs have such operands, so a case goes on until it has met one.
    for seed, source in sources(range(first_seed, first_seed + 10 * SOURCES), "sm_90a"):
        if compared and seed >= first_seed + SOURCES:
            break
        with contextlib.suppress(wgmma_operands.UnusedProducts):
            assert wgmma_operands.faults_in(source) == [], f"seed {seed}"
            compared += wgmma_operands.has_operands(source)
    assert compared > 0


@on("sm_90a", "sm_80")
def test_a_block_waits_for_copies_that_its_last_outer_step_started(place):
    assert check_seed(place, 3435)["programs"] == 1
