"""Confirming a search's leaders on fresh evidence, before any of them is loaded.

The search picked them for their times, so those flatter them. Each is raced again, and those that
hold up are then raced together against what they would replace. Only that last race decides.
"""

from collections.abc import Iterator

from schedlib.base.errors import warn
from schedlib.database.journal import Final
from schedlib.tuning.contest import Contest, Course
from schedlib.tuning.evidence import Gain
from schedlib.tuning.racing import TURN_SECONDS, TURNS_TO_WIN, Race
from schedlib.tuning.task import Candidate
from schedlib.tuning.trials import Heats, Trials
from schedlib.tuning.workers import CallFailed

_CHECK_SECONDS = 0.04


def shortest_finals(courses: list[Course]) -> float:
    def seconds(course: Course) -> float:
        sizes = len(course.passes or course.contests[0].sizes)
        repeats = 1 if course.passes or course.rotated_bytes else 2  # A hot run is warmed up.
        turn = sizes * max(repeats * sum(c.seconds for c in course.running), TURN_SECONDS)
        checks = _CHECK_SECONDS * sum(contest.has_challenger for contest in course.running)
        return checks + 2 * course.loading_seconds + 5 * (TURNS_TO_WIN + 1) * turn

    return sum(seconds(course) for course in courses if course.running)


def hold_finals(courses: list[Course], trials: Trials, seconds: float) -> Iterator[str]:
    """What each course that has winners has gained, as it is settled."""
    contested = [course for course in courses if any(c.has_challenger for c in course.contests)]
    spare = max(seconds - shortest_finals(contested), 0) / max(len(contested), 1)
    for course in contested:
        challengers = [(c, c.leader) for c in course.running if c.has_challenger and c.leader]
        right = dict(trials.check(challengers))
        if right and (gain := _hold_final(course, right, trials, spare)):
            yield f"{'the model' if course.passes else course.contests[0].name} {gain}"


def _hold_final(
    course: Course, challengers: dict[Contest, Candidate], trials: Trials, seconds: float
) -> Gain | None:
    champions = {contest: contest.champion for contest in course.running if contest.champion}
    heats = {contest: [champion] for contest, champion in champions.items()}
    for contest, challenger in challengers.items():
        default = [challenger.task.baseline] if challenger.task.baseline.library else []
        heats[contest] = list(dict.fromkeys([*heats[contest], challenger, *default]))
    if (each := _race(course, heats, trials, 0.5 * seconds)) is None:
        return None
    places = {contest: index for index, contest in enumerate(heats)}
    likely = {
        contest: challenger
        for contest, challenger in challengers.items()
        if each.gain(places[contest], 1).is_likely and not each.loses_at_a_size(places[contest], 1)
    }
    gain = None
    if likely:
        pairs = {c: [champion, likely.get(c, champion)] for c, champion in champions.items()}
        if (together := _race(course, pairs, trials, 0.5 * seconds)) is None:
            return None
        whole = together.whole()
        if whole.gain(0, 1).is_certain and not whole.loses_at_a_size(0, 1):
            gain = whole.gain(0, 1)
    for contest in challengers:
        index = places[contest]
        base = each.seconds(index) / contest.calls
        times = {c: base / each.gain(index, i).ratio for i, c in enumerate(heats[contest])}
        contest.champion = likely[contest] if gain and contest in likely else champions[contest]
        contest.leader = contest.champion
        _note(contest, contest.champion, champions[contest], times, trials)
    return gain


def _race(course: Course, heats: Heats, trials: Trials, seconds: float) -> Race | None:
    """A disturbance may be a passing one, so there is a second try."""
    for _ in range(2):
        result = trials.race({course: heats}, seconds, drops=False)[course]
        if isinstance(result, CallFailed):
            warn(f"The fastest schedules could not be timed again, so none has won: {result}")
            return None
        if not result.is_disturbed:
            return result
    warn("The device was busy with other work during a final, so no schedule has won it.")
    return None


def _note(
    contest: Contest,
    winner: Candidate,
    former: Candidate,
    times: dict[Candidate, float],
    trials: Trials,
) -> None:
    """A form that has lost its place keeps its own best."""
    for task, best in {former.task: former, winner.task: winner}.items():
        own = [candidate for candidate in times if candidate.task is task]
        taken = None if task is contest.tasks[0] else task is winner.task
        trials.work_dir.note(
            Final(best.recipe.trial, {c.recipe.trial: times[c] for c in own}, taken)
        )
