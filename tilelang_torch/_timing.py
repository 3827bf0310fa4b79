"""Times rival calls in interleaved rounds, so that a drifting clock treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]
Timer = Callable[[], float]

GPU_ROUND_SECONDS = 0.004  # Longer rounds measure the card's power limit, not the kernel.
GPU_REST_SECONDS = 0.02
CPU_ROUND_SECONDS = 0.05
MOST_REPEATS = 1000


def race(calls: Mapping[str, Call], device: torch.device, rounds: int = 7) -> dict[str, float]:
    """Each call's median seconds. On a GPU these are graph replays, and leave out host time."""
    make_timer, round_seconds = (
        (gpu_timer, GPU_ROUND_SECONDS) if device.type == "cuda" else (host_timer, CPU_ROUND_SECONDS)
    )
    timers = {}
    for name, call in calls.items():
        call()  # Compiles.
        repeats = round(round_seconds / make_timer(call, 1)())
        timers[name] = make_timer(call, min(max(repeats, 1), MOST_REPEATS))
    return medians(timers, rounds)


def medians(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


def host_timer(call: Call, repeats: int) -> Timer:
    def seconds_a_call() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    return seconds_a_call


def gpu_timer(call: Call, repeats: int) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    graph.replay()  # The first replay also uploads the graph.

    def seconds_a_call() -> float:
        torch.cuda.synchronize()
        time.sleep(GPU_REST_SECONDS)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / repeats

    return seconds_a_call
