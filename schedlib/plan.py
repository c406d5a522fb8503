"""Which of a module's functions `tune` measures, and what each one gets afterwards."""

import random
from collections.abc import Mapping
from typing import Any

from tvm import ir, s_tir, tirx
from tvm.target import Target

from schedlib.analysis.ir import find
from schedlib.analysis.tunability import obstacle_to_tuning, rough_cost
from schedlib.database.journal import WINOGRAD_SUFFIX, Named
from schedlib.database.work_dir import WorkDir
from schedlib.database.workloads import Workload
from schedlib.errors import DoesNotFit, SchedlibError, warn
from schedlib.graph.call_sites import call_counts, constant_parameters
from schedlib.modules import unscheduled_only
from schedlib.outcomes import (
    Outcome,
    by_record,
    by_rule,
    by_trusted_rule,
    of_attempt,
    unscheduled,
    warn_of_no_match,
)
from schedlib.rules.recipe import first_fit, with_constants
from schedlib.rules.registry import (
    AUTO,
    Rule,
    builtin_rule,
    check_asked,
)
from schedlib.schedules.knobs import Values
from schedlib.text import some_of
from schedlib.tuning.task import Task
from schedlib.weights import winograd_forms


class Plan:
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
        self._mod, self._constants, self._calls = mod, constant_parameters(mod), call_counts(mod)
        self._tasks: dict[Any, Task] = {}
        self._members: dict[str, tuple[tirx.PrimFunc, Task]] = {}
        self._settled: dict[str, Outcome] = {}

    def tasks_for(self, selected: Mapping[str, tirx.PrimFunc]) -> list[Task]:
        """Heaviest first, so that a short budget reaches those."""
        for name, func in unscheduled_only(selected).items():
            self._add(name, func)
        self._check_fit(selected)
        tasks = sorted(
            self._tasks.values(), key=lambda t: -sum(t.calls.values()) * rough_cost(t.workload.func)
        )
        tasks += self._winograd_tasks()
        known = self._work_dir.journal.names
        names = [Named(t.workload.digest, *call) for t in tasks for call in t.calls.items()]
        self._work_dir.note(*(n for n in names if known[n.workload].get(n.name) != n.calls))
        return tasks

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

    def _add(self, name: str, func: tirx.PrimFunc) -> None:
        constants = self._constants[name]
        if obstacle := obstacle_to_tuning(func):
            default = by_rule(func, constants, self._rules, self._target, self._pinned)
            same = default.row.reason == obstacle
            self._settled[name] = default if same else default.because(f"not tuned: {obstacle}")
            return
        try:
            task = self._task(func, constants, self._rules)
        except DoesNotFit as reason:
            self._settled[name] = unscheduled(func, str(reason))
            return
        task.calls[name] = self._calls[name]
        self._members[name] = (func, task)

    def _winograd_tasks(self) -> list[Task]:
        """The other form that `compile` may give a convolution. Pinned knobs are not about it."""
        if self._generic or self._pinned or self._rules[-1].name not in (AUTO, "conv"):
            return []
        members = self._members.items()
        direct = {name: f for name, (f, task) in members if task.baseline.recipe.schedule == "conv"}
        tasks = []
        for name, form in winograd_forms(self._mod, direct, self._target).items():
            task = self._task(form.func, self._constants[name], [builtin_rule(AUTO, self._target)])
            task.calls[name + WINOGRAD_SUFFIX] = self._calls[name]
            tasks.append(task)
        return list(dict.fromkeys(tasks))

    def _task(self, func: tirx.PrimFunc, constants: list[int], rules: list[Rule]) -> Task:
        """One for all the functions that compute the same thing."""
        workload = self._workload(func)
        key = (workload.key, tuple(constants))
        if key not in self._tasks:
            try:
                marked = with_constants(workload.func, constants)
                attempt = first_fit(rules, marked, self._target, self._pinned)
            except DoesNotFit:
                if rules[-1].name != AUTO:
                    raise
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
        return self._tasks[key]

    def _check_fit(self, selected: Mapping[str, tirx.PrimFunc]) -> None:
        tasks = self._tasks.values()
        if answers := [task.default.recipe.knobs for task in tasks if task.default]:
            check_asked(self._pinned, self._rules, answers)
        schedule = self._rules[-1].name
        fitted = tasks or any(o.row.origin != "unscheduled" for o in self._settled.values())
        if not fitted and (schedule != AUTO or not self._settled):
            warn_of_no_match(schedule, selected, self._settled)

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
