"""A work dir as one HTML page."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from xml.etree.ElementTree import Element

from schedlib.base.markup import Child, Point, document, figures, note, step_chart, table, tag
from schedlib.base.text import format_seconds, some_of
from schedlib.cli.summaries import Summary, summarize_all
from schedlib.database.journal import Journal
from schedlib.database.records import Record
from schedlib.database.work_dir import WorkDir
from schedlib.schedules.program import function_of

_FAILURES = {
    "build": "did not build",
    "crash": "crashed",
    "timeout": "timed out",
    "wrong": "gave a wrong answer",
    None: "not recorded",
}


@dataclass(frozen=True, eq=False)
class Function:
    anchor: str
    summary: Summary
    records: list[Record]


def render(work_dir: WorkDir) -> str:
    functions = [Function(f"f{i}", *found) for i, found in enumerate(summarize_all(work_dir))]
    by_target = groupby(functions, lambda function: function.summary.target)
    sections = [_section(work_dir, target, list(group)) for target, group in by_target]
    title = f"Tuning report: {work_dir.path.resolve().name}"
    return document(title, *(sections or [note("This work dir holds no records.")]))


def _section(work_dir: WorkDir, target: str, functions: list[Function]) -> Element:
    journal, counted = work_dir.journal, _without_slower_forms(functions)
    return tag(
        "section",
        tag("h2", target),
        _figures(journal, functions, counted),
        tag("h3", "Best time against tuning time"),
        note("Each candidate as first measured. Other figures use the finalists' later timing."),
        _progress(journal, functions, counted),
        tag("h3", "Failures by cause"),
        _failures(journal, functions),
        tag("h3", "Time by function"),
        note("Times are for one call. Bars and totals count every call in a run of the model."),
        _times(functions),
        tag("h3", "Winning knobs and scheduled TIR"),
        *(_details(work_dir, function, len(functions) == 1) for function in functions),
    )


def _without_slower_forms(functions: list[Function]) -> list[Function]:
    """What was also tuned in another form runs in just one of the two."""
    slower = []
    for other in (function for function in functions if function.summary.form):
        names = set(other.summary.replaces)
        direct = [f for f in functions if not f.summary.form and names & set(f.summary.replaces)]
        to_beat = sum(f.summary.seconds or math.inf for f in direct) or math.inf
        slower += direct if (other.summary.seconds or math.inf) <= to_beat else [other]
    return [function for function in functions if function not in slower]


def _figures(journal: Journal, functions: list[Function], counted: list[Function]) -> Element:
    timed = [f.summary for f in counted if f.summary.seconds]
    tuned = sum(s.calls * (s.seconds or 0) for s in timed)
    has_defaults = bool(timed) and all(s.default_seconds for s in timed)
    default = sum(s.calls * (s.default_seconds or 0) for s in timed) if has_defaults else None
    trials = [journal.trials.get(r.trial) for f in functions for r in f.records]
    spent = sum(tried.cost for tried in trials if tried)
    values = {
        "functions": str(len(functions)),
        "default": format_seconds(default),
        "tuned": format_seconds(tuned or None),
        "gain": f"{default / tuned:.2f}×" if default else "-",
        "trials": str(len(trials)),
        "failed": str(sum(sum(f.summary.failures.values()) for f in functions)),
        "tuning time": f"{spent:,.0f} s" if spent else "-",
    }
    return figures(values)


def _times(functions: list[Function]) -> Element:
    summaries = [function.summary for function in functions]
    longest = max(s.calls * max(s.seconds or 0, s.default_seconds or 0) for s in summaries)

    def row(function: Function) -> list[Child]:
        s = function.summary
        times = {"default": s.default_seconds, "tuned": s.seconds}
        bars = (
            tag("div", class_=f"bar {kind}", style=f"width:{s.calls * time / longest:.2%}")
            for kind, time in times.items()
            if time
        )
        link = tag("a", s.function, href=f"#{function.anchor}")
        gain = f"{s.gain:.2f}×" if s.gain else "-"
        numbers = [str(s.calls), *map(format_seconds, times.values()), gain, str(s.trials)]
        return [link, tag("div", *bars), *numbers]

    kinds = ("default", "tuned")
    keys = (tag("span", tag("i", class_=f"key {kind}"), f"{kind} ") for kind in kinds)
    columns = ["calls", "default", "tuned", "gain", "trials"]
    return table(["function", tag("span", *keys), *columns], [*map(row, functions)], "times")


def _progress(journal: Journal, functions: list[Function], counted: list[Function]) -> Element:
    """The total of the best times so far. Until it is measured, each counts at its first time."""
    owners = {record: function for function in functions for record in function.records}
    history = sorted(owners, key=lambda record: record.number)
    valid = {r: r.seconds for r in history if r.seconds and journal.seconds(r)}
    if not valid:
        return note("No trial succeeded.")
    # Stock MetaSchedule does not record how long a trial took.
    has_costs = all(record.trial in journal.trials for record in valid)
    best = {owners[record].anchor: valid[record] for record in reversed(valid)}
    points: list[Point] = []
    spent = 0.0
    for record in history:
        tried, anchor = journal.trials.get(record.trial), owners[record].anchor
        spent += (tried.cost if tried else 0) if has_costs else 1
        if record in valid and (not points or valid[record] < best[anchor]):
            best[anchor] = valid[record]
            total = math.fsum(f.summary.calls * best.get(f.anchor, 0) for f in counted)
            points.append((spent, total))
    return step_chart(points, spent, "seconds of tuning" if has_costs else "trials")


def _failures(journal: Journal, functions: list[Function]) -> Element:
    by_kind: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for function in functions:
        for record in function.records:
            tried = journal.trials.get(record.trial)
            if not journal.seconds(record):
                kind = _FAILURES["wrong" if record.seconds else tried.failure if tried else None]
                by_kind[kind].append((function.summary.function, tried.cause if tried else ""))
    rows = []
    for kind, failed in sorted(by_kind.items(), key=lambda item: -len(item[1])):
        names, causes = ([*filter(None, dict.fromkeys(part))] for part in zip(*failed, strict=True))
        rows.append([kind, str(len(failed)), some_of(names, 3), some_of(causes, 3, "; ")])
    header = ["cause", "trials", "functions", "messages"]
    return table(header, rows, "failures") if rows else note("No trial failed.")


def _details(work_dir: WorkDir, function: Function, is_alone: bool) -> Element:
    summary, parts = function.summary, [note(function.summary.signature)]
    if best := work_dir.best(function.records):
        record, sch = best
        shown = record.recipe.shown_knobs if record.recipe else {}
        knobs = {"schedule": summary.schedule if summary.form else record.schedule, **shown}
        settings = (tag("code", f"{name}={value} ") for name, value in knobs.items())
        parts.append(tag("p", *settings))
        if not is_alone:
            parts.append(_progress(work_dir.journal, [function], [function]))
        parts.append(tag("pre", function_of(sch).script()))
    else:
        parts.append(note("It has no usable record, so it loads with its default schedule."))
    # A link to something inside a closed <details> opens it.
    content = tag("div", *parts, id=function.anchor)
    is_open = {"open": ""} if is_alone else {}
    return tag("details", tag("summary", summary.function), content, **is_open)
