"""What a user sees of a compile: its progress, and none of TVM's idle warnings."""

import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_STDERR = 2
# `compile` checks indices, the pragma asks for nothing, and our `pow` takes a negative base.
_IDLE = re.compile(
    rb"\[[\d:]+\] \S+ Warning: (Fast mode segfaults|Unknown pragma pragma_scope|Detected pow).*\n"
)
_TERMINAL_SECONDS, _LOG_SECONDS = 3.0, 20.0  # of silence before progress is shown
_filtering = threading.Lock()
_running = threading.local()


@contextmanager
def without_idle_warnings() -> Iterator[None]:
    """TVM's C++ has no log level, so what it writes is held back, and the rest passed on."""
    if sys.__stderr__ is None or not _filtering.acquire(blocking=False):
        yield
        return
    try:
        with tempfile.TemporaryFile() as held, open(os.dup(_STDERR), "wb") as real:
            os.dup2(held.fileno(), _STDERR)
            try:
                yield
            finally:
                os.dup2(real.fileno(), _STDERR)
                held.seek(0)
                real.write(_IDLE.sub(b"", held.read()))
    finally:
        _filtering.release()


@contextmanager
def step(name: str) -> Iterator[None]:
    """Say what is going on, once it has taken a while. An inner step renames the outer one."""
    if names := getattr(_running, "names", None):
        names.append(name)
        try:
            yield
        finally:
            names.pop()
        return
    if sys.__stderr__ is None:
        yield
        return
    _running.names, done = [name], threading.Event()
    # Its own copy of the stream is not held back with TVM's.
    ticker = threading.Thread(target=_tick, args=(os.dup(_STDERR), _running.names, done))
    ticker.start()
    try:
        yield
    finally:
        _running.names = None
        done.set()
        ticker.join()


def _tick(descriptor: int, names: list[str], done: threading.Event) -> None:
    start, is_shown = time.monotonic(), False
    with open(descriptor, "w") as stream:
        in_place = stream.isatty()
        pause = _TERMINAL_SECONDS if in_place else _LOG_SECONDS
        while not done.wait(pause):
            line = f"schedlib: {names[-1]}, {time.monotonic() - start:.0f} s"
            print(f"\r{line}\x1b[K" if in_place else f"{line}\n", end="", file=stream, flush=True)
            pause, is_shown = 1.0 if in_place else pause, True
        if in_place and is_shown:
            print("\r\x1b[K", end="", file=stream)
