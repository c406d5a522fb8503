"""Deciding each function's schedule, by rule or by record, and putting it into the module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.target import Target

from schedlib.analysis.ir import substitute
from schedlib.database.records import Record
from schedlib.database.work_dir import WorkDir
from schedlib.errors import DoesNotFit, warn
from schedlib.finishing import finish
from schedlib.modules import with_functions
from schedlib.report import Row, with_row
from schedlib.rules.recipe import Attempt, Recipe, first_fit, with_constants
from schedlib.rules.registry import AUTO, GENERIC, Rule, find_rules
from schedlib.schedules.knobs import Values
from schedlib.schedules.program import function_of
from schedlib.target import target_key
from schedlib.text import some_of


@dataclass(frozen=True)
class Outcome:
    func: tirx.PrimFunc  # scheduled, but not yet finished
    row: Row

    def because(self, reason: str) -> "Outcome":
        reasons = dict.fromkeys(filter(None, [self.row.reason, reason]))
        return replace(self, row=replace(self.row, reason="; ".join(reasons)))

    def finished(self, target: Target, vector_math: bool, portable: bool) -> tirx.PrimFunc:
        unscheduled = self.row.origin == "unscheduled"
        return with_row(
            self.func if unscheduled else finish(self.func, target, vector_math, portable), self.row
        )


def by_rule(
    func: tirx.PrimFunc,
    constants: Sequence[int],
    rules: Sequence[Rule],
    target: Target,
    pinned: Values,
) -> Outcome:
    try:
        return of_attempt(func, first_fit(rules, with_constants(func, constants), target, pinned))
    except DoesNotFit as reason:
        return unscheduled(func, str(reason))


def of_attempt(func: tirx.PrimFunc, attempt: Attempt) -> Outcome:
    row = Row("", "default", attempt.recipe.schedule, attempt.note, attempt.recipe.knobs)
    return Outcome(_transplant(function_of(attempt.sch), func), row)


def unscheduled(func: tirx.PrimFunc, reason: str) -> Outcome:
    return Outcome(func, Row("", "unscheduled", reason=reason))


def by_record(func: tirx.PrimFunc, records: Sequence[Record], work_dir: WorkDir) -> Outcome | None:
    if (best := work_dir.best(records)) is None:
        return None
    record, sch = best
    recipe, seconds = record.recipe or Recipe(record.schedule), work_dir.journal.seconds(record)
    if recipe.default and recipe.schedule == GENERIC:
        return Outcome(
            func, Row("", "unscheduled", None, "no schedule made it faster", {}, seconds)
        )
    reason = "no candidate beat the default" if recipe.default else ""
    row = Row("", "tuned", recipe.schedule, reason, recipe.knobs, seconds)
    return Outcome(_transplant(function_of(sch), func), row)


def loaded(
    func: tirx.PrimFunc, constants: Sequence[int], work_dir: WorkDir, target: Target
) -> Outcome | None:
    """Records timed with the same parameters constant come first. The others are right too."""
    records = work_dir.records_for(func, target_key(target))
    alike = [record for record in records if record.constants == list(constants)]
    others = [record for record in records if record.constants != list(constants)]
    return by_record(func, alike, work_dir) or by_record(func, others, work_dir)


def by_trusted_rule(
    func: tirx.PrimFunc, constants: Sequence[int], work_dir: WorkDir, target: Target
) -> Outcome:
    """The default schedule, passing over any whose default gave wrong answers or crashed."""
    records = work_dir.records_for(func, target_key(target))
    failed = {r.schedule for r in records if r.recipe and r.recipe.default and not r.seconds}
    rules = [rule for rule in find_rules(AUTO, target, {}) if rule.name not in failed]
    outcome = by_rule(func, constants, rules, target, {})
    if outcome.row.schedule in failed:
        return unscheduled(func, "its default schedule failed when it was measured")
    return outcome


def warn_of_no_match(
    schedule: str, selected: Mapping[str, tirx.PrimFunc], outcomes: Mapping[str, Outcome]
) -> None:
    reasons = [
        f"{name}: {outcomes[name].row.reason if name in outcomes else 'it is already scheduled'}"
        for name in selected
    ]
    warn(f"The schedule {schedule!r} fits no function. {some_of(reasons, 3, '; ')}")


def assemble(
    mod: ir.IRModule,
    outcomes: Mapping[str, Outcome],
    target: Target,
    vector_math: bool,
    portable: bool,
) -> ir.IRModule:
    return with_functions(
        mod, {n: o.finished(target, vector_math, portable) for n, o in outcomes.items()}
    )


def _transplant(scheduled: tirx.PrimFunc, original: tirx.PrimFunc) -> tirx.PrimFunc:
    """A scheduled body under the original's own parameters and attributes."""
    pairs = zip(scheduled.params, original.params, strict=True)
    body = substitute(scheduled.body, {old: new for old, new in pairs if not old.same_as(new)})
    return original.with_body(body)
