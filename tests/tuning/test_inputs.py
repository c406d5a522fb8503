"""Tuning on a user's own arrays."""

import numpy as np
import pytest
from faults import doubler, faulty
from own_bag import bag, bag_inputs, in_groups
from support import HOST, matmul
from tvm import relax, te

import schedlib
from schedlib import SchedlibError, SchedlibWarning
from schedlib.database.work_dir import WorkDir
from schedlib.tuning.racing import Race
from schedlib.tuning.replay import Operand
from schedlib.tuning.trials import Trials


@pytest.fixture
def raced(monkeypatch):
    """The arrays that each timed call starts from. A call takes a second for each bag's row."""
    seen = []

    def race(_, heats, *__, **___):
        results = {}
        for course, own in heats.items():
            storages, passes = course.replay.storages, course.replay.passes
            for call in (call for calls in passes for call in calls):
                seen.append([storages[a.storage] for a in call.arguments if isinstance(a, Operand)])
            turns = np.full((8, len(passes)), float(np.max(seen[-1][2])) + 1)
            results[course] = Race([[turns] * len(heat) for heat in own.values()])
        return results

    monkeypatch.setattr(Trials, "race", race)
    return seen


def tune(mod, work_dir, **settings):
    return schedlib.tune(
        mod, HOST, work_dir=work_dir, progress=False, **{"max_trials": 2} | settings
    )


@pytest.mark.long
def test_a_function_is_timed_on_its_inputs_and_older_times_give_way(tmp_path, raced):
    with pytest.warns(SchedlibWarning, match="work of bag depends on its data.*inputs"):
        made_up = tune(bag(), tmp_path, schedule=in_groups)
    assert schedlib.explain(made_up)[0].seconds <= 2
    tuned = tune(bag(), tmp_path, schedule=in_groups, inputs=(arrays := bag_inputs()))
    for timed, given in zip(raced[-1], arrays, strict=False):
        np.testing.assert_array_equal(timed, given)
    for mod in (tuned, schedlib.load_tuning(bag(), tmp_path)):
        assert schedlib.explain(mod)[0].seconds == 31
    tune(bag(), tmp_path, schedule=in_groups, inputs=arrays)
    with WorkDir(tmp_path) as work_dir:
        assert len(work_dir.records()) == 4  # Each schedule, once for each data.


def test_each_call_in_a_model_gets_what_it_would_in_that_run(tmp_path, raced):
    table, index, offset = bag_inputs()
    builder, types = (
        relax.BlockBuilder(),
        [((100, 8), "float32"), ((50,), "int32"), ((5,), "int32")],
    )
    params = [relax.Var(name, relax.TensorType(*ty)) for name, ty in zip("abc", types)]
    with builder.function("main", params):
        callee = builder.add_func(bag().without_attr("global_symbol"), "bag")
        doubled = builder.emit(params[2] + relax.const(offset // 2))
        ty = relax.TensorType((4, 8), "float32")
        sums = [
            builder.emit(relax.call_tir(callee, [*params[:2], x], ty)) for x in (params[2], doubled)
        ]
        builder.emit_func_output(sums)
    inputs = {"a": table, "b": index, "c": offset}
    tune(builder.get(), tmp_path, schedule=in_groups, functions="bag", inputs=inputs)
    assert [call[2].tolist() for call in raced[:2]] == [[0, 3, 3, 10, 30], [0, 4, 4, 15, 45]]
    np.testing.assert_array_equal(raced[1][0], table)


def test_inputs_decide_open_sizes_and_sizes_add_to_them(tmp_path, raced):
    func, arrays = matmul(te.var("n"), 8, 4), [np.ones((21, 4)), np.ones((4, 8))]
    tune(func, tmp_path, inputs=arrays, sizes={"n": 30}, max_trials=1)
    assert [call[0].shape for call in raced] == [(21, 4), (30, 4)] and raced[0][0].min() == 1


def test_candidates_are_checked_on_the_inputs(tmp_path, monkeypatch):
    checked, check = [], Trials.check

    def watch(trials, entries):
        checked.extend(c.task.reference.cases[-1].arguments[0] for _, c in entries)
        return check(trials, entries)

    monkeypatch.setattr(Trials, "check", watch)
    with pytest.raises(SchedlibError, match="The first was wrong"):  # Zeros alone would hide it.
        tune(doubler(), tmp_path, schedule=faulty("wrong"), inputs=[np.zeros(64), np.zeros(64)])
    assert not checked[0].any()


def test_bad_inputs_are_named(tmp_path):
    table, index, offset = bag_inputs()
    with pytest.raises(SchedlibError, match="Input 'index' has the shape"):
        tune(bag(), tmp_path / "work", inputs=[table, index[1:], offset])
    assert not (tmp_path / "work").exists()
    with pytest.warns(SchedlibWarning, match="index is out of range"):
        tune(bag(), tmp_path, schedule=in_groups, inputs=[table, index + 90, offset])
