"""What is done to a candidate: it is built, checked, raced and stored."""

import time
from collections.abc import Iterable, Mapping
from itertools import tee

from tvm import ir

from schedlib.base.errors import OWN_FAULT, warn
from schedlib.database.journal import Failure, Tried
from schedlib.database.records import encode_body
from schedlib.database.work_dir import WorkDir
from schedlib.schedules.program import function_of
from schedlib.tuning import device
from schedlib.tuning.budget import Budget
from schedlib.tuning.contest import Contest, Course
from schedlib.tuning.harness import PATIENT_SECONDS, Harness, Job
from schedlib.tuning.racing import Race, race
from schedlib.tuning.runners import Run
from schedlib.tuning.task import Candidate
from schedlib.tuning.verification import compute_reference
from schedlib.tuning.workers import CallFailed, CallTimedOut, Worker

_RUN_SECONDS, _LOADING_SECONDS = 5, 60

Entry = tuple[Contest, Candidate]
Heats = Mapping[Contest, list[Candidate]]  # each led by the one to beat


class Trials:
    def __init__(self, harness: Harness, work_dir: WorkDir, budget: Budget):
        self.harness, self.work_dir, self._budget = harness, work_dir, budget
        self.failures = self.races = self.disturbed_races = 0
        self._stored_at = 0.0

    def prepare_references(self, contests: Iterable[Contest]) -> None:
        def prepare(worker: Worker, contest: Contest) -> None:
            worker.wait_until_ready()
            start, original = time.monotonic(), ir.save_json(contest.tasks[0].subject.original)
            arguments = (original, *contest.samples)
            try:
                reference = worker.call(compute_reference, *arguments, timeout=PATIENT_SECONDS)
                for task in contest.tasks:
                    task.reference = reference.in_form(task.subject.form, task.subject.converters)
            except CallFailed as failure:
                for task in contest.tasks:
                    task.problem = f"the original function does not run: {failure}"
            contest.reference_seconds = time.monotonic() - start

        list(self.harness.builders.map(prepare, contests))

    def build(self, entries: Iterable[Entry]) -> list[Entry]:
        """Those that build. Each is built while the next is made."""
        entries, to_build = tee(entries)
        jobs = (Job(function_of(c.sch), c.task.constants, c.ranges) for _, c in to_build)
        libraries = self.harness.build(jobs)
        built = []
        for (contest, candidate), library in zip(entries, libraries, strict=True):
            if not isinstance(library, CallFailed):
                candidate.library = library
                built.append((contest, candidate))
            elif candidate.task.record_of(candidate):
                warn(f"A stored schedule of {contest.name} no longer builds: {library}")
            else:
                self.fail(candidate, "build", str(library))
                candidate.task.errors += [str(library)] if OWN_FAULT in str(library) else []
        return built

    def check(self, entries: list[Entry]) -> list[Entry]:
        """Those that give the original's answers."""
        runs = [
            Run(candidate, reference, device.check, (candidate.library,), _timeout(contest))
            for contest, candidate in entries
            if (reference := candidate.task.reference)
        ]
        right = set()
        for candidate, result in self.harness.runner.run(runs):
            if isinstance(result, CallFailed):
                self.fail(candidate, failure_kind(result), str(result))
            elif result.mistake:
                self.fail(candidate, "wrong", result.mistake)
            else:
                right.add(candidate)
                candidate.seconds = candidate.seconds or result.seconds
        return [entry for entry in entries if entry[1] in right]

    def race(
        self, heats: Mapping[Course, Heats], seconds: float, drops: bool
    ) -> dict[Course, Race | CallFailed]:
        runs = []
        for course, own in heats.items():
            entrants = [[candidate.entrant for candidate in heat] for heat in own.values()]
            turn = sum(c.calls * len(c.sizes) * e.seconds for c in own for e in own[c])
            timeout, count = _LOADING_SECONDS + seconds + 100 * turn, sum(map(len, entrants))
            runs.append(
                Run(course, course.replay, race, (entrants, seconds, drops), timeout, count)
            )
        results = dict(self.harness.runner.run(runs))
        for course, result in results.items():
            if isinstance(result, Race):
                course.loading_seconds = result.loading_seconds
                self.races += 1
                self.disturbed_races += result.is_disturbed
        return results

    def store(self, candidate: Candidate, gain: float, is_disturbed: bool) -> None:
        self._add(candidate, [candidate.seconds], gain)
        self.work_dir.note(Tried(candidate.recipe.trial, self._cost(), disturbed=is_disturbed))

    def fail(self, candidate: Candidate, kind: Failure, cause: str) -> None:
        """One that passed before is only ruled out for a wrong answer. The rest may be passing."""
        self.failures += 1
        if candidate.task.record_of(candidate) is None:
            self._add(candidate, [], -1)
        elif kind != "wrong":
            warn(f"A stored schedule of {next(iter(candidate.task.calls))} did not run: {cause}")
            return
        self.work_dir.note(Tried(candidate.recipe.trial, self._cost(), kind, cause))

    def _add(self, candidate: Candidate, times: list[float], gain: float) -> None:
        task = candidate.task
        body = encode_body(candidate.sch.trace, times, task.target, task.workload)
        task.add(candidate, self.work_dir.add_record(task.workload, body), gain)
        self._budget.trials_done += 1

    def _cost(self) -> float:
        last, self._stored_at = self._stored_at, self._budget.elapsed
        return round(self._stored_at - last, 3)


def failure_kind(failure: CallFailed) -> Failure:
    return "timeout" if isinstance(failure, CallTimedOut) else "crash"


def _timeout(contest: Contest) -> float:
    """For one check. It follows the best time, or until there is one, the original's."""
    if contest.leader is None:
        return _RUN_SECONDS + 20 * contest.reference_seconds
    return _RUN_SECONDS + 100 * contest.leader.seconds * len(contest.samples)
