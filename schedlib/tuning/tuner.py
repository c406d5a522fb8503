"""The tuning loop: rounds of candidates where the time is, and then the finals."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from schedlib.base.errors import warn
from schedlib.database.journal import Final
from schedlib.database.work_dir import WorkDir
from schedlib.target.resolve import is_cpu
from schedlib.tuning.budget import Budget, OutOfTime
from schedlib.tuning.contest import Contest, Course
from schedlib.tuning.finals import hold_finals, shortest_finals
from schedlib.tuning.harness import Harness
from schedlib.tuning.neighbours import Experience
from schedlib.tuning.peak import measure_peak
from schedlib.tuning.progress import Progress
from schedlib.tuning.racing import Race
from schedlib.tuning.search import BATCH
from schedlib.tuning.task import Candidate, Task
from schedlib.tuning.trials import Entry, Heats, Trials, failure_kind
from schedlib.tuning.workers import CallFailed

# With no budget given: this long for each distinct function, within these limits.
_DEFAULT_SECONDS_EACH, _FEWEST_SECONDS, _MOST_SECONDS = 15, 45, 300
# Shares of the time: for defaults while there is anything to search, for a round's race against
# its builds, and for the finals.
_DEFAULTS_SHARE, _RACE_SHARE, _FINALS_SHARE = 0.4, 0.7, 0.15
# Shares of a model's time below which a function is not searched; the generic space is slow.
_NEGLIGIBLE, _NEGLIGIBLE_FOR_GENERIC = 0.002, 0.02
_AT_THE_LIMIT = 0.97  # of the device's peak
_WORTH_A_PEAK = 10**7  # multiply-adds
_PATIENCE = 48  # trials with no gain
_CLOSE_FORM = 1.1  # A form that is further behind is not searched.
_HOPELESS, _LATENCY_SECONDS = 10, 0.05  # A first run so much slower than the leader is not raced.
_ENTRANTS_IN_A_MODEL = 4  # for one function in a round, since each adds a pass to every turn


class Tuner:
    def __init__(
        self,
        courses: list[Course],
        harness: Harness,
        work_dir: WorkDir,
        budget: Budget,
        progress: Progress,
    ):
        self._courses, self._budget, self._progress = courses, budget, progress
        self._contests = [contest for course in courses for contest in course.contests]
        self._trials, self._experience = Trials(harness, work_dir, budget), Experience()
        self._batch = max(BATCH, len(harness.builders.workers), 2 * harness.runner.width)
        self._trial_seconds, self._admission_seconds = 0.3, 0.5  # the latest costs, all told
        self._on_defaults = self._on_search = 0.0

    def run(self) -> None:
        wanted = _DEFAULT_SECONDS_EACH * len(self._contests)
        self._budget.default_to(min(max(wanted, _FEWEST_SECONDS), _MOST_SECONDS))
        with suppress(OutOfTime):
            while not self._budget.is_spent and self._next_round():
                self._show()
        for contest in self._contests:
            contest.close()
        verdicts: list[str] = []
        with suppress(OutOfTime):
            seconds = min(self._finals_seconds, self._budget.seconds_left)
            verdicts.extend(hold_finals(self._courses, self._trials, seconds))
        if self._trials.disturbed_races > self._trials.races / 2:
            warn(
                "The device was busy with other work, so its times cannot be trusted, and no "
                "schedule won on them. Tune again when it is idle."
            )
        self._progress.conclude(verdicts)

    @property
    def _finals_seconds(self) -> float:
        share = _FINALS_SHARE * min(self._budget.seconds, 2 * self._budget.elapsed)
        return max(share, shortest_finals(self._courses))

    def _next_round(self) -> bool:
        """Defaults come first, heaviest first, unless they would leave no time for a search."""
        waiting = [contest for contest in self._contests if not contest.is_admitted]
        start, left = self._budget.elapsed, self._budget.seconds_left - self._finals_seconds
        for_defaults = _DEFAULTS_SHARE * (left + self._on_defaults + self._on_search)
        affordable = (for_defaults - self._on_defaults) / self._admission_seconds
        has_begun = any(contest.leader for contest in self._contests)
        if not (waiting and affordable >= 1) and (tasks := self._open_tasks()):
            count = min(left / self._trial_seconds, self._budget.trials_left)
            if count >= 1:
                self._search(tasks, int(min(count, max(self._batch, len(tasks)))))
                self._on_search += self._budget.elapsed - start
                return True
        if affordable < 1:
            affordable = max(left / self._admission_seconds, not has_begun)
        if not (batch := waiting[: int(min(affordable, 4 * self._batch))]):
            return False
        self._admit(batch)
        self._admission_seconds = (self._budget.elapsed - start) / len(batch)
        self._on_defaults += self._budget.elapsed - start
        return True

    def _admit(self, contests: list[Contest]) -> None:
        """Measure their defaults, beside what earlier runs have left."""
        entries, new = [], 0
        for contest in contests:
            if new < self._budget.trials_left:
                contest.is_admitted = True
                for candidate in contest.first_entrants():
                    is_new = candidate.task.record_of(candidate) is None
                    if not is_new or (new := new + 1) <= self._budget.trials_left:
                        entries.append((contest, candidate))
        self._trials.prepare_references(dict.fromkeys(contest for contest, _ in entries))
        self._round((contest, c) for contest, c in entries if c.task.reference)

    def _open_tasks(self) -> dict[Task, tuple[Contest, float]]:
        """With the seconds that each might yet save in one run of the module."""
        total, found = sum(contest.seconds for contest in self._contests), {}
        for contest in self._contests:
            for task in contest.tasks:
                if not task.reference or task.problem or task.is_exhausted:
                    continue
                least = _NEGLIGIBLE if task.default else _NEGLIGIBLE_FOR_GENERIC
                is_large = not self._course_of(contest).passes or contest.seconds >= least * total
                if task.trials_since_gain >= _PATIENCE:
                    continue
                if contest.leader is None:  # Other knobs may work where the default did not.
                    found[task] = contest, total or 1
                elif is_large and (room := self._room(contest, task)) > 0:
                    found[task] = contest, contest.seconds * room
        return found

    def _room(self, contest: Contest, task: Task) -> float:
        """The share of a function's time that a search of one form might save."""
        if not (task.best and contest.leader):
            return 0
        if task.best.seconds > _CLOSE_FORM * contest.leader.seconds:
            return 0
        work = contest.multiply_adds[task]
        use = work / task.best.seconds / self._peak if work >= _WORTH_A_PEAK else 0
        return min(_AT_THE_LIMIT - use, 0.3) / (1 if task is contest.leader.task else 2)

    @cached_property
    def _peak(self) -> float:
        target = self._contests[0].tasks[0].target
        try:
            return measure_peak(self._trials.harness, target) if is_cpu(target) else math.inf
        except CallFailed as failure:
            warn(f"The device's peak could not be measured, so no function is skipped: {failure}")
            return math.inf

    def _search(self, tasks: dict[Task, tuple[Contest, float]], count: int) -> None:
        start, done = self._budget.elapsed, self._budget.trials_done
        self._round(self._proposals(tasks, count))
        if done := self._budget.trials_done - done:
            self._trial_seconds = (self._budget.elapsed - start) / done

    def _proposals(self, tasks: dict[Task, tuple[Contest, float]], count: int) -> Iterator[Entry]:
        """Trials go to each function in proportion to what it might save, while it gains."""
        sources = {task: task.candidates(self._experience) for task in tasks}
        most = max(_ENTRANTS_IN_A_MODEL, -(-count // len(tasks)))

        def place(index: int, task: Task, made: int) -> tuple[float, int, Task, int]:
            tried = 2 + task.trials + task.trials_since_gain + 2 * made
            return tried / tasks[task][1], index, task, made

        queue = sorted(place(index, task, 0) for index, task in enumerate(tasks))
        while queue and count:
            _, index, task, made = heapq.heappop(queue)
            if candidate := next(sources[task], None):
                yield tasks[task][0], candidate
                count -= 1
                if made + 1 < most:
                    heapq.heappush(queue, place(index, task, made + 1))

    def _round(self, entries: Iterator[Entry]) -> None:
        start, entrants = self._budget.elapsed, defaultdict(list)
        for contest, candidate in self._trials.check(self._trials.build(entries)):
            if contest.leader is None:
                contest.leader = contest.champion = candidate
            elif candidate.seconds > _HOPELESS * contest.leader.seconds + _LATENCY_SECONDS:
                self._keep(candidate, -1, False)
                continue
            entrants[contest].append(candidate)
        if entrants:
            self._race(entrants, _RACE_SHARE * (self._budget.elapsed - start))

    def _race(self, entrants: Heats, seconds: float) -> None:
        courses = dict.fromkeys(map(self._course_of, entrants))
        heats = {
            course: {c: c.heat(*entrants.get(c, [])) for c in course.running} for course in courses
        }
        results = self._trials.race(heats, seconds / max(len(courses), 1), drops=True)
        for course, result in results.items():
            own = {contest: entrants[contest] for contest in course.running if contest in entrants}
            if isinstance(result, Race):
                for index, (contest, heat) in enumerate(heats[course].items()):
                    self._learn(contest, heat, result, index)
            elif course.passes:
                warn(f"Each function is timed alone, as the model fails on made-up data: {result}")
                self._courses.remove(course)
                self._courses += [Course([c], None, course.rotated_bytes) for c in course.contests]
                self._race(own, seconds)
            else:
                for contest, candidates in own.items():
                    for candidate in candidates:
                        self._trials.fail(candidate, failure_kind(result), str(result))
                    if contest.leader in candidates:
                        contest.leader = contest.champion = None
                    contest.contenders = {}

    def _learn(self, contest: Contest, heat: list[Candidate], race: Race, index: int) -> None:
        """A candidate's time is its ratio to the leader, times the leader's: a machine drifts."""
        leader, contest.seconds = heat[0], race.seconds(index)
        record = leader.task.record_of(leader)
        if record and leader.task.data and not leader.task.best:  # It was timed on other data.
            leader.seconds = contest.seconds / contest.calls
            self._trials.work_dir.note(Final(record.trial, {record.trial: leader.seconds}))
        elif record:
            leader.seconds = leader.seconds if leader.task.best else record.seconds or 0
        else:
            leader.seconds = contest.seconds / contest.calls
        leader.task.best = leader.task.best or leader
        self._keep(leader, 0, race.is_disturbed)
        turns = {}
        for entrant, candidate in enumerate(heat[1:], start=1):
            task, seconds = candidate.task, leader.seconds / race.gain(index, entrant).ratio
            candidate.seconds, best = seconds, task.best or candidate
            if candidate not in contest.contenders:
                self._keep(candidate, math.log(best.seconds / seconds), race.is_disturbed)
            if best is candidate or (task is not leader.task and seconds < best.seconds):
                task.improve_to(candidate)
            if not (race.is_disturbed or race.loses_at_a_size(index, entrant)):
                turns[candidate] = race.turns(index, entrant)
        if not race.is_disturbed:
            contest.weigh(turns)
        for candidate in {c.task: c for c in (contest.leader, contest.favourite) if c}.values():
            candidate.task.improve_to(candidate)

    def _keep(self, candidate: Candidate, gain: float, is_disturbed: bool) -> None:
        if candidate.task.record_of(candidate) is None:
            self._trials.store(candidate, gain, is_disturbed)
        if candidate.move and gain:
            self._experience.add(candidate.move, gain)

    def _course_of(self, contest: Contest) -> Course:
        return next(course for course in self._courses if contest in course.contests)

    def _show(self) -> None:
        pairs = [(c.leader, c.champion, c.calls) for c in self._contests if c.leader and c.champion]
        best = sum(leader.seconds * calls for leader, _, calls in pairs)
        before = sum(champion.seconds * calls for _, champion, calls in pairs)
        self._progress.show(best, before, self._trials.failures)
