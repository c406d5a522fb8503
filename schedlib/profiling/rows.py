"""One function's figures in a profile."""

from dataclasses import dataclass

from schedlib.base.text import format_count, format_seconds
from schedlib.profiling.limits import Limit

HEADER = ("function", "calls", "time", "share", "flops", "bytes", "of limit", "schedule")


@dataclass(frozen=True)
class ProfileRow:
    """Seconds, flops and bytes are those of all its calls together."""

    function: str
    calls: int
    seconds: float
    share: float
    flops: int
    bytes: int
    of_limit: float | None  # from 0 to 1. A GPU's limits are not measured.
    limit: Limit | None
    number_type: str  # whose limit of compute it is held against
    schedule: str


def cells_of(row: ProfileRow) -> list[str]:
    figures = [str(row.calls), format_seconds(row.seconds), f"{row.share:.1%}"]
    figures += [format_count(row.flops), format_count(row.bytes)]
    nearness = f"{row.of_limit:.0%} {row.limit}" if row.limit else "-"
    return [row.function, *figures, nearness, row.schedule]
