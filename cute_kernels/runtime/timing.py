"""Times GPU work as a CUDA graph of back-to-back calls, with the contenders taking turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from cute_kernels.runtime.views import ceil_div

COLD_BYTES = 256 << 20  # operands to rotate through, so that none is still in L2 when its turn comes again
_MOST_COPIES = 512
_REPLAY_US = 1000  # a replay this long hides the cost of starting it

Name = TypeVar("Name")


def cold_copies(operand_bytes: int) -> int:
    """How many sets of operands of this size keep L2 cold."""
    return min(max(2, ceil_div(COLD_BYTES, operand_bytes)), _MOST_COPIES)


def _capture(call: Callable[[int], object], sets: int, laps: int, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        call(0)  # compiles, and lets a library set up its workspace for this stream
        graph.capture_begin()
        try:
            for index in range(sets * laps):
                call(index % sets)
        finally:
            graph.capture_end()
    stream.synchronize()
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the host queues the timed replay
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def device_times(
    contenders: Mapping[Name, tuple[Callable[[int], object], int]], rounds: int = 7, rested: bool = False
) -> dict[Name, float]:
    """Median microseconds of one call. A contender is `(call, n)`; `call(i)` runs on the i-th of n operand sets.

    If `rested`, the GPU idles half the time. A power limit that comes and goes would hide small differences.
    """
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # earlier graphs' memory, which a capture could not reclaim
    graphs = {}
    for name, (call, sets) in contenders.items():
        graph = _capture(call, sets, 1, stream)
        laps = max(1, round(_REPLAY_US / _replay_us(graph)))
        graphs[name] = graph if laps == 1 else _capture(call, sets, laps, stream), sets * laps
    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    order = list(graphs)
    for _ in range(rounds):
        for name in order:
            graph, calls = graphs[name]
            samples[name].append((us := _replay_us(graph)) / calls)
            if rested:
                time.sleep(2e-6 * us)
        order.reverse()  # nobody always inherits the same rival's heat
    return {name: statistics.median(times) for name, times in samples.items()}


def isolated_times(
    contenders: Mapping[Name, tuple[Callable[[int], object], int]], rounds: int = 7
) -> dict[Name, float]:
    """As `device_times`, but a tiny kernel, whose time is taken off, keeps each call from overlapping the next."""
    counter = torch.zeros(1, device="cuda")

    def spaced(call: Callable[[int], object]) -> Callable[[int], object]:
        return lambda index: (call(index), counter.add_(1))

    spacer = device_times({None: (lambda _: counter.add_(1), 1)}, rounds)[None]
    times = device_times({name: (spaced(call), sets) for name, (call, sets) in contenders.items()}, rounds)
    return {name: time - spacer for name, time in times.items()}


def host_times(
    contenders: Mapping[Name, Callable[[], object]], calls: int = 200, rounds: int = 101
) -> dict[Name, float]:
    """Median microseconds that the host spends in one eager call. Turns spread the samples over the whole run."""
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}
