from html.parser import HTMLParser

import numpy as np
import pytest
from own_bag import bag, bag_inputs
from stored import store
from support import HOST, int8_matmul, matmul, module
from tvm import relax, te, topi

import schedlib
from schedlib import SchedlibError, SchedlibWarning
from schedlib.profiling.limits import Limits
from schedlib.profiling.work import Work


def layers(rows, width=48, count=2):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((rows, width), "float32"))
    with builder.function("main", [x]):
        y = x
        for seed in range(count):
            weights = np.random.default_rng(seed).random((width, width), "float32")
            y = builder.emit(relax.op.nn.relu(relax.op.matmul(y, relax.const(weights))))
        builder.emit_func_output(builder.emit(relax.op.nn.softmax(y)))
    return builder.get()


def test_a_product_has_its_flops_and_bytes():
    profile = schedlib.profile(matmul(16, 48, 20))
    (row,) = profile
    assert (row.function, row.calls, row.share) == ("main", 1, 1)
    assert (row.flops, row.bytes) == (2 * 16 * 48 * 20, 4 * (16 * 20 + 20 * 48 + 16 * 48))
    assert row.seconds > 0 and 0 < row.of_limit <= 1 and row.limit in ("compute", "memory")
    assert profile["main"] is row and "of limit" in str(profile)
    assert "T.vectorized" in profile.loops("main") and "\tret" in profile.assembly("main")
    with pytest.raises(SchedlibError, match="No function called 'other' ran. .*main"):
        profile.assembly("other")


def test_what_is_the_same_along_an_axis_counts_once():
    a, b, k = te.placeholder((4, 8)), te.placeholder((8, 16)), te.reduce_axis((0, 8))
    c = te.compute((4, 16), lambda i, j: te.sum(a[i, k] * (b[k, j] - 1), k))
    assert schedlib.profile(te.create_prim_func([a, b, c]))[0].flops == 2 * 4 * 16 * 8 + 8 * 16


def test_a_model_is_profiled_as_compile_builds_it():
    profile = schedlib.profile(layers(8), tile_n=16)
    row = profile["fused_matmul_relu"]
    assert (row.calls, row.flops) == (2, 2 * (2 * 8 * 48 * 48 + 8 * 48))
    assert [r.seconds for r in profile] == sorted((r.seconds for r in profile), reverse=True)
    assert len(profile) == 2 and sum(r.share for r in profile) == pytest.approx(1)
    assert "schedlib.packed" in profile.loops(row.function)


@pytest.mark.long
def test_open_sizes_come_from_sizes_or_from_inputs():
    n = te.var("n", "int64")
    by_sizes = schedlib.profile(layers(n), sizes={"n": [3, 5]})
    by_inputs = schedlib.profile(matmul(n, 8, 4), inputs=[np.ones((7, 4)), np.ones((4, 8))])
    assert by_sizes["fused_matmul_relu"].flops == 2 * 8 * (2 * 48 * 48 + 48)
    assert "n=3; n=5" in str(by_sizes) and by_inputs["main"].flops == 2 * 7 * 8 * 4


@pytest.mark.filterwarnings("ignore:Some functions will be slow")
def test_ragged_work_is_counted_on_the_data():
    arrays = bag_inputs()
    (row,) = schedlib.profile(bag(), inputs=arrays)
    assert row.flops == 30 * 8
    assert row.bytes == pytest.approx(4 * (30 * 8 + 50 + 4 * 8), abs=4 * 5)  # not the whole table
    with pytest.warns(SchedlibWarning, match="work of bag depends on its data"):
        schedlib.profile(bag())
    with pytest.raises(SchedlibError, match="does not run .* index is out of range"):
        schedlib.profile(bag(), inputs=[arrays[0], arrays[1] + 90, arrays[2]])


@pytest.mark.long
def test_a_work_dir_or_a_schedule_decides_the_loops(tmp_path):
    store(tmp_path, func := matmul(16, 48, 20), {2: 1e-6})
    assert schedlib.profile(func, work_dir=tmp_path)["main"].schedule == "tuned dense"
    own = schedlib.profile(func, schedule=lambda sch: sch.unroll(sch.get_loops("C")[2]))
    assert "T.unroll(20)" in own.loops("main")
    scheduled = schedlib.profile(schedlib.apply_schedule(func))
    assert scheduled["main"].flops == 2 * 16 * 48 * 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"work_dir": ".", "tile_m": 2}, "work_dir decides"),
        ({"inputs": [np.ones((2, 2))] * 2, "sizes": {}}, "only one of inputs and sizes"),
        ({"inputs": [np.ones((2, 3))] * 2}, "has the shape"),
        ({"sizes": {"n": 1}}, "No symbolic extent"),
        ({"target": "llvm -mtriple=riscv64-linux-gnu"}, "must run on this machine"),
    ],
)
def test_bad_arguments(settings, message):
    with pytest.raises(SchedlibError, match=message):
        schedlib.profile(matmul(2, 2, 2), **settings)


@pytest.mark.long
def test_each_type_of_number_has_its_own_limit():
    profile = schedlib.profile(module(a=int8_matmul(8, 16, 32)[0], b=matmul(4, 4, 4, "float64")))
    assert {row.function: row.number_type for row in profile} == {"a": "int8", "b": "float64"}
    assert profile["a"].flops == 2 * 8 * 16 * 32


def test_the_nearer_limit_holds_and_weights_come_from_further_away(monkeypatch):
    monkeypatch.setattr("schedlib.profiling.limits._peak", lambda *_: 100)
    monkeypatch.setattr("schedlib.profiling.limits._bandwidth", lambda _, n: 10 if n < 2**20 else 1)
    limits = Limits(HOST, weights=2**22)
    assert limits.least_seconds([Work(1000, 50, 0, "float32")] * 2) == ("compute", 20)
    assert limits.least_seconds([Work(1000, 50, 40, "float32")]) == ("memory", 41)


def test_the_page_has_a_point_for_each_function_and_names_stay_text(tmp_path):
    class Page(HTMLParser):
        tags, text = [], ""

        def handle_starttag(self, tag, _):
            self.tags.append(tag)

        def handle_data(self, data):
            self.text += data

    hostile, x = "</pre><script>alert('1')</script>\"&", te.placeholder((8, 8))
    copy = te.create_prim_func([x, topi.transpose(x)])
    profile = schedlib.profile(module(**{hostile: matmul(8, 8, 8), "copy": copy}))
    profile.to_html(tmp_path / "page.html")
    (page := Page()).feed((tmp_path / "page.html").read_text())
    assert "script" not in page.tags and page.tags.count("circle") == 1
    assert hostile in page.text and "ret" in profile.assembly(hostile)
    with pytest.raises(SchedlibError, match="Cannot write"):
        profile.to_html(tmp_path)
