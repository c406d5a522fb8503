import json

import numpy as np
import pytest
import tvm
from onnx_models import Net, reference
from support import (
    HOST,
    IS_X86,
    TARGETS,
    assert_close,
    long_after,
    pick,
    random_array,
    run_model,
    seeds,
)
from tvm.relax.frontend.onnx import from_onnx

import schedlib
from schedlib.api import planned
from schedlib.cli import main
from schedlib.database.journal import Final
from schedlib.database.work_dir import WorkDir
from schedlib.target.resolve import target_config

RNG = np.random.default_rng(0)


@pytest.fixture
def always(monkeypatch):
    """Small shapes take the form too."""
    monkeypatch.setattr("schedlib.kernels.winograd.form._pays", lambda *_: True)


def converted(mod, target=HOST, work_dir=None, **settings):
    """The module that `compile` builds, and its rows that are in Winograd's form."""
    result = planned(mod, target, work_dir, builds=True, **settings).result()
    return result, [row for row in schedlib.explain(result) if "Winograd" in row.reason]


def convolution(shape=(1, 8, 9, 10), outs=16, window=(3, 3), **attributes):
    n = Net(*shape)
    weights = n.weight(outs, shape[1] // attributes.get("group", 1), *window)
    return n.model(n("Relu", n("Conv", "x", weights, n.weight(outs), **attributes)))


@pytest.mark.parametrize("seed", long_after(4, seeds(8)))
def test_awkward_shapes_agree_with_onnx_runtime(always, seed):
    rng = np.random.default_rng(seed)
    shape = [int(rng.integers(*span)) for span in [(1, 4), (2, 40), (4, 16), (4, 16)]]
    model = convolution(shape, int(rng.integers(2, 50)), pads=rng.integers(0, 3, 4).tolist())
    x, target = random_array(rng, shape), pick(rng, TARGETS)
    mod, rows = converted(from_onnx(model), target)
    assert [(row.schedule, row.reason) for row in rows] == [("conv", "in Winograd's form")]
    assert_close(run_model(mod, x, target=target), reference(model, x)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"strides": [2, 2]},
        {"strides": [1, 2]},
        {"dilations": [2, 2]},
        {"group": 2},
        {"group": 8, "outs": 8},
        {"window": (3, 1)},
        {"window": (5, 5)},
        {"shape": ("n", 8, 9, 10)},
    ],
)
def test_other_convolutions_stay_direct(always, options):
    assert not converted(from_onnx(convolution(**options)))[1]


def test_calls_with_different_weights_and_a_residual(always):
    n = Net(1, 12, 7, 7)
    y = "x"
    for _ in range(3):
        y = n("Relu", n("Add", n("Conv", y, n.weight(12, 12, 3, 3), pads=[1] * 4), y))
    model, x = n.model(y), random_array(RNG, n.shape)
    mod = from_onnx(model)
    before = tvm.ir.save_json(mod)
    result, rows = converted(mod)
    assert rows and tvm.ir.save_json(mod) == before
    assert_close(run_model(result, x), reference(model, x)[0])


def test_a_huge_value_disturbs_only_the_windows_that_hold_it(always):
    model, x = convolution(), random_array(RNG, (1, 8, 9, 10))
    executable = schedlib.compile(from_onnx(model))
    clean = run_model(executable, x)
    x[0, 3, 4, 5] = 1e30
    changed = (run_model(executable, x) != clean).any(axis=(0, 1))
    assert changed[2:5, 3:6].all() and changed.sum() == 9


def test_it_is_chosen_where_it_pays_and_can_be_turned_off():
    wide, thin = (from_onnx(convolution((1, ins, 30, 30), 128)) for ins in (128, 3))
    assert converted(wide)[1]
    assert not converted(wide, winograd=False)[1]
    assert not converted(thin)[1]


@pytest.mark.long
def test_the_faster_measured_form_is_compiled(always, tmp_path, capsys):
    model, x = convolution(), random_array(RNG, (1, 8, 9, 10))
    mod = from_onnx(model)

    # A pinned knob measures the direct form alone, as work dirs from before Winograd did.
    schedlib.tune(mod, work_dir=tmp_path, max_trials=3, progress=False, unroll=True)
    assert not converted(mod, work_dir=tmp_path)[1]

    tuned = schedlib.tune(mod, work_dir=tmp_path, max_trials=1, progress=False)
    assert_close(run_model(tuned, x), reference(model, x)[0])
    main(["show", str(tmp_path), "--json"])
    times = {row["function"]: row["seconds"] for row in json.loads(capsys.readouterr().out)}
    assert sum(f"{name} (Winograd)" in times for name in times) == 1
    for taken in (False, True):
        with WorkDir(tmp_path, create=True) as work_dir:
            (trial,) = (record.trial for record in work_dir.records() if record.recipe.form)
            # The verdict counts, and not a time that chance may have put a little ahead.
            work_dir.note(Final(trial, {trial: 1 if taken else 1e-9}, taken))
        result, rows = converted(mod, work_dir=tmp_path)
        assert bool(rows) == taken
        assert_close(run_model(result, x), reference(model, x)[0])


@pytest.mark.parametrize("seed", long_after(2, seeds(4)))
def test_in_blocks_with_odd_edges_and_a_residual(always, seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % len(TARGETS)]
    n = Net(1 + seed % 2, pick(rng, [3, 16, 21]), 35 + seed // 2, 37 + seed % 2)
    outs = pick(rng, [16, 48, 80])
    y = n("Conv", "x", n.weight(outs, n.shape[1], 3, 3), n.weight(outs), pads=[1] * 4)
    model = n.model(n("Relu", n("Add", y, n("Conv", "x", n.weight(outs, n.shape[1], 1, 1)))))
    model = convolution(n.shape, outs, pads=[2, 0, 1, 1]) if seed % 3 else model
    mod, (row,) = converted(from_onnx(model), target)
    assert "block_tiles" in row.knobs
    x = random_array(rng, n.shape)
    assert_close(run_model(mod, x, target=target), reference(model, x)[0])


@pytest.mark.long
@pytest.mark.parametrize("precision", ["float32", "high"])
@pytest.mark.parametrize(
    "shape, outs", [((2, 5, 301, 207), 32), ((1, 250, 13, 15), 256)], ids=["image", "weights"]
)
def test_in_blocks_with_more_than_the_cache_holds(always, shape, outs, precision):
    n, target = Net(*shape), schedlib.resolve_target(target_config(HOST) | {"num-cores": 2})
    y = n("Conv", "x", n.weight(outs, shape[1], 3, 3), n.weight(outs), pads=[1] * 4)
    model = n.model(n("Relu", n("Add", y, n("Conv", "x", n.weight(outs, shape[1], 1, 1)))))
    mod, (row,) = converted(from_onnx(model), target, precision=precision)
    assert "block_tiles" in row.knobs and row.knobs["prefetch"]
    x = random_array(RNG, shape)
    got, wanted = run_model(mod, x, target=target), reference(model, x)[0]
    assert np.abs(got - wanted).max() < 1e-5 * np.abs(wanted).max()


@pytest.mark.parametrize("seed", long_after(1, seeds(8)))
def test_large_tiles_are_right_to_high_precision(always, seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % len(TARGETS)]
    ins, outs = (128, 192) if seed % 4 == 1 else (pick(rng, [3, 16, 21]), pick(rng, [16, 48, 80]))
    shape = [int(rng.integers(1, 3)), ins, *rng.integers(4, 22, 2).tolist()]
    model = convolution(shape, outs, pads=rng.integers(0, 3, 4).tolist())
    mod, (row,) = converted(from_onnx(model), target, precision="high")
    assert row.reason == "in Winograd's form with 4×4 tiles" and "block_tiles" in row.knobs
    x = random_array(rng, shape)
    got, wanted = run_model(mod, x, target=target), reference(model, x)[0]
    assert np.abs(got - wanted).max() < 1e-5 * np.abs(wanted).max()


def test_large_tiles_need_the_precision_and_the_switch():
    mod, target = (
        from_onnx(convolution((1, 64, 34, 34), 64)),
        "llvm -mcpu=x86-64-v3" if IS_X86 else HOST,
    )

    def reasons(**settings):
        outcomes = planned(mod, target, builds=True, **settings).outcomes.values()
        return " ".join(outcome.row.reason for outcome in outcomes)

    assert "4×4" in reasons(precision="high") and "4×4" not in reasons()
    assert "Winograd" not in reasons(precision="high", winograd=False)


@pytest.mark.long
def test_large_tiles_are_checked_and_tuned(always, tmp_path):
    model, x = convolution((1, 16, 14, 14), 32), random_array(RNG, (1, 16, 14, 14))
    mod, settings = from_onnx(model), {"work_dir": tmp_path, "precision": "high"}
    schedlib.verify(mod, precision="high")
    schedlib.tune(mod, max_trials=12, progress=False, **settings)
    with WorkDir(tmp_path) as work_dir:
        records = [record for record in work_dir.records() if record.recipe.form == "Winograd 4"]
        assert records and all(map(work_dir.journal.seconds, records))
    assert_close(run_model(schedlib.compile(mod, **settings), x), reference(model, x)[0])
    assert not any("4×4" in row.reason for row in converted(mod, work_dir=tmp_path)[1])


@pytest.mark.parametrize(("shape", "outs"), [((1, 24, 21, 23), 128), ((1, 250, 7, 5), 256)])
def test_blocks_take_their_weights_in_panels(always, shape, outs):
    model = convolution(shape, outs, pads=[1] * 4)
    target = schedlib.resolve_target(target_config(HOST) | {"num-cores": 2})
    mod, (row,) = converted(from_onnx(model), target)
    width = row.knobs["tile_n"]
    assert "block_tiles" in row.knobs
    assert [*map(int, mod[row.function].params[1].ty.shape)] == [
        outs // width,
        4,
        4,
        shape[1],
        width,
    ]
    x = random_array(RNG, shape)
    assert_close(run_model(mod, x, target=target), reference(model, x)[0])
