"""Running kernels on a chosen number of threads, within the caller's affinity mask.

TVM keeps one pool for each calling thread. A pool cannot grow, and a fork leaves it without
workers. A call whose own thread's pool will not do is passed to a thread with a new one.
"""

import os
import threading
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

import tvm

from schedlib.base import ffi
from schedlib.base.environment import (
    allowed_cpus,
    let_tvm_bind,
    may_pin,
    usable_cores,
    use_all_cores,
)
from schedlib.base.errors import SchedlibError

_ONE_CPU_EACH, _ANY_OF_THESE_CPUS = -2, -3  # TVM's AffinityMode
_MOST_THREADS = 1024


class _Caller(threading.local):
    cpus: Set[int] = frozenset()  # this thread's mask when it last called
    cores = 0  # that it could use within that mask
    count = 0  # what its pool has been set to since
    most = _MOST_THREADS  # what that has been seen to stop at

    def __init__(self) -> None:
        self.stand_ins: dict[int, ThreadPoolExecutor] = {}


_caller = _Caller()
_settings_lock = threading.Lock()


def checked_count(threads: object) -> int:
    if (
        not isinstance(threads, int)
        or isinstance(threads, bool)
        or not 0 < threads <= _MOST_THREADS
    ):
        raise SchedlibError(f"threads must be from 1 to {_MOST_THREADS}, not {threads!r}.")
    return threads


def run_on(count: int | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """With no `count`, on as many threads as the caller has cores now."""
    if (cpus := allowed_cpus()) != _caller.cpus:
        _caller.cpus, _caller.cores, _caller.count, _caller.stand_ins = cpus, usable_cores(), 0, {}
    count = count or _caller.cores
    if _caller.count == count or (count <= _caller.most and _resize(count)):
        return function(*arguments)
    if count not in _caller.stand_ins:
        _caller.stand_ins[count] = ThreadPoolExecutor(1, "schedlib", _resize, (count,))
    return _caller.stand_ins[count].submit(function, *arguments).result()


def _resize(count: int) -> bool:
    """Without a list of CPUs, TVM would take only the fastest cores of a hybrid CPU."""
    cpus = sorted(allowed_cpus())
    listed = [str(cpu) for cpu in islice(cycle(cpus), max(count, len(cpus)))]
    mode = _ONE_CPU_EACH if may_pin(count) else _ANY_OF_THESE_CPUS
    with _settings_lock:
        let_tvm_bind(False)  # A new pool would first move its threads to CPUs 0..n.
        for _ in range(2):  # The first call makes the pool, and the second gives it the mask.
            tvm.get_global_func(ffi.SET_THREADS)(mode, count, listed)
            let_tvm_bind(True)
        use_all_cores()
    _caller.count = int(tvm.get_global_func(ffi.COUNT_THREADS)())
    if _caller.count < count:
        _caller.most = _caller.count
    return _caller.count == count


def _forget_workers() -> None:
    global _settings_lock
    _caller.count, _caller.most, _caller.stand_ins = 0, 0, {}
    _settings_lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_workers)
