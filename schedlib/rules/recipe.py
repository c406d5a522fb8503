"""Running rules on a function, and the note of it that each trace carries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
from tvm import ir, tirx
from tvm.s_tir import SBlockRealize, Schedule, ScheduleError
from tvm.target import Target

from schedlib import marks
from schedlib.analysis.stages import obstacle_to_scheduling
from schedlib.errors import DoesNotFit, summarize
from schedlib.rules.families import apply_last_resort
from schedlib.rules.registry import AUTO, Rule
from schedlib.schedules.knobs import Knobs, Questions, Value, Values
from schedlib.schedules.program import function_of, root_block


class Recipe(msgspec.Struct, omit_defaults=True):
    """How a trace was made. Stored in traces, so it is part of the work dir format."""

    schedule: str
    knobs: dict[str, Value] = {}
    constants: list[int] = []  # parameters whose packing was left out of the timing
    default: bool = False
    # The tuner sets these two. They tie a record to its workload and its journal entries.
    workload: str = ""
    trial: str = ""


@dataclass(frozen=True)
class Attempt:
    sch: Schedule
    rule: Rule
    recipe: Recipe
    questions: Questions
    note: str = ""


def new_schedule(func: tirx.PrimFunc, seed: int = 1) -> Schedule:
    sch = Schedule(ir.IRModule({"main": func}), seed=seed, error_render_level="fast")
    sch.work_on("main")
    return sch


def with_constants(func: tirx.PrimFunc, constants: Sequence[int]) -> tirx.PrimFunc:
    return func.with_attr(marks.CONSTANTS, list(constants)) if constants else func


def run_rule(rule: Rule, sch: Schedule, knobs: Knobs) -> Attempt:
    constants = [int(i) for i in function_of(sch).attrs.get(marks.CONSTANTS, [])]
    name = rule.apply(sch, knobs)
    questions = Questions.of(knobs)
    return Attempt(sch, rule, Recipe(name, questions.answers, constants), questions)


def sign(sch: Schedule, recipe: Recipe) -> None:
    sch.annotate(root_block(sch), marks.RECIPE, msgspec.json.encode(recipe).decode())


def first_fit(
    rules: Sequence[Rule], func: tirx.PrimFunc, target: Target, pinned: Values
) -> Attempt:
    """The default schedule of the first rule that fits. Raises `DoesNotFit` if none does."""
    if not isinstance(func.body, SBlockRealize):
        raise DoesNotFit(obstacle_to_scheduling(func))
    for rule in rules[:-1]:
        try:
            return run_rule(rule, new_schedule(func), Knobs(target, pinned))
        except DoesNotFit:
            continue
    try:
        return run_rule(rules[-1], new_schedule(func), Knobs(target, pinned))
    except ScheduleError as error:
        refusal = f"TVM refused a step of its schedule: {summarize(error)}"
    if rules[-1].name != AUTO:
        raise DoesNotFit(refusal)
    try:
        safe = run_rule(Rule(AUTO, apply_last_resort), new_schedule(func), Knobs(target, pinned))
    except ScheduleError as error:
        raise DoesNotFit(refusal) from error
    return replace(safe, note=refusal)
