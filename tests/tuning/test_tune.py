import json
import re
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
import tvm
from faults import doubler, faulty
from support import HOST, check, check_matmul, matmul, module, random_inputs
from tvm import te
from tvm.s_tir import meta_schedule as ms
from tvm.script import tirx as T

import schedlib
from schedlib import SchedlibError, SchedlibWarning
from schedlib.database.journal import Final
from schedlib.database.work_dir import RECORDS, WorkDir


def tune(mod, work_dir, **options):
    return schedlib.tune(mod, work_dir=work_dir, **{"progress": False, "seed": 0, **options})


def records(path):
    with WorkDir(path) as work_dir:
        return work_dir.records(), work_dir.journal


def test_tune_resume_and_reload_in_a_new_process_under_other_names(tmp_path, capfd):
    mod = module(first=matmul(33, 70, 50), twin=matmul(33, 70, 50, names="XYZ", index="int64"))
    tuned = tune(mod, tmp_path, max_trials=6, progress=True)
    assert re.search("6 trials, best.*\n(Faster than before|Nothing was)", capfd.readouterr().err)
    found, journal = records(tmp_path)
    assert len(found) == 6 and found[0].recipe.default and all(r.seconds for r in found)
    report = schedlib.explain(tuned)
    assert {row.origin for row in report} == {"tuned"}
    assert report["first"].seconds <= journal.seconds(found[0])
    check_matmul(tuned, "first")
    check_matmul(tuned, "twin")

    report = schedlib.explain(tune(mod, tmp_path, max_trials=4))
    assert len({record.trial for record in records(tmp_path)[0]}) == 10

    code = f"""
import json, sys; sys.path[:] = {sys.path!r}
import schedlib, support
func = support.matmul(33, 70, 50, names="PQR").with_attr("op_pattern", 4)
mod = schedlib.load_tuning(support.module(other=func), sys.argv[1], strict=True)
support.check_matmul(mod, "other")
print(json.dumps(schedlib.explain(mod)[0].knobs))
"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path])
    assert json.loads(output) == report["first"].knobs

    stock = ms.database.JSONDatabase(work_dir=str(tmp_path))
    assert len(stock) == 10
    check_matmul(ms.tir_integration.compile_tir(stock, matmul(33, 70, 50), HOST).mod)


@pytest.mark.long
def test_pinned_knobs_hold_and_a_new_shape_starts_from_its_neighbour(tmp_path):
    tune(matmul(40, 64, 32), tmp_path, max_trials=3, tile_m=3, tile_k=4)
    assert {record.recipe.knobs["tile_m"] for record in records(tmp_path)[0]} == {3}
    with WorkDir(tmp_path, create=True) as work_dir:
        winner = work_dir.records()[1]
        work_dir.note(Final(winner.trial, {winner.trial: 1e-9}))
    tune(matmul(44, 64, 32), tmp_path, max_trials=2)
    default, second = (record.recipe.knobs for record in records(tmp_path)[0][3:])
    assert default["tile_m"] != 3
    best = winner.recipe.knobs
    assert all(second[name] == best[name] for name in ("tile_m", "tile_n", "tile_k", "variant"))


def test_the_time_budget_ends_the_search(tmp_path):
    tuned = tune(matmul(300, 300, 300), tmp_path, time_budget=0.001)
    assert "the budget ended" in schedlib.explain(tuned)[0].reason
    assert records(tmp_path)[0] == []
    check_matmul(tuned)


@pytest.mark.long
def test_each_kind_of_fault_costs_one_trial(tmp_path, monkeypatch):
    earlier = set(psutil.Process().children())  # such as the warm workers of a `builder()`
    monkeypatch.setattr("schedlib.tuning.trials._RUN_SECONDS", 2)
    schedule = faulty("right", "wrong", "crash", "hang", "memory", "build")
    tuned = tune(doubler(), tmp_path, schedule=schedule, max_trials=20)
    found, journal = records(tmp_path)
    outcomes = {r.recipe.knobs["behaviour"]: journal.trials[r.trial].failure for r in found}
    assert outcomes.pop("memory") == "crash" and outcomes.pop("build") in ("build", "crash")
    assert outcomes == {"right": None, "wrong": "wrong", "crash": "crash", "hang": "timeout"}
    (x,) = random_inputs(doubler(), 1)
    for mod in (tuned, schedlib.load_tuning(doubler(), tmp_path)):
        assert schedlib.explain(mod)[0].knobs == {"behaviour": "right"}
        check(mod, [x], 2 * x)
    assert set(psutil.Process().children()) <= earlier


def test_a_fast_and_wrong_schedule_is_never_loaded(tmp_path, registry):
    schedlib.register_schedule("cheat", matches=lambda func: True)(faulty("wrong"))
    with pytest.raises(SchedlibError, match="All 1 trials failed.*63 of 64 values"):
        tune(doubler(), tmp_path, max_trials=5)
    with pytest.raises(SchedlibError, match="All 1 trials failed.*63 of 64 values"):
        tune(doubler(), tmp_path, max_trials=5)
    with pytest.warns(SchedlibWarning, match="no record of main"):
        loaded = schedlib.load_tuning(doubler(), tmp_path)
    (x,) = random_inputs(doubler(), 1)
    check(loaded, [x], 2 * x)


@T.prim_func(s_tir=True)
def with_scalar(a: T.Buffer((64,), "float32"), factor: T.float32, b: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("B"):
            v = T.axis.remap("S", [i])
            b[v] = a[v] * factor


@T.prim_func(s_tir=True)
def with_while(a: T.Buffer((1,), "int32")):
    while a[0] != 1:
        a[0] = a[0] // 2


@T.prim_func(s_tir=True)
def with_extern(a: T.Buffer((1,), "int32")):
    a[0] = T.call_extern("int32", "rand")


def test_functions_that_cannot_be_tuned_cost_nothing_else(tmp_path):
    table, rows = te.placeholder((5, 40)), te.placeholder((300,), "int64")
    gather = te.compute((300, 40), lambda i, j: table[rows[i], j])
    obstacles = {
        "scalar": with_scalar,
        "while": with_while,
        "external": with_extern,
        "zero": matmul(0, 4, 4),
    }
    mod = module(gather=te.create_prim_func([table, rows, gather]), **obstacles)
    with pytest.warns(SchedlibWarning, match="external: .*; while: "):
        report = schedlib.explain(tune(mod, tmp_path, max_trials=2))
    assert report["gather"].origin == "tuned"
    assert all(record.seconds for record in records(tmp_path)[0])
    assert all(word in report[word].reason for word in obstacles)
    assert report["scalar"].origin == "default"


def test_the_generic_space(tmp_path):
    tuned = tune(matmul(32, 32, 32), tmp_path, schedule="generic", max_trials=4)
    assert Counter(r.schedule for r in records(tmp_path)[0]) == {"dense": 1, "generic": 3}
    check_matmul(tuned)
    with WorkDir(tmp_path) as work_dir:
        check_matmul(work_dir.replay(work_dir.records()[-1]).mod)


# It warns only if none of the few trials happens to be faster.
@pytest.mark.filterwarnings("ignore:.*no schedule made it faster")
def test_a_function_that_no_family_fits_goes_to_the_generic_space(tmp_path):
    sch = tvm.s_tir.Schedule(matmul(32, 32, 32))
    sch.split(sch.get_loops(sch.get_sblock("C"))[0], [None, 4])
    check_matmul(tune(sch.mod, tmp_path, max_trials=3))
    assert [record.schedule for record in records(tmp_path)[0]] == ["generic"] * 3


def test_a_users_own_sampling_is_searched(tmp_path):
    def sampled(sch):
        (loop,) = sch.get_loops(sch.get_sblock("B"))
        sch.split(loop, sch.sample_perfect_tile(loop, 2))

    tune(doubler(), tmp_path, schedule=sampled, max_trials=3)
    assert len({record.trial for record in records(tmp_path)[0]}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_trials": -1}, "max_trials"),
        ({"max_trials": 2.5}, "max_trials"),
        ({"time_budget": "1m"}, "time_budget"),
        ({"time_budget": float("nan")}, "time_budget"),
        ({"seed": "x"}, "seed"),
        ({"caches": "warm"}, "caches must be"),
        ({"sizes": {"n": 4}}, "No symbolic extent is called 'n'"),
        ({"work_dir": 3}, "must be a path"),
        ({"work_dir": __file__}, "Cannot (write|read)"),
        ({"rpc_tracker": "localhost:1"}, "needs rpc_key"),
        ({"target": "llvm -mtriple=riscv64-linux-gnu"}, "riscv64.*rpc_key"),
        ({"cross_compiler": "no-such-gcc"}, "not on the PATH"),
        ({"schedule": "generic", "tile_m": 2}, "no knob"),
    ],
)
def test_bad_input_names_its_cause(options, message, tmp_path):
    with pytest.raises(SchedlibError, match=message):
        schedlib.tune(matmul(8, 8, 8), **{"work_dir": tmp_path, **options})


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGINT"])
@pytest.mark.long
def test_an_interrupted_run_carries_on_and_leaves_nothing_behind(tmp_path, signal):
    import os
    import signal as signals

    scratch, work_dir = tmp_path / "tmp", tmp_path / "work"
    scratch.mkdir()
    code = f"""
import signal, sys; sys.path[:] = {sys.path!r}
signal.signal(signal.SIGINT, signal.default_int_handler)
import schedlib, support
schedlib.tuning.racing.Race.is_disturbed = False
schedlib.tune(support.matmul(50, 60, 70), work_dir=sys.argv[1], time_budget=600)
"""
    environment = {**os.environ, "TMPDIR": str(scratch)}
    tuner = psutil.Popen(
        [sys.executable, "-c", code, work_dir], env=environment, stderr=subprocess.DEVNULL
    )
    while not (work_dir / RECORDS).exists() or (work_dir / RECORDS).read_bytes().count(b"\n") < 2:
        assert tuner.poll() is None
        time.sleep(0.05)
    workers = tuner.children(recursive=True)
    tuner.send_signal(getattr(signals, signal))
    tuner.wait(30)
    _, alive = psutil.wait_procs(workers, timeout=3)
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert list(scratch.iterdir()) == []

    before = len(records(work_dir)[0])
    tune(matmul(50, 60, 70), work_dir, max_trials=3)
    assert len({record.trial for record in records(work_dir)[0]}) == before + 3


def test_an_original_that_does_not_run_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr("schedlib.tuning.trials.compute_reference", divmod)
    with pytest.warns(
        SchedlibWarning, match="could not go on for main .the original function does"
    ):
        mod = tune(matmul(9, 20, 33), tmp_path, max_trials=1)
    check_matmul(mod)
