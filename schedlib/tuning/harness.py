"""Setting up the workers, the toolchain and the device, and proving that they work together."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import ir, te, tirx
from tvm.support import cc
from tvm.target import Target

from schedlib.base.environment import thread_count, usable_cores
from schedlib.base.errors import SchedlibError, summarize, warn
from schedlib.base.options import AUTO, Options
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.rules.recipe import first_fit
from schedlib.rules.registry import builtin_scheduler
from schedlib.rules.size_ranges import RangeSchedule
from schedlib.schedules.program import function_of
from schedlib.target.resolve import is_cpu, missing_here
from schedlib.tuning import device
from schedlib.tuning.budget import Budget
from schedlib.tuning.builder import Library, Toolchain, build
from schedlib.tuning.runners import LocalRunner, RemoteRunner, Run, Runner
from schedlib.tuning.tracker import Tracker
from schedlib.tuning.verification import Case, Expected, Reference
from schedlib.tuning.workers import CallFailed, Pool, Result, Worker

_MAX_BUILDERS = 16
PATIENT_SECONDS = 900  # for a step that may run a function with no schedule
_BUILD_SECONDS = 60
_REQUEST_SECONDS = 4
_PROBE_SECONDS = 60  # A small board starts a Python process, and may link the library too.
# A server stops listening if its client vanishes, so a session may take this long to end.
_GOODBYE_SECONDS = 10


@dataclass(frozen=True)
class Job:
    func: tirx.PrimFunc  # scheduled
    constants: list[int]  # among its parameters
    ranges: Sequence[RangeSchedule] = ()


@dataclass(frozen=True)
class Harness:
    toolchain: Toolchain
    builders: Pool
    runner: Runner

    def build(self, jobs: Iterable[Job]) -> list[Library | CallFailed]:
        return build_all(self.builders, self.toolchain, jobs)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """In a worker on this machine. Raises `CallFailed`."""
        return self.builders.workers[0].call(function, *arguments, timeout=PATIENT_SECONDS)

    def run(self, run: Run[None]) -> Any:
        """On the device. Raises `CallFailed`."""
        ((_, result),) = self.runner.run([run])
        if isinstance(result, CallFailed):
            raise result
        return result


def build_all(
    builders: Pool, toolchain: Toolchain, jobs: Iterable[Job]
) -> list[Library | CallFailed]:
    """Each is built while the next is made."""

    def one(worker: Worker, job: tuple[int, Any]) -> tuple[int, Library | CallFailed]:
        index, arguments = job
        try:
            return index, worker.call(build, *arguments, timeout=_BUILD_SECONDS)
        except CallFailed as failure:
            return index, failure

    def serialized(job: Job) -> tuple[Any, ...]:
        ranges = [(own.sizes, ir.save_json(function_of(own.sch))) for own in job.ranges]
        return ir.save_json(job.func), job.constants, toolchain, ranges

    numbered = enumerate(map(serialized, jobs))
    built = dict(builders.map(one, numbered))
    return [built[index] for index in range(len(built))]


def builder_count(budget: Budget) -> int:
    return int(min(usable_cores(), _MAX_BUILDERS, max(budget.trials, 1)))


@contextmanager
def open_harness(
    options: Options, tracker: Tracker | None, cross_compiler: str | None, budget: Budget
) -> Iterator[Harness]:
    target, is_remote = options.target, tracker is not None
    linker = find_linker(cross_compiler, is_remote)
    toolchain = Toolchain(str(target), linker, options.vector_math, is_remote, MICRO_KERNELS)
    with ExitStack() as stack:
        if tracker is None:
            _check_local(target)
            builders = stack.enter_context(Pool(builder_count(budget), budget))
            runner: Runner = LocalRunner(builders, target)
        else:
            tracker.check_key()
            remote = stack.enter_context(Pool(1, budget, _GOODBYE_SECONDS))
            runner = RemoteRunner(tracker, remote, target, budget)
            _probe(runner, remote, tracker, target, toolchain)
            remote.grow(tracker.count_servers())
            builders = stack.enter_context(Pool(builder_count(budget), budget))
        yield Harness(toolchain, builders, runner)


def find_linker(cross_compiler: str | None, remote: bool) -> str | None:
    if cross_compiler is not None:
        if not isinstance(cross_compiler, str) or not shutil.which(cross_compiler):
            raise SchedlibError(f"The cross-compiler {cross_compiler!r} is not on the PATH.")
        return cross_compiler
    if not remote and not cc.get_cc():
        raise SchedlibError("Tuning needs a C compiler to link with. Install gcc or clang.")
    return None if remote else str(cc.get_cc())


def _check_local(target: Target) -> None:
    if not is_cpu(target):
        if not tvm.runtime.device(target.get_target_device_type(), 0).exist:
            raise SchedlibError(
                f"This machine has no {target.kind.name} device. Give rpc_key to tune on another."
            )
    elif missing := missing_here(target):
        raise SchedlibError(
            f"This machine cannot run code for the target: it lacks {missing}. "
            "Give rpc_key to tune on a device that can."
        )
    else:
        _check_threads(target, thread_count(), "This machine")


def _check_threads(target: Target, threads: int, who: str) -> None:
    if is_cpu(target) and threads < int(target.attrs["num-cores"]):
        warn(
            f"{who} runs {threads} threads, but the target has {target.attrs['num-cores']} cores, "
            "so times will mislead. Set TVM_NUM_THREADS there, or num-cores in the target."
        )


def _probe(
    runner: RemoteRunner, pool: Pool, tracker: Tracker, target: Target, toolchain: Toolchain
) -> None:
    """Run y = x² + x, vectorized for the target, so that a missing instruction shows now."""
    x = te.placeholder((256,), "float32")
    func = te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] * x[i] + x[i])])
    values = np.arange(256, dtype="float32")
    wanted = values * values + values
    reference = Reference([Case([values, -values], {1: Expected(wanted, wanted)})])
    scheduled = function_of(first_fit([builtin_scheduler(AUTO, target)], func, target, {}).sch)
    try:
        library = build(ir.save_json(scheduled), [], toolchain)
    except RuntimeError as error:
        raise SchedlibError(
            f"A trivial function for the target does not link with {toolchain.linker}: "
            f"{summarize(error)}. Check that it is a compiler for the target's architecture."
        ) from error
    worker = pool.workers[0]
    worker.wait_until_ready()
    server = tracker.request(_REQUEST_SECONDS)
    if server is None:
        raise SchedlibError(f"Every server under the key {tracker.key!r} is busy or hung.")
    try:
        run = Run(None, reference, device.probe, (library,), _PROBE_SECONDS)
        mistake, threads = runner.attempt(worker, run, server)
    except CallFailed as failure:
        mistake, threads = str(failure), 0
    if mistake:
        raise SchedlibError(
            f"A trivial function built for the target does not run on {tracker.key!r}: {mistake}. "
            "Check the target's -mtriple and -mcpu, and give cross_compiler if the device has no "
            "compiler of its own."
        )
    _check_threads(target, threads, f"The server under {tracker.key!r}")
