"""One distinct function of a module: its candidates, and what is known of them."""

import hashlib
import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from tvm import ir
from tvm.s_tir import Schedule, ScheduleError

from schedlib.base.errors import TVM_ERRORS, DoesNotFit, OverLimit, summarize
from schedlib.base.options import GENERIC
from schedlib.database.records import Record, trace_json
from schedlib.database.workloads import Workload
from schedlib.pipeline.outcomes import Loader, Subject
from schedlib.rules.recipe import Recipe, ScheduleRun, new_schedule, run_scheduler, sign
from schedlib.schedules.knobs import Knobs, Values
from schedlib.target.resolve import target_key
from schedlib.tuning.builder import Library
from schedlib.tuning.device import Baseline
from schedlib.tuning.harness import Harness
from schedlib.tuning.search import BATCH, GenericSearch, KnobSearch, Proposal, Search
from schedlib.tuning.verification import Reference, compute_reference
from schedlib.tuning.workers import CallFailed, Worker

# After this many batches with nothing new in them, a space counts as used up.
_DRY_BATCHES = 6
_NEIGHBOURS = 3
_REFERENCE_SECONDS = 900
_RUN_SECONDS = 5


@dataclass(eq=False)
class Candidate:
    task: "Task"
    sch: Schedule
    recipe: Recipe
    proposal: Proposal
    library: Library | None = None


@dataclass(eq=False)
class Task:
    workload: Workload
    subject: Subject
    default: ScheduleRun | None  # None if no schedule fits
    loader: Loader
    pinned: Values
    generic: bool
    seed: int

    calls: dict[str, int] = field(default_factory=dict)  # of each function that is this task
    reference: Reference | None = None
    reference_seconds: float = 0
    problem: str = ""  # why it turned out that it cannot be tuned
    errors: list[str] = field(default_factory=list)  # that stopped its schedule, for some knobs
    spent: float = 0
    batches_since_gain: int = 0
    is_exhausted: bool = False
    has_news: bool = False
    libraries: dict[str, Library] = field(default_factory=dict)  # of likely finalists, by trial

    def __post_init__(self) -> None:
        self.work_dir, self.target = self.loader.work_dir, self.loader.target
        self.constants = self.subject.constants
        found = self.work_dir.records_for(self.workload.func, target_key(self.target))
        self.records = [record for record in found if record.constants == self.constants]
        self._times = {r.trial: r.seconds for r in self.records}
        # A long search forgets, and running a schedule again only to recognize it is slow.
        self._times_by_knobs: dict[tuple[object, ...], float | None] = {}
        self._search: Search | None = None
        self._unlearned: list[tuple[Proposal, float | None]] = []
        self.baseline = self._baseline()
        self.best_seconds = min(filter(None, (r.seconds for r in self.eligible)), default=None)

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
    def default_seconds(self) -> float | None:
        return self._times.get(self.baseline.recipe.trial)

    @property
    def timed_baseline(self) -> Baseline | None:
        library = self.libraries.get(self.baseline.recipe.trial)
        return Baseline(library, self.default_seconds) if library and self.default_seconds else None

    @property
    def weight(self) -> float:
        """The time that one run of the model spends here."""
        return sum(self.calls.values()) * (self.best_seconds or 0)

    @property
    def timeout(self) -> float:
        """For one trial. It follows the best time, or until there is one, the original's."""
        return _RUN_SECONDS + (100 * (self.best_seconds or 0) or 20 * self.reference_seconds)

    def is_measured(self, candidate: Candidate) -> bool:
        return candidate.recipe.trial in self._times

    def next_candidates(self, count: int) -> Iterator[Candidate]:
        """Up to `count` schedules that no run has measured, each as soon as it is made."""
        try:
            yield from self._fresh_candidates(count)
        except RuntimeError as error:
            if not self.generic:
                raise
            self.problem = f"the generic space fails on it: {summarize(error)}"

    def add(self, candidate: Candidate, record: Record) -> None:
        self.records.append(record)
        self._times[record.trial] = record.seconds
        self.has_news = True
        if self._search:
            self._learn(candidate.proposal, record.seconds)
        if record.seconds and record.seconds < (self.best_seconds or math.inf):
            if record.seconds < 0.98 * (self.best_seconds or math.inf):
                self.batches_since_gain = 0
            self.best_seconds = record.seconds

    def _fresh_candidates(self, count: int) -> Iterator[Candidate]:
        proposals = [] if self._search else self._start_search()
        assert self._search is not None
        fresh: set[str] = set()
        for _ in range(_DRY_BATCHES):
            self._search.learn(self._unlearned)
            self._unlearned = []
            for proposal in proposals + self._search.propose():
                if len(fresh) == count:
                    break
                knobs = tuple(proposal.values.items())
                if knobs in self._times_by_knobs:
                    self._unlearned.append((proposal, self._times_by_knobs[knobs]))
                elif (candidate := self._realize(proposal)) is None or self.is_measured(candidate):
                    seconds = self._times[candidate.recipe.trial] if candidate else None
                    self._learn(proposal, seconds)
                elif candidate.recipe.trial not in fresh:
                    fresh.add(candidate.recipe.trial)
                    yield candidate
            proposals = []
            if len(fresh) >= min(count, BATCH // 2):
                break
        self.is_exhausted = not fresh

    def _learn(self, proposal: Proposal, seconds: float | None) -> None:
        self._unlearned.append((proposal, seconds))
        if proposal.values:
            self._times_by_knobs[tuple(proposal.values.items())] = seconds

    def _baseline(self) -> Candidate:
        if self.default is None:
            sch, recipe = new_schedule(self.workload.func), Recipe(GENERIC)
        else:
            sch, recipe = self.default.sch, self.default.recipe
        recipe = msgspec.structs.replace(recipe, default=True)
        return self._candidate(sch, recipe, Proposal(recipe.knobs))

    def _start_search(self) -> list[Proposal]:
        """Teach a new search what earlier runs found, and return the knobs to try first."""
        seed = (self.seed + len(self.records)) % (2**31 - 2) + 1
        if self.generic or self.default is None:
            self._search = GenericSearch(self.workload.func, self.target, seed)
            return []
        self._search = KnobSearch(self.default.space, self.target, seed)
        for record in self.eligible:
            if record.recipe:
                self._learn(Proposal(record.recipe.knobs), record.seconds)
        return [Proposal(values) for values in self._neighbours_knobs()]

    def _neighbours_knobs(self) -> list[Values]:
        """The best knobs of the tuned functions whose shapes are nearest to ours."""
        target, found = target_key(self.target), []
        for group in self.work_dir.groups():
            distance = _distance(self.workload, group[0].workload)
            if group[0].target == target and group[0] not in self.records and distance < math.inf:
                recipes = [r.recipe for r in self.work_dir.journal.rank(group) if r.recipe]
                same = [r for r in recipes if r.schedule == self.baseline.recipe.schedule]
                found += [(distance, recipe.knobs) for recipe in same[:1]]
        return [knobs for _, knobs in sorted(found, key=lambda pair: pair[0])[:_NEIGHBOURS]]

    def _realize(self, proposal: Proposal) -> Candidate | None:
        if proposal.sch is not None:
            return self._candidate(proposal.sch, Recipe(GENERIC), proposal)
        assert self.default is not None
        knobs = Knobs(self.target, self.pinned, proposal.values)
        try:
            attempt = run_scheduler(self.default.scheduler, self.default.func, knobs)
        except (DoesNotFit, OverLimit, ScheduleError):
            return None  # These knobs are no part of the space.
        except TVM_ERRORS as error:
            if not self.default.scheduler.is_builtin:
                raise
            self.errors.append(summarize(error))
            return None
        return self._candidate(attempt.sch, attempt.recipe, proposal)

    def _candidate(self, sch: Schedule, recipe: Recipe, proposal: Proposal) -> Candidate:
        """A trial is named by its steps, since different knobs often come to the same ones."""
        facts = [self.workload.digest, target_key(self.target), self.constants, recipe.schedule]
        text = json.dumps([*facts, trace_json(sch.trace)])
        trial = hashlib.sha256(text.encode()).hexdigest()[:16]
        form = self.subject.form.name if self.subject.form else ""
        recipe = msgspec.structs.replace(
            recipe, constants=self.constants, form=form, workload=self.workload.digest, trial=trial
        )
        sign(sch, recipe)
        return Candidate(self, sch, recipe, proposal)


def prepare_references(tasks: set[Task], harness: Harness) -> None:
    def prepare(worker: Worker, task: Task) -> None:
        worker.wait_until_ready()
        start = time.monotonic()
        original = ir.save_json(task.subject.original)
        try:
            reference = worker.call(compute_reference, original, timeout=_REFERENCE_SECONDS)
            task.reference = reference.converted(task.subject.converters)
        except CallFailed as failure:
            task.problem = f"the original function does not run: {failure}"
        task.reference_seconds = time.monotonic() - start

    waiting = [task for task in tasks if task.reference is None and not task.problem]
    list(harness.builders.map(prepare, waiting))


def _distance(left: Workload, right: Workload) -> float:
    def layout(workload: Workload) -> list[tuple[str, int]]:
        return [(dtype, len(shape)) for dtype, shape in workload.signature]

    if layout(left) != layout(right):
        return math.inf
    sizes = [[n or 1 for _, shape in w.signature for n in shape] for w in (left, right)]
    return sum(abs(math.log(a / b)) for a, b in zip(*sizes, strict=True))
