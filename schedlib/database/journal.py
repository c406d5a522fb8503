"""What TVM's files have no place for: names, causes of failure, and the timing of finalists."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

import msgspec

from schedlib.base.errors import SchedlibError
from schedlib.database.lines import LineFile
from schedlib.database.records import Record, key_of_target
from schedlib.target.resolve import keys_that_suit

FORMAT = 1
# Before records had a field for their form, the only one was marked in its function's name.
_FIRST_FORM = "Winograd"
Failure: TypeAlias = Literal["build", "crash", "timeout", "wrong"]
# Of two findings on one graph, as after a merge, the one that is further right holds.
Finding: TypeAlias = Literal["left out", "open", "taken", "slower", "wrong"]


class Header(msgspec.Struct):
    format: int


class Named(msgspec.Struct, tag="name", frozen=True):
    workload: str
    name: str
    calls: int


class Tried(msgspec.Struct, tag="trial", omit_defaults=True, frozen=True):
    trial: str
    cost: float  # seconds of tuning that this trial took
    failure: Failure | None = None
    cause: str = ""
    disturbed: bool = False  # The device was busy, so the time means little.


class Final(msgspec.Struct, tag="final", omit_defaults=True):
    """Finalists timed again, in turns. One that then failed has no time."""

    winner: str
    seconds: dict[str, float | None]
    taken: bool | None = None  # for another form of a function: whether it is to replace that


class Verdict(msgspec.Struct, tag="form", omit_defaults=True, frozen=True):
    """On a form of a whole graph."""

    form: str
    graph: str  # a digest of the functions that the graph has in that form
    target: str  # as JSON, as in a record
    finding: Finding
    cause: str = ""
    checked: int = 0  # regions, while it is open

    def __post_init__(self) -> None:
        try:
            key_of_target(self.target.encode())
        except SchedlibError as error:
            raise ValueError(error) from error  # The line is then skipped, as damaged.

    @property
    def is_taken(self) -> bool:
        return self.finding in ("open", "taken")


Entry: TypeAlias = Named | Tried | Final | Verdict
_HEADER = msgspec.json.Decoder(Header)
_ENTRY = msgspec.json.Decoder(Entry)


class Journal:
    def __init__(self, file: LineFile):
        self.names: dict[str, dict[str, int]] = defaultdict(dict)
        self.forms: dict[str, str] = {}  # by workload, for records without that field
        self._named: dict[tuple[str, str], Named] = {}
        self.trials: dict[str, Tried] = {}
        self.finals: list[Final] = []
        self.verdicts: dict[str, list[Verdict]] = {}  # by form
        self._last_final: dict[str, Final] = {}
        # Found wrong once is wrong, whatever any other run of the same trial says.
        self._wrong: set[str] = set()
        for line in file:
            if b'"format"' in line.text and b'"type"' not in line.text:
                header = file.decode(line, _HEADER, "a format version")
                if header and header.format > FORMAT:
                    raise SchedlibError(
                        f"{file.path} has format {header.format}, and this schedlib reads up to "
                        f"format {FORMAT}. Upgrade schedlib."
                    )
            elif entry := file.decode(line, _ENTRY, "a journal entry"):
                self.add(entry)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Named):
            name = entry.name.removesuffix(f" ({_FIRST_FORM})")
            self.names[entry.workload][name] = entry.calls
            self.forms.update({entry.workload: _FIRST_FORM} if name != entry.name else {})
            self._named[entry.workload, entry.name] = entry
        elif isinstance(entry, Tried):
            self.trials[entry.trial] = entry
            self._wrong.update([entry.trial] if entry.failure == "wrong" else [])
        elif isinstance(entry, Verdict):
            self.verdicts.setdefault(entry.form, []).append(entry)
        else:
            self.finals.append(entry)
            self._last_final.update(dict.fromkeys(entry.seconds, entry))
            self._wrong.update(trial for trial, time in entry.seconds.items() if time is None)

    def entries(self) -> list[Entry]:
        verdicts = [verdict for own in self.verdicts.values() for verdict in own]
        return [*self._named.values(), *self.trials.values(), *self.finals, *verdicts]

    def verdict(self, form: str, graph: str, target: str) -> Verdict | None:
        alike = [v for v in self.verdicts.get(form, []) if v.graph == graph]
        own = [v for v in alike if key_of_target(v.target.encode()) in keys_that_suit(target)]
        return max(own, key=lambda v: (get_args(Finding).index(v.finding), v.checked), default=None)

    def found_wrong(self, form: str) -> Verdict | None:
        """On any graph and target."""
        return next((v for v in self.verdicts.get(form, []) if v.finding == "wrong"), None)

    def seconds(self, record: Record) -> float | None:
        """A record's most careful time."""
        if record.trial in self._wrong:
            return None
        final = self._last_final.get(record.trial)
        return final.seconds[record.trial] if final and record.seconds else record.seconds

    def is_failed_default(self, record: Record) -> bool:
        return bool(record.recipe and record.recipe.default and not self.seconds(record))

    def cause(self, trial: str) -> str:
        tried = self.trials.get(trial)
        return f"{tried.failure}: {tried.cause}" if tried and tried.failure else "not recorded"

    def is_judged(self, record: Record) -> bool:
        return record.trial in self._last_final

    def is_unconfirmed(self, record: Record) -> bool:
        return bool(record.recipe and record.recipe.provisional) and not self.is_judged(record)

    def verdict_on_form(self, record: Record) -> bool | None:
        """Whether the form that has this record is to be taken, if a final has said."""
        final = self._last_final.get(record.trial)
        return final.taken if final else None

    def rank(self, records: Iterable[Record]) -> list[Record]:
        """The valid records of one function and target, best first.

        One quick timing can be lucky, so the winner of a final leads, and else the default. A
        record that is not provisional, such as stock MetaSchedule's, counts on its own time: it
        passes a winner if it is faster than anything that a final has seen.
        """
        times = {record: time for record in records if (time := self.seconds(record))}
        judged = [record for record in times if self.is_judged(record)]
        bar = min((min(times[r], r.seconds or times[r]) for r in judged), default=0)

        def standing(record: Record) -> tuple[int, float]:
            if final := self._last_final.get(record.trial):
                return (1 if final.winner == record.trial else 2), times[record]
            if record.recipe and record.recipe.provisional:
                return (3 if record.recipe.default else 4), times[record]
            return (0 if times[record] < bar else 3), times[record]

        return sorted(times, key=standing)
