"""Finishing a function's schedule; failing that a plain one; failing that, none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm import ir, tirx

from schedlib.analysis.tunability import does_real_work
from schedlib.base.errors import FAULTS, OWN_FAULT, SchedlibError, cause_of
from schedlib.base.options import AUTO, Options
from schedlib.building.whole import build_module
from schedlib.finishing import as_written
from schedlib.finishing.steps.constants import Hoisted
from schedlib.graph.blockers import blocked
from schedlib.pipeline.dispatch import finish_all
from schedlib.pipeline.outcomes import Outcome, Subject, by_default
from schedlib.pipeline.report import with_row
from schedlib.rules.registry import builtin_scheduler, plain_scheduler
from schedlib.schedules.program import function_of


@dataclass(frozen=True)
class Finished:
    outcome: Outcome
    hoisted: Hoisted
    flushed: Sequence[int] = ()  # the constants whose subnormals count as zero

    @property
    def is_slow(self) -> bool:
        outcome = self.outcome
        matters = OWN_FAULT in outcome.row.reason or does_real_work(outcome.subject.func)
        return outcome.is_degraded and matters


def finish_or_fall_back(outcome: Outcome, options: Options, prove_builds: bool) -> Finished:
    subject = outcome.subject
    try:
        return _finished(outcome, options, prove_builds)
    except FAULTS as error:
        cause = f"an error stopped its schedule: {cause_of(error)}"
    if outcome.ranges:
        alone = replace(outcome, ranges=(), row=replace(outcome.row, ranges={}), is_degraded=True)
        return finish_or_fall_back(alone.because(cause), options, prove_builds)
    if outcome.row.origin != "unscheduled":
        plain = by_default(subject, [plain_scheduler()], options.target, {})
        try:
            return _finished(replace(plain.because(cause), is_degraded=True), options, prove_builds)
        except FAULTS as error:
            cause += f"; and a plain one: {cause_of(error)}"
    outcome = Outcome.unscheduled(subject, cause)
    return Finished(outcome, Hoisted(with_row(subject.func, outcome.row), {}))


def finished_by_default(func: tirx.PrimFunc, options: Options, reason: str = "") -> tirx.PrimFunc:
    """For a function that is neither tuned nor loaded."""
    target = options.target
    outcome = by_default(Subject.of(func), [builtin_scheduler(AUTO, target)], target, {})
    return finish_or_fall_back(outcome.because(reason), options, False).hoisted.func


def why_unbuilt(
    mod: ir.IRModule, proved: Mapping[str, Finished], options: Options, error: BaseException
) -> SchedlibError:
    """Each function that has kept a schedule has been built alone already."""
    cleared = [name for name, done in proved.items() if done.outcome.row.origin != "unscheduled"]
    build = partial(build_module, target=options.target, vector_math=options.vector_math)
    return blocked("build", mod, error, build, cleared)


def _finished(outcome: Outcome, options: Options, prove_builds: bool) -> Finished:
    subject, target = outcome.subject, options.target
    if outcome.row.origin != "unscheduled":
        # Only `call_tir` calls a function that has constants, and its outputs are always new.
        original = subject.func
        original = original.with_attr("tirx.noalias", True) if subject.constants else original
        ranges = [(own.sizes, function_of(own.sch)) for own in outcome.ranges]
        hoisted = finish_all(outcome.func, ranges, options, subject.constants, original)
    elif options.builds:
        hoisted = Hoisted(as_written(subject.func, target), {})
    else:  # A later call must still find its records.
        hoisted = Hoisted(subject.func, {})
    func = hoisted.func
    if prove_builds:
        alone = ir.IRModule({"main": func.with_attr("global_symbol", "main")})
        build_module(alone, target, options.vector_math)
    return Finished(outcome, replace(hoisted, func=with_row(func, outcome.row)))
