"""The one place that chooses forms: by what the call asks, and by what a work dir has found."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any, cast

import tvm_ffi
from tvm import ir, relax, tirx

from schedlib import graph
from schedlib.analysis.ir import prim_funcs, same
from schedlib.base.errors import FAULTS, DoesNotFit, cause_of
from schedlib.base.options import AUTO, Options
from schedlib.database.journal import Journal, Verdict
from schedlib.database.records import Record
from schedlib.database.workloads import key_of
from schedlib.forms import FORMS
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.pipeline.fallbacks import finished_by_default
from schedlib.pipeline.outcomes import Loader, Outcome, Subject, by_default
from schedlib.pipeline.unnamed_forms import best_recorded
from schedlib.rules.registry import builtin_scheduler, find_schedulers
from schedlib.target.resolve import is_cpu, target_key

_SOURCE = "schedlib_source"  # in Python only: TVM could not print a module with such an attribute


@dataclass(frozen=True, eq=False)
class Change:
    """What one form makes of a module."""

    form: Form
    before: ir.IRModule
    after: ir.IRModule
    prepared: Callable[[ir.IRModule], ir.IRModule]

    def functions(self, side: ir.IRModule) -> dict[tvm_ffi.StructuralKey, tirx.PrimFunc]:
        return {key_of(func): func for func in prim_funcs(self.prepared(side)).values()}

    @cached_property
    def digest(self) -> str:
        """A work dir knows a graph by its functions, so that new weights change nothing."""
        hashes = sorted(tvm_ffi.structural_hash(key.key) for key in self.functions(self.after))
        return hashlib.sha256(str(hashes).encode()).hexdigest()[:16]


class Forms:
    """A form that fails is passed over, and adds to `warnings`."""

    def __init__(self, options: Options, loader: Loader | None = None):
        self._options, self._loader = options, loader
        self._named = loader.work_dir.journal.verdicts if loader else {}
        self.warnings: list[str] = []
        self.changes: list[Change] = []  # that made the chosen graph
        self.prepared = cache(lambda mod: graph.prepare(mod, options.target, options.precision))
        self._change = cache(self._changed)

    def prepare(self, mod: ir.IRModule) -> ir.IRModule:
        """In no form. It remembers `mod` if a form needs its operators, which are then gone."""
        prepared = self.prepared(mod)
        if any(self._change(form, mod) for form in self._asked(Level.OPERATORS)):
            setattr(prepared, _SOURCE, mod)
        return prepared

    def source_of(self, prepared: ir.IRModule) -> ir.IRModule | None:
        """What `prepare` remembered, unless the module has been edited since."""
        source = getattr(prepared, _SOURCE, None)
        return source if source is not None and same(self.prepared(source), prepared) else None

    def out_of_reach(self, mod: ir.IRModule) -> list[Form]:
        """Those that the work dir has taken, and that need operators which `mod` no longer has."""
        if graph.high_level_operators(mod) or self.source_of(mod) is not None:
            return []
        forms = self._asked(Level.OPERATORS)
        return [f for f in forms if any(v.is_taken for v in self._named.get(f.name, []))]

    def choose_graph(self, mod: ir.IRModule) -> ir.IRModule:
        """It takes each form that applies, unless the work dir speaks against it."""

        def guessing(*levels: Level, rough: bool = False) -> tuple[ir.IRModule, list[Change]]:
            def guess(form: Form) -> bool:
                return form.level in levels and (rough or form.roughness == 1)

            return self.in_forms(mod, lambda change: self._takes(change, guess(change.form)))

        if self._loader and (source := self.source_of(mod)) is not None:
            ahead = (self._change(form, source) for form in self._asked(Level.OPERATORS))
            mod = source if any(self._takes(c, False) for c in ahead if c) else mod
        chosen, self.changes = guessing(Level.OPERATORS, Level.CALLS, rough=True)
        if self._loader and not all(map(self._verdict, self.changes)):
            guesses = [(Level.OPERATORS, Level.CALLS), (Level.OPERATORS,), (Level.CALLS,), ()]
            rivals = chain((guessing(*levels) for levels in guesses), self._with_fewer(mod))
            chosen, self.changes = best_recorded((chosen, self.changes), rivals, self._loader)
        return chosen

    def _with_fewer(self, mod: ir.IRModule) -> Iterator[tuple[ir.IRModule, list[Change]]]:
        """As earlier releases chose, which lacked the last forms."""
        later: list[Form] = []
        for unnamed in [c.form for c in reversed(self.changes) if not self._verdict(c)]:
            later.append(unnamed)
            yield self.in_forms(mod, lambda change: self._takes(change, change.form not in later))

    def in_forms(
        self, mod: ir.IRModule, takes: Callable[[Change], bool]
    ) -> tuple[ir.IRModule, list[Change]]:
        """A prepared module, and the changes that made it."""
        changes = []
        for level in (Level.OPERATORS, Level.CALLS):
            mod = self.prepared(mod) if level is Level.CALLS else mod
            for form in self._asked(level):
                if (change := self._change(form, mod)) and takes(change):
                    mod = change.after
                    changes.append(change)
        return mod, changes

    def all_changes(self, chosen: ir.IRModule) -> list[Change]:
        """With those that follow the schedules, as they come out with no schedule."""
        last = filter(None, (self._change(form, chosen) for form in self._asked(Level.FINISHED)))
        return [*self.changes, *(change for change in last if self._takes(change, True))]

    def alternatives(self, subject: Subject, family: str | None) -> Iterator[tuple[Subject, bool]]:
        """Each other form of a function, and whether it should pay."""
        context = Context(self._options.target, subject.constants)
        for form in self._asked(Level.FUNCTION):
            if form.family == family and (new := self._rewritten(form, subject.func, context)):
                yield subject.in_form(form, new), new.pays

    def taken(self, subject: Subject, names: Sequence[str]) -> Subject:
        """A function in the form that was chosen for it elsewhere."""
        for form in map(FORMS.__getitem__, names):
            context = Context(self._options.target, subject.constants)
            subject = subject.in_form(form, cast(Rewrite, form.rewrite(subject.func, context)))
        return subject

    def choose_function(self, name: str, outcome: Outcome, loader: Loader | None) -> Outcome:
        """Only a module that we build may have its signatures changed."""
        target = self._options.target
        for subject, pays in self.alternatives(outcome.subject, outcome.row.schedule):
            if not subject.form or (subject.converters and not self._options.builds):
                continue
            other = loader.load(subject) if loader else None
            if loader:
                best = other.record if other else None
                pays = is_taken(loader.work_dir.journal, best, outcome.row.seconds, pays)
            if not pays:
                continue
            if loader:
                other = other or loader.trusted_default(subject)
            other = other or by_default(subject, [builtin_scheduler(AUTO, target)], target, {})
            if other.is_degraded:
                self.warnings.append(subject.form.refusal(name, other.row.reason))
                continue
            other = replace(other, row=replace(other.row, schedule=subject.form.family))
            outcome = other.because(f"in {subject.form.description}")
        return outcome

    def choose_finished(
        self, mod: ir.IRModule, chosen: ir.IRModule, originals: Mapping[str, tirx.PrimFunc]
    ) -> ir.IRModule:
        """`mod` is the `chosen` graph once finished, and `originals` are its functions before."""
        finish = partial(finished_by_default, options=self._options)
        context = Context(self._options.target, (), originals, finish, self._options.vector_math)
        for form in self._asked(Level.FINISHED):
            change = self._change(form, chosen) if form.name in self._named else None
            if not change or self._takes(change, True):
                mod = new.code if (new := self._rewritten(form, mod, context)) else mod
        return mod

    def _asked(self, level: Level) -> list[Form]:
        options = self._options
        forms = [form for form in FORMS.values() if form.level is level and is_cpu(options.target)]
        if level is Level.FUNCTION:  # Pinned knobs are not about a form.
            forms = [
                f for f in forms if options.schedule in (AUTO, f.family) and not options.pinned
            ]
        elif level is Level.CALLS and not self.may_regroup:
            return []
        elif not self.may_regroup:  # Such calls know the functions that `prepare` rounds.
            forms = [form for form in forms if form.roughness == 1]
        allowed = [form for form in forms if options.precision in form.precisions]
        return [form for form in allowed if form.name not in options.without_forms]

    @cached_property
    def may_regroup(self) -> bool:
        """Names, most knobs and a user's schedules are about the functions that `prepare` gives."""
        options = self._options
        schedulers = find_schedulers(options.schedule, options.target, options.pinned)
        is_free = [s.name for s in schedulers] == [AUTO] and options.functions is None
        return is_free and options.pinned.keys() <= {k for f in FORMS.values() for k in f.knobs}

    def _changed(self, form: Form, mod: ir.IRModule) -> Change | None:
        if form.level is Level.OPERATORS:
            if not graph.high_level_operators(mod):
                return None
            mod = graph.in_dataflow(mod)
        new = self._rewritten(form, mod, Context(self._options.target, originals=prim_funcs(mod)))
        return Change(form, new.source or mod, new.code, self.prepared) if new else None

    def _rewritten(self, form: Form, code: Any, context: Context) -> Rewrite | None:
        try:
            new = form.rewrite(code, context)
            if new and form.level is not Level.FUNCTION:
                return replace(new, code=relax.transform.DeadCodeElimination()(new.code))
            return new
        except DoesNotFit:
            return None
        except FAULTS as error:
            self.warnings.append(
                form.refusal("The model", f"an error stopped it: {cause_of(error)}")
            )
            return None

    def _verdict(self, change: Change) -> Verdict | None:
        if not self._loader or change.form.name not in self._named:
            return None
        journal, key = self._loader.work_dir.journal, target_key(self._options.target)
        own = journal.verdict(change.form.name, change.digest, key)
        return own or journal.found_wrong(change.form.name)

    def _takes(self, change: Change, if_unnamed: bool) -> bool:
        return verdict.is_taken if (verdict := self._verdict(change)) else if_unnamed


def is_taken(journal: Journal, best: Record | None, rival: float | None, pays: bool) -> bool:
    """A final decides. Else what was measured gives way only to what was measured to be faster."""
    if best and (verdict := journal.verdict_on_form(best)) is not None:
        return verdict
    if not rival or (best and journal.is_unconfirmed(best)):
        return pays
    return bool(best and (journal.seconds(best) or 0) < rival)
