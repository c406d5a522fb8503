"""One distinct function of a module: its candidates, and what is known of them."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgspec
from tvm.s_tir import Schedule, ScheduleError

from schedlib.base.errors import FAULTS, DoesNotFit, OverLimit, cause_of
from schedlib.base.options import GENERIC
from schedlib.database.records import Record, trace_json
from schedlib.database.workloads import Workload
from schedlib.pipeline.outcomes import Loader, Subject
from schedlib.pipeline.ranges import with_ranges
from schedlib.rules.recipe import Recipe, ScheduleRun, new_schedule, run_scheduler, sign
from schedlib.rules.size_ranges import RangeSchedule, StoredRange
from schedlib.schedules.knobs import Knobs, SearchSpace, Value, Values
from schedlib.target.resolve import target_key
from schedlib.tuning.builder import Library
from schedlib.tuning.neighbours import Experience, Move, moves_from
from schedlib.tuning.search import GenericSearch, KnobSearch, Proposal, Search
from schedlib.tuning.verification import Reference

# After this many batches with nothing new in them, a space counts as used up.
_DRY_BATCHES = 6
_NEIGHBOURS = 2


@dataclass(eq=False)
class Candidate:
    task: "Task"
    sch: Schedule
    recipe: Recipe
    proposal: Proposal
    space: SearchSpace | None = None  # around its own knobs
    ranges: Sequence[RangeSchedule] = ()
    move: Move | None = None
    library: Library | None = None
    seconds: float = 0  # of one call, on the scale of this run's other candidates

    @property
    def entrant(self) -> tuple[str, Library]:
        assert self.library is not None
        return self.task.key, self.library


@dataclass(eq=False)
class Task:
    workload: Workload
    subject: Subject
    default: ScheduleRun | None  # None if no schedule fits
    loader: Loader
    pinned: Values
    generic: bool
    seed: int
    data: str = ""  # a digest of the user's arrays, if they decide how much work it has
    timed_sizes: Sequence[int] = ()  # products of its symbols

    calls: dict[str, int] = field(default_factory=dict)  # of each function that is this task
    pays: bool = False  # If it is another form: whether that is taken until a final says.
    reference: Reference | None = None
    problem: str = ""  # why it turned out that it cannot be tuned
    errors: list[str] = field(default_factory=list)  # that stopped its schedule, for some knobs
    best: Candidate | None = None  # which the search steps from
    trials: int = 0
    trials_since_gain: int = 0
    is_exhausted: bool = False

    def __post_init__(self) -> None:
        self.work_dir, self.target = self.loader.work_dir, self.loader.target
        self.constants = self.subject.constants
        self.key = f"{self.workload.digest} {self.constants}"
        found = self.work_dir.records_for(self.workload.func, target_key(self.target))
        self.records = [record for record in found if record.constants == self.constants]
        notes = self.work_dir.journal.trials
        spoilt = {trial for trial, tried in notes.items() if tried.disturbed}  # It gets another go.
        self._stored = {r.trial: r for r in self.records if r.trial not in spoilt}
        # None for a trial that failed, or is on its way.
        self._times = {trial: record.seconds for trial, record in self._stored.items()}
        # Running a schedule again only to recognize it is slow.
        self._trials_by_knobs: dict[frozenset[tuple[str, Value]], str] = {}
        self._gains: dict[tuple[str, Value], float] = {}  # of each move, when it was last made
        self._search: Search | None = None
        self._proposed: list[Proposal] = []
        self._unlearned: list[tuple[Proposal, float | None]] = []
        self.default = self.default and self._with_ranges(self.default, {})
        self.baseline = self._baseline()

    @property
    def eligible(self) -> list[Record]:
        """The records that this call could have made, given its schedule and its pinned knobs."""

        def suits(record: Record) -> bool:
            if record.trial == self.baseline.recipe.trial:
                return True
            if record.schedule != (GENERIC if self.generic else self.baseline.recipe.schedule):
                return False
            knobs = record.recipe.knobs if record.recipe else {}
            return all(knobs.get(name, value) == value for name, value in self.pinned.items())

        return [record for record in self.records if suits(record)]

    @property
    def standing(self) -> list[Record]:
        """Its valid records of this tuner's, with the one that loads first."""
        return [record for record in self.work_dir.journal.rank(self.eligible) if record.trial]

    def record_of(self, candidate: Candidate) -> Record | None:
        return self._stored.get(candidate.recipe.trial)

    def revived(self, record: Record) -> Candidate | None:
        """A candidate of an earlier run."""
        if record.trial == self.baseline.recipe.trial:
            return self.baseline
        if record.recipe is None or (sch := self.work_dir.replay(record)) is None:
            return None
        defaults = self.baseline.recipe.knobs
        changed = {n: value for n, value in record.recipe.knobs.items() if defaults.get(n) != value}
        again = None if self.generic else self._realize(Proposal(record.recipe.knobs))
        space = again.space if again else None
        ranges = self.work_dir.replay_ranges(record)
        return Candidate(self, sch, record.recipe, Proposal(changed), space, ranges)

    def candidates(self, experience: Experience) -> Iterator[Candidate]:
        """Schedules that no run has measured, likeliest first. It ends if the space does."""
        try:
            yield from self._steps(experience) if not self.generic else ()
            yield from self._evolved()
        except RuntimeError as error:
            if not self.generic:
                raise
            self.problem = f"the generic space fails on it: {cause_of(error)}"
        self.is_exhausted = True

    def add(self, candidate: Candidate, record: Record, gain: float) -> None:
        self.records.append(record)
        self._stored[record.trial], self._times[record.trial] = record, record.seconds
        self.trials, self.trials_since_gain = self.trials + 1, self.trials_since_gain + 1
        if candidate.move:
            self._gains[candidate.move.knob, candidate.move.value] = gain
        if self._search:
            whole = replace(candidate.proposal, values=candidate.recipe.knobs)
            self._unlearned.append((whole, record.seconds))

    def improve_to(self, candidate: Candidate) -> None:
        if candidate is not self.best:
            self.best, self.trials_since_gain = candidate, 0

    def _steps(self, experience: Experience) -> Iterator[Candidate]:
        """What won for similar shapes, and then single moves from the best so far."""
        yield from filter(None, map(self._fresh, map(Proposal, self._neighbours_knobs())))
        start = self.best or self.baseline
        if start.space is None:
            return

        def promise(move: Move) -> float:
            return self._gains.get((move.knob, move.value), 0) or experience.promise(move)

        # Past a start that is outside the limits, such as a pinned one, they say nothing.
        is_limited = start.space.is_within_limits
        for move in sorted(moves_from(start.space), key=promise, reverse=True):
            if promise(move) > 0:
                proposals = map(Proposal, move.after(start.proposal.values, start.space))
                made = (self._fresh(proposal, is_limited) for proposal in proposals)
                if candidate := next(filter(None, made), None):
                    self._gains[move.knob, move.value] = -1  # until it is measured
                    yield replace(candidate, move=move)

    def _evolved(self) -> Iterator[Candidate]:
        search, dry = self._search or self._start_search(), 0
        while dry < _DRY_BATCHES:
            if not self._proposed:
                search.learn(self._unlearned)
                self._unlearned, self._proposed, dry = [], search.propose(), dry + 1
            while self._proposed:
                if candidate := self._fresh(proposal := self._proposed.pop(0)):
                    dry = 0
                    yield candidate
                elif not proposal.sch:
                    trial = self._trials_by_knobs[frozenset(proposal.values.items())]
                    self._unlearned.append((proposal, self._times.get(trial)))

    def _fresh(self, proposal: Proposal, is_limited: bool = False) -> Candidate | None:
        knobs = frozenset(proposal.values.items())
        if knobs in self._trials_by_knobs and proposal.sch is None:
            return None
        candidate = self._realize(proposal)
        self._trials_by_knobs[knobs] = trial = candidate.recipe.trial if candidate else ""
        if candidate is None or trial in self._times or trial == self.baseline.recipe.trial:
            return None
        if is_limited and candidate.space and not candidate.space.is_within_limits:
            return None
        self._times[trial] = None
        return candidate

    def _baseline(self) -> Candidate:
        if self.default is None:
            sch = new_schedule(self.workload.func)
            return self._candidate(sch, Recipe(GENERIC, default=True), Proposal({}), None)
        run = self.default
        recipe = msgspec.structs.replace(run.recipe, default=True)
        return self._candidate(run.sch, recipe, Proposal({}), run.space, run.ranges)

    def _with_ranges(self, run: ScheduleRun, proposed: Values) -> ScheduleRun:
        """Knobs that a user has pinned are for every size."""
        return run if self.pinned else with_ranges(run, self.target, proposed, self.timed_sizes)

    def _start_search(self) -> Search:
        """It is taught all that has been measured."""
        seed = (self.seed + len(self.records)) % (2**31 - 2) + 1
        if self.generic or self.default is None:
            self._search = GenericSearch(self.workload.func, self.target, seed)
        else:
            self._search = KnobSearch(self.default.space, self.target, seed)
            recipes = [(r.recipe, r.seconds) for r in self.eligible if r.recipe]
            self._unlearned = [(Proposal(recipe.knobs), seconds) for recipe, seconds in recipes]
        return self._search

    def _neighbours_knobs(self) -> list[Values]:
        """The best knobs of the tuned functions whose shapes are nearest to ours."""
        target, found = target_key(self.target), []
        for group in self.work_dir.groups():
            distance = _distance(self.workload, group[0].workload)
            if group[0].target == target and group[0] not in self.records and distance < math.inf:
                recipes = [r.recipe for r in self.work_dir.journal.rank(group) if r.recipe]
                same = [r for r in recipes if r.schedule == self.baseline.recipe.schedule]
                found += [(distance, recipe.knobs) for recipe in same[:1] if not recipe.default]
        return [knobs for _, knobs in sorted(found, key=lambda pair: pair[0])[:_NEIGHBOURS]]

    def _realize(self, proposal: Proposal) -> Candidate | None:
        if proposal.sch is not None:
            return self._candidate(proposal.sch, Recipe(GENERIC), proposal, None)
        assert self.default is not None
        knobs = Knobs(self.target, self.pinned, proposal.values)
        try:
            attempt = run_scheduler(self.default.scheduler, self.default.func, knobs)
            attempt = self._with_ranges(attempt, proposal.values)
        except (DoesNotFit, OverLimit, ScheduleError):
            return None  # These knobs are no part of the space.
        except FAULTS as error:
            if not self.default.scheduler.is_builtin:
                raise
            self.errors.append(cause_of(error))
            return None
        return self._candidate(attempt.sch, attempt.recipe, proposal, attempt.space, attempt.ranges)

    def _candidate(
        self,
        sch: Schedule,
        recipe: Recipe,
        proposal: Proposal,
        space: SearchSpace | None,
        ranges: Sequence[RangeSchedule] = (),
    ) -> Candidate:
        """A trial is named by its steps, since different knobs often come to the same ones."""
        facts = [self.workload.digest, target_key(self.target), self.constants, recipe.schedule]
        facts += [self.data] if self.data else []
        stored = [
            StoredRange(own.sizes, own.knobs, json.dumps(trace_json(own.sch.trace)), own.is_static)
            for own in ranges
        ]
        facts += [[str(own.sizes), own.trace] for own in stored]
        text = json.dumps([*facts, trace_json(sch.trace)])
        trial = hashlib.sha256(text.encode()).hexdigest()[:16]
        form = self.subject.form.name if self.subject.form else ""
        recipe = msgspec.structs.replace(recipe, constants=self.constants, provisional=True)
        names = {"form": form, "workload": self.workload.digest, "trial": trial, "ranges": stored}
        sign(sch, recipe := msgspec.structs.replace(recipe, **names))
        return Candidate(self, sch, recipe, proposal, space, ranges)


def _distance(left: Workload, right: Workload) -> float:
    def layout(workload: Workload) -> list[tuple[str, int]]:
        return [(dtype, len(shape)) for dtype, shape in workload.signature]

    if layout(left) != layout(right):
        return math.inf
    sizes = [[n or 1 for _, shape in w.signature for n in shape] for w in (left, right)]
    return sum(abs(math.log(a / b)) for a, b in zip(*sizes, strict=True))
