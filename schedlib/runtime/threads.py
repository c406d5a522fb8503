"""Running kernels on a chosen number of threads.

TVM keeps one pool for each calling thread. A pool cannot grow, and a fork leaves it without
workers. A call whose own thread's pool will not do is passed to a thread with a new one.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

import tvm

from schedlib.base import ffi
from schedlib.base.environment import CPUS, thread_count
from schedlib.base.errors import SchedlibError

_FASTEST_CORES_FIRST, _ANY_OF_THESE_CPUS = 1, -3  # TVM's AffinityMode
_MOST_THREADS = 1024


class _Caller(threading.local):
    count = 0  # what this thread's pool was last set to
    most = _MOST_THREADS  # what it has been seen to stop at

    def __init__(self) -> None:
        self.stand_ins: dict[int, ThreadPoolExecutor] = {}


_caller = _Caller()


def checked_count(threads: object) -> int:
    if (
        not isinstance(threads, int)
        or isinstance(threads, bool)
        or not 0 < threads <= _MOST_THREADS
    ):
        raise SchedlibError(f"threads must be from 1 to {_MOST_THREADS}, not {threads!r}.")
    return threads


def run_on(count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    if _caller.count == count or (count <= _caller.most and _resize(count)):
        return function(*arguments)
    if count not in _caller.stand_ins:
        _caller.stand_ins[count] = ThreadPoolExecutor(1, "schedlib", _resize, (count,))
    return _caller.stand_ins[count].submit(function, *arguments).result()


def _resize(count: int) -> bool:
    """Without a count, TVM would take only the fastest cores of a hybrid CPU."""
    configure = tvm.get_global_func(ffi.SET_THREADS)
    if count == thread_count() == len(CPUS):
        configure(_FASTEST_CORES_FIRST, count)
    else:  # Pinned, every process with a few threads would crowd onto the same few cores.
        cpus = islice(cycle(CPUS), max(count, len(CPUS)))
        configure(_ANY_OF_THESE_CPUS, count, [str(cpu) for cpu in cpus])
    _caller.count = int(tvm.get_global_func(ffi.COUNT_THREADS)())
    if _caller.count < count:
        _caller.most = _caller.count
    return _caller.count == count


def _forget_workers() -> None:
    _caller.count, _caller.most, _caller.stand_ins = 0, 0, {}


os.register_at_fork(after_in_child=_forget_workers)
