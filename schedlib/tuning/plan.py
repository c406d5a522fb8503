"""Which of a module's functions `tune` measures, and what each one gets afterwards."""

import math
import random
from dataclasses import replace
from typing import Any

from tvm import s_tir, tirx

from schedlib.analysis.ir import find
from schedlib.analysis.tunability import obstacle_to_tuning, rough_cost
from schedlib.base.errors import DoesNotFit, SchedlibError
from schedlib.base.options import AUTO
from schedlib.base.text import some_of
from schedlib.database.journal import Named
from schedlib.database.work_dir import WorkDir
from schedlib.database.workloads import Workload, key_of
from schedlib.pipeline import Pipeline
from schedlib.pipeline.outcomes import Loader, Outcome, Subject, by_default
from schedlib.rules.recipe import ScheduleRun, first_fit, run_scheduler, with_constants
from schedlib.rules.registry import Scheduler, builtin_scheduler, check_asked
from schedlib.schedules.knobs import Knobs
from schedlib.target.resolve import is_cpu
from schedlib.tuning.samples import about_made_up_data, check_fits_in_memory
from schedlib.tuning.task import Task
from schedlib.tuning.timing import Timing


class Plan:
    """Sorts a module's functions into tasks, and those that keep their default."""

    def __init__(
        self,
        pipeline: Pipeline,
        work_dir: WorkDir,
        generic: bool,
        seed: int | None,
        timing: Timing | None = None,
    ):
        self._timing = timing or Timing(pipeline.mod, {})
        self._pipeline, self._target, self._work_dir = pipeline, pipeline.options.target, work_dir
        self._schedulers, self._pinned = pipeline.schedulers, pipeline.options.pinned
        self._generic, self._random = generic, random.Random(seed)
        self._loader = Loader(work_dir, self._target)
        self._tasks: dict[Any, Task] = {}
        self._members: dict[str, tuple[Subject, Task]] = {}

    def tasks(self) -> list[Task]:
        """Heaviest first, so that a short budget reaches those."""
        for name, subject in self._pipeline.subjects.items():
            self._add(name, subject)
        self._check_fit()
        made_up = {n: s.func for n, (s, _) in self._members.items() if not self._timing.sample([n])}
        self._pipeline.warnings += filter(None, [about_made_up_data(made_up)])
        tasks = self._direct_tasks()
        tasks.sort(key=lambda task: -sum(task.calls.values()) * rough_cost(task.workload.func))
        tasks = list(dict.fromkeys(tasks + ([] if self._generic else self._form_tasks())))
        known = self._work_dir.journal.names
        names = [Named(t.workload.digest, *call) for t in tasks for call in t.calls.items()]
        self._work_dir.note(*(n for n in names if known[n.workload].get(n.name) != n.calls))
        return tasks

    def settle(self) -> None:
        """Give each function that was a task its outcome."""
        trials = [record for task in self._direct_tasks() for record in task.eligible]
        if trials and not any(map(self._work_dir.journal.seconds, trials)):
            cause = self._work_dir.journal.cause(trials[0].trial)
            raise SchedlibError(f"All {len(trials)} trials failed. The first was {cause}")
        outcomes, failed = self._pipeline.outcomes, []
        for name, (subject, task) in self._members.items():
            if tuned := self._loader.best(subject, task.eligible):
                outcomes[name] = tuned
            elif task.record_of(task.baseline):
                cause = self._work_dir.journal.cause(task.baseline.recipe.trial)
                safe = self._loader.trusted_default(subject)
                outcomes[name] = safe.because(f"every trial failed, first with {cause}")
                failed.append(f"{name} ({cause})")
            else:
                reason = f"not tuned: {task.problem or 'the budget ended first'}"
                plain = Outcome.of(subject, task.default) if task.default else None
                outcomes[name] = (plain or Outcome.unscheduled(subject, reason)).because(reason)
        tasks = dict.fromkeys(self._tasks.values())
        if errors := [error for task in tasks for error in task.errors]:
            self._pipeline.warnings.append(
                f"An error stopped the schedule of {len(errors)} candidates: {errors[0]}."
            )
        if stopped := [f"{n} ({t.problem})" for n, (_, t) in self._members.items() if t.problem]:
            self._pipeline.warnings.append(f"Tuning could not go on for {some_of(stopped, 3)}.")
        if failed:
            self._pipeline.warnings.append(f"Every trial failed for {some_of(failed, 3)}.")
        for task in tasks:
            default, journal = task.record_of(task.baseline), self._work_dir.journal
            if (form := task.subject.form) and default and not journal.seconds(default):
                cause = f"that failed, as {journal.cause(default.trial)}"
                self._pipeline.warnings.append(form.refusal(next(iter(task.calls)), cause))
        self._pipeline.choose_forms(self._loader)

    def _add(self, name: str, subject: Subject) -> None:
        outcomes = self._pipeline.outcomes
        if obstacle := obstacle_to_tuning(subject.canonical, not is_cpu(self._target)):
            default = by_default(subject, self._schedulers, self._target, self._pinned)
            same = default.row.reason == obstacle
            outcomes[name] = default if same else default.because(f"not tuned: {obstacle}")
            return
        check_fits_in_memory(name, subject.func, {})
        try:
            task = self._task(name, subject, self._schedulers)
        except DoesNotFit as reason:
            outcomes[name] = Outcome.declined(subject, self._schedulers[-1], reason)
            return
        task.calls[name] = self._pipeline.calls[name]
        self._members[name] = (subject, task)

    def _direct_tasks(self) -> list[Task]:
        return list(dict.fromkeys(task for _, task in self._members.values()))

    def _form_tasks(self) -> list[Task]:
        pipeline, tasks = self._pipeline, []
        for name, (direct, task) in self._members.items():
            for subject, pays in pipeline.forms.alternatives(direct, task.baseline.recipe.schedule):
                tasks.append(self._task(name, subject, [builtin_scheduler(AUTO, self._target)]))
                tasks[-1].pays, tasks[-1].calls[name] = pays, pipeline.calls[name]
        return tasks

    def _task(self, name: str, subject: Subject, schedulers: list[Scheduler]) -> Task:
        """One for all the functions that compute the same thing."""
        constants = tuple(subject.constants)
        if (as_spelled := (key_of(subject.func), constants)) not in self._tasks:
            workload, attempt = self._default(subject, schedulers)
            if (workload.key, constants) not in self._tasks:
                generic, seed = self._generic or attempt is None, self._random.getrandbits(31)
                data = self._timing.digest(name)
                timed = [
                    math.prod(at.values()) for at in self._timing.sizes([name], subject.original)
                ]
                settings = self._loader, self._pinned, generic, seed, data, timed
                task = Task(workload, subject, attempt, *settings)
                self._tasks[workload.key, constants] = task
            self._tasks[as_spelled] = self._tasks[workload.key, constants]
        return self._tasks[as_spelled]

    def _default(
        self, subject: Subject, schedulers: list[Scheduler]
    ) -> tuple[Workload, ScheduleRun | None]:
        """The function that traces start from, in the spelling that its scheduler reads."""
        workload = self._workload(subject.func)
        marked = with_constants(workload.func, subject.constants)
        try:
            attempt = first_fit(schedulers, marked, self._target, self._pinned)
        except DoesNotFit:
            if schedulers[-1].name != AUTO:
                raise
            return workload, None
        if attempt.func.body.same_as(marked.body):
            return workload, attempt
        workload = self._workload(attempt.func)
        marked = with_constants(workload.func, subject.constants)
        again = run_scheduler(attempt.scheduler, marked, Knobs(self._target, self._pinned))
        return workload, replace(again, note=attempt.note)

    def _check_fit(self) -> None:
        tasks, settled = self._direct_tasks(), self._pipeline.outcomes
        if answers := [task.default.recipe.knobs for task in tasks if task.default]:
            check_asked(self._pinned, self._schedulers, answers)
        schedule = self._schedulers[-1].name
        fitted = tasks or any(o.row.origin != "unscheduled" for o in settled.values())
        if not fitted and (schedule != AUTO or not settled):
            self._pipeline.note_no_match()

    def _workload(self, func: tirx.PrimFunc) -> Workload:
        """The stored twin of a function if there is one, so that its trials are not repeated."""
        ours = Workload.of(func)
        uses_names = not all(scheduler.is_builtin for scheduler in self._schedulers)
        for stored in self._work_dir.workloads.values():
            if stored.key == ours.key and not (uses_names and _names(stored) != _names(ours)):
                return stored
        return ours


def _names(workload: Workload) -> list[str]:
    return [block.name_hint for block in find(workload.func.body, s_tir.SBlock)]
