"""Whether other programs are taking the cores that this process wants."""

import time
from pathlib import Path

from schedlib.base.environment import read_setting

# On an idle machine a thread waits for under 2% of the time, and for half if it shares its core.
BUSY = 0.15


class Contention:
    """Counts from when it is made. Only Linux tells; elsewhere nothing ever waits."""

    def __init__(self) -> None:
        self._start, self._waited = time.perf_counter(), _seconds_waited()

    @property
    def share(self) -> float:
        """Of the time, for which the unluckiest thread was ready to run and had no core."""
        waits = [now - self._waited.get(thread, 0) for thread, now in _seconds_waited().items()]
        return max(waits, default=0) / (time.perf_counter() - self._start)


def _seconds_waited() -> dict[Path, float]:
    threads = Path("/proc/self/task").glob("*/schedstat")
    return {t: int(fields[1]) / 1e9 for t in threads if (fields := read_setting(t).split())}
