"""An error inside a built-in schedule costs speed, with one warning, and never the result."""

import warnings
from dataclasses import replace

import extensions
import numpy as np
import pytest
from onnx_models import Net, reference
from support import assert_close, check_matmul, matmul, module, random_array, run_model
from tvm import te, tirx, topi
from tvm.relax.frontend.onnx import from_onnx

import schedlib
from schedlib import SchedlibError, SchedlibWarning
from schedlib.forms import FORMS


def broken(*_, **__):
    raise ValueError("planted")


def warned_once(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    (warning,) = [w for w in caught if w.category is SchedlibWarning]
    assert warning.filename == __file__ and "\n" not in str(warning.message)
    return result, str(warning.message)


@pytest.mark.parametrize("schedule", ["auto", "dense"])
@pytest.mark.parametrize(
    ("step", "origin"),
    [
        ("schedlib.kernels.dense.rule.schedule_dense", "default"),
        ("schedlib.finishing.peel_tails", "default"),
        ("schedlib.finishing.inline_math", "unscheduled"),
    ],
)
def test_a_function_gets_a_plainer_schedule_or_stays_as_it_was(monkeypatch, schedule, step, origin):
    monkeypatch.setattr(step, broken)
    mod = module(first=matmul(20, 30, 40), second=matmul(9, 9, 9))
    result, message = warned_once(lambda: schedlib.apply_schedule(mod, schedule))
    assert "first: " in message and "second: " in message and "planted" in message
    for row in schedlib.explain(result):
        assert row.origin == origin and "planted" in row.reason
        check_matmul(result, row.function)


@pytest.mark.parametrize(
    ("step", "mistake", "kind"),
    [
        ("schedlib.kernels.dense.rule.schedule_dense", lambda: None, "TypeError at "),
        ("schedlib.finishing.peel_tails", lambda *_: None.body, "AttributeError at finishing/"),
        ("schedlib.finishing.peel_tails", lambda *_: unknown, "NameError at finishing/"),  # noqa: F821
        ("schedlib.finishing.peel_tails", lambda *_: {}[0], None),
        ("schedlib.finishing.collapse_tasks", {}.pop, "KeyError at finishing/"),
    ],
)
def test_the_warning_owns_up_to_a_mistake_of_ours(monkeypatch, step, mistake, kind):
    monkeypatch.setattr(step, mistake)
    result, message = warned_once(lambda: schedlib.apply_schedule(matmul(9, 9, 9)))
    assert f"a bug in schedlib: {kind}" in message if kind else "a bug in" not in message
    check_matmul(result)


def test_a_form_whose_schedule_fails_is_dropped_with_a_warning(monkeypatch):
    respell = schedlib.rules.recipe.respell

    def rewrite(*arguments):
        monkeypatch.setattr("schedlib.rules.recipe.respell", lambda func: respell(func, 0))
        return extensions.SWAPPED.rewrite(*arguments)

    monkeypatch.setitem(FORMS, "swapped", replace(extensions.SWAPPED, rewrite=rewrite))
    result, message = warned_once(lambda: schedlib.apply_schedule(matmul(9, 9, 9)))
    assert "main is not in the swapped form" in message and "a bug in schedlib" in message
    assert schedlib.explain(result)[0].reason == ""
    check_matmul(result)


def test_compile_falls_back_for_the_function_that_does_not_build(monkeypatch):
    unknown = tirx.Evaluate(tirx.call_intrin("float32", "tirx.cosh", tirx.Broadcast(1.0, 4)))
    sink = tirx.decl_buffer((1,), "float32")
    spoil = lambda body, *_: tirx.SeqStmt([tirx.BufferStore(sink, 0.0, [0]), unknown, body])
    monkeypatch.setattr("schedlib.finishing.prefetch_panels", spoil)
    n, x = Net(9, 64), random_array(np.random.default_rng(0), (9, 64))
    model = n.model(n("MatMul", "x", n.weight(64, 200)))
    executable, message = warned_once(lambda: schedlib.compile(from_onnx(model)))
    assert "an error stopped its schedule" in message
    assert_close(run_model(executable, x), reference(model, x)[0])


def test_what_stock_tvm_cannot_build_either_is_one_error():
    x = te.placeholder((4,))
    y = te.compute((4,), lambda i: tirx.call_intrin("float32", "tirx.tvm_warp_activemask"))
    with pytest.raises(SchedlibError, match="TVM cannot build this module"):
        schedlib.compile(te.create_prim_func([x, y]))


def test_a_sort_warns_once_whatever_the_call(tmp_path):
    x = te.placeholder((64,))
    mod = module(sort=te.create_prim_func([x, topi.sort(x)]), product=matmul(9, 9, 9))
    tune = lambda: schedlib.tune(mod, work_dir=tmp_path, max_trials=0, progress=False)
    calls = [lambda: schedlib.apply_schedule(mod), lambda: schedlib.compile(mod), tune]
    for call in [*calls, lambda: schedlib.load_tuning(mod, tmp_path)]:
        assert "will be slow. sort: it" in warned_once(call)[1]


@pytest.mark.parametrize(
    "target",
    [
        "llvm -mtriple=nonsense",
        "llvm -mtriple=",
        "llvm -mtriple=armageddon-linux-gnu -mcpu=generic",
        '{"kind": "llvm", "mtriple": "nonsense"}',
        {"kind": "llvm", "mtriple": "nonsense", "mcpu": "znver3"},
        {"kind": "cuda", "arch": "sm_80", "host": {"kind": "llvm", "mtriple": "nonsense"}},
        "llvm -mattr=+nonsense",
        "llvm -mattr=avx2",
        "llvm -mfloat-abi=nonsense",
        "llvm -opt-level=x",
        "llvm -num-cores=99999999999",
        "llvm -num-cores=two",
        "cuda -arch=nonsense",
        "cuda -arch=sm_80 -max_threads_per_block=0",
        '{"kind": ',
        "llvm '",
        {},
        "",
    ],
    ids=str,
)
def test_a_bad_target_is_an_error_of_one_line(target):
    with pytest.raises(SchedlibError) as error:
        schedlib.compile(matmul(8, 8, 8), target)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("target", [None, "cuda -arch=sm_80"])
@pytest.mark.parametrize("value", [10**30, 2**31, -1, 2.5, None, "4", np.ones(3), [4]], ids=repr)
def test_a_bad_knob_value_is_an_error(target, value):
    with pytest.raises(SchedlibError, match="'block_k' must be") as error:
        schedlib.apply_schedule(matmul(8, 8, 8), target=target, block_k=value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "path",
    ["a\0b", "x" * 5000, __file__, f"{__file__}/below", b"bytes"],
    ids=lambda p: repr(p)[-9:],
)
def test_a_bad_path_is_an_error(path):
    with pytest.raises(SchedlibError):
        schedlib.load_tuning(matmul(8, 8, 8), path)


def test_shapes_that_no_memory_holds_are_refused_before_anything_is_allocated(tmp_path):
    with pytest.raises(SchedlibError, match="too large for any memory"):
        schedlib.apply_schedule(matmul(2**30, 2**30, 4, index="int64"))
    with pytest.raises(SchedlibError, match="negative extent"):
        schedlib.apply_schedule(matmul(-3, 4, 4))
    huge = matmul(2**21, 2**21, 4, index="int64")
    for call in (schedlib.verify, lambda mod: schedlib.tune(mod, work_dir=tmp_path)):
        with pytest.raises(SchedlibError, match="would take .* GiB"):
            call(huge)
