"""The object that a schedule asks for each of its choices."""

import math
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from tvm.target import Target

from schedlib.base.errors import SchedlibError

Value: TypeAlias = bool | int | str
Values: TypeAlias = Mapping[str, Any]
# What a knob accepts: True or False, any positive integer, one in a range, or one of some values.
Domain: TypeAlias = type[bool] | type[int] | range | tuple[Value, ...]
Suggestion: TypeAlias = Callable[[], Iterable[Value]]
V = TypeVar("V", bool, int, str)
_LARGEST = 2**31 - 1  # TVM takes a size as an int32.
_STAGE = re.compile(r"^stage\d+_")


@dataclass(frozen=True)
class KnobSpec:
    """One dimension of a search space."""

    name: str
    candidates: tuple[Value, ...]
    default: Value
    interest: float  # how often a search should move it, against 1 for a tile size

    def odds(self, around: Value) -> list[float]:
        """The chance of each candidate as a step from `around`. Near sizes are likelier."""
        weights = [self._weight(value, around) for value in self.candidates]
        return [weight / sum(weights) for weight in weights]

    def nearest(self, value: Value) -> int:
        """The position of the candidate that is most like `value`."""
        if value in self.candidates:
            return self.candidates.index(value)
        weights = [self._weight(candidate, value) for candidate in self.candidates]
        return weights.index(max(weights))

    def around(self, value: Value) -> list[Value]:
        """The candidates to try first: for a size, the next each way, and then twice and half."""
        others = [candidate for candidate in self.candidates if candidate != value]
        if not all(type(candidate) is int for candidate in self.candidates):
            return others
        size, sizes = int(value), [*map(int, others)]
        below, above = [n for n in sizes if n < size], [n for n in sizes if n > size]
        found = [min(above, default=size), max(below, default=size)]
        found += [min((n for n in above if n >= 2 * size), default=size)]
        found += [max((n for n in below if 2 * n <= size), default=size)]
        return [n for n in dict.fromkeys(found) if n != size]

    def _weight(self, value: Value, around: Value) -> float:
        if value == around:
            return 1 / self.interest
        if isinstance(value, bool | str) or isinstance(around, bool | str):
            return 0.5
        return 0.5 / (1 + math.log2(max(value, 1) / max(around, 1)) ** 2)


class Knobs:
    """Answers a schedule's questions with plain Python values.

    The answer is the user's pinned value, else the search's proposal, else the default. A search
    runs the schedule again for each proposal, so a schedule may branch and compute on answers.
    """

    def __init__(
        self, target: Target, pinned: Values | None = None, proposed: Values | None = None
    ):
        self.target = target
        self._pinned = pinned or {}
        self._proposed = proposed or {}
        self._answers: dict[str, Value] = {}
        self._space: dict[str, KnobSpec] = {}
        self._limits: list[Callable[[Values], bool]] = []
        self._suggestions: dict[str, Suggestion] = {}

    def choice(
        self, name: str, candidates: Iterable[V], default: V | None = None, *, interest: float = 1
    ) -> V:
        """One of `candidates`; the first, unless `default` says otherwise."""
        options = tuple(candidates)
        if not options or not all(isinstance(option, bool | int | str) for option in options):
            raise SchedlibError(f"Knob {name!r} needs candidates that are ints, bools or strings.")
        default = options[0] if default is None else default
        options += () if default in options else (default,)
        return self._ask(KnobSpec(name, options, default, interest), options)

    def size(self, name: str, candidates: Iterable[int], default: int) -> int:
        """A positive integer. `candidates` are searched, and a user may pin any other."""
        options = tuple(sorted({*candidates, default}))
        return int(self._ask(KnobSpec(name, options, default, 1), int))

    def switch(self, name: str, default: bool = True, *, interest: float = 1) -> bool:
        return bool(self._ask(KnobSpec(name, (False, True), default, interest), bool))

    def limit(self, allows: Callable[[Values], bool]) -> None:
        """Keep a search from proposing values, given by name, that `allows` rejects."""
        self._limits.append(allows)

    @property
    def answers(self) -> dict[str, Any]:
        """Every answer so far, by name."""
        return dict(self._answers)

    def revise(self, name: str, default: Value) -> None:
        """Change a default that later answers have ruled out. A chosen value stands."""
        if name not in self._pinned and name not in self._proposed:
            self._answers[name] = default

    def unsearched(self) -> "Knobs":
        """Knobs for a minor part of the function: pinned values hold, and the rest are defaults."""
        return Knobs(self.target, self._pinned)

    def _ask(self, knob: KnobSpec, domain: Domain) -> Any:
        if knob.name in self._pinned:
            answer = check_value(knob.name, self._pinned[knob.name], domain)
        else:
            answer = self._proposed.get(knob.name, knob.default)
            if not _is_in(answer, domain):  # It comes from another shape's record.
                answer = knob.default
            if len(knob.candidates) > 1:
                self._space[knob.name] = knob
        self._answers[knob.name] = answer
        return answer


@dataclass(frozen=True)
class SearchSpace:
    """The knobs that one run of a schedule asked for, and the answers that it got."""

    answers: dict[str, Value]
    knobs: tuple[KnobSpec, ...]
    limits: tuple[Callable[[Values], bool], ...]
    suggestions: Mapping[str, Suggestion]

    @classmethod
    def of(cls, knobs: Knobs) -> "SearchSpace":
        specs = tuple(knobs._space.values())
        return cls(knobs.answers, specs, tuple(knobs._limits), knobs._suggestions)

    @property
    def is_within_limits(self) -> bool:
        return all(allows(self.answers) for allows in self.limits)

    def steps(self, knob: KnobSpec) -> list[Value]:
        """Where to move a knob first, best first."""
        now = self.answers.get(knob.name, knob.default)
        if knob.name not in self.suggestions:
            return knob.around(now)
        return [value for value in self.suggestions[knob.name]() if value != now]

    def allow(self, proposed: Values) -> bool:
        values = {**self.answers, **proposed}
        return values == self.answers or all(allows(values) for allows in self.limits)


def chosen(knobs: Knobs) -> dict[str, Any]:
    """The values that are pinned or proposed, for a rule whose other defaults depend on them."""
    return {**knobs._proposed, **knobs._pinned}


def pin(knobs: Knobs, name: str, value: Value) -> None:
    """Where no other value can work, whatever was asked."""
    knobs._pinned = {**knobs._pinned, name: value}


def suggest(knobs: Knobs, name: str, values: Suggestion) -> None:
    """Tell a search which values to try first, if the rule knows better than the nearest."""
    knobs._suggestions[name] = values


@contextmanager
def for_stage(knobs: Knobs, position: int) -> Iterator[Knobs]:
    """Knobs for another heavy stage, which are searched as `stage2_tile_m` and so on."""
    prefix = f"stage{position}_"

    def own(values: Values) -> dict[str, Any]:
        return {n.removeprefix(prefix): v for n, v in values.items() if n.startswith(prefix)}

    stage = Knobs(knobs.target, {**knobs._pinned, **own(knobs._pinned)}, own(knobs._proposed))
    yield stage
    space = SearchSpace.of(stage)
    knobs._space |= {prefix + k.name: replace(k, name=prefix + k.name) for k in space.knobs}
    knobs._suggestions |= {prefix + name: values for name, values in space.suggestions.items()}
    knobs.limit(lambda values: all(f(space.answers | own(values)) for f in space.limits))
    # Only what was chosen is noted, so that a default's knobs read as the main stage's.
    was_chosen = own(chosen(knobs))
    knobs._answers |= {prefix + n: value for n, value in space.answers.items() if n in was_chosen}


def without_stage(name: str) -> str:
    return _STAGE.sub("", name)


def withdraw(knobs: Knobs, name: str) -> None:
    """Leave out of the record an answer that came to nothing."""
    knobs._answers.pop(name, None)


def check_value(name: str, value: Any, domain: Domain) -> Value:
    value = value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value
    if domain is int and type(value) is int and value > _LARGEST:
        raise SchedlibError(f"Knob {name!r} must be at most {_LARGEST}, not {value}.")
    if isinstance(domain, range):
        if check_value(name, value, int) not in domain:
            raise SchedlibError(f"Knob {name!r} must be at most {domain[-1]}, not {value}.")
    elif not _is_in(value, domain):
        if isinstance(domain, tuple):
            wanted = "one of " + ", ".join(map(repr, domain))
        else:
            wanted = "True or False" if domain is bool else "a positive integer"
        raise SchedlibError(f"Knob {name!r} must be {wanted}, not {reprlib.repr(value)}.")
    return value


def _is_in(value: Any, domain: Domain) -> bool:
    if isinstance(domain, tuple):
        return any(type(value) is type(option) and value == option for option in domain)
    return type(value) is domain and (domain is bool or value > 0)
