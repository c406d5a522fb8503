"""Where candidates run: on this machine, or on every server under an RPC key."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from tvm.target import Target

from schedlib.base.errors import SchedlibError
from schedlib.target.resolve import is_cpu
from schedlib.tuning.budget import Budget, OutOfTime
from schedlib.tuning.device import Checked, DeviceSpec
from schedlib.tuning.replay import Replay
from schedlib.tuning.tracker import Tracker
from schedlib.tuning.verification import Reference
from schedlib.tuning.workers import CallFailed, CallTimedOut, Pool, Worker

Tag = TypeVar("Tag")
_SEND_SECONDS = 120
# A slow wireless link, and a small board that has to link the library itself.
_LINK_BYTES_A_SECOND = 500_000
_SESSION_SECONDS = 10
# How long to wait for a server that the tracker lists but never grants.
_PATIENCE_SECONDS = 120
# A candidate that has seen this many servers die is taken for the cause.
_SERVERS_TO_LOSE = 3
_KEPT_BYTES = 2**29  # of data that stays in a worker for later runs


@dataclass(frozen=True)
class Run(Generic[Tag]):
    """A call to a function that takes a `DeviceSpec`, `data`, and then `arguments`."""

    tag: Tag
    data: Reference | Replay
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    timeout: float
    uploads: int = 1  # libraries


class LocalRunner:
    """One run at a time, in a worker that builds between measurements."""

    width = 1  # runs at once

    def __init__(self, pool: Pool, target: Target):
        self._pool, self._where = pool, device_of(target)

    def run(self, runs: Sequence[Run[Tag]]) -> Iterator[tuple[Tag, Any]]:
        """Each run's tag with its result, or with the `CallFailed` that it met, as it ends."""
        for run in runs:
            for worker in self._pool.workers:
                worker.wait_until_ready()  # One that is still starting would take a core.
            worker = self._pool.workers[0]
            try:
                result = _call(worker, run, self._where, run.timeout)
                if isinstance(result, Checked) and result.mistake:
                    worker.stop()  # A wrong candidate may have written anywhere.
            except CallFailed as failure:
                worker.stop()  # Nor can a GPU or a thread pool be trusted after an error.
                result = failure
            yield run.tag, result


class RemoteRunner:
    """A worker for each server, since a call to a dead board can only be ended by a kill."""

    def __init__(self, tracker: Tracker, pool: Pool, target: Target, budget: Budget):
        self._tracker, self._pool, self._budget = tracker, pool, budget
        self._where = device_of(target)

    @property
    def width(self) -> int:
        return len(self._pool.workers)

    def run(self, runs: Sequence[Run[Tag]]) -> Iterator[tuple[Tag, Any]]:
        self._pool.grow(self._tracker.count_servers())
        return self._pool.map(lambda worker, run: (run.tag, self._with_retry(worker, run)), runs)

    def attempt(self, worker: Worker, run: Run[Any], server: tuple[str, int, str]) -> Any:
        where = replace(self._where, server=server, seconds=run.timeout)
        return _call(worker, run, where, run.timeout + 1)

    def _with_retry(self, worker: Worker, run: Run[Any]) -> Any:
        """A lost board and a crashing candidate look alike. Only the candidate fails twice."""
        sending = run.uploads * _SESSION_SECONDS + 2 * run.data.nbytes / _LINK_BYTES_A_SECOND
        run = replace(run, timeout=run.timeout + sending)
        failures: list[CallFailed] = []
        lost = 0
        while len(failures) < 2 and lost < _SERVERS_TO_LOSE:
            worker.wait_until_ready()
            server = self._wait_for_server(run.timeout)
            try:
                return self.attempt(worker, run, server)
            except CallFailed as failure:
                if not self._tracker.still_lists(server):
                    lost += 1
                elif "session has expired" in str(failure):
                    failures.append(CallTimedOut(f"it did not finish in {run.timeout:.0f} s"))
                else:
                    failures.append(failure)
        return failures[0] if failures else CallFailed(f"{lost} servers were lost while running it")

    def _wait_for_server(self, longest_run: float) -> tuple[str, int, str]:
        give_up = time.monotonic() + longest_run + _PATIENCE_SECONDS
        while self._tracker.count_servers() and time.monotonic() < give_up:
            if server := self._tracker.request(seconds=1):
                return server
            if self._budget.seconds_left <= 0 or self._pool.is_closed:
                raise OutOfTime
        raise SchedlibError(
            f"No server under the key {self._tracker.key!r} answers any more. The results so far "
            "are saved. Bring one back, and the same call carries on."
        )


Runner = LocalRunner | RemoteRunner


def device_of(target: Target) -> DeviceSpec:
    cores = int(target.attrs["num-cores"]) if is_cpu(target) else 0
    return DeviceSpec(int(target.get_target_device_type()), cores)


def _call(worker: Worker, run: Run[Any], where: DeviceSpec, timeout: float) -> Any:
    """Data is large, so it is sent once for many calls. What was used least lately makes room."""
    key, held = id(run.data), worker.holds
    if held.pop(key, None) is None:
        while held and sum(data.nbytes for data in [*held.values(), run.data]) > _KEPT_BYTES:
            del held[next(iter(held))]
        worker.call(_keep, key, run.data, [*held], timeout=_SEND_SECONDS)
    worker.holds[key] = run.data
    return worker.call(_call_on_kept, run.function, where, key, run.arguments, timeout=timeout)


_kept: dict[int, Reference | Replay] = {}  # in a worker


def _keep(key: int, data: Reference | Replay, others: list[int]) -> None:
    for unwanted in _kept.keys() - others:
        del _kept[unwanted]
    _kept[key] = data


def _call_on_kept(
    function: Callable[..., Any], where: DeviceSpec, key: int, arguments: tuple[Any, ...]
) -> Any:
    return function(where, _kept[key], *arguments)
