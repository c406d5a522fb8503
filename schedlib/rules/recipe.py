"""Running schedulers on a function, and the note of it that each trace carries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
from tvm import ir, tirx
from tvm.s_tir import SBlockRealize, Schedule
from tvm.target import Target

from schedlib.analysis.stages import obstacle_to_scheduling
from schedlib.base import marks
from schedlib.base.errors import FAULTS, DoesNotFit, OverLimit, cause_of
from schedlib.canonical import respell
from schedlib.rules.registry import INTERNAL_KNOBS, Scheduler, plain_scheduler
from schedlib.rules.size_ranges import RangeSchedule, StoredRange, is_range_knob
from schedlib.schedules.knobs import Knobs, SearchSpace, Value, Values
from schedlib.schedules.program import function_of, root_block


class Recipe(msgspec.Struct, omit_defaults=True):
    """How a trace was made. Stored in traces, so it is part of the work dir format."""

    schedule: str
    knobs: dict[str, Value] = {}
    constants: list[int] = []  # parameters whose packing was left out of the timing
    default: bool = False
    any_graph: bool = False  # A stock tuner, which chooses no forms, made it from our space.
    # The tuner sets the rest. The last two tie a record to its workload and its journal entries.
    provisional: bool = False  # It is loaded in the default's place only once it has won a final.
    form: str = ""
    ranges: list[StoredRange] = []  # of an open size, each with a trace of its own
    workload: str = ""
    trial: str = ""

    @property
    def shown_knobs(self) -> dict[str, Value]:
        hidden = {*INTERNAL_KNOBS, *filter(is_range_knob, self.knobs)}
        return {name: value for name, value in self.knobs.items() if name not in hidden}


@dataclass(frozen=True)
class ScheduleRun:
    func: tirx.PrimFunc  # what the trace starts from
    sch: Schedule
    scheduler: Scheduler
    recipe: Recipe
    space: SearchSpace
    note: str = ""
    ranges: tuple[RangeSchedule, ...] = ()


def new_schedule(func: tirx.PrimFunc, seed: int = 1) -> Schedule:
    sch = Schedule(ir.IRModule({"main": func}), seed=seed, error_render_level="fast")
    sch.work_on("main")
    return sch


def with_constants(func: tirx.PrimFunc, constants: Sequence[int]) -> tirx.PrimFunc:
    return func.with_attr(marks.CONSTANTS, list(constants)) if constants else func


def run_scheduler(
    scheduler: Scheduler, subject: tirx.PrimFunc | Schedule, knobs: Knobs
) -> ScheduleRun:
    sch = subject if isinstance(subject, Schedule) else new_schedule(subject)
    func = function_of(sch)
    constants = [int(i) for i in func.attrs.get(marks.CONSTANTS, [])]
    name = scheduler.apply(sch, knobs)
    space = SearchSpace.of(knobs)
    return ScheduleRun(func, sch, scheduler, Recipe(name, space.answers, constants), space)


def sign(sch: Schedule, recipe: Recipe) -> None:
    sch.annotate(root_block(sch), marks.RECIPE, msgspec.json.encode(recipe).decode())


def first_fit(
    schedulers: Sequence[Scheduler],
    func: tirx.PrimFunc,
    target: Target,
    pinned: Values,
    may_respell: bool = True,
) -> ScheduleRun:
    """The default schedule of the first scheduler that fits. Raises `DoesNotFit` if none does.

    A user's scheduler sees the function as it is, and a built-in one sees its canonical spelling.
    """

    def attempt(scheduler: Scheduler) -> ScheduleRun:
        spelled = respell(func) if scheduler.is_builtin and may_respell else func
        if not isinstance(spelled.body, SBlockRealize):
            raise DoesNotFit(obstacle_to_scheduling(func))
        return run_scheduler(scheduler, spelled, Knobs(target, pinned))

    for scheduler in schedulers[:-1]:
        try:
            return attempt(scheduler)
        except DoesNotFit:
            continue
    if not schedulers[-1].is_builtin:
        return attempt(schedulers[-1])  # A bug in a user's schedule is theirs to see.
    try:
        return attempt(schedulers[-1])
    except OverLimit as error:
        if pinned:
            raise
        cause = f"its default schedule is too large for this chip. {error}".rstrip(".")
    except FAULTS as error:
        cause = f"an error stopped its schedule: {cause_of(error)}"
    try:
        return replace(attempt(plain_scheduler()), note=cause)
    except FAULTS as error:
        raise DoesNotFit(cause) from error
