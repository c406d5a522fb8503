"""The public call that measures."""

import random
from collections.abc import Mapping
from typing import Any

from tvm import ir, s_tir, tirx
from tvm.target import Target

from schedlib import graph
from schedlib.analysis.ir import find
from schedlib.analysis.tunability import obstacle_to_tuning, rough_cost
from schedlib.calls import check_asked, unscheduled_only, warn_of_no_match
from schedlib.database.journal import Named
from schedlib.database.work_dir import PathLike, WorkDir
from schedlib.database.workloads import Workload
from schedlib.errors import DoesNotFit, SchedlibError, warn
from schedlib.graph.call_sites import call_counts, constant_parameters
from schedlib.modules import ModuleLike, Selection, as_module, select
from schedlib.outcomes import (
    Outcome,
    assemble,
    by_record,
    by_rule,
    by_trusted_rule,
    of_attempt,
    unscheduled,
)
from schedlib.rules.recipe import first_fit, with_constants
from schedlib.rules.registry import AUTO, GENERIC, Rule, ScheduleLike, check_knob_names, find_rules
from schedlib.schedules.knobs import Values
from schedlib.target import TargetLike, names_its_cpu, resolve_remote_target, resolve_target
from schedlib.text import some_of
from schedlib.tuning.bench import open_bench
from schedlib.tuning.budget import Budget
from schedlib.tuning.progress import Progress
from schedlib.tuning.task import Task
from schedlib.tuning.tracker import Tracker
from schedlib.tuning.tuner import Tuner

# With no budget given: this long for each distinct function, within these limits.
_DEFAULT_SECONDS_EACH, _DEFAULT_SECONDS = 15, (45, 300)
_ASSEMBLY_SECONDS_EACH = 0.1


def tune(
    mod: ModuleLike,
    target: TargetLike = None,
    rpc_key: str | None = None,
    *,
    work_dir: PathLike = "work_dirs/default",
    schedule: ScheduleLike = AUTO,
    functions: Selection = None,
    max_trials: int | None = None,
    time_budget: float | None = None,
    seed: int | None = None,
    rpc_tracker: str | None = None,
    progress: bool = True,
    cross_compiler: str | None = None,
    vector_math: bool = True,
    **knobs: Any,
) -> ir.IRModule:
    """Search each function's knobs, store every result in `work_dir`, and return the best.

    A candidate counts only if its output matches the original function's. `time_budget` is
    wall-clock seconds for the whole call, and `max_trials` counts new measurements. With
    `rpc_key`, candidates run on the servers under that key. The same call again carries on.
    """
    budget = Budget(time_budget, max_trials)
    if seed is not None and (not isinstance(seed, int) or isinstance(seed, bool)):
        raise SchedlibError(f"seed must be an integer, not {seed!r}.")
    if rpc_key is None and rpc_tracker is not None:
        raise SchedlibError("rpc_tracker needs rpc_key, the key that its servers registered.")
    mod = as_module(mod)
    tracker = None if rpc_key is None else Tracker(rpc_tracker, rpc_key)
    if tracker:
        tracker.check_key()
    portable = not names_its_cpu(target)
    target = resolve_remote_target(target) if tracker else resolve_target(target)
    generic = isinstance(schedule, str) and schedule == GENERIC
    if generic:
        check_knob_names(knobs, {}, GENERIC)
    rules = find_rules(AUTO if generic else schedule, target, knobs)

    with open_bench(target, tracker, cross_compiler, vector_math, budget) as bench:
        mod = graph.prepare(mod, target)
        selected = select(mod, functions)
        with WorkDir(work_dir, create=True) as directory:
            plan = _Plan(mod, target, directory, rules, knobs, generic, seed)
            for name, func in unscheduled_only(selected).items():
                plan.add(name, func)
            tasks = plan.checked_tasks(selected)
            low, high = _DEFAULT_SECONDS
            budget.default_to(min(max(_DEFAULT_SECONDS_EACH * len(tasks), low), high))
            budget.reserved = 0.2 + _ASSEMBLY_SECONDS_EACH * len(selected)
            with Progress(budget, shown=progress and bool(tasks)) as bar:
                Tuner(tasks, bench, directory, budget, bar).run()
            plan.check_some_trial_worked()
            outcomes = plan.outcomes()
    return assemble(mod, outcomes, target, vector_math, portable)


class _Plan:
    """Sorts a module's functions into tasks, and those that keep their default."""

    def __init__(
        self,
        mod: ir.IRModule,
        target: Target,
        work_dir: WorkDir,
        rules: list[Rule],
        pinned: Values,
        generic: bool,
        seed: int | None,
    ):
        self._target, self._work_dir, self._rules, self._pinned = target, work_dir, rules, pinned
        self._generic, self._random = generic, random.Random(seed)
        self._constants, self._calls = constant_parameters(mod), call_counts(mod)
        self._tasks: dict[Any, Task] = {}
        self._members: dict[str, tuple[tirx.PrimFunc, Task]] = {}
        self._settled: dict[str, Outcome] = {}

    def add(self, name: str, func: tirx.PrimFunc) -> None:
        constants = self._constants[name]
        if obstacle := obstacle_to_tuning(func):
            default = by_rule(func, constants, self._rules, self._target, self._pinned)
            same = default.row.reason == obstacle
            self._settled[name] = default if same else default.because(f"not tuned: {obstacle}")
            return
        workload = self._workload(func)
        key = (workload.key, tuple(constants))
        if key not in self._tasks:
            try:
                marked = with_constants(workload.func, constants)
                attempt = first_fit(self._rules, marked, self._target, self._pinned)
            except DoesNotFit as reason:
                if self._rules[-1].name != AUTO:
                    self._settled[name] = unscheduled(func, str(reason))
                    return
                attempt = None
            self._tasks[key] = Task(
                workload,
                constants,
                {},
                self._target,
                self._work_dir,
                attempt,
                self._pinned,
                generic=self._generic or attempt is None,
                seed=self._random.getrandbits(31),
            )
        self._tasks[key].calls[name] = self._calls[name]
        self._members[name] = (func, self._tasks[key])

    def checked_tasks(self, selected: Mapping[str, tirx.PrimFunc]) -> list[Task]:
        """The tasks, heaviest first, so that a short budget reaches those."""
        tasks = list(self._tasks.values())
        if answers := [task.default.recipe.knobs for task in tasks if task.default]:
            check_asked(self._pinned, self._rules, answers)
        schedule = self._rules[-1].name
        fitted = tasks or any(o.row.origin != "unscheduled" for o in self._settled.values())
        if not fitted and (schedule != AUTO or not self._settled):
            warn_of_no_match(schedule, selected, self._settled)
        known = self._work_dir.journal.names
        names = [Named(t.workload.digest, *call) for t in tasks for call in t.calls.items()]
        self._work_dir.note(*(n for n in names if known[n.workload].get(n.name) != n.calls))
        return sorted(tasks, key=lambda t: -sum(t.calls.values()) * rough_cost(t.workload.func))

    def check_some_trial_worked(self) -> None:
        trials = [record for task in self._tasks.values() for record in task.eligible]
        if trials and not any(map(self._work_dir.journal.seconds, trials)):
            cause = self._work_dir.journal.cause(trials[0].trial)
            raise SchedlibError(f"All {len(trials)} trials failed. The first was {cause}")

    def outcomes(self) -> dict[str, Outcome]:
        outcomes, failed = dict(self._settled), []
        for name, (func, task) in self._members.items():
            if tuned := by_record(func, task.eligible, self._work_dir):
                outcomes[name] = tuned
            elif task.is_measured(task.baseline):
                cause = self._work_dir.journal.cause(task.baseline.recipe.trial)
                safe = by_trusted_rule(func, task.constants, self._work_dir, self._target)
                outcomes[name] = safe.because(f"every trial failed, first with {cause}")
                failed.append(f"{name} ({cause})")
            else:
                reason = f"not tuned: {task.problem or 'the budget ended first'}"
                default = task.default and of_attempt(func, task.default)
                outcomes[name] = default.because(reason) if default else unscheduled(func, reason)
        if failed:
            warn(f"Every trial failed for {some_of(failed, 3)}.")
        return outcomes

    def _workload(self, func: tirx.PrimFunc) -> Workload:
        """The stored twin of a function if there is one, so that its trials are not repeated."""
        ours = Workload.of(func)
        uses_names = any(rule.knobs is None for rule in self._rules)
        for stored in self._work_dir.workloads.values():
            if stored.key == ours.key and not (uses_names and _names(stored) != _names(ours)):
                return stored
        return ours


def _names(workload: Workload) -> list[str]:
    return [block.name_hint for block in find(workload.func.body, s_tir.SBlock)]
