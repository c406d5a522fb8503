"""HTML and SVG as trees, so that text can never become markup."""

import math
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from schedlib.base.errors import SchedlibError
from schedlib.base.text import format_seconds, printable

Child = Element | str | None
Point = tuple[float, float]
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 720, 210, 70, 42, 24
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`class_` gives `class`, and `text_anchor` gives `text-anchor`."""
    named = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, named)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child is not None:
            text = "\n".join(map(printable, child.expandtabs().split("\n")))
            if len(element):
                element[-1].tail = (element[-1].tail or "") + text
            else:
                element.text = (element.text or "") + text
    return element


def document(title: str, *content: Child) -> str:
    """One page, with no script and nothing to fetch."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    body = tag("body", tag("h1", title), *content)
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", "html")


def write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, "utf-8")
    except OSError as error:
        raise SchedlibError(f"Cannot write {path}: {error.strerror}.") from error


def note(text: str) -> Element:
    return tag("p", text, class_="note")


def figures(values: Mapping[str, str]) -> Element:
    pairs = (tag("div", tag("dt", name), tag("dd", value)) for name, value in values.items())
    return tag("dl", *pairs, class_="figures")


def table(header: Sequence[Child], rows: Sequence[Sequence[Child]], kind: str) -> Element:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=kind), class_="scrolls")


def step_chart(points: Sequence[Point], end: float, across: str) -> Element:
    """Seconds that hold from each point to the next, up to `end`. Both axes start at zero."""
    xs, ys = _ticks(end), _ticks(max(y for _, y in points))

    def x_of(value: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _MARGIN) * value / xs[-1], 1)

    def y_of(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _MARGIN / 2) * value / ys[-1], 1)

    parts = []
    for y in ys:
        label = format_seconds(y) if y else "0"
        parts.append(tag("path", d=f"M{x_of(0)} {y_of(y)}H{x_of(xs[-1])}", class_="grid"))
        parts.append(tag("text", label, x=_LEFT - 8, y=y_of(y) + 4, text_anchor="end"))
    parts += [tag("text", f"{x:g}", x=x_of(x), y=y_of(0) + 18, text_anchor="middle") for x in xs]
    parts.append(tag("text", across, x=x_of(xs[-1] / 2), y=_HEIGHT - 4, text_anchor="middle"))
    (first_x, first_y), *later = [(x_of(x), y_of(y)) for x, y in points]
    steps = "".join(f"H{x}V{y}" for x, y in later)
    parts.append(tag("path", d=f"M{first_x} {first_y}{steps}H{x_of(end)}", class_="line"))
    parts.append(tag("circle", cx=first_x, cy=first_y, r=3))
    label = f"Best time against {across}"
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=label)


def _ticks(highest: float) -> list[float]:
    """Round values from zero to `highest` or just past it."""
    highest = highest or 1
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if highest / (unit * n) <= 5)
    return [step * n for n in range(math.ceil(highest / step) + 1)]
