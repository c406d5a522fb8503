"""Running each form and function of a module, as it would be built, against its original."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvm import ir, relax, tirx

from schedlib.analysis.ir import prim_funcs
from schedlib.analysis.tunability import obstacle_to_running, symbols_of
from schedlib.base.errors import SchedlibError
from schedlib.base.text import some_of
from schedlib.pipeline import Pipeline
from schedlib.pipeline.fallbacks import Finished, finish_or_fall_back
from schedlib.pipeline.report import Report, row_of
from schedlib.tuning import device
from schedlib.tuning.budget import Budget
from schedlib.tuning.builder import link
from schedlib.tuning.given import given_samples
from schedlib.tuning.harness import PATIENT_SECONDS, Harness, open_harness
from schedlib.tuning.model_checks import ModelCheck
from schedlib.tuning.referee import Examiner
from schedlib.tuning.runners import Run
from schedlib.tuning.sizes import check_sizes, describe, samples_within, sized_samples
from schedlib.tuning.tracker import Tracker
from schedlib.tuning.verification import Sample, compute_reference
from schedlib.tuning.workers import CallFailed


def check_module(
    plan: Callable[[ir.IRModule], Pipeline],
    mod: ir.IRModule,
    inputs: Any,
    expected: Any,
    sizes: Any,
    tracker: Tracker | None,
    cross_compiler: str | None,
) -> Report:
    """Its forms, its functions, and if it is a model, the whole."""
    is_model = "main" in mod and isinstance(mod["main"], relax.Function)
    if expected is not None and (inputs is None or not is_model):
        raise SchedlibError("expected is for a Relax module with a main, and needs its inputs.")
    pipeline = plan(mod)
    functions = prim_funcs(pipeline.mod)
    if functions and not pipeline.outcomes:
        raise SchedlibError(
            "Every function is already scheduled, so there is no original to compare it with. "
            "Give verify the module as it was, with schedule for your own, or work_dir."
        )
    wanted = check_sizes(sizes, pipeline.mod)
    samples = {
        name: sized_samples(name, func, wanted) if inputs is None or sizes is not None else []
        for name, func in functions.items()
        if name in pipeline.outcomes and not obstacle_to_running(func)
    }
    if inputs is None and sizes is None:
        for name, own in samples.items():
            ranges = [schedule.sizes for schedule in pipeline.outcomes[name].ranges]
            own += [s for s in samples_within(functions[name], ranges) if s not in own]
    finished, notes, faults = pipeline.finish(), {}, []
    with open_harness(pipeline.options, tracker, cross_compiler, Budget(None, None)) as harness:
        if inputs is not None:
            given = given_samples(pipeline.mod, inputs, harness)
            samples = {name: given.get(name, []) + others for name, others in samples.items()}
        examiner = Examiner(harness, wanted, pipeline.warnings)
        for change in pipeline.forms.all_changes(pipeline.mod):
            mistakes = (examiner.mistake(change, region) for region in examiner.regions(change))
            if mistake := next(filter(None, mistakes), None):
                faults.append(f"the form {change.form.name!r}: {mistake}")
        for name, func in functions.items():
            try:
                notes[name] = _check(name, func, samples.get(name), finished, pipeline, harness)
            except _Wrong as fault:
                faults.append(f"{name}: {fault}")
        if is_model and not faults:
            ModelCheck(plan, harness, wanted).run(pipeline, inputs, expected)
    if faults:
        raise SchedlibError(f"Wrong results from {some_of(faults, 3, '; ')}.")
    if skipped := [f"{name} is {note}" for name, note in notes.items() if note.startswith("not")]:
        pipeline.warnings.append(f"{some_of(skipped, 3, '; ')}.")
    pipeline.warn(finished)
    built = functions | {name: entry.hoisted.func for name, entry in finished.items()}
    rows = [(row_of(name, func), notes[name]) for name, func in built.items()]
    return Report([replace(r, reason="; ".join(filter(None, [r.reason, n]))) for r, n in rows])


class _Wrong(Exception):
    """A function crashed, or gave other results than its original."""


def _check(
    name: str,
    func: tirx.PrimFunc,
    samples: list[Sample] | None,
    finished: dict[str, Finished],
    pipeline: Pipeline,
    harness: Harness,
) -> str:
    """What its row should say."""
    if name not in finished:
        return "not verified: it is already scheduled"
    if finished[name].outcome.row.origin == "unscheduled":
        return ""
    if not samples:
        return f"not verified: {obstacle_to_running(func) or 'no size or input reaches it'}"
    try:
        library = harness.call(link, finished[name].hoisted, harness.toolchain)
    except CallFailed:  # `compile` would then look for a plainer schedule that builds.
        finished[name] = finish_or_fall_back(finished[name].outcome, pipeline.options, True)
        try:
            library = harness.call(link, finished[name].hoisted, harness.toolchain)
        except CallFailed as failure:
            raise SchedlibError(f"TVM cannot build {name}: {failure}") from failure
    original, subject = ir.save_json(func), finished[name].outcome.subject
    for sample in samples:
        where = describe(symbols_of(func), sample)
        try:
            reference = harness.call(compute_reference, original, sample)
        except CallFailed as failure:
            raise SchedlibError(
                f"The original of {name} does not run{where}: {failure}"
            ) from failure
        reference = reference.in_form(subject.form, subject.converters)
        run = Run(None, reference, device.check, (library,), PATIENT_SECONDS)
        ((_, result),) = harness.runner.run([run])
        if mistake := str(result) if isinstance(result, CallFailed) else result.mistake:
            raise _Wrong(mistake + where)
    return "verified"
