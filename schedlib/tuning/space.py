"""A schedule's knobs as a MetaSchedule search space.

A `ScheduleFn` runs once and only its trace is resampled, which would freeze every branch and
every computed size in the schedule. So the part of the trace that MetaSchedule resamples holds
nothing but the knobs, and the schedule itself runs again, as a postprocessor, on each draw.
"""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Trace
from tvm.target import Target

from schedlib.base import marks
from schedlib.base.errors import DoesNotFit, OverLimit, warn
from schedlib.rules.recipe import ScheduleRun, first_fit, run_scheduler, sign
from schedlib.rules.registry import Scheduler
from schedlib.schedules.knobs import Knobs, KnobSpec, Value, Values
from schedlib.schedules.program import function_of, root_block

# The odds of changing one, two or three knobs at a time. Tile sizes often help only together.
_KNOBS_A_MUTATION = (0.6, 0.3, 0.1)

# Stock MetaSchedule measures its first hundred draws blindly, so they stay near the default.
_KNOBS_A_DRAW = 1.5
# It asks for 10,000 mutations a batch if they are refused, and each that is made runs the schedule.
_STOCK_WILLINGNESS = 0.02

Step = Callable[[Schedule], bool]
_originals: dict[str, tirx.PrimFunc] = {}  # TVM hands a builder only what a schedule made of them.


def original_of(scheduled: tirx.PrimFunc) -> tirx.PrimFunc:
    """Of a candidate from any other space, the candidate itself."""
    key = scheduled.body.block.annotations.get(marks.ORIGINAL, "")
    return _originals.get(str(key), scheduled)


def schedule_space(
    schedulers: Sequence[Scheduler], target: Target, pinned: Values
) -> ms.space_generator.ScheduleFn:
    """For `ms.tune_tir` and its kind."""

    def default_of(func: tirx.PrimFunc) -> ScheduleRun | None:
        try:
            return first_fit(schedulers, func, target, pinned, may_respell=False)
        except DoesNotFit as reason:
            warn(f"The space leaves a function unscheduled: {reason}.")
            return None

    def schedule(default: ScheduleRun, sch: Schedule, values: Values) -> None:
        recipe = run_scheduler(default.scheduler, sch, Knobs(target, pinned, values)).recipe
        recipe.any_graph = True
        sign(sch, recipe)

    def generate(sch: Schedule) -> None:
        _work_on_only_function(sch)
        if default := default_of(function_of(sch)):
            _unshare(sch)
            key = f"function {tvm_ffi.structural_hash(default.func)}"
            _originals[key] = default.func
            sch.annotate(root_block(sch), marks.ORIGINAL, key)
            sample_knobs(sch, default.space.knobs, default.space.answers, _KNOBS_A_DRAW)
            sch.enter_postproc()
            schedule(default, sch, {})

    def step_for(func: tirx.PrimFunc) -> Step:
        default = default_of(func)
        made: dict[tuple[Value, ...], Trace] = {}  # Most draws come again, and a replay is quicker.

        def step(sch: Schedule) -> bool:
            if default is None:
                return True
            values = sampled_values(sch.trace, default.space.knobs)
            if not default.space.allow(values):
                return False
            try:
                _work_on_only_function(sch)
                if (key := tuple(values.values())) in made:
                    made[key].apply_to_schedule(sch, remove_postproc=False)
                else:
                    start = len(sch.trace.insts)
                    schedule(default, sch, values)
                    made[key] = Trace(sch.trace.insts[start:], sch.trace.decisions)
            except (DoesNotFit, OverLimit, ScheduleError):
                return False  # This draw is invalid, and MetaSchedule takes another.
            return True

        return step

    return knob_space(generate, step_for, seed=0, willingness=_STOCK_WILLINGNESS)


def knob_space(
    generate: Callable[[Schedule], None],
    step_for: Callable[[tirx.PrimFunc], Step],
    seed: int,
    willingness: float = 1,
) -> ms.space_generator.ScheduleFn:
    """No "from-target" parts: they would import every tensor intrinsic, which takes 25 s."""
    return ms.space_generator.ScheduleFn(
        generate,
        sch_rules=[],
        postprocs=[RunStep(step_for)],
        mutator_probs={MutateKnobs(random.Random(seed), willingness): 1.0},
    )


def sample_knobs(
    sch: Schedule, space: Sequence[KnobSpec], values: Values, moves: float = math.inf
) -> None:
    """One sampling instruction a knob, decided as the candidate nearest to its value.

    A fresh draw takes at most about `moves` knobs off their defaults.
    """
    root, priors = root_block(sch), [knob.odds(knob.default) for knob in space]
    damping = min(moves / (sum(1 - max(odds) for odds in priors) or 1), 1)
    for knob, prior in zip(space, priors, strict=True):
        odds = [odd * damping for odd in prior]
        odds[knob.nearest(knob.default)] += 1 - damping
        decision = knob.nearest(values.get(knob.name, knob.default))
        choice = sch.sample_categorical(list(range(len(odds))), odds, decision)
        sch.annotate(root, f"schedlib.knob.{knob.name}", choice)  # An unused sample is dropped.


def sampled_values(trace: Trace, space: Sequence[KnobSpec]) -> dict[str, Value]:
    decisions = [int(trace.decisions[step]) for step in _samples(trace)]
    return {knob.name: knob.candidates[i] for knob, i in zip(space, decisions, strict=False)}


@derived_object
class RunStep(ms.postproc.PyPostproc):
    def __init__(self, step_for: Callable[[tirx.PrimFunc], Step], step: Step | None = None):
        self._step_for, self._step = step_for, step

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        (func,) = context.mod.functions.values()
        self._step = self._step_for(func)

    def apply(self, sch: Schedule) -> bool:
        assert self._step is not None
        return self._step(sch)

    def clone(self) -> ms.Postproc:
        return RunStep(self._step_for, self._step)


@derived_object
class MutateKnobs(ms.mutator.PyMutator):
    """Steps to nearby candidates. The stock mutators never touch a categorical tile size."""

    def __init__(self, chance: random.Random, willingness: float):
        self._chance, self._willingness = chance, willingness

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def apply(self, trace: Trace, *_: Any) -> Trace | None:
        if self._chance.random() >= self._willingness:
            return None
        trace = trace.simplified(remove_postproc=True)
        samples = _samples(trace)
        if not samples:
            return None
        priors = [[float(odd) for odd in step.attrs[1]] for step in samples]
        decisions = dict(trace.decisions)
        (count,) = self._chance.choices((1, 2, 3), _KNOBS_A_MUTATION)
        movable = [1 - max(prior) + 1e-6 for prior in priors]
        for which in set(self._chance.choices(range(len(samples)), movable, k=count)):
            now, prior = int(decisions[samples[which]]), priors[which]
            odds = [0 if i == now else 1 / (i - now) ** 2 for i in range(len(prior))]
            (decisions[samples[which]],) = self._chance.choices(range(len(prior)), odds)
        return Trace(trace.insts, decisions)

    def clone(self) -> ms.Mutator:
        return MutateKnobs(self._chance, self._willingness)


def _samples(trace: Trace) -> list[Any]:
    steps = []
    for step in trace.insts:
        if step.kind.name == "EnterPostproc":
            break
        if step.kind.name == "SampleCategorical":
            steps.append(step)
    return steps


def _unshare(sch: Schedule) -> None:
    """Once a root block is annotated, TVM takes its loops for the schedule's own, and edits them in
    the module that the schedule began from. A change to an inner block copies them first.
    """
    for block in sch.get_child_blocks(root_block(sch))[:1]:
        sch.annotate(block, marks.ORIGINAL, 1)
        sch.unannotate(block, marks.ORIGINAL)


def _work_on_only_function(sch: Schedule) -> None:
    if sch.func_working_on is None:
        sch.work_on(sch.mod.get_global_vars()[0].name_hint)
