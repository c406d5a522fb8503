"""Checking the forms of a graph, racing them with what they replace, and naming them in a work dir.

One function's forms need none of this. They are entrants in that function's contest.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir

from schedlib.base.errors import FAULTS, SchedlibError, cause_of
from schedlib.base.options import Options
from schedlib.database.journal import Finding, Verdict
from schedlib.database.work_dir import WorkDir
from schedlib.database.workloads import key_of
from schedlib.forms import FORMS
from schedlib.graph.differences import Region, changed_regions
from schedlib.graph.form import Level
from schedlib.pipeline import Pipeline
from schedlib.pipeline.forms import Change, Forms
from schedlib.pipeline.outcomes import Loader, Subject
from schedlib.target.resolve import target_key
from schedlib.tuning.budget import Budget, OutOfTime
from schedlib.tuning.builder import Library, export
from schedlib.tuning.harness import PATIENT_SECONDS, Harness
from schedlib.tuning.racing import Race, race_models
from schedlib.tuning.region_checks import region_mistake, region_reference
from schedlib.tuning.runners import Run
from schedlib.tuning.sizes import Wanted
from schedlib.tuning.verification import Reference
from schedlib.tuning.workers import CallFailed

_WORTH_A_RACE = 2**17  # elements. With fewer, a race would time little but the calls.
# A region races alone, hot and untuned, so a form loses only if it is behind by this much.
_CLEARLY = 1.1


@dataclass
class Examiner:
    """What cannot be checked adds to `warnings`."""

    harness: Harness
    wanted: Wanted
    warnings: list[str]

    def regions(self, change: Change) -> list[Region]:
        try:
            return changed_regions(change.before, change.after)
        except FAULTS as error:
            self.warnings.append(
                f"The form {change.form.name!r} is not verified: {cause_of(error)}."
            )
            return []

    def mistake(self, change: Change, region: Region) -> str | None:
        try:
            reference = self.reference(change, region)
        except CallFailed as failure:
            place = f"The form {change.form.name!r} is not verified at {region.name}"
            self.warnings.append(f"{place}, which does not run: {failure}.")
            return None
        try:
            mistake = self.harness.call(region_mistake, ir.save_json(region.after), reference)
        except CallFailed as failure:
            mistake = str(failure)
        return mistake and f"in place of {region.name}, {mistake}"

    def reference(self, change: Change, region: Region) -> Reference:
        exact = self.harness.call(region_reference, ir.save_json(region.before), self.wanted)
        return exact.in_form(change.form, {})


class Referee:
    def __init__(self, harness: Harness, work_dir: WorkDir, budget: Budget, wanted: Wanted):
        self._harness, self._work_dir, self._budget = harness, work_dir, budget
        self._warnings: list[str] = []
        self._examiner = Examiner(harness, wanted, self._warnings)

    def judge(self, pipeline: Pipeline) -> Pipeline:
        """The pipeline of the graph to tune, which is in the forms that hold up."""
        self._target, self._precision = pipeline.options.target, pipeline.options.precision
        with suppress(OutOfTime):
            while changes := pipeline.forms.all_changes(pipeline.mod):
                if (refused := next((c for c in changes if not self._holds(c)), None)) is None:
                    break
                without = (*pipeline.options.without_forms, refused.form.name)
                pipeline = Pipeline(
                    pipeline.given, replace(pipeline.options, without_forms=without)
                )
        if not self._budget.is_spent:
            self._leave_out_others(pipeline)
        pipeline.warnings += self._warnings
        return pipeline

    def _holds(self, change: Change) -> bool:
        verdict = self._verdict(change)
        if not verdict or verdict.finding in ("left out", "open"):
            verdict = self._try(change, verdict.checked if verdict else 0)
        if verdict.finding == "wrong":
            self._warnings.append(change.form.refusal("The model", f"it is wrong: {verdict.cause}"))
        return verdict.is_taken

    def _try(self, change: Change, checked: int) -> Verdict:
        regions = self._examiner.regions(change)
        for count, region in enumerate(regions[checked:], start=checked + 1):
            if self._budget.is_spent:
                raise OutOfTime
            if mistake := self._examiner.mistake(change, region):
                return self._note(change, "wrong", mistake)
            self._note(change, "open", checked=count)
        try:
            loss = self._loss(change, [r for r in regions if r.elements >= _WORTH_A_RACE])
        except (CallFailed, SchedlibError) as failure:
            self._warnings.append(f"The form {change.form.name!r} could not be raced: {failure}")
            loss = ""
        return self._note(change, "slower" if loss else "taken", loss)

    def _loss(self, change: Change, regions: list[Region]) -> str:
        """By how much the form is surely slower. Smaller regions race only while it is behind."""
        heats: list[Any] = []
        contention, loss = 0.0, ""
        for region in regions:
            sides = [self._library(region, change.form.name), self._library(region, None)]
            reference = self._examiner.reference(change, region)
            result = self._harness.run(
                Run(None, reference, race_models, (sides,), PATIENT_SECONDS, 2)
            )
            heats.append([region.count * times for times in result.times[0]])
            whole = Race(heats, contention := max(contention, result.contention)).whole()
            gain = whole.gain(0, 1)
            if whole.is_disturbed or not gain.is_certain or gain.ratio < _CLEARLY:
                return ""
            loss = f"what it replaces is faster: {gain}"
        return loss

    def _library(self, region: Region, form: str | None) -> Library:
        others = [n for n, f in FORMS.items() if n != form and f.level is not Level.FUNCTION]
        options = Options(
            self._target, precision=self._precision, without_forms=tuple(others), builds=True
        )
        return export(Pipeline(region.before, options).decide().build()[0], self._harness.toolchain)

    def _leave_out_others(self, pipeline: Pipeline) -> None:
        """Those that this call could not take, and that would put its records out of use."""
        loader = Loader(self._work_dir, self._target)
        forms = Forms(Options(self._target, precision=self._precision))
        source = forms.source_of(pipeline.given)
        if source is None and pipeline.forms.may_regroup:
            return
        tuned = {key_of(subject.func) for subject in pipeline.subjects.values()}

        def takes(change: Change) -> bool:
            if verdict := self._verdict(change):
                return verdict.is_taken
            old, new = change.functions(change.before), change.functions(change.after)
            was_tuned = any(loader.records(Subject.of(new[key])) for key in new.keys() - old)
            is_harmless = was_tuned or tuned.isdisjoint(old.keys() - new)
            return is_harmless or self._note(change, "left out").is_taken

        forms.in_forms(pipeline.mod if source is None else source, takes)

    def _verdict(self, change: Change) -> Verdict | None:
        journal = self._work_dir.journal
        return journal.verdict(change.form.name, change.digest, target_key(self._target))

    def _note(self, change: Change, finding: Finding, cause: str = "", checked: int = 0) -> Verdict:
        place = change.form.name, change.digest, str(self._target)
        self._work_dir.note(verdict := Verdict(*place, finding, cause, checked))
        return verdict
