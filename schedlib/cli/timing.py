"""Timing rivals fairly."""

import time
from collections.abc import Callable, Mapping
from statistics import median

_QUIET_SECONDS, _PATIENCE_SECONDS = 0.03, 2


def time_in_turns(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 7, seconds: float = 0.05
) -> dict[str, list[float]]:
    """Seconds a call in each round. Rivals take turns, each after the last one's threads sleep."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            _wait_for_quiet()
            once = _time_of(call, 1)
            if once > 10 * seconds:
                times[name].append(once)
                continue
            batch = max(round(seconds / 20 / _time_of(call, 1)), 1)
            samples: list[float] = []
            stop = time.perf_counter() + seconds
            while len(samples) < 3 or time.perf_counter() < stop:
                samples.append(_time_of(call, batch))
            times[name].append(median(samples))
    return times


def speed_ratio(times: Mapping[str, list[float]], ours: str, peer: str) -> float:
    """How many times faster `ours` is: the median of the rounds' own ratios."""
    return median(theirs / mine for mine, theirs in zip(times[ours], times[peer], strict=True))


def _wait_for_quiet() -> None:
    """Until no other thread of this process spins.

    The wait is busy. After a sleep, Linux may wake a peer's unpinned threads all on one core,
    which slows OpenBLAS a hundredfold.
    """
    give_up = time.perf_counter() + _PATIENCE_SECONDS
    while (start := time.perf_counter()) < give_up:
        others = time.process_time() - time.thread_time()
        while time.perf_counter() < start + _QUIET_SECONDS:
            pass
        if time.process_time() - time.thread_time() - others < _QUIET_SECONDS / 20:
            return


def _time_of(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count
