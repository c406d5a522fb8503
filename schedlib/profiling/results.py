"""What `profile` returns."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from schedlib.base.errors import SchedlibError
from schedlib.base.markup import write_page
from schedlib.base.text import format_table, printable, some_of
from schedlib.pipeline.report import ByFunction
from schedlib.profiling import page
from schedlib.profiling.code import Code
from schedlib.profiling.limits import Limits
from schedlib.profiling.rows import HEADER, ProfileRow, cells_of

_WORTH_READING = 0.01  # of the time. Reading a function's code means building it again.


class Profile(ByFunction[ProfileRow]):
    """Rows that print as a table, the longest first. Index it by position or by name."""

    def __init__(
        self, rows: Sequence[ProfileRow], codes: Mapping[str, Code], limits: Limits, data: str
    ):
        super().__init__(rows)
        self._codes, self._limits, self._data = codes, limits, data

    def __repr__(self) -> str:
        table = format_table(HEADER, [cells_of(row) for row in self._rows])
        found = [
            printable(f"{row.function}: {finding}")
            for row in self._rows
            if row.share >= _WORTH_READING
            for finding in self.findings(row.function)
        ]
        return "\n".join([table, printable(f"Timed {self._data}."), *found])

    def loops(self, function: str) -> str:
        """The function as it was built, in TVMScript."""
        return self._code(function).loops

    def assembly(self, function: str) -> str:
        """Its machine code, less the checks of its arguments. For a GPU, its kernels' source."""
        return self._code(function).assembly

    def findings(self, function: str) -> list[str]:
        """What its code shows to be slow, a sentence or two for each."""
        return list(self._code(function).findings)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page with a roofline plot, and each function's findings, loops and assembly."""
        if not isinstance(path, str | os.PathLike):
            raise SchedlibError(f"path must be a path, not {type(path).__name__}.")
        write_page(Path(path), page.render(self._rows, self._codes, self._limits, self._data))

    def _code(self, function: str) -> Code:
        if function not in self._codes:
            ran = some_of([row.function for row in self._rows])
            raise SchedlibError(f"No function called {function!r} ran. Those that did: {ran}.")
        return self._codes[function]
