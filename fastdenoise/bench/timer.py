"""Times several steps side by side."""

import random
import statistics
import time
from dataclasses import dataclass

import torch

from fastdenoise.bench.case import Step

MIN_ROUNDS = 7
BURST_SECONDS = 0.01
# Two samples are enough for a step that has had this long: noise is a small part of them.
TIMEOUT_SECONDS = 1.0


@dataclass(frozen=True)
class Timing:
    median_ms: float
    spread: float
    """The interquartile range as a fraction of the median."""


def _time_call(step: Step, calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def time_interleaved(steps: dict[str, Step], device: torch.device, seconds: float) -> dict[str, Timing]:
    """Wall time per call, from short bursts in shuffled rounds, so that drift hits every step alike."""
    calls, samples = {}, {}
    for name, step in steps.items():
        first = _time_call(step, 1, device)
        is_slow = first > TIMEOUT_SECONDS / MIN_ROUNDS
        samples[name] = [first] if is_slow else []
        calls[name] = 1 if is_slow else max(1, round(BURST_SECONDS / _time_call(step, 1, device)))
    shuffler = random.Random(0)
    deadline = time.perf_counter() + seconds

    def needs_more(times: list[float]) -> bool:
        return len(times) < 2 or (len(times) < MIN_ROUNDS and sum(times) < TIMEOUT_SECONDS)

    while order := [name for name in steps if time.perf_counter() < deadline or needs_more(samples[name])]:
        shuffler.shuffle(order)
        for name in order:
            if calls[name] > 1:
                steps[name]()  # refills the caches that the step before it emptied
            samples[name].append(_time_call(steps[name], calls[name], device))
    return {name: _summarize_times(times) for name, times in samples.items()}


def _summarize_times(seconds: list[float]) -> Timing:
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return Timing(median * 1e3, (high - low) / median)
