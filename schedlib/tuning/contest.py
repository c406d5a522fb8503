"""One place in a module, and the schedules and forms that compete for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from tvm import tirx

from schedlib.analysis.reductions import is_contraction, multiplications
from schedlib.analysis.stages import stages_if_any
from schedlib.pipeline.forms import is_taken
from schedlib.tuning.evidence import Gain
from schedlib.tuning.racing import TURNS_TO_WIN
from schedlib.tuning.replay import Replay, ReplayWriter, Site
from schedlib.tuning.samples import Sizes, evaluate
from schedlib.tuning.task import Candidate, Task
from schedlib.tuning.verification import Sample

_CONTENDERS = 2


@dataclass(eq=False)
class Contest:
    tasks: list[Task]  # the function as it is, and then its other forms
    sizes: list[Sizes] = field(default_factory=list)  # at which it is timed
    samples: list[Sample] = field(default_factory=list)  # at which it is checked
    given: Mapping[int, Any] = field(default_factory=dict)  # arguments, at the first of its sizes
    calls: int = 1  # in one pass of its replay
    is_admitted: bool = False
    champion: Candidate | None = None  # what loading gives
    leader: Candidate | None = None  # what the search takes for the fastest
    # Those that may be faster still, likeliest first, with their gains over it in each turn so far.
    contenders: dict[Candidate, np.ndarray] = field(default_factory=dict)
    seconds: float = 0  # of the leader in one pass, as it was last timed
    reference_seconds: float = 0

    @property
    def name(self) -> str:
        return next(iter(self.tasks[0].calls))

    @property
    def has_challenger(self) -> bool:
        return self.champion is not None and self.leader is not self.champion

    def heat(self, *candidates: Candidate) -> list[Candidate]:
        return list(dict.fromkeys(filter(None, [self.leader, *self.contenders, *candidates])))

    def weigh(self, turns: dict[Candidate, np.ndarray]) -> None:
        """On a noisy machine one race decides little, so the undecided run again in the next."""
        pooled = {c: np.append(self.contenders.get(c, []), new) for c, new in turns.items()}
        gains = {candidate: Gain.over(own) for candidate, own in pooled.items()}
        order = sorted(gains, key=lambda c: gains[c].error / 2 - gains[c].mean)
        sure = [c for c in order if gains[c].is_certain and len(pooled[c]) >= TURNS_TO_WIN]
        lead = gains[sure[0]].mean if sure else 0
        self.leader = sure[0] if sure else self.leader
        others = {c: pooled[c] - lead for c in order if c is not self.leader}
        hopes = [c for c, own in others.items() if Gain.over(own).is_possible]
        self.contenders = {c: others[c] for c in hopes[:_CONTENDERS]}

    @property
    def favourite(self) -> Candidate | None:
        """The best guess at the fastest."""
        likely = (c for c, turns in self.contenders.items() if Gain.over(turns).is_likely)
        return next(likely, self.leader)

    def close(self) -> None:
        self.leader, self.contenders = self.favourite, {}

    def first_entrants(self) -> list[Candidate]:
        """What `compile` would take, then each form's default, best record and best hope."""
        entrants: dict[str, Candidate | None] = {}
        for task in dict.fromkeys([self._loaded_task(), *self.tasks]):
            journal, standing = task.work_dir.journal, task.standing
            hopes = sorted(filter(journal.is_unconfirmed, standing), key=lambda r: r.seconds or 0)
            default = task.record_of(task.baseline)
            entrants |= {record.trial: task.revived(record) for record in standing[:1]}
            if default is None or journal.seconds(default):
                entrants[task.baseline.recipe.trial] = task.baseline
            entrants |= {r.trial: task.revived(r) for r in hopes[:1] if r.trial not in entrants}
        return list(filter(None, entrants.values()))

    def _loaded_task(self) -> Task:
        """Once every form has a record."""
        direct, *forms = self.tasks
        journal = direct.work_dir.journal
        rival = next(map(journal.seconds, direct.standing), None)
        for task in forms:
            best = next(iter(task.standing), None)
            if is_taken(journal, best, rival, task.pays) if best else task.pays:
                return task
        return direct

    @cached_property
    def multiply_adds(self) -> dict[Task, int]:
        """In float32, in one call; 0 if that depends on the sizes."""
        sizes, *others = self.sizes
        return {t: 0 if others else _multiply_adds(t.subject.func, sizes) for t in self.tasks}


def _multiply_adds(func: tirx.PrimFunc, sizes: Sizes) -> int:
    return sum(
        multiplications(stage) * math.prod(evaluate(axis.extent, sizes) for axis in stage.axes)
        for stage in stages_if_any(func)
        if is_contraction(stage) and stage.writes[0].dtype == "float32"
    )


@dataclass(eq=False)
class Course:
    """Contests that are timed together: a model's, or one alone."""

    contests: list[Contest]
    passes: list[list[Site]] | None  # None for one alone
    rotated_bytes: int  # that pass through the cache before a weight is read again; 0 if hot
    loading_seconds: float = 0.2  # before its latest race could start

    def __post_init__(self) -> None:
        self._writer = ReplayWriter()
        self._replays: dict[tuple[Contest, ...], Replay] = {}

    @property
    def running(self) -> list[Contest]:
        return [contest for contest in self.contests if contest.leader]

    @property
    def replay(self) -> Replay:
        if (key := tuple(self.running)) not in self._replays:
            self._replays = {key: self._write()}
        return self._replays[key]

    def _write(self) -> Replay:
        forms = {c: {task.key: task.subject for task in c.tasks} for c in self.running}
        if self.passes is None:
            ((contest, subjects),) = forms.items()
            return self._writer.alone(subjects, contest.sizes, self.rotated_bytes, contest.given)
        by_name = {name: forms[contest] for contest in forms for name in contest.tasks[0].calls}
        return self._writer.model(self.passes, by_name, self.rotated_bytes)
