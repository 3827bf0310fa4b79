"""Times calls: rivals in a `race`, or one function in `single_calls`."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]
Timer = Callable[[], float]

GPU_ROUND_SECONDS = 0.004  # Longer rounds measure the card's power limit, not the kernel.
GPU_REST_SECONDS = 0.02
SUSTAINED_SECONDS = 0.3
CPU_ROUND_SECONDS = 0.05
MOST_REPEATS = 1000


def race(
    calls: Mapping[str, Call], device: torch.device, rounds: int = 7, sustained: bool = False
) -> dict[str, float]:
    """Each call's median seconds. The rounds interleave, so a drifting clock treats them alike.

    On a GPU these are graph replays, and leave out host time.
    """
    on_gpu = device.type == "cuda"
    make_timer = gpu_timer if on_gpu else host_timer
    if on_gpu:
        torch.cuda.empty_cache()  # The last race's graphs leave memory that a capture cannot free.
    timers = {}
    for name, call in calls.items():
        call()  # Compiles.
        seconds = GPU_ROUND_SECONDS if on_gpu else CPU_ROUND_SECONDS
        repeats = min(max(round(seconds / make_timer(call, 1)()), 1), MOST_REPEATS)
        timers[name] = gpu_timer(call, repeats, True) if sustained else make_timer(call, repeats)
    return medians(timers, rounds)


def single_calls(call: Call, count: int, device: torch.device, flushed_bytes: int) -> list[float]:
    """The seconds of each. On a GPU, each follows enough writes to empty the L2 cache."""
    if device.type != "cuda":
        return [host_timer(call, 1)() for _ in range(count)]
    with torch.cuda.device(device):
        filler = torch.empty(flushed_bytes // 4, dtype=torch.int32, device=device)
        return between_events(call, count, before=filler.zero_)


def between_events(call: Call, count: int = 1, before: Call = lambda: None) -> list[float]:
    """The GPU's seconds for each of `count` calls. The host waits only after the last."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        before()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]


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


def gpu_timer(call: Call, repeats: int, sustained: bool = False) -> Timer:
    """A round follows a rest, or if `sustained` a load that brings the card to its power limit."""
    graph = captured(call, repeats)
    graph.replay()  # The first replay also uploads the graph.

    def replay(times: int) -> float:
        def replays() -> None:
            for _ in range(times):
                graph.replay()

        return between_events(replays)[0] / times

    def seconds_a_call() -> float:
        torch.cuda.synchronize()
        if not sustained:
            time.sleep(GPU_REST_SECONDS)
            return replay(1) / repeats
        times = math.ceil(SUSTAINED_SECONDS / replay(1))
        replay(times)
        return replay(times) / repeats

    return seconds_a_call


def captured(call: Call, repeats: int) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this collects no garbage, which would outlast the timing."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(
        side_stream(stream.device) if stream == torch.cuda.default_stream() else stream
    ):
        call()  # A library sets up each stream's workspace at its first use.
        graph.capture_begin()
        try:
            for _ in range(repeats):
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
