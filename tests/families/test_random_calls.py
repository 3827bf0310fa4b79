"""Random calls of every operator, in random configurations, meet the accuracy rule."""

import os
import signal
import time

import pytest

import random_calls
from random_calls import KINDS, check_seed
from support.helpers import ROOT, each, on, output_of, start_python
from support.processes import run_alone
from support.seed_workers import Failure, outcomes


@pytest.mark.sweep(keep=1, per=["place"])
@each("number", range(400))
@on("cpu", "gfx942", "gfx1100", "gfx1201", "sm_90a", "sm_80")
def test_random_calls(place, number):
    assert check_seed(place, number, calls=4 if place.simulated else 12)["calls"]


@each("number", range(3 * len(KINDS)))
@on("gpu")
def test_random_calls_on_a_gpu(place, number):
    check_seed(place, number, calls=12)


@each("number", range(len(KINDS)))
@on("cpu")
def test_every_kind_of_call_notices_a_wrong_row(place, number, monkeypatch):
    def run_and_spoil(*arguments):
        results = run(*arguments)
        row = results[0][(0,) * (results[0].dim() - 1)]
        row.copy_(-1 - row.float())
        return results

    run = random_calls.Runner.run
    monkeypatch.setattr(random_calls.Runner, "run", run_and_spoil)
    with pytest.raises(AssertionError, match="the rule allows"):
        check_seed(place, number, calls=1)


def test_the_command_counts_its_calls():
    options = "--seeds", "1,7", "--calls", 3, "--processes", 2
    output = output_of(start_python(ROOT / "tests/random_calls.py", *options))
    assert output.startswith("2 seeds, 0 failed, 6 calls")


def misbehave(number, note):
    note(f"at {number}")
    if number == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600 * (number == 2))
    return 12 // (number - 3)


def outcomes_of_misbehaving():
    return dict(outcomes(misbehave, range(6), processes=2, patience=3))


def test_a_run_outlives_workers_that_crash_hang_or_raise():
    found = run_alone(outcomes_of_misbehaving)
    assert found.pop(3).reason.startswith("ZeroDivisionError")
    assert found == {
        0: -4,
        1: Failure("at 1", "the worker died with status -9"),
        2: Failure("at 2", "no progress in 3 s"),
        4: 12,
        5: 6,
    }
