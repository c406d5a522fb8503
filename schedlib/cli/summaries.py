"""What a work dir says about each function and target."""

from collections import Counter
from dataclasses import dataclass

from schedlib.database.records import Record
from schedlib.database.work_dir import WorkDir
from schedlib.forms import FORMS
from schedlib.schedules.knobs import Value


@dataclass(frozen=True)
class Summary:
    function: str
    signature: str
    target: str
    calls: int
    schedule: str | None
    seconds: float | None
    default_seconds: float | None
    gain: float | None
    knobs: dict[str, Value]
    trials: int
    failures: dict[str, int]
    form: str | None
    replaces: list[str]  # the functions that it stands for


def summarize_group(work_dir: WorkDir, group: list[Record]) -> Summary:
    journal, workload = work_dir.journal, group[0].workload
    ranked = journal.rank(group)
    best = ranked[0] if ranked else None
    default = next((r for r in ranked if r.recipe and r.recipe.default), None)
    seconds, default_seconds = (journal.seconds(r) if r else None for r in (best, default))
    names = {n: c for r in group for n, c in journal.names.get(r.workload.digest, {}).items()}
    form = next((r.recipe.form for r in group if r.recipe and r.recipe.form), None)
    failed = [journal.trials.get(r.trial) for r in group if not journal.seconds(r)]
    shapes = (f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in workload.signature)
    return Summary(
        function=", ".join(f"{name} ({form})" if form else name for name in names)
        or f"workload {workload.digest[:8]}",
        signature=" ".join(shapes),
        target=group[0].target,
        calls=sum(names.values()) or 1,
        schedule=(FORMS[form].family if form in FORMS else best.schedule) if best else None,
        seconds=seconds,
        default_seconds=default_seconds,
        gain=default_seconds / seconds if seconds and default_seconds else None,
        knobs=best.recipe.shown_knobs if best and best.recipe else {},
        trials=len(group),
        failures=dict(Counter((tried and tried.failure) or "unknown" for tried in failed)),
        form=form,
        replaces=[*names],
    )


def summarize_all(work_dir: WorkDir) -> list[tuple[Summary, list[Record]]]:
    """By target, and then with the functions that take the most time first."""
    pairs = [(summarize_group(work_dir, group), group) for group in work_dir.groups()]
    return sorted(pairs, key=lambda p: (p[0].target, -p[0].calls * (p[0].seconds or 0)))
