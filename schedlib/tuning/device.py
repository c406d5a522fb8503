"""Checking and timing libraries on a device, local or remote. Called in a worker."""

import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import tvm
from tvm import rpc

from schedlib.tuning.builder import Library
from schedlib.tuning.verification import Exam

_SAMPLE_MILLISECONDS = 8
# A candidate that is this many times slower than the best is not worth timing with care.
_HOPELESS = 3
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25


@dataclass(frozen=True)
class Verdict:
    seconds: float | None
    mistake: str | None = None


@dataclass(frozen=True)
class Place:
    """Which device, and on a server that the tracker has just granted, how to reach it."""

    device_type: int
    cores: int
    server: tuple[str, int, str] | None = None
    seconds: float = 0  # after which the server ends the session itself


_exams: list[Exam] = []


def keep_exam(exam: Exam) -> None:
    """Exams are large, so one is sent once for many calls."""
    _exams[:] = [exam]


def measure(place: Place, library: Library, best: float | None) -> Verdict:
    kernel = _Kernel(_Session(place), library)
    start = time.perf_counter()
    mistake = kernel.check()
    if mistake:
        return Verdict(None, mistake)
    slow = best is not None and kernel.first_run > max(_HOPELESS * best, 0.02)
    if slow and place.server is None and time.perf_counter() - start > 1:
        return Verdict(kernel.first_run)
    return Verdict(min(kernel.time(repeat=1 if slow else 3)))


def compare(place: Place, libraries: list[Library], seconds: float) -> list[Verdict]:
    """Time finalists in turns, so that a change in the machine's speed falls on all alike."""
    session = _Session(place)
    kernels = [_Kernel(session, library) for library in libraries]
    mistakes = [kernel.check() for kernel in kernels]
    rounds: list[list[float]] = []
    stop = time.monotonic() + seconds
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < stop):
        rounds.append([kernel.time(repeat=1)[0] for kernel in kernels])
    times = np.array(rounds)
    speeds = times.mean(axis=1, keepdims=True)
    typical = np.median(times / speeds, axis=0) * median(speeds.flat)
    return [Verdict(None if m else float(t), m) for t, m in zip(typical, mistakes, strict=True)]


def probe(place: Place, library: Library) -> tuple[str | None, int]:
    """Whether a trivial function gives right answers, and how many threads the device has."""
    session = _Session(place)
    return _Kernel(session, library).check(), session.threads()


class _Session:
    def __init__(self, place: Place):
        self._remote = None
        self.device = tvm.runtime.device(place.device_type, 0)
        if place.server:
            self._remote = rpc.connect(*place.server, session_timeout=place.seconds)
            self.device = self._remote.device(place.device_type, 0)
        if 0 < place.cores < self.threads():
            self._function("runtime.config_threadpool")(1, place.cores)

    def threads(self) -> int:
        return int(self._function("runtime.NumThreads")())

    def load(self, library: Library) -> tvm.runtime.Module:
        name = uuid.uuid4().hex + library.suffix  # The loader remembers names.
        if self._remote:
            self._remote.upload(bytearray(library.contents), name)
            return self._remote.load_module(name)
        path = Path(tempfile.gettempdir(), name)
        path.write_bytes(library.contents)
        try:
            return tvm.runtime.load_module(str(path))
        finally:
            path.unlink()

    def _function(self, name: str) -> Any:
        return self._remote.get_function(name) if self._remote else tvm.get_global_func(name)


class _Kernel:
    """A loaded library with fresh arguments, so that no candidate can spoil another's."""

    def __init__(self, session: _Session, library: Library):
        self._device, self._module = session.device, session.load(library)
        self._arguments = [tvm.runtime.tensor(a, self._device) for a in _exams[0].arguments]
        for position, (shape, dtype) in library.packed.items():
            packed = tvm.runtime.tensor(np.zeros(shape, dtype), self._device)
            self._module[f"pack_{position}"](self._arguments[position], packed)
            self._arguments[position] = packed
        self.first_run = 0.0

    def check(self) -> str | None:
        start = time.perf_counter()
        self._module["main"](*self._arguments)
        self._device.sync()
        self.first_run = time.perf_counter() - start
        return _exams[0].mistake(lambda position: self._arguments[position].numpy())

    def time(self, repeat: int) -> list[float]:
        timer = self._module.time_evaluator(
            "main", self._device, number=1, repeat=repeat, min_repeat_ms=_SAMPLE_MILLISECONDS
        )
        return list(timer(*self._arguments).results)
