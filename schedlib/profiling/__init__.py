"""Running what `compile` builds, and saying where its time goes and why."""

from typing import Any

from tvm import ir, tirx
from tvm.runtime import Executable

from schedlib.analysis.ir import prim_funcs
from schedlib.base.errors import warn
from schedlib.pipeline import Pipeline
from schedlib.pipeline.report import row_of
from schedlib.profiling.code import Code, without_overlap
from schedlib.profiling.limits import Limits
from schedlib.profiling.results import Profile
from schedlib.profiling.rows import ProfileRow
from schedlib.profiling.runs import Call, Runs, device_here
from schedlib.profiling.work import Work, work_of
from schedlib.target.resolve import is_cpu
from schedlib.tuning.samples import about_made_up_data


def profile_pipeline(pipeline: Pipeline, inputs: Any, sizes: Any) -> Profile:
    device_here(pipeline.options.target)
    runs = Runs.of(pipeline.mod, inputs, sizes)
    return profile_built(pipeline, *pipeline.build(), runs)


def profile_built(
    pipeline: Pipeline, executable: Executable, built: ir.IRModule, runs: Runs
) -> Profile:
    functions, target = prim_funcs(built), pipeline.options.target
    calls = runs.timed(executable, functions, device_here(target))
    by_function = {name: [c for c in calls if c.name == name] for name in functions}
    by_function = {name: own for name, own in by_function.items() if own}
    codes = {
        name: Code(functions[name], max(own, key=lambda c: c.seconds), pipeline.options)
        for name, own in by_function.items()
    }
    works = {call: _work(pipeline, functions[call.name], call) for call in calls}
    if runs.is_made_up and (caution := about_made_up_data(prim_funcs(pipeline.mod))):
        warn(caution)
    limits = Limits(target, sum(w.constant_bytes for w in works.values()))
    total, rows = sum(call.seconds for call in calls), []
    for name, own in by_function.items():
        seconds, work = sum(call.seconds for call in own), [works[call] for call in own]
        limit, least = limits.least_seconds(work) if is_cpu(target) else (None, 0)
        scheduled = row_of(name, functions[name])
        row = ProfileRow(
            function=name,
            calls=len(own),
            seconds=seconds,
            share=seconds / total,
            flops=sum(part.flops for part in work),
            bytes=sum(part.bytes for part in work),
            of_limit=min(least / seconds, 1) if limit else None,
            limit=limit,
            number_type=work[0].number_type,
            schedule=f"{scheduled.origin} {scheduled.schedule or ''}".strip(),
        )
        rows.append(row)
    return Profile(sorted(rows, key=lambda row: -row.seconds), codes, limits, runs.description)


def _work(pipeline: Pipeline, built: tirx.PrimFunc, call: Call) -> Work:
    """It is counted before the schedule, which hides arithmetic in instructions and adds copies."""
    outcomes = pipeline.outcomes
    outcome = outcomes.get(call.name) or outcomes.get(call.name.rpartition("_in_place")[0])
    if outcome is None or len(outcome.subject.func.params) != len(built.params):
        return work_of(without_overlap(built), [], call.arguments)
    return work_of(outcome.subject.func, outcome.subject.constants, call.arguments)
