"""apply_schedule, explain, register_schedule and their errors."""

import subprocess
import sys

import numpy as np
import pytest
from support import check, check_matmul, matmul, module, random_inputs, scheduled
from tvm import te
from tvm.script import tirx as T

import schedlib
from schedlib import SchedlibError, SchedlibWarning


def doubler(n=100):
    a = te.placeholder((n,))
    return te.create_prim_func([a, te.compute((n,), lambda i: a[i] * 2, "twice")])


@T.prim_func(s_tir=True)
def halving(a: T.Buffer((64,), "float32")):
    for i in range(64):
        while a[i] > T.float32(1):
            a[i] = a[i] / T.float32(2)


@T.prim_func(s_tir=True)
def split_by_hand(a: T.Buffer((64,), "float32"), b: T.Buffer((64,), "float32")):
    for i, j in T.grid(8, 8):
        with T.sblock("copy"):
            v = T.axis.spatial(64, i * 8 + j)
            b[v] = a[v]


@T.prim_func(s_tir=True)
def unrolled_scatter(at: T.Buffer((64,), "int32"), out: T.Buffer((8,), "int32")):
    for i in T.unroll(64):
        with T.sblock("scatter"):
            v = T.axis.remap("S", [i])
            out[at[v]] = v


def test_the_input_is_unchanged_and_names_signatures_and_attributes_survive():
    func = matmul(20, 30, 40).with_attr("owner", "me")
    mod = module(mine=func).with_attr("note", "kept")
    before = mod.script()
    result = schedlib.apply_schedule(mod, "dense")
    assert mod.script() == before
    assert result.attrs["note"] == "kept"
    assert (result["mine"].attrs["owner"], result["mine"].attrs["global_symbol"]) == ("me", "mine")
    assert all(a.same_as(b) for a, b in zip(result["mine"].params, func.params, strict=True))
    check_matmul(result, "mine")


def test_a_function_matches_by_what_it_computes():
    report = schedlib.explain(
        schedlib.apply_schedule(module(relu=matmul(9, 9, 9), dense=doubler()), "dense")
    )
    assert (report["relu"].origin, report["relu"].schedule) == ("default", "dense")
    assert report["dense"].origin == "unscheduled"
    assert "elementwise" in report["dense"].reason
    assert str(report).splitlines()[0].split()[:3] == ["function", "origin", "schedule"]


def test_functions_narrows_by_name_or_glob():
    mod = module(layer1=matmul(9, 9, 9), layer2=matmul(8, 8, 8), head=matmul(7, 7, 7))
    for functions, wanted in [("layer*", {"layer1", "layer2"}), (["head"], {"head"})]:
        report = schedlib.explain(schedlib.apply_schedule(mod, functions=functions))
        assert {row.function for row in report if row.origin == "default"} == wanted


def test_a_second_pass_leaves_scheduled_functions_alone():
    once = schedlib.apply_schedule(module(a=matmul(9, 9, 9), b=doubler()), "dense", tile_m=2)
    twice = schedlib.apply_schedule(once)
    assert twice["a"].same_as(once["a"])
    assert schedlib.explain(twice)["b"].schedule == "elementwise"


@pytest.mark.parametrize(
    ("func", "reason"),
    [(halving, "while loop"), (split_by_hand, "split"), (unrolled_scatter, "already scheduled")],
)
def test_a_function_that_no_rule_fits_keeps_its_body(func, reason):
    with pytest.warns(SchedlibWarning, match=f"will be slow.*{reason}"):
        (result,) = schedlib.apply_schedule(func).functions.values()
    assert result.body.same_as(func.body)
    assert reason in schedlib.explain(result)[0].reason


def test_a_family_that_matches_nothing_warns():
    with pytest.warns(SchedlibWarning, match="'conv' fits no function.*a matrix product"):
        schedlib.apply_schedule(matmul(9, 9, 9), "conv")


def test_pinned_knobs_are_reported():
    knobs = schedlib.explain(scheduled(matmul(50, 50, 50), "dense", tile_m=np.int64(3)))[0].knobs
    assert knobs["tile_m"] == 3
    assert {"tile_n", "blocking", "reorder", "vectorize", "unroll", "parallel", "packed"} < set(
        knobs
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mod": "model.onnx"}, "IRModule or a PrimFunc, not str"),
        ({"schedule": "dens"}, "Unknown schedule 'dens'.*dense, conv"),
        ({"schedule": 3}, "name or a function, not int"),
        ({"schedule": "generic"}, "schedlib.tune"),
        ({"schedule": "dense", "tile": 3}, "no knob 'tile'.*tile_m"),
        ({"tile_m": 0}, "'tile_m' must be a positive integer"),
        ({"tile_m": True}, "'tile_m' must be a positive integer"),
        ({"tile_n": 10**6}, "'tile_n' must be at most"),
        ({"packed": "yes"}, "True or False"),
        ({"variant": "inner"}, "one of 'outer'"),
        ({"target": "lvm"}, "Unknown target 'lvm'"),
        ({"target": "llvm -mcpu=pentium9"}, "no CPU 'pentium9'"),
        ({"target": "llvm -cores 3"}, "Bad target"),
        ({"target": "llvm -num-cores=0"}, "at least 1"),
        ({"target": 4}, "not int"),
        ({"functions": "other*"}, "No function matches 'other\\*'.*main"),
        ({"functions": [1]}, "names or globs"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(SchedlibError, match=message):
        schedlib.apply_schedule(**{"mod": matmul(9, 9, 9), **arguments})


def split_and_vectorize(sch, knobs):
    (loop,) = sch.get_loops(sch.get_sblock("twice"))
    sch.vectorize(sch.split(loop, [None, knobs.choice("width", [4, 10, 20])])[1])


def test_a_users_schedule_by_function_or_by_name(registry):
    schedlib.register_schedule("mine")(split_and_vectorize)
    (x,) = random_inputs(doubler(), 1)
    for schedule in (split_and_vectorize, "mine"):
        mod = schedlib.apply_schedule(doubler(), schedule, width=10)
        assert "T.vectorized(10)" in mod.script()
        check(mod, [x], 2 * x)
    with pytest.raises(SchedlibError, match="no knob 'wdth'.*width"):
        schedlib.apply_schedule(doubler(), "mine", wdth=10)
    with pytest.raises(SchedlibError, match="one of 4, 10, 20"):
        schedlib.apply_schedule(doubler(), "mine", width=5)
    with pytest.warns(SchedlibWarning, match="'mine' does not apply"):
        schedlib.apply_schedule(matmul(9, 9, 9), "mine")


def test_auto_prefers_a_users_schedule_where_it_matches(registry):
    @schedlib.register_schedule(matches=lambda func: len(func.params) == 2)
    def threads(sch):
        sch.parallel(sch.get_loops(sch.get_sblock("twice"))[0])

    report = schedlib.explain(schedlib.apply_schedule(module(a=doubler(), b=matmul(9, 9, 9))))
    assert [row.schedule for row in report] == ["threads", "dense"]


def test_a_bug_in_a_users_schedule_is_not_swallowed():
    with pytest.raises(ZeroDivisionError):
        schedlib.apply_schedule(doubler(), lambda sch: 1 / 0)
    with pytest.raises(SchedlibError, match="built-in"):
        schedlib.register_schedule("dense")(split_and_vectorize)


@pytest.mark.parametrize(
    ("package", "version"), [("apache-tvm-ffi", "0.1.16"), ("apache-tvm", "0.26.0")]
)
def test_an_unusable_install_is_refused_with_the_command_that_mends_it(package, version, tmp_path):
    info = tmp_path / f"{package.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import schedlib"
    message = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"{package} {version}. Run: pip install" in message
    assert '"apache-tvm-ffi>=0.1.14.post0,<0.1.15"' in message


@pytest.mark.parametrize("chosen", [None, "1"])
def test_compiled_code_uses_every_core_unless_told_otherwise(chosen, monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS")
    if chosen:
        monkeypatch.setenv("TVM_NUM_THREADS", chosen)
    code = "import tvm, schedlib; print(tvm.runtime.num_threads())"
    threads = int(subprocess.check_output([sys.executable, "-c", code]))
    assert threads == int(chosen or schedlib.base.environment.usable_cores())


@pytest.mark.parametrize(
    ("shape", "pinned", "idle"),
    [
        ((50, 50, 50), {}, {"prefetch", "instruction"}),
        ((50, 50, 50), {"blocking": False, "block_m": 8}, {"block_m", "block_n", "block_k"}),
        ((50, 50, 500), {"variant": "dot", "block_k": 8}, {"block_k"}),
        ((1, 50, 50), {"variant": "transposed", "tile_m": 4}, {"variant", "tile_m"}),
    ],
)
def test_explain_leaves_out_the_knobs_that_took_no_effect(shape, pinned, idle):
    knobs = schedlib.explain(scheduled(matmul(*shape), "dense", **pinned))[0].knobs
    assert not knobs.keys() & idle
    assert all(knobs[name] == pinned[name] for name in pinned.keys() - idle)


def test_explain_shows_no_internal_knob():
    def sampled(sch):
        (loop, *_) = sch.get_loops(sch.get_sblock("C"))
        sch.split(loop, sch.sample_perfect_tile(loop, 2))
        return [sch, sch.copy()]

    for pinned in ({}, {"draw": 3, "alternative": 1}):
        mod = schedlib.apply_schedule(matmul(8, 8, 8), sampled, **pinned)
        assert schedlib.explain(mod)[0].knobs == {}
