"""A profile as one HTML page."""

from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from schedlib.base.markup import Child, document, figures, note, table, tag
from schedlib.base.text import format_count, format_seconds
from schedlib.profiling.code import Code
from schedlib.profiling.limits import Limits
from schedlib.profiling.roofline import roofline
from schedlib.profiling.rows import HEADER, ProfileRow, cells_of
from schedlib.target.resolve import target_key


def render(rows: Sequence[ProfileRow], codes: Mapping[str, Code], limits: Limits, data: str) -> str:
    placed = dict(enumerate(rows, start=1))
    totals = {
        "time in kernels": format_seconds(sum(row.seconds for row in rows)),
        "calls": str(sum(row.calls for row in rows)),
        "flops": format_count(sum(row.flops for row in rows)),
        "bytes": format_count(sum(row.bytes for row in rows)),
    }
    return document(
        "Profile",
        note(f"Timed {data}, for {target_key(limits.target)}."),
        figures(totals),
        *_plot(placed, limits),
        tag("h2", "Time by function"),
        note("Each figure is for all of a function's calls together."),
        table(["", *HEADER], [_cells(*item) for item in placed.items()], "profile"),
        tag("h2", "Findings, loops and assembly"),
        *(_details(place, row, codes[row.function]) for place, row in placed.items()),
    )


def _plot(placed: Mapping[int, ProfileRow], limits: Limits) -> list[Child]:
    shown = {place: row for place, row in placed.items() if row.limit and row.flops and row.bytes}
    if not shown:
        return []
    keys = (
        tag("span", tag("i", class_=f"key {limit}"), f"held back by {limit}. ")
        for limit in ("compute", "memory")
    )
    legend = (
        "A point's size is its share of the time, and its line rises to its own limit. The roofs "
        "were measured on this machine. Functions that only move data are left out."
    )
    return [tag("h2", "Roofline"), roofline(shown, limits), tag("p", *keys, legend, class_="note")]


def _cells(place: int, row: ProfileRow) -> list[Child]:
    return [str(place), tag("a", row.function, href=f"#f{place}"), *cells_of(row)[1:]]


def _details(place: int, row: ProfileRow, code: Code) -> Element:
    parts = {"loops": code.loops, "assembly": code.assembly}
    return tag(
        "section",
        tag("h3", f"{place}. {row.function}"),
        *(tag("p", finding) for finding in code.findings),
        *(tag("details", tag("summary", name), tag("pre", text)) for name, text in parts.items()),
        id=f"f{place}",
    )
