"""`schedlib show`, `report`, `merge` and `prune`."""

import argparse
import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from schedlib.base.errors import SchedlibError
from schedlib.base.markup import write_page
from schedlib.base.text import format_knobs, format_seconds, format_table, printable
from schedlib.cli.page import render
from schedlib.cli.summaries import Summary, summarize_all
from schedlib.database import upkeep
from schedlib.database.records import Record
from schedlib.database.work_dir import JOURNAL, RECORDS, WORKLOADS, WorkDir


def show(options: argparse.Namespace) -> None:
    with WorkDir(options.work_dir) as work_dir:
        found = [
            (summary, _best_trace(work_dir, group) if options.trace else None)
            for summary, group in summarize_all(work_dir)
        ]
    if options.json:
        rows = [asdict(s) | ({"trace": trace} if options.trace else {}) for s, trace in found]
        print(json.dumps(rows, indent=2))
        return
    if not found:
        print(f"{options.work_dir} holds no records.")
    header = ["function", "best", "gain", "trials", "schedule", "knobs", "arguments"]
    for target, section in groupby((summary for summary, _ in found), lambda s: s.target):
        print(printable(target), format_table(header, [_row(s) for s in section]), "", sep="\n")
    for summary, trace in found:
        if trace:
            lines = [f"# {summary.function}, {summary.target}", *trace, ""]
            print(*map(printable, lines), sep="\n")


def report(options: argparse.Namespace) -> None:
    output = Path(options.output)
    if output.resolve().name in (WORKLOADS, RECORDS, JOURNAL):
        raise SchedlibError(f"{output} is a file of a work dir. Give another name to -o.")
    with WorkDir(options.work_dir) as work_dir:
        write_page(output, render(work_dir))
    print(f"Wrote {output}")


def merge(options: argparse.Namespace) -> None:
    print(f"Added {upkeep.merge(options.work_dirs, options.output)} records to {options.output}")


def prune(options: argparse.Namespace) -> None:
    print(f"Removed {upkeep.prune(options.work_dir, options.keep)} records")


def _row(summary: Summary) -> list[str]:
    failed = sum(summary.failures.values())
    return [
        summary.function,
        format_seconds(summary.seconds),
        f"{summary.gain:.2f}×" if summary.gain else "-",
        f"{summary.trials} ({failed} failed)" if failed else str(summary.trials),
        summary.schedule or "-",
        format_knobs(summary.knobs),
        summary.signature,
    ]


def _best_trace(work_dir: WorkDir, group: list[Record]) -> list[str] | None:
    best = work_dir.best(group)
    return list(best[1].trace.as_python()) if best else None
