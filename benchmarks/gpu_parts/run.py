"""A run's sizes, its deadlines, and its calls to workers that may crash or hang."""

import math
import os
import traceback
from dataclasses import dataclass

from gpu_parts.log import FAULTS
from schedlib.base.errors import summarize
from schedlib.tuning.budget import Budget, OutOfTime
from schedlib.tuning.workers import CallFailed, CallTimedOut, Pool

_MOST_WORKERS = 16  # Each may hold a context on the GPU.


@dataclass(frozen=True)
class Sizes:
    shapes: tuple  # (M, N, K). The first is also swept and tuned.
    neighbours: int | None  # the most that are swept of each default
    trials: int | None
    rounds: int
    milliseconds: int  # of each rival's turn in a round
    models: tuple  # The first also runs on the GPU.
    peers_on: str
    patience: int  # seconds for one call to a worker


FULL = Sizes(
    shapes=((2048, 2048, 2048), (1000, 1336, 1528), (4096, 4096, 4096)),
    neighbours=None,
    trials=None,
    rounds=7,
    milliseconds=10,
    models=("ResNet-50", "encoder"),
    peers_on="cuda",
    patience=35,
)
REHEARSAL = Sizes(((40, 72, 128),), 1, 2, 1, 0, ("tiny CNN", "tiny encoder"), "cpu", 300)


class Run:
    def __init__(self, sizes, scratch, log):
        self.sizes, self.scratch, self.log = sizes, scratch, log
        self.target = None  # the GPU's, once one has been found
        self.checked = {}  # the outcome for each default kernel, which later parts reuse
        self.cores = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)

    def part(self, name, work, seconds):
        self._name, self._pools = name, []
        self.budget = Budget(max(seconds, math.ulp(0)), None)
        try:
            work(self)
        except OutOfTime:
            self.record({"name": "the rest", "status": "out of time"})
        except Exception as error:  # noqa: BLE001 - It is recorded, and the later parts still run.
            self.record({"name": "the rest"} | _failure(error))
        finally:
            for pool in self._pools:
                pool.close()

    def record(self, row):
        self.log.add(self._name, row)
        return row

    def pool(self, jobs):
        """As many workers as there are cores or jobs. They end with the part."""
        if self.budget.is_spent:
            raise OutOfTime
        self._pools.append(Pool(max(min(jobs, self.cores), 1), self.budget))
        return self._pools[-1]

    def attempt(self, worker, label, function, *arguments, timeout=None):
        """`label`, with a status and the fields that `function` gives.

        After a fault the process is replaced, since CUDA's errors stay with it.
        """
        try:
            if self.budget.is_spent:
                raise OutOfTime
            timeout = timeout or self.sizes.patience
            outcome = {"status": "ok"} | worker.call(_guarded, function, arguments, timeout=timeout)
        except CallFailed as error:
            status = "hung" if isinstance(error, CallTimedOut) else "failed"
            outcome = {"status": status, "why": str(error)}
        except OutOfTime:
            status = "out of time" if self.budget.is_spent else "skipped"  # Its pool was closed.
            self.record(label | {"status": status, "why": f"in {function.__name__}"})
            raise
        if outcome["status"] in FAULTS:
            worker.stop()
        return label | outcome


_errors = []


def _guarded(function, arguments):
    try:
        return function(*arguments)
    except Exception as error:  # noqa: BLE001 - The parent records it.
        _errors.append(error)  # Freeing its frames' tensors on a faulted GPU would abort us.
        return _failure(error)


def _failure(error):
    is_missing = isinstance(error, ModuleNotFoundError) and "." not in (error.name or ".")
    status, trace = "missing" if is_missing else "failed", traceback.format_exception(error)
    return {"status": status, "why": summarize(error), "traceback": "".join(trace)[-6000:]}
