"""`verify`, and what becomes of a schedule that is found wrong."""

import numpy as np
import onnx
import pytest
import tvm
from faults import doubler, faulty
from onnx_models import Net, transformer
from support import HOST, check, matmul, module, random_array, random_inputs
from tuple_cases import after_two_sums
from tvm import te, tirx
from tvm.relax.frontend.onnx import from_onnx

import schedlib
from schedlib import SchedlibError, SchedlibWarning
from schedlib.analysis.edits import rewrite
from schedlib.cli import main
from schedlib.database.journal import Final
from schedlib.database.upkeep import prune
from schedlib.database.work_dir import WorkDir

RNG = np.random.default_rng(0)


def test_right_functions_pass_at_any_size():
    n, m = tirx.Var("n", "int64"), tirx.Var("m", "int32")
    x = te.placeholder((n,))
    mod = module(
        open=matmul(n, 20, m),
        pair=te.create_prim_func(after_two_sums()[1]),
        # Some sizes are too small for these two.
        window=te.create_prim_func([x, te.compute((n - 8,), lambda i: x[i] + x[i + 8])]),
        first=te.create_prim_func([x, te.compute((10,), lambda i: x[i])]),
    )
    assert {row.reason for row in schedlib.verify(mod, sizes={"m": [0, 33]})} == {"verified"}


def test_wrong_and_crashing_functions_are_named(registry):
    def named(name):
        return lambda func: func.attrs["global_symbol"] == name

    for fault in ("wrong", "crash"):
        schedlib.register_schedule(fault, matches=named(fault))(faulty(fault))
    mod = module(wrong=doubler(), crash=doubler(), fine=doubler())
    with pytest.raises(SchedlibError, match="crash: .*SIGABRT; wrong: 63 of 64 values") as error:
        schedlib.verify(mod)
    assert "fine" not in str(error.value)


@pytest.mark.long
def test_a_fault_at_one_size_or_on_given_data_is_found(monkeypatch):
    x = te.placeholder((n := tirx.Var("n", "int64"),), name="x")
    func = te.create_prim_func([x, te.compute((n,), lambda i: x[i] * 2)])

    def spoil(store):
        is_spoilt = tirx.Or(n.equal(20), store.value > 1000.0)
        return tirx.BufferStore(
            store.buffer, tirx.Select(is_spoilt, 0.0, store.value), store.indices
        )

    monkeypatch.setattr(
        "schedlib.finishing.inline_math", lambda b: rewrite(b, tirx.BufferStore, spoil)
    )
    with pytest.raises(SchedlibError, match="are wrong.*with n=20"):
        schedlib.verify(func, sizes={"n": [3, 20]})
    with pytest.raises(SchedlibError, match=r"1 of 3 values.*at \[1\]"):
        schedlib.verify(func, inputs={"x": [1.0, 600.0, 2.0]})


@pytest.mark.long
def test_a_model_on_its_own_inputs():
    report = schedlib.verify(from_onnx(transformer("n")), inputs=[random_array(RNG, (2, 5, 48))])
    assert len(report) > 4 and {row.reason for row in report} == {"verified"}


@pytest.mark.long
def test_winograds_form_is_checked_against_the_convolution(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("schedlib.kernels.winograd.form._pays", lambda *_: True)
    n = Net(1, 8, 6, 6)
    model = n.model(n("Conv", "x", n.weight(8, 8, 3, 3), pads=[1] * 4))
    onnx.save(model, tmp_path / "m.onnx")
    command = ["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.so"), "--verify"]
    assert (
        main(command) == 0
        and "3 of 3 functions against their originals, and the model against ONNX"
        in capsys.readouterr().out
    )

    monkeypatch.setattr(
        "schedlib.kernels.winograd.transforms._sign", lambda _: tirx.const(1, "float32")
    )
    (tmp_path / "m.so").unlink()
    assert main(command) == 1 and "Wrong results from conv2d" in capsys.readouterr().err
    assert not (tmp_path / "m.so").exists()
    with pytest.warns(SchedlibWarning, match="not in Winograd's form, since that failed, as wrong"):
        schedlib.tune(from_onnx(model), work_dir=tmp_path, max_trials=4, progress=False)
    with WorkDir(tmp_path) as work_dir:
        assert [t.failure for t in work_dir.journal.trials.values()].count("wrong") == 1
    pipeline = schedlib.api.planned(from_onnx(model), None, tmp_path, builds=True)
    assert not any("Winograd" in outcome.row.reason for outcome in pipeline.outcomes.values())


def test_a_default_that_failed_in_a_final_stays_out_even_after_pruning(tmp_path):
    from stored import store

    store(tmp_path, func := matmul(20, 40, 30), {4: 1e-3})
    with WorkDir(tmp_path) as work_dir:
        trial = work_dir.records()[0].trial
        work_dir.note(Final("", {trial: None}), Final(trial, {trial: 1e-3}))
    prune(tmp_path, 1)
    with pytest.warns(SchedlibWarning, match="default schedule failed"):
        loaded = schedlib.load_tuning(func, tmp_path, target=HOST)
    assert schedlib.explain(loaded)[0].origin == "unscheduled"
    a, b = random_inputs(func, 2)
    check(loaded, [a, b], np.float64(a) @ b)


@pytest.mark.long
def test_a_tuple_valued_function_is_tuned_and_found_again(tmp_path):
    from support import check_against

    func = te.create_prim_func(after_two_sums()[1])
    schedlib.tune(func, work_dir=tmp_path, max_trials=3, progress=False)
    again = te.create_prim_func(after_two_sums()[1])
    loaded = schedlib.load_tuning(again, tmp_path, strict=True)
    assert (schedlib.explain(loaded)[0].origin, schedlib.explain(loaded)[0].schedule) == (
        "tuned",
        "dense",
    )
    check_against(loaded, again)
    assert len(tvm.s_tir.meta_schedule.database.JSONDatabase(work_dir=str(tmp_path))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"length": [1]}}, "No symbolic extent is called 'length'.*has: n"),
        ({"sizes": {"n": [-1]}}, "whole numbers"),
        ({"sizes": {"n": "12"}}, "whole numbers"),
        ({"sizes": [3]}, "map names"),
        ({"sizes": {"n": 10**11}}, "would take .* GiB"),
        ({"inputs": [np.ones((2, 8))]}, "1 arrays, for the parameters"),
        ({"inputs": {"A": np.ones((2, 8))}}, "lacks 'B'"),
        ({"inputs": [np.ones((2, 9)), np.ones((8, 8))]}, r"'A' has the shape \[2, 9\]"),
        ({"inputs": ["a", "b"]}, "'A' is <U1"),
        ({"target": "pi4"}, "aarch64"),
        ({"work_dir": "no/such/folder"}, "does not exist"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(SchedlibError, match=message):
        schedlib.verify(matmul(tirx.Var("n", "int64"), 8, 8), **options)


def test_a_module_that_is_already_scheduled_has_nothing_to_be_compared_with():
    with pytest.raises(SchedlibError, match="already scheduled"):
        schedlib.verify(schedlib.apply_schedule(matmul(8, 8, 8)))


@pytest.mark.long
def test_a_users_schedule_and_pinned_knobs_are_checked_with_no_tuning():
    schedule = faulty("right", "wrong")
    assert schedlib.verify(doubler(), schedule=schedule)[0].reason == "verified"
    with pytest.raises(SchedlibError, match="Wrong results from main"):
        schedlib.verify(doubler(), schedule=schedule, behaviour="wrong")
    assert schedlib.verify(matmul(9, 20, 5), tile_m=2)[0].knobs["tile_m"] == 2
    with pytest.raises(SchedlibError, match="no knob 'tile'"):
        schedlib.verify(matmul(9, 20, 5), tile=2)
