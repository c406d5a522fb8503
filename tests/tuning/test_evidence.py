"""What the tuner makes of times. The clock is a made-up one, so nothing here depends on speed."""

import math
from dataclasses import replace

import numpy as np
import pytest
from faults import doubler
from scipy import stats

import schedlib
from schedlib import SchedlibWarning
from schedlib.database.work_dir import WorkDir
from schedlib.tuning import device, racing
from schedlib.tuning.budget import OutOfTime
from schedlib.tuning.contest import Contest
from schedlib.tuning.evidence import Gain
from schedlib.tuning.racing import Race
from schedlib.tuning.runners import LocalRunner
from schedlib.tuning.trials import Trials

REALLY_DISTURBED = vars(Race)["is_disturbed"]


def noisy(rng, turns, seconds=1.0):
    """With 3% of jitter, and now and then an interrupt."""
    return seconds * np.exp(rng.normal(0, 0.03, turns)) * np.where(rng.random(turns) < 0.05, 3, 1)


@pytest.mark.parametrize("turns", [3, 6, 11, 40])
def test_the_interval_is_yuens(turns):
    before, after = noisy(rng := np.random.default_rng(turns), turns), noisy(rng, turns)
    gains, cut = np.log(before / after), int(0.2 * turns)
    kept, squares = turns - 2 * cut, stats.mstats.winsorize(gains, (0.2, 0.2)).var() * turns
    wanted = stats.t.ppf(0.975, kept - 1) * math.sqrt(squares / kept / (kept - 1))
    assert Gain.of(before, after).mean == pytest.approx(stats.trim_mean(gains, 0.2))
    assert Gain.of(before, after).error == pytest.approx(wanted, rel=0.04)


def test_noise_seldom_passes_for_a_gain_and_seldom_hides_one():
    rng = np.random.default_rng(0)

    def wins(seconds):
        return np.mean(
            [Gain.of(noisy(rng, 20), noisy(rng, 20, seconds)).is_certain for _ in range(500)]
        )

    assert wins(1) < 0.04 and wins(1.02) < 0.004 and wins(0.92) > 0.9


def test_turns_are_pooled_until_they_decide():
    random, contest = np.random.default_rng(0), Contest([], leader="default")
    noise = {"faster": 0.06, "slower": -0.2}
    contest.weigh({name: random.normal(gain, 0.1, 4) for name, gain in noise.items()})
    assert contest.heat() == ["default", "faster"]
    for _ in range(10):
        contest.weigh({name: random.normal(0.06, 0.1, 4) for name in contest.contenders})
    assert contest.heat() == ["faster"]


def test_sizes_count_alike_and_a_loss_at_one_shows():
    rng = np.random.default_rng(0)
    times = [np.transpose([noisy(rng, 30, s) for s in sizes]) for sizes in ((1, 1000), (1.2, 500))]
    race = Race([times])
    assert race.gain(0, 1).ratio == pytest.approx(2 / (1.2 + 0.5), rel=0.05)
    assert race.loses_at_a_size(0, 1) and not Race([[times[0], times[0] / 2]]).loses_at_a_size(0, 1)


def test_a_race_drops_losers_early_and_stays_with_close_calls(monkeypatch):
    rng = np.random.default_rng(1)

    class Track:
        def __init__(self, *_):
            self.load = lambda task, seconds: seconds

        def time(self, lanes):
            return np.array([[s * np.exp(rng.normal(0, 0.02))] for s in lanes])

    monkeypatch.setattr(racing, "_Track", Track)
    monkeypatch.setattr(racing, "Session", lambda where: None)
    heats = [[("a", s) for s in (1, 5, 1.1, 0.8, 0.985)], [("b", 2), ("b", 1)]]
    race = racing.race(None, None, heats, 60, drops=True)
    base, hopeless, slower, faster, close = map(len, race.times[0])
    assert (hopeless, slower, faster) == (1, 3, 6) and close <= base
    assert race.gain(0, 3).is_certain and race.gain(1, 1).ratio == pytest.approx(2, rel=0.05)


def three_ways(sch, knobs):
    (loop,) = sch.get_loops(sch.get_sblock("B"))
    sch.split(loop, [None, knobs.choice("width", [2, 4, 8])])


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Gives the width that loads, if each takes the given time in the search and in the finals."""

    def run(searching, first_final=None, second_final=None, contention=0):
        finals, rng = [first_final, second_final], np.random.default_rng(0)

        def race(self, heats, seconds, drops):
            times = searching if drops else finals.pop(0) if finals else second_final
            if times is OutOfTime:
                raise OutOfTime
            ((course, own),) = heats.items()
            turns = [[times[c.recipe.knobs["width"]] for c in heat] for heat in own.values()]
            result = Race(
                [[noisy(rng, 30, s)[:, None] for s in heat] for heat in turns], contention
            )
            self.races += 1
            self.disturbed_races += result.is_disturbed
            return {course: result}

        monkeypatch.setattr(Trials, "race", race)
        tuned = schedlib.tune(doubler(), work_dir=tmp_path, schedule=three_ways, max_trials=3)
        (row,) = schedlib.explain(schedlib.load_tuning(doubler(), tmp_path))
        assert row == schedlib.explain(tuned)[0]
        return row.knobs["width"]

    return run


EVEN, FOUR_WINS = {2: 1, 4: 1, 8: 1}, {2: 1, 4: 0.5, 8: 0.9}


@pytest.mark.long
def test_a_search_that_is_cut_short_changes_nothing_until_it_is_confirmed(tune, capsys):
    assert tune(FOUR_WINS, OutOfTime) == 2
    assert "Nothing was surely faster" in capsys.readouterr().err
    assert tune(FOUR_WINS, FOUR_WINS, FOUR_WINS) == 4
    assert "95% intervals: main 2.0" in capsys.readouterr().err


@pytest.mark.long
def test_a_lucky_leader_does_not_win(tune):
    assert tune(FOUR_WINS, EVEN) == 2
    assert tune(FOUR_WINS, FOUR_WINS, EVEN) == 2


@pytest.mark.long
def test_an_earlier_winner_gives_way_to_a_default_that_is_faster(tune):
    assert tune(FOUR_WINS, FOUR_WINS, FOUR_WINS) == 4
    assert tune(*[{2: 0.5, 4: 1, 8: 1}] * 3) == 2


@pytest.mark.long
def test_a_busy_machine_keeps_the_defaults_and_its_trials_are_made_again(tune, monkeypatch):
    monkeypatch.setattr(Race, "is_disturbed", REALLY_DISTURBED)
    with pytest.warns(SchedlibWarning, match="busy with other work"):
        assert tune(FOUR_WINS, FOUR_WINS, FOUR_WINS, contention=0.5) == 2
    assert tune(*[{2: 1, 4: 0.9, 8: 0.5}] * 3) == 8


@pytest.mark.long
def test_a_wrong_finalist_restarts_its_worker_and_is_never_loaded(tune, monkeypatch, tmp_path):
    run, checked, workers = LocalRunner.run, set(), []

    def spoil_a_second_check(self, runs):
        if runs[0].function is device.check and runs[0].tag in checked:
            (case,) = runs[0].data.cases
            spoilt = {
                p: replace(a, values=a.values + 1, exact=a.exact + 1)
                for p, a in case.answers.items()
            }
            data = replace(runs[0].data, cases=[replace(case, answers=spoilt)])
            runs = [replace(runs[0], data=data)]
        checked.update(each.tag for each in runs)
        yield from run(self, runs)
        workers.append(self._pool.workers[0]._process)

    monkeypatch.setattr(
        LocalRunner, "run", lambda self, runs: spoil_a_second_check(self, runs) if runs else []
    )
    assert tune(FOUR_WINS, FOUR_WINS, FOUR_WINS) == 2
    assert workers[0] is not None and workers[-1] is None
    with WorkDir(tmp_path) as work_dir:
        assert {r.recipe.knobs["width"] for r in work_dir.journal.rank(work_dir.records())} == {
            2,
            8,
        }
