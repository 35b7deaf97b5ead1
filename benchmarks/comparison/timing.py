"""Times a sequence of calls as `moekit bench` does."""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import torch
from torch import Tensor

from comparison.workload import Batch, Call

LEAST_REPLAYS = 3


class Replay:
    """One call for each batch, in a CUDA graph if `captures`."""

    output: Tensor
    """That of the last batch, from the latest replay."""

    def __init__(self, call: Call, batches: list[Batch], captures: bool) -> None:
        self._call, self._batches = call, batches
        # Kernels are compiled and tuned here, outside the graph.
        self._on_gpu = call(batches[0]).is_cuda
        self._graph = None
        if captures:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._call_all()

    def time_us(self, duration_ms: float) -> float:
        """The median time of a call, over that long a run of replays, after a tenth as many."""
        replay = self._call_all if self._graph is None else self._graph.replay
        times_ms = _gpu_times_ms if self._on_gpu else _cpu_times_ms
        # A graph's first replay also uploads it, and would make the run far too short.
        count = max(LEAST_REPLAYS, round(duration_ms / times_ms(replay, 1 if self._graph is None else 2)[-1]))
        return 1e3 * median(times_ms(replay, count + count // 10)[-count:]) / len(self._batches)

    def _call_all(self) -> None:
        for batch in self._batches:
            self.output = self._call(batch)


def _gpu_times_ms(replay: Callable[[], None], count: int) -> list[float]:
    events = [torch.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]


def _cpu_times_ms(replay: Callable[[], None], count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        replay()
        times.append(1e3 * (time.perf_counter() - start))
    return times
