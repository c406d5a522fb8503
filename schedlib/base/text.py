"""Tables and numbers for a terminal."""

from collections.abc import Mapping, Sequence


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, scale in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_count(count: float) -> str:
    for prefix, scale in (("", 1), ("k", 1e3), ("M", 1e6), ("G", 1e9)):
        if count < 999.5 * scale:
            return f"{count / scale:.3g} {prefix}".rstrip()
    return f"{count / 1e12:.3g} T"


def format_knobs(knobs: Mapping[str, object]) -> str:
    """Switches that are on are left out, since nearly all of them nearly always are."""
    return " ".join(f"{name}={value}" for name, value in knobs.items() if value is not True)


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines)


def printable(text: str) -> str:
    """Names come from users' models, and must not be able to steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def some_of(items: Sequence[str], most: int = 6, separator: str = ", ") -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
