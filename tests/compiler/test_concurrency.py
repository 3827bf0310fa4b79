"""Threads that compile at once, and forks. test_gpu_queues.py has streams and graphs."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stand_ins
import tilelang_torch as tlt
from support.helpers import gemm
from support.processes import run_alone


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("TILELANG_TORCH_CACHE_MB", "0")


def total(bias=None):
    ones = torch.ones(8, 64)
    return gemm(ones, ones.T, bias).sum().item()


def waiting_until(condition):
    """A line of shell that gives up after a minute."""
    return f"n=0; until {condition}; do [ $((n += 1)) -lt 600 ] || exit 1; sleep 0.1; done"


def two_keys_in_eight_threads():
    start = threading.Barrier(8)

    def call(bias):
        start.wait()
        return total(bias)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(call, [None, torch.ones(8)] * 4)), tlt.stats().compiles


def test_threads_compile_each_key_once_and_different_keys_at_once(tmp_path):
    runs = tmp_path / "runs"
    both_have_begun = waiting_until(f'[ $(wc -l < "{runs}") -ge 2 ]')
    settings = stand_ins.compiler(tmp_path / "c++", f'echo >> "{runs}"; {both_have_begun}')
    assert run_alone(two_keys_in_eight_threads, **settings) == ([4096, 4160] * 4, 2)
    assert runs.read_text() == "\n\n"


def fork_while_a_thread_compiles(folder):
    with ThreadPoolExecutor(1) as pool:
        parents = pool.submit(total)
        while not (folder / "begun").exists() and not parents.done():
            time.sleep(0.01)
        if (child := os.fork()) == 0:
            signal.alarm(50)
            try:
                (folder / "result").write_text(str(total()))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return parents.result(), float((folder / "result").read_text())


def test_a_child_forked_during_a_compilation_can_call_the_same_kernel(tmp_path):
    child_is_done = waiting_until(f'[ -e "{tmp_path}/result" ]')
    settings = stand_ins.compiler(
        tmp_path / "c++", f'if mkdir "{tmp_path}/begun"; then {child_is_done}; fi'
    )
    assert run_alone(fork_while_a_thread_compiles, tmp_path, **settings) == (4096, 4096)
