"""Times several calls against one another, so that drifting clocks favour none."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
Reading = Callable[[], float]
"""Gives one sample's seconds, once the device has finished."""


class Timer:
    """Runs calls in the order A B B A, and gives each one's median time."""

    min_rounds = 4

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def medians(self, calls: Sequence[Call]) -> list[float]:
        """Seconds for each call. It takes about `seconds` in all, or `min_rounds` if longer."""
        for call in calls:
            call()
        self.begin()
        readings: list[list[Reading]] = [[] for _ in calls]
        order = list(range(len(calls)))
        deadline, rounds = time.perf_counter() + self.seconds, 0
        while rounds < self.min_rounds or time.perf_counter() < deadline:
            samples = [(index, self.sample(calls[index])) for index in order + order[::-1]]
            if self.end_round():
                for index, reading in samples:
                    readings[index].append(reading)
                order = order[1:] + order[:1]
                rounds += 1
        return [statistics.median(read() for read in samples) for samples in readings]

    def begin(self) -> None:
        """Gets ready for a new set of calls."""

    def sample(self, call: Call) -> Reading:
        raise NotImplementedError

    def end_round(self) -> bool:
        """Whether the round's samples count."""
        return True


class CpuTimer(Timer):
    """Wall time, once the other side's threads have stopped spinning.

    LLVM's and Intel's OpenMP spin for 200 ms, so the pause lasts until the process is idle. Cores
    are slow to wake from it, so the side first runs untimed for `pause` seconds.
    """

    longest_pause = 1.0

    def __init__(self, seconds: float = 3.0, pause: float = 0.03) -> None:
        super().__init__(seconds)
        self.pause = pause

    def sample(self, call: Call) -> Reading:
        self.wait_until_idle()
        awake = time.perf_counter() + self.pause
        while time.perf_counter() < awake:
            call()
        start = time.perf_counter()
        call()
        elapsed = time.perf_counter() - start
        return lambda: elapsed

    def wait_until_idle(self) -> None:
        deadline = time.perf_counter() + self.longest_pause
        while time.perf_counter() < deadline:
            used = time.process_time()
            time.sleep(self.pause)
            if time.process_time() - used <= self.pause / 10 or not self.pause:
                return


class GpuTimer(Timer):
    """Time between device events, with L2 flushed before each launch.

    The flushes also keep the GPU busy while the host launches. A sample counts only if the GPU had
    not yet reached its first event when the host had queued its last; otherwise the round is run
    again behind twice as many flushes. So neither side's host time is ever in a sample.
    """

    max_flushes = 128

    def __init__(self, seconds: float = 0.15) -> None:
        super().__init__(seconds)
        self.filler = torch.empty(64 << 20, dtype=torch.int32, device="cuda")
        self.begin()

    def begin(self) -> None:
        torch.cuda.synchronize()
        self.flushes, self.late_rounds, self.late = 1, 0, False
        self.ends: list[torch.cuda.Event] = []

    def sample(self, call: Call) -> Reading:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(self.flushes):
            self.filler.zero_()
        start.record()
        call()
        end.record()
        self.late |= start.query()
        # Staying only a few samples ahead lets the host's clock bound the GPU's time too.
        self.ends.append(end)
        if len(self.ends) > 4:
            self.ends.pop(0).synchronize()

        def read() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1e3

        return read

    def end_round(self) -> bool:
        late, self.late = self.late, False
        self.late_rounds = self.late_rounds + 1 if late else 0
        # One late round is the start from an idle GPU, or a hiccup of the host's.
        if self.late_rounds > 1:
            self.flushes *= 2
        if self.flushes > self.max_flushes:
            raise RuntimeError("a call waits for the GPU, so its host time cannot be kept out")
        return not late


def host_times(calls: Sequence[Call], wait: Callable[[], None], batch: int = 100) -> list[float]:
    """Median seconds that each call keeps the host busy, in batches too short to fill the queue."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(15):
        for call, samples in zip(calls, times, strict=True):
            wait()
            start = time.perf_counter()
            for _ in range(batch):
                call()
            samples.append((time.perf_counter() - start) / batch)
    return [statistics.median(samples) for samples in times]
