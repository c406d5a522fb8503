"""The progress bar."""

import sys

from tqdm import tqdm

from schedlib.base.text import format_seconds, printable, some_of
from schedlib.tuning.budget import Budget


class Progress:
    def __init__(self, budget: Budget, shown: bool):
        self._budget, self._shown = budget, shown
        self._conclusion = "Nothing was surely faster, so the schedules stay as they were."
        self._bar = tqdm(
            total=100,
            desc="tuning",
            bar_format="{desc} {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}",
            disable=not shown,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log needs fewer lines.
            miniters=0,
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._bar.n = 100
        self._bar.close()
        if error_type is None and self._shown:
            print(printable(self._conclusion), file=sys.stderr)

    def conclude(self, gains: list[str]) -> None:
        if gains:
            self._conclusion = f"Faster than before, with 95% intervals: {some_of(gains, 4, '; ')}."

    def show(self, best: float | None, default: float | None, failures: int) -> None:
        text = f"{self._budget.trials_done} trials" + (f" ({failures} failed)" if failures else "")
        if best and default:
            text += f", best {format_seconds(best)}, before {format_seconds(default)}"
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(100 * self._budget.fraction_used - self._bar.n)
