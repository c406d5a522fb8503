"""A schedule for each range of an open size."""

import json

import numpy as np
import pytest
import tvm
from onnx.helper import make_node
from onnx_models import normal, open_model, serves
from support import HOST, TARGETS, assert_close, check, long_after, matmul, random_array
from tvm import ir, relax, te, tirx

import schedlib
from schedlib import SchedlibError, SchedlibWarning
from schedlib.analysis.ir import find
from schedlib.api import planned
from schedlib.database.work_dir import RECORDS, WorkDir
from schedlib.rules.size_ranges import SizeRange
from schedlib.tuning.racing import Race
from schedlib.tuning.trials import Trials

ZEN_3 = schedlib.resolve_target("llvm -mtriple=x86_64-linux-gnu -mcpu=znver3 -num-cores 2")
EDGES = (0, 1, 2, 7, 16, 17, 383, 384)
rng = np.random.default_rng(0)


def layer(shape, weights):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, str(weights.dtype)))
    with builder.function("main", [x]):
        sums = "int32" if weights.dtype == "int8" else None
        y = builder.emit(relax.op.nn.relu(relax.op.matmul(x, relax.const(weights), sums)))
        builder.emit_func_output(y)
    return builder.get()


def row_of(mod):
    (row,) = schedlib.explain(mod)
    return row


@pytest.mark.parametrize(
    ("target", "is_turned"), long_after(1, [(HOST, 0), (HOST, 1), (TARGETS[-1], 0)])
)
def test_every_range_is_right_at_its_edges(target, is_turned):
    n, k, r = 701, 403, te.reduce_axis((0, 403))
    a, b = te.placeholder((te.var("m"), k)), te.placeholder((n, k) if is_turned else (k, n))
    c = te.compute(
        (a.shape[0], n), lambda i, j: te.sum(a[i, r] * b[(j, r) if is_turned else (r, j)], r)
    )
    mod = schedlib.apply_schedule(te.create_prim_func([a, b, c]), target=target)
    assert "1" in row_of(mod).ranges
    kernel, w = tvm.compile(mod, target), random_array(rng, [*map(int, b.shape)])
    for rows in EDGES:
        x, out = random_array(rng, (rows, k)), tvm.runtime.tensor(np.full((rows, n), np.nan, "f"))
        kernel(tvm.runtime.tensor(x), tvm.runtime.tensor(w), out)
        assert_close(out.numpy(), np.float64(x) @ (w.T if is_turned else w))


def test_one_row_gets_the_static_default_and_a_few_are_not_packed_for():
    row = row_of(schedlib.apply_schedule(matmul(te.var("m"), 768, 768), target=ZEN_3))
    assert (
        row.ranges["1"] == row_of(schedlib.apply_schedule(matmul(1, 768, 768), target=ZEN_3)).knobs
    )
    assert row.knobs["packed"] and not row.ranges["2 to 16"]["packed"]
    assert row.ranges["2 to 16"]["block_k"] == row.ranges["1"]["block_k"] < 768


def test_no_range_where_nothing_is_gained_or_knobs_are_pinned():
    x = te.placeholder((te.var("m"), 64))
    double = te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] * 2)])
    for func, knobs in ((double, {}), (matmul(te.var("m"), 768, 768), {"tile_m": 2})):
        assert not row_of(schedlib.apply_schedule(func, target=ZEN_3, **knobs)).ranges


@pytest.mark.parametrize("dtype", long_after(1, ["float32", "int8"]))
def test_weights_are_stored_once_and_several_symbols_count_together(dtype):
    weights = random_array(rng, (400, 416), dtype)
    mod = layer((tirx.Var("batch", "int64"), tirx.Var("length", "int64"), 400), weights)
    executable, built = planned(mod, HOST, builds=True).build()
    ranges = {name for row in schedlib.explain(built) for name in row.ranges}
    assert "1" in ranges or (ranges and dtype == "int8")  # Without VNNI, one row wants threads too.
    stored = sum(constant.value.numel() for constant in find(built["main"], ir.GenericConst))
    assert weights.size <= stored < 1.25 * weights.size
    model = schedlib.load(executable)
    for shape in ((1, 1), (1, 5), (5, 1), (3, 11), (0, 4)):
        x = random_array(rng, (*shape, 400), dtype)
        assert_close(model(x)[0], np.maximum(np.float64(x) @ weights, 0))


@pytest.mark.long
def test_arguments_that_overlap_and_sizes_that_are_numbers():
    m, r = te.var("m"), te.reduce_axis((0, 96))
    a, b = te.placeholder((m, 96)), te.placeholder((96, 96))
    c = te.compute((m, 96), lambda i, j: te.sum(a[i, r] * b[r, j], r))
    func = te.create_prim_func([a, b, m, c]).without_attr("tirx.noalias")
    mod = schedlib.apply_schedule(func)
    assert "1" in row_of(mod).ranges
    x, w, results = random_array(rng, (1, 96)), random_array(rng, (96, 96)) / 96, []
    for kernel in (tvm.compile(mod, HOST), tvm.compile(func, "llvm")):
        shared, apart = tvm.runtime.tensor(x), tvm.runtime.empty(x.shape)
        for out in (apart, shared):
            kernel(shared, tvm.runtime.tensor(w), 1, out)
        results.append(np.stack([apart.numpy(), shared.numpy()]))
    assert_close(*results)


@pytest.mark.long
def test_verify_and_profile_reach_each_range(monkeypatch):
    func = matmul(te.var("m"), 96, 96)
    assert "T.parallel" not in schedlib.profile(func, sizes={"m": 1}).loops("main")
    ranges = {"at_few": SizeRange(200, 300, 2)}
    monkeypatch.setattr("schedlib.pipeline.ranges.RANGES", ranges)
    monkeypatch.setattr("schedlib.pipeline.ranges._PAYS", 0)
    monkeypatch.setattr("schedlib.pipeline.dispatch.transplant", lambda *_: tirx.Evaluate(0))
    with pytest.raises(SchedlibError, match="Wrong results .* with m=211"):
        schedlib.verify(func)


def rows_in_groups(sch, knobs):
    sch.split(sch.get_loops("C")[0], [None, knobs.choice("rows", [1, 4])])


@pytest.mark.long
def test_a_search_keeps_a_winner_for_each_range_and_it_reloads(tmp_path, monkeypatch):
    def seconds(candidate):
        """Groups of 4 are faster at 100 rows, and slower at one."""
        at_one = candidate.ranges[0].knobs if candidate.ranges else candidate.recipe.knobs
        return np.tile([at_one["rows"], 8 / candidate.recipe.knobs["rows"]], (8, 1))

    def race(_, heats, *__, **___):
        return {
            c: Race([[*map(seconds, heat)] for heat in own.values()]) for c, own in heats.items()
        }

    monkeypatch.setattr(Trials, "race", race)
    func, settings = matmul(te.var("m"), 8, 8), {"sizes": {"m": [1, 100]}, "progress": False}
    tuned = schedlib.tune(
        func, work_dir=tmp_path, schedule=rows_in_groups, max_trials=4, **settings
    )
    for mod in (tuned, schedlib.load_tuning(func, tmp_path, strict=True)):
        assert (row_of(mod).knobs, row_of(mod).ranges) == ({"rows": 4}, {"1": {"rows": 1}})
    for rows in (1, 9):
        x, w = random_array(rng, (rows, 8)), random_array(rng, (8, 8))
        check(mod, [x, w], x @ w)


@pytest.mark.long
def test_a_tuned_layer_keeps_its_ranges_and_a_damaged_one_gives_way(tmp_path):
    weights = random_array(rng, (200, 200))
    mod = layer((tirx.Var("m", "int64"), 200), weights)
    tuned = schedlib.tune(mod, work_dir=tmp_path, max_trials=3, sizes={"m": 1}, progress=False)
    assert "1" in row_of(tuned).ranges
    assert row_of(schedlib.load_tuning(mod, tmp_path)).ranges == row_of(tuned).ranges
    with WorkDir(tmp_path) as work_dir:
        assert [bool(record.seconds) for record in work_dir.records()] == [True] * 3
    x = random_array(rng, (1, 200))
    assert_close(
        schedlib.load(schedlib.compile(mod, work_dir=tmp_path))(x)[0], np.maximum(x @ weights, 0)
    )
    inner = json.dumps(json.dumps(json.dumps("Split")))[3:-3]
    (tmp_path / RECORDS).write_text((tmp_path / RECORDS).read_text().replace(inner, inner.upper()))
    with pytest.warns(SchedlibWarning, match="no longer replays"):
        row = row_of(schedlib.load_tuning(mod, tmp_path))
    assert (row.origin, row.ranges) == ("tuned", {})


@pytest.mark.long
def test_a_constant_whose_extents_differ_in_width_is_still_shared():
    node = make_node("ConvTranspose", ["x", "w"], ["y"], strides=[8], pads=[4, 4])
    model = open_model([node], {"x": ["n", 64, "t"]}, w=normal(64, 32, 16))
    serves(model, [normal(1, 64, 1)], [normal(2, 64, 9)])
