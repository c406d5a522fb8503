"""What happened to each function, kept on the module as attributes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import msgspec
from tvm import ir, tirx

from schedlib.analysis.ir import is_scheduled, prim_funcs
from schedlib.base import marks
from schedlib.base.text import format_knobs, format_seconds, format_table
from schedlib.pipeline.modules import as_module
from schedlib.schedules.knobs import Value

Origin = Literal["tuned", "default", "unscheduled"]
AnyRow = TypeVar("AnyRow")


@dataclass(frozen=True)
class Row:
    function: str
    origin: Origin
    schedule: str | None = None
    reason: str = ""
    knobs: dict[str, Value] = field(default_factory=dict)
    seconds: float | None = None
    ranges: dict[str, dict[str, Value]] = field(default_factory=dict)  # knobs, by open size


class ByFunction(Sequence[AnyRow]):
    """Rows that are indexed by position or by a function's name."""

    def __init__(self, rows: Sequence[AnyRow]):
        self._rows = list(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, key):  # type: ignore[no-untyped-def]
        if isinstance(key, str):
            return {row.function: row for row in self._rows}[key]
        return self._rows[key]


class Report(ByFunction[Row]):
    """Rows that print as a table. Index it by position or by a function's name."""

    def __repr__(self) -> str:
        lines = [
            [
                row.function,
                row.origin,
                row.schedule or "-",
                format_seconds(row.seconds),
                "; ".join(filter(None, [row.reason, format_knobs(row.knobs), _others(row)])),
            ]
            for row in self._rows
        ]
        return format_table(["function", "origin", "schedule", "time", "reason; knobs"], lines)


def _others(row: Row) -> str:
    return f"other knobs for sizes {', '.join(row.ranges)}" if row.ranges else ""


def explain(mod: ir.IRModule | tirx.PrimFunc) -> Report:
    """Which schedule each function has, where it came from, and why."""
    return Report([row_of(name, func) for name, func in prim_funcs(as_module(mod)).items()])


def row_of(name: str, func: tirx.PrimFunc) -> Row:
    if marks.OUTCOME not in func.attrs:
        reason = "it was scheduled elsewhere" if is_scheduled(func) else "no call has selected it"
        return Row(name, "unscheduled", reason=reason)
    fields = msgspec.json.decode(str(func.attrs[marks.OUTCOME]))
    return Row(function=name, **fields)


def with_row(func: tirx.PrimFunc, row: Row) -> tirx.PrimFunc:
    fields = {key: value for key, value in vars(row).items() if key != "function"}
    return func.with_attr(marks.OUTCOME, msgspec.json.encode(fields).decode())
