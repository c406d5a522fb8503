"""Results, written as they come, and a summary that is short enough to read at a glance."""

import json
import threading
import time

from schedlib.base.text import format_knobs, format_table

# A row's status is "ok", one of these, "refused" (knobs), "missing", "skipped" or "out of time".
FAULTS = ("wrong", "failed", "hung")
_MOST_LISTED = 12


class Log:
    def __init__(self, folder, start):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._start, self._rows, self._lock = folder, start, [], threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        parts = dict.fromkeys(row["part"] for row in self._rows)
        summary = "".join(f"\n== {part}\n{self._summary(part)}\n" for part in parts)
        self._append("summary.txt", summary)
        print(summary)

    def add(self, part, row):
        row = {"part": part, "at": round(time.monotonic() - self._start), **row}
        with self._lock:
            self._rows.append(row)
            self._append("results.jsonl", json.dumps(row, ensure_ascii=False) + "\n")
            print(f"{row['at']:3} s  {part}  {_line(row)}", flush=True)

    @property
    def has_faults(self):
        """A peer's are not ours."""
        return any(row["status"] in FAULTS and "peer" not in row for row in self._rows)

    def _append(self, name, text):
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def _summary(self, part):
        """A line for each name, with its fastest row and all its peers. Then what went amiss."""
        rows, merged = [row for row in self._rows if row["part"] == part], {}
        for row in sorted(rows, key=lambda row: -row.get("µs", 0)):
            if row["status"] == "ok":
                merged.setdefault(row["name"], {}).update(_cells(row))
        header = [*dict.fromkeys(key for cells in merged.values() for key in cells)]
        lines = [[name, *(merged[name].get(key, "-") for key in header)] for name in sorted(merged)]
        amiss = sorted((r for r in rows if r["status"] not in ("ok", "refused")), key=_is_harmless)
        notes = [_line(row) for row in amiss[:_MOST_LISTED]]
        notes += [f"and {len(amiss) - _MOST_LISTED} more"] * (len(amiss) > _MOST_LISTED)
        return "\n".join([format_table(["name", *header], lines)] * bool(lines) + notes)


def _is_harmless(row):
    return row["status"] not in FAULTS


def _cells(row):
    cells = {key: f"{value:.4g}" for key, value in row.items() if isinstance(value, float)}
    return cells | {key: str(row[key]) for key in ("pinned", "note") if key in row}


def _line(row):
    subject = " ".join(filter(None, [row["name"], row.get("peer")]))
    details = f"{row.get('why', '')[:100]} {format_knobs(_cells(row))}".strip()
    return f"{subject}: {row['status']} {details}"
