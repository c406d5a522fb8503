"""The search's first steps: one knob at a time, with the defaults of the others following it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from schedlib.schedules.knobs import SearchSpace, Value, Values

_RARE = 0.05  # A knob of less interest is left to the evolutionary search.
# What a kind of move is expected to gain at first, and how many tries that guess is worth.
_HOPE, _PRIOR_TRIES = 0.02, 2
_MOST_CREDIT = 0.1


@dataclass(frozen=True)
class Move:
    knob: str
    value: Value
    kind: tuple[str, Value]  # what it has in common with moves in other functions
    appeal: float

    def after(self, chosen: Values, space: SearchSpace) -> Iterator[Values]:
        """With the knobs that were chosen before, and then without those that depend on it."""
        names = [knob.name for knob in space.knobs]
        later = names[names.index(self.knob) + 1 :]
        if not isinstance(self.value, str):  # Another variant shares no sizes with this one.
            yield {**chosen, self.knob: self.value}
        yield {n: v for n, v in chosen.items() if n not in later} | {self.knob: self.value}


def moves_from(space: SearchSpace) -> list[Move]:
    moves = []
    for knob in space.knobs:
        now = space.answers.get(knob.name, knob.default)
        for rank, value in enumerate(space.steps(knob) if knob.interest >= _RARE else []):
            way = value if isinstance(value, bool | str) else value > int(now)
            appeal = math.sqrt(knob.interest) / (1 + rank / 2)
            moves.append(Move(knob.name, value, (knob.name, way), appeal))
    return moves


class Experience:
    """What each kind of move has gained so far. What helps one layer often helps the next."""

    def __init__(self) -> None:
        self._credits: dict[tuple[str, Value], list[float]] = defaultdict(list)

    def add(self, move: Move, gain: float) -> None:
        self._credits[move.kind].append(min(max(gain, 0), _MOST_CREDIT))

    def promise(self, move: Move) -> float:
        credits = self._credits[move.kind]
        return move.appeal * (sum(credits) + _HOPE * _PRIOR_TRIES) / (len(credits) + _PRIOR_TRIES)
