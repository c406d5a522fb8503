"""Which other forms a module's functions could take, and whether each is to be taken."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tvm import ir

from schedlib.base.options import AUTO, Options
from schedlib.database.journal import Journal
from schedlib.database.records import Record
from schedlib.forms import FORMS
from schedlib.graph.chains import find_chains, merged_function
from schedlib.pipeline.outcomes import Loader, Outcome, Subject, by_default
from schedlib.rules.families import FAMILIES
from schedlib.rules.registry import builtin_scheduler

Direct = Mapping[str, tuple[Subject, str | None]]  # each function, and its schedule's name


def alternatives(
    mod: ir.IRModule, direct: Direct, options: Options
) -> Iterator[tuple[Subject, bool]]:
    """Each that applies, and whether it should pay."""
    for form in FORMS.values():
        is_asked = options.schedule in (AUTO, form.family) and not options.pinned
        if not is_asked or form.name in options.without_forms:  # Pinned knobs are not about a form.
            continue
        singles = [(((name, -1),), subject.constants) for name, (subject, _) in direct.items()]
        for chain, constants in find_chains(mod, form.calls) if form.calls > 1 else singles:
            families = {direct[name][1] if name in direct else None for name, _ in chain}
            if form.family not in families or not families <= FAMILIES.keys():
                continue
            func = merged_function(mod, chain) if form.calls > 1 else direct[chain[0][0]][0].func
            if rewrite := form.rewrite(func, constants, options.target):
                subject = Subject(rewrite.func, constants, func, form, rewrite.converters, chain)
                yield subject, rewrite.pays


def is_taken(journal: Journal, best: Record | None, rivals: list[float | None], pays: bool) -> bool:
    """A final decides. Else what was measured gives way only to what was measured to be faster."""
    if best and (verdict := journal.verdict_on_form(best)) is not None:
        return verdict
    if not all(rivals) or (best and journal.is_unconfirmed(best)):
        return pays
    return bool(best and (journal.seconds(best) or 0) < sum(filter(None, rivals)))


def if_faster(
    subject: Subject, pays: bool, rivals: list[Outcome], options: Options, loader: Loader | None
) -> Outcome | None:
    outcome, target = loader.load(subject) if loader else None, options.target
    if loader:
        record = outcome.record if outcome else None
        pays = is_taken(loader.work_dir.journal, record, [r.row.seconds for r in rivals], pays)
    if not pays or not subject.form:
        return None
    if loader:
        outcome = outcome or loader.trusted_default(subject)
    outcome = outcome or by_default(subject, [builtin_scheduler(AUTO, target)], target, {})
    outcome = replace(outcome, row=replace(outcome.row, schedule=subject.form.family))
    if outcome.is_degraded:
        reason = f"in {subject.form.description}, since {outcome.row.reason}"
        return replace(outcome, row=replace(outcome.row, reason=reason))
    return outcome.because(f"in {subject.form.description}")
