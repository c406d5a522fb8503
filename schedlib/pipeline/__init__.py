"""From a user's module to a fast one: prepare, schedule or load, choose forms, finish, build."""

from collections.abc import Mapping

import tvm
from tvm import ir

from schedlib import graph
from schedlib.analysis.ir import prim_funcs
from schedlib.analysis.tunability import check_shapes
from schedlib.base.errors import FAULTS, SchedlibError, cause_of, warn
from schedlib.base.options import AUTO, Options
from schedlib.base.terminal import step
from schedlib.base.text import some_of
from schedlib.database.work_dir import WorkDir
from schedlib.graph.call_sites import count_calls
from schedlib.graph.chains import merge_calls
from schedlib.pipeline.fallbacks import Finished, finish_or_fall_back
from schedlib.pipeline.forms import alternatives, if_faster
from schedlib.pipeline.graphs import choose_graph
from schedlib.pipeline.library import build_library
from schedlib.pipeline.modules import select, unscheduled_only, with_functions
from schedlib.pipeline.outcomes import Loader, Outcome, Subject, by_default
from schedlib.pipeline.weights import with_constants_ready
from schedlib.rules.registry import check_asked, find_schedulers
from schedlib.target.resolve import target_key


class Pipeline:
    """A prepared module, and what each of its functions is to get. It warns once, at the end."""

    def __init__(self, mod: ir.IRModule, options: Options, work_dir: WorkDir | None = None):
        """With `work_dir`, the graph takes the form that its records are for."""
        self.options = options
        self.schedulers = find_schedulers(options.schedule, options.target, options.pinned)
        self.mod = choose_graph(mod, options, self.schedulers, work_dir)
        for name, func in select(self.mod, None).items():
            check_shapes(name, func)
        self.calls, constants = count_calls(self.mod)
        self.selected = select(self.mod, options.functions)
        functions = unscheduled_only(self.selected)
        self.subjects = {name: Subject(f, constants[name], f) for name, f in functions.items()}
        # The caller may know a prepared module's functions by name, so none of those is dropped.
        is_lowered = not options.builds and not graph.high_level_operators(mod)
        self._uncalled = {
            n: f for n, f in prim_funcs(mod).items() if is_lowered and n not in self.mod
        }
        self.outcomes: dict[str, Outcome] = {}
        self.warnings: list[str] = []

    def decide(self, work_dir: WorkDir | None = None) -> "Pipeline":
        """Give each function its best record, or else its default, in its best form."""
        loader = Loader(work_dir, self.options.target) if work_dir else None
        if loader:
            self._load(loader)
        else:
            self._schedule()
        self.choose_forms(loader)
        return self

    def _schedule(self) -> None:
        target, pinned = self.options.target, self.options.pinned
        for name, subject in self.subjects.items():
            self.outcomes[name] = by_default(subject, self.schedulers, target, pinned)
        if fitted := [o.row for o in self.outcomes.values() if o.row.origin != "unscheduled"]:
            check_asked(pinned, self.schedulers, [row.knobs for row in fitted])
        elif self.schedulers[-1].name != AUTO:
            self.note_no_match()

    def note_no_match(self) -> None:
        reasons = {name: outcome.row.reason for name, outcome in self.outcomes.items()}
        lines = [f"{n}: {reasons.get(n, 'it is already scheduled')}" for n in self.selected]
        name = self.schedulers[-1].name
        self.warnings.append(f"The schedule {name!r} fits no function. {some_of(lines, 3, '; ')}.")

    def _load(self, loader: Loader) -> None:
        work_dir, key = loader.work_dir, target_key(loader.target)
        found = {name: loader.load(subject) for name, subject in self.subjects.items()}
        if missing := [name for name in self.selected if not found.get(name)]:
            message = f"{work_dir.path} has no record of {some_of(missing)} for {key}."
            if (stored := work_dir.targets()) and key not in stored:
                message += f" Its targets are: {'; '.join(stored)}."
            if len(self.subjects) < len(self.selected):
                message += " Functions that are already scheduled cannot take one."
            if self.options.strict:
                raise SchedlibError(f"{message} Run schedlib.tune, or leave out strict.")
            self.warnings.append(f"{message} They keep their default schedules.")
        for name, subject in self.subjects.items():
            outcome = found[name] or loader.trusted_default(subject)
            self.outcomes[name] = outcome if found[name] else outcome.because("it has no record")

    def choose_forms(self, loader: Loader | None) -> None:
        """Only a module that we build may have its signatures changed, or its functions merged."""
        direct = {name: (o.subject, o.row.schedule) for name, o in self.outcomes.items()}
        for subject, pays in list(alternatives(self.mod, direct, self.options)):
            names = [name for name, _ in subject.replaces]
            rivals = [self.outcomes[name] for name in names if name in self.outcomes]
            is_allowed = self.options.builds or not (subject.converters or len(names) > 1)
            if not is_allowed or len(rivals) < len(names):  # An earlier merge may have taken one.
                continue
            if outcome := if_faster(subject, pays, rivals, self.options, loader):
                if outcome.is_degraded:
                    self.warnings.append(f"{names[0]} is not {outcome.row.reason}.")
                    continue
                self.outcomes[name := "_".join(names)] = outcome
                if len(names) > 1:
                    self.mod = merge_calls(self.mod, subject.replaces, name, subject.original)
                    self.outcomes = {n: o for n, o in self.outcomes.items() if n in self.mod}

    def finish(self, prove_builds: bool = False) -> dict[str, Finished]:
        return {
            name: finish_or_fall_back(outcome, self.options, prove_builds)
            for name, outcome in self.outcomes.items()
        }

    def result(self) -> ir.IRModule:
        finished = self.finish()
        self.warn(finished)
        mod = self._assembled(finished)
        for name, func in self._uncalled.items():
            outcome = by_default(Subject(func, [], func), self.schedulers, self.options.target, {})
            outcome = outcome.because("a graph form has taken its place")
            mod[name] = finish_or_fall_back(outcome, self.options, False).hoisted.func
        return mod

    @step("compiling")
    def build(self) -> tuple[tvm.runtime.Executable, ir.IRModule]:
        """Only if the whole fails is each function built alone, to find which needs less."""
        try:
            mod = self._assembled(finished := self.finish())
            executable = self._built(mod, finished)
        except FAULTS:
            try:
                mod = self._assembled(finished := self.finish(prove_builds=True))
                executable = self._built(mod, finished)
            except FAULTS as error:
                cause = cause_of(error, FAULTS)
                raise SchedlibError(f"TVM cannot build this module: {cause}") from error
        self.warn(finished)
        return executable, mod

    def _built(self, mod: ir.IRModule, done: Mapping[str, Finished]) -> tvm.runtime.Executable:
        originals = {name: finished.outcome.subject.func for name, finished in done.items()}
        return build_library(mod, originals, self.options)

    def warn(self, finished: Mapping[str, Finished]) -> None:
        slow = [f"{name}: {f.outcome.row.reason}" for name, f in finished.items() if f.is_slow]
        if unsaid := [line for line in slow if not any(line in said for said in self.warnings)]:
            self.warnings.append(
                f"Some functions will be slow. {some_of(unsaid, 3, '; ')}. See schedlib.explain."
            )
        if self.warnings:
            warn(" ".join(self.warnings))

    def _assembled(self, finished: Mapping[str, Finished]) -> ir.IRModule:
        mod = with_constants_ready(self.mod, finished)
        return with_functions(mod, {name: f.hoisted.func for name, f in finished.items()})
