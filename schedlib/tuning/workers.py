"""Processes in which a hang or a crash costs one call."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from schedlib.base.errors import SchedlibError
from schedlib.tuning.budget import Budget, OutOfTime

_START_SECONDS = 120
# By default TVM's threads spin long after a kernel ends, which would slow the next measurement.
_WORKER_ENVIRONMENT = {"TVM_THREAD_POOL_SPIN_COUNT": "10000", "OPENBLAS_NUM_THREADS": "1"}

Job = TypeVar("Job")
Result = TypeVar("Result")


class CallFailed(Exception):
    """A call raised an error in a worker, or took the worker down with it."""


class CallTimedOut(CallFailed):
    pass


class Worker:
    """A process that is started again whenever it has been lost.

    When it is no longer wanted, a call in progress has `grace` seconds to finish.
    """

    def __init__(self, budget: Budget, grace: float):
        self._budget, self._grace = budget, grace
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = self._ready = False
        self.holds: dict[int, Any] = {}  # What the caller has left in this process, while it lives.
        self._start()

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        """Raises `CallFailed`; or `OutOfTime` if the budget ends before `timeout` does."""
        self.wait_until_ready()
        with suppress(ConnectionError):  # A dead worker is reported when its answer is read.
            self._channel.send((function, arguments))
        return self._answer(timeout)

    def wait_until_ready(self) -> None:
        if self._closed:
            raise OutOfTime
        if self._process is None:
            self._start()
        if not self._ready:
            try:
                self._answer(_START_SECONDS)
            except CallFailed as error:
                raise SchedlibError(f"A tuning worker could not start: {error}") from error
            self._ready = True

    def close(self) -> None:
        self._closed = True
        self.stop(self._grace)

    def stop(self, grace: float = 0) -> None:
        process, self._process, self.holds = self._process, None, {}
        if process is not None:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=grace)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self) -> None:
        # The worker makes this folder and removes it, so that a killed parent leaves nothing.
        self._scratch = Path(tempfile.gettempdir(), f"schedlib-{uuid.uuid4().hex[:12]}")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        script = Path(__file__).with_name("worker_main.py")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, script, str(theirs.fileno()), self._scratch, str(self._grace)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_WORKER_ENVIRONMENT},
                start_new_session=True,
            )
        self._channel = Connection(ours.detach())
        self._channel.send([*sys.path, str(Path(__file__).parents[2])])
        self._ready = False

    def _answer(self, timeout: float) -> Any:
        process, give_up = self._process, time.monotonic() + timeout
        while not self._channel.poll(0.2):
            if self._budget.seconds_left <= 0:
                self.stop(self._grace)
                raise OutOfTime
            if time.monotonic() > give_up:
                self.stop()
                raise CallTimedOut(f"it did not finish in {timeout:.0f} s")
        try:
            succeeded, value = self._channel.recv()
        except (EOFError, ConnectionError):
            if self._closed or process is None:
                raise OutOfTime from None
            cause = self._cause_of_death(process.wait())
            self.stop()
            raise CallFailed(cause) from None
        if not succeeded:
            raise CallFailed(value)
        return value

    def _cause_of_death(self, code: int) -> str:
        if code == -signal.SIGKILL:
            return "the process was killed, most likely for lack of memory"
        if code < 0:
            return f"the process died of {signal.Signals(-code).name}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the process exited with status {code}. {last_words}".strip()


class Pool:
    def __init__(self, size: int, budget: Budget, grace: float = 0):
        self._budget, self._grace = budget, grace
        self.is_closed = False
        self.workers = [Worker(budget, grace) for _ in range(size)]

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.is_closed = True
        for worker in self.workers:
            worker.close()

    def grow(self, size: int) -> None:
        self.workers += [Worker(self._budget, self._grace) for _ in range(size - len(self.workers))]

    def map(self, work: Callable[[Worker, Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Each job on a free worker. Results come as they finish, and all before any error."""
        free: SimpleQueue[Worker] = SimpleQueue()
        for worker in self.workers:
            free.put(worker)
        errors: list[BaseException] = []

        def run(job: Job) -> Result:
            worker = free.get()
            try:
                if errors:
                    raise errors[0]
                return work(worker, job)
            finally:
                free.put(worker)

        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                for future in as_completed([threads.submit(run, job) for job in jobs]):
                    if error := future.exception():
                        errors.append(error)
                    else:
                        yield future.result()
            except BaseException:  # Ctrl-C. The threads end when their workers do.
                self.close()
                raise
        if errors:
            raise errors[0]
