"""Timing rivals in turns on a replay. Called in a worker.

Each function has a heat, whose first entrant is the one to beat. One pass over a model tries an
entrant of every heat at once, with the caches as the calls before it have left them.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import tvm
from tvm import relax

from schedlib.base import ffi
from schedlib.base.contention import BUSY, Contention
from schedlib.tuning.builder import Library
from schedlib.tuning.device import DeviceSpec, Session
from schedlib.tuning.evidence import MARGIN, Gain, log_gains
from schedlib.tuning.replay import Call, Operand, Replay
from schedlib.tuning.verification import Reference

# A turn lasts this long at least. Its first third only displaces what the last rival left behind.
TURN_SECONDS = 0.008
_FEWEST_TURNS, TURNS_TO_WIN, _MOST_TURNS = 3, 6, 200
_HOPELESS = -0.3  # A loss like this needs no second look.
# Between the quartiles of one kernel's own times, over their median. It is all that a board tells.
_ERRATIC = 0.5

Entrant = tuple[str, Library]  # the task whose calls it makes, and its code


@dataclass(frozen=True)
class Race:
    times: list[list[np.ndarray]]  # by heat and entrant: seconds in a pass, as [turn, sizes]
    contention: float = 0
    loading_seconds: float = 0

    @property
    def _to_beat(self) -> np.ndarray:
        return np.sum([heat[0] for heat in self.times], axis=0)

    @cached_property
    def weights(self) -> np.ndarray:
        """Of each choice of sizes, so that a percent counts as much in one as in another."""
        totals = np.median(self._to_beat, axis=0)
        return totals.mean() / np.maximum(totals, 1e-12) / len(totals)

    def seconds(self, heat: int) -> float:
        return float(np.median(self.times[heat][0] @ self.weights))

    def turns(self, heat: int, entrant: int) -> np.ndarray:
        return log_gains(*(self.times[heat][side] @ self.weights for side in (0, entrant)))

    def gain(self, heat: int, entrant: int) -> Gain:
        return Gain.over(self.turns(heat, entrant))

    def loses_at_a_size(self, heat: int, entrant: int) -> bool:
        pairs = zip(self.times[heat][0].T, self.times[heat][entrant].T, strict=True)
        losses = [Gain.of(after, before[: len(after)]) for before, after in pairs if before.all()]
        return any(loss.is_certain and loss.mean > 3 * MARGIN for loss in losses)

    def whole(self) -> "Race":
        """All the heats as one, where each has as many entrants and turns."""
        sides = zip(*self.times, strict=True)
        return Race([[np.sum(side, axis=0) for side in sides]], self.contention)

    @property
    def is_disturbed(self) -> bool:
        low, middle, high = np.percentile(self._to_beat.sum(axis=1), [25, 50, 75])
        return self.contention > BUSY or bool(high - low > _ERRATIC * middle)


def race(
    where: DeviceSpec, replay: Replay, heats: list[list[Entrant]], seconds: float, drops: bool
) -> Race:
    """For about `seconds` once all is loaded. With `drops`, whoever is decided leaves early."""
    start = time.monotonic()
    track = _Track(Session(where), replay)
    lanes = [[track.load(*entrant) for entrant in heat] for heat in heats]
    times: list[list[list[np.ndarray]]] = [[[] for _ in heat] for heat in heats]
    running = [[*range(1, len(heat))] for heat in heats]
    track.time([heat[0] for heat in lanes])
    contention, loaded = Contention(), time.monotonic()
    for turn in count(1):
        # The first line-up is those to beat, and they also fill the gaps in the others.
        rows = [*range(1 + max(map(len, running)))]
        for row in rows if turn % 2 else reversed(rows):
            entrants = [left[row - 1] if 0 < row <= len(left) else 0 for left in running]
            taken = track.time([heat[e] for heat, e in zip(lanes, entrants, strict=True)])
            for heat, entrant, found in zip(times, entrants, taken, strict=True):
                heat[entrant] += [found] if entrant or not row else []
        result = Race([[*map(np.array, heat)] for heat in times], contention.share, loaded - start)
        if drops:
            running = [
                [entrant for entrant in left if _is_open(result.gain(heat, entrant), turn)]
                for heat, left in enumerate(running)
            ]
        is_late = time.monotonic() > loaded + seconds
        is_over = is_late or turn == _MOST_TURNS or (drops and not any(running))
        if is_over and turn >= (_FEWEST_TURNS if drops else TURNS_TO_WIN):
            break
    return result


def race_models(where: DeviceSpec, reference: Reference, libraries: list[Library]) -> Race:
    """One heat of whole models, hot. A turn runs each on all the reference's inputs."""
    session, contention = Session(where), Contention()
    models = [relax.VirtualMachine(session.load(library), session.device) for library in libraries]
    inputs = [[*map(session.upload, case.arguments)] for case in reference.cases]

    def seconds(model: relax.VirtualMachine) -> list[float]:
        timer = model.time_evaluator("main", session.device, 1, 1, round(1000 * TURN_SECONDS))
        return [sum(timer(*arguments).mean for arguments in inputs)]

    turns = np.array([[*map(seconds, models)] for _ in range(2 * TURNS_TO_WIN)])
    return Race([[*turns.swapaxes(0, 1)]], contention.share)


def _is_open(gain: Gain, turns: int) -> bool:
    if turns < _FEWEST_TURNS:
        return gain.mean > _HOPELESS
    has_won = turns >= TURNS_TO_WIN and gain.is_certain
    return gain.is_possible and not has_won


@dataclass(frozen=True, eq=False)
class _Lane:
    """A library, with the arguments of each of its calls: by pass, by copy, and by place."""

    module: tvm.runtime.Module
    calls: list[list[dict[int, list[Any]]]]


class _Track:
    """It is in no reference cycle, since a server stays taken until the last tensor is freed."""

    def __init__(self, session: Session, replay: Replay):
        self._session, self._replay = session, replay
        self._storages: dict[tuple[int, int], Any] = {}
        self._views: dict[tuple[Operand, int], Any] = {}
        self._repeats: dict[tuple[_Lane, int], int] = {}
        self._copies = count()

    def load(self, task: str, library: Library) -> _Lane:
        module = self._session.load(library)
        packed = cache(partial(self._session.packed, module, library))

        def arguments(call: Call, copy: int) -> list[Any]:
            return [
                packed(position, self._view(a, copy * (a.storage in self._replay.rotated)))
                if isinstance(a, Operand)
                else a
                for position, a in enumerate(call.arguments)
            ]

        calls = [
            [
                {at: arguments(call, copy) for at, call in enumerate(calls) if call.task == task}
                for copy in range(self._replay.copies)
            ]
            for calls in self._replay.passes
        ]
        return _Lane(module, calls)

    def time(self, lanes: Sequence[_Lane]) -> np.ndarray:
        """Seconds in a pass, as [lane, sizes]."""
        timer = self._time_hot if self._replay.is_hot else self._time_in_place
        return np.transpose([timer(lanes, sizes) for sizes in range(len(self._replay.passes))])

    def _time_in_place(self, lanes: Sequence[_Lane], sizes: int) -> np.ndarray:
        timed = [lane.module["timed"] for lane in lanes]
        order = sorted((at, i) for i, lane in enumerate(lanes) for at in lane.calls[sizes][0])
        passes: list[list[int]] = []
        stop = time.perf_counter() + TURN_SECONDS
        while not passes or time.perf_counter() < stop:
            copy, taken = next(self._copies) % self._replay.copies, [0] * len(lanes)
            arguments = [lane.calls[sizes][copy] for lane in lanes]
            for at, index in order:
                taken[index] += max(timed[index](*arguments[index][at]), 1)
            passes.append(taken)
        return np.median(passes[(len(passes) + 1) // 3 :], axis=0) / 1e9

    def _time_hot(self, lanes: Sequence[_Lane], sizes: int) -> list[float]:
        (lane,) = lanes
        (arguments,) = lane.calls[sizes][0].values()

        def seconds(repeats: int) -> float:
            timer = lane.module.time_evaluator("main", self._session.device, repeats)
            return max(float(timer(*arguments).mean), 1e-9)

        if (lane, sizes) not in self._repeats:
            self._repeats[lane, sizes] = max(round(TURN_SECONDS / (first := seconds(1))), 1)
            if self._repeats[lane, sizes] == 1:
                return [first]
        return [seconds(self._repeats[lane, sizes])]

    def _view(self, operand: Operand, copy: int) -> Any:
        if (place := (operand.storage, copy)) not in self._storages:
            self._storages[place] = self._allocate(operand.storage)
        if (key := (operand, copy)) not in self._views:
            self._views[key] = ffi.view(self._storages[place], operand.shape, operand.dtype)
        return self._views[key]

    def _allocate(self, storage: int) -> Any:
        if isinstance(contents := self._replay.storages[storage], np.ndarray):
            return self._session.upload(contents)
        return tvm.runtime.empty([contents], "uint8", self._session.device)
