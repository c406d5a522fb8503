"""The roofline plot: each function's speed against its arithmetic for a byte, under the limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from schedlib.base.markup import tag
from schedlib.base.text import format_count
from schedlib.profiling.limits import Limits
from schedlib.profiling.rows import ProfileRow

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 720, 400, 64, 44, 20
_NUMBERED = 9  # More would hide each other.
_ROOM = 26  # that a point's number needs, to its right


@dataclass(frozen=True)
class _Axis:
    """Logarithmic, over whole powers of ten."""

    powers: range
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "_Axis":
        low, high = math.log10(min(values) / 1.5), math.log10(max(values) * 1.5)
        return cls(range(math.floor(low), math.ceil(high) + 1), start, end)

    @property
    def lowest(self) -> float:
        return 10.0 ** self.powers[0]

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.powers[0]) / (len(self.powers) - 1)
        return round(self.start + share * (self.end - self.start), 1)


def roofline(rows: Mapping[int, ProfileRow], limits: Limits) -> Element:
    """`rows` are by their place in the table. Each has some flops and some bytes."""
    top, sizes = (
        max(limits.peaks.values()),
        sorted(limits.bandwidths, key=lambda n: -limits.bandwidths[n]),
    )
    slopes = {size: limits.bandwidths[size] for size in (sizes[0], sizes[-1])}
    ridges = [peak / slope for peak in limits.peaks.values() for slope in slopes.values()]
    intensities = [row.flops / row.bytes for row in rows.values()]
    x = _Axis.around([*intensities, *ridges, min(ridges) / 8], _LEFT, _WIDTH - _MARGIN)
    speeds = [row.flops / row.seconds for row in rows.values()]
    y = _Axis.around([*speeds, top, x.lowest * min(slopes.values())], _HEIGHT - _BOTTOM, _MARGIN)
    parts = _grid(x, y)
    for size, slope in slopes.items():
        (x0, y0), (x1, y1) = (x.start, y(x.lowest * slope)), (x(top / slope), y(top))
        turn = f"rotate({math.degrees(math.atan2(y1 - y0, x1 - x0)):.1f} {x0} {y0})"
        label = f"{format_count(slope)}B/s over {format_count(size)}B"
        side = -6 if size == sizes[0] else 15
        parts.append(tag("path", d=f"M{x0} {y0}L{x1} {y1}", class_="roof"))
        parts.append(tag("text", label, x=x0 + 16, y=y0 + side, transform=turn))
    for kind, peak in limits.peaks.items():
        ridge, label = x(peak / max(slopes.values())), f"{kind}: {format_count(peak)}"
        parts.append(tag("path", d=f"M{ridge} {y(peak)}H{x.end}", class_="roof"))
        parts.append(tag("text", label, x=ridge - 10, y=y(peak) - 1, text_anchor="end"))
    centres = [(x(across), y(up)) for across, up in zip(intensities, speeds, strict=True)]
    for (place, row), (across, down) in zip(rows.items(), centres, strict=True):
        is_clear = not any(0 < a - across < _ROOM and abs(d - down) < _ROOM / 2 for a, d in centres)
        parts.append(_point(place, row, x, y, is_numbered=is_clear and place <= _NUMBERED))
    label = "Operations a second against operations for each byte"
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=label)


def _grid(x: _Axis, y: _Axis) -> list[Element]:
    parts = []
    for value in (10.0**power for power in y.powers):
        parts.append(tag("path", d=f"M{x.start} {y(value)}H{x.end}", class_="grid"))
        label = format_count(value)
        parts.append(tag("text", label, x=x.start - 8, y=y(value) + 4, text_anchor="end"))
    for value in (10.0**power for power in x.powers):
        parts.append(tag("path", d=f"M{x(value)} {y.start}V{y.end}", class_="grid"))
        parts.append(tag("text", f"{value:g}", x=x(value), y=y.start + 18, text_anchor="middle"))
    across, down = (x.start + x.end) / 2, (y.start + y.end) / 2
    centred = {"text_anchor": "middle"}
    parts.append(tag("text", "operations for each byte", x=across, y=_HEIGHT - 4, **centred))
    upright = f"translate(12 {down}) rotate(-90)"
    return [*parts, tag("text", "operations a second", transform=upright, **centred)]


def _point(place: int, row: ProfileRow, x: _Axis, y: _Axis, is_numbered: bool) -> Element:
    """Its area follows its share of the time, and a line rises from it to its own limit."""
    speed, radius = row.flops / row.seconds, round(3 + 9 * math.sqrt(row.share), 1)
    across, down = x(row.flops / row.bytes), y(speed)
    number = tag("text", str(place), x=across + radius + 3, y=down + 4)
    return tag(
        "a",
        tag("title", f"{row.function}: {row.share:.1%} of the time"),
        tag("path", d=f"M{across} {down}V{y(speed / (row.of_limit or 1))}", class_="gap"),
        tag("circle", cx=across, cy=down, r=radius, class_=row.limit),
        number if is_numbered else None,
        href=f"#f{place}",
    )
