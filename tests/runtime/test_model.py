import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tvm
from support import assert_close, matmul
from tvm import relax, tirx

import schedlib
from schedlib.base import signature
from schedlib.base.environment import cpu_quota
from schedlib.base.terminal import step, without_idle_warnings
from schedlib.runtime.tensors import as_tensor
from schedlib.runtime.threads import run_on

TABLE = np.random.default_rng(0).standard_normal((100, 64), np.float32)


def module(body, attributes=None, **inputs):
    builder = relax.BlockBuilder()
    params = [relax.Var(name, relax.TensorType(*kind)) for name, kind in inputs.items()]
    with builder.function("main", params, attributes):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    n = tirx.Var("length", "int64")
    names = {signature.INPUT_NAMES: ["token ids", "x"], signature.OUTPUT_NAMES: ["y"]}
    mod = module(
        lambda ids, x: relax.op.take(relax.const(TABLE), ids, 0) + x,
        names | {signature.LIMITS: {"length": [0, 512]}},
        ids=((n,), "int64"),
        x=((n, 64), "float32"),
    )
    schedlib.compile(mod).export_library(path := tmp_path_factory.mktemp("built") / "my model.so")
    return path


def feed(length=5):
    random = np.random.default_rng(length)
    x = random.standard_normal((length, 64), np.float32)
    return {"token ids": random.integers(0, 100, length), "x": x}


def check(model, given):
    assert_close(model.run(given)[0], TABLE[given["token ids"]] + given["x"])


def placed(array, offset):
    """A copy that starts so many bytes past a multiple of 64."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_file_keeps_names_shapes_and_types(library):
    model = schedlib.load(library)
    assert [(s.name, s.shape, s.dtype) for s in model.inputs + model.outputs] == [
        ("token ids", ("length",), "int64"),
        ("x", ("length", 64), "float32"),
        ("y", ("length", 64), "float32"),
    ]
    for length in (0, 1, *range(500, 513)):
        check(model, feed(length))
    assert_close(model([3], [[0.5] * 64])[0], TABLE[3:4] + 0.5)


def test_any_layout_is_taken_and_only_a_bad_one_is_copied(library):
    model, (ids, x) = schedlib.load(library), feed().values()
    frozen = placed(x, 0)
    frozen.flags.writeable = False
    awkward = [placed(x, 4), np.asfortranarray(x), x[::-1].copy()[::-1], frozen]
    for given in (*awkward, *map(Foreign, awkward[:3]), x.astype(">f4"), tvm.runtime.tensor(x)):
        assert_close(model(ids, given)[0], TABLE[ids] + x)
    assert_close(model(ids[:1], placed(x, 0)[::9])[0], TABLE[ids[:1]] + x[:1])
    for offset in (0, 16):
        array = placed(x, offset)
        tensor = as_tensor(array, model.inputs[1], tvm.cpu())
        assert tensor.data_ptr() % 64 == 0
        assert (tensor.data_ptr() == array.ctypes.data) == (offset == 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": 1}, "no input 'z'. The model takes: token ids, x"),
        ({"x": ...}, "Input 'x' is missing"),
        ({"x": None}, "'x' must be an array of float32, not NoneType"),
        ({"x": "text"}, "'x' must be an array of float32, not str"),
        ({"x": placed(np.zeros((5, 64)), 0)}, "'x' must be an array of float32, not float64"),
        ({"x": placed(np.zeros((5, 64)), 8)}, "'x' must be an array of float32, not float64"),
        ({"token ids": [0.5] * 5}, "'token ids' must be an array of int64, not float64"),
        ({"x": np.zeros(5, "f")}, r"'x' must have the shape \[length, 64\], not \[5\]"),
        ({"x": np.zeros((5, 3), "f")}, r"'x' must have the shape \[length, 64\], not \[5, 3\]"),
        ({"x": np.zeros((6, 64), "f")}, "'x' has length = 6, but 'token ids' has 5"),
        (feed(513), "'token ids' has length = 513, and the model takes at most 512"),
        ({"token ids": [1, 2, 3, 4, 100]}, "out of range .* size 100.* 'token ids' .* 1 to 100"),
        ({"token ids": [-1, 2, 3, 4, 5]}, "out of range"),
        ({"token ids": [2**32, 2, 3, 4, 5]}, "out of range"),
    ],
)
def test_a_bad_input_is_named_and_the_model_lives_on(library, change, message):
    model = schedlib.load(library)
    with pytest.raises(schedlib.SchedlibError, match=message):
        model.run({name: x for name, x in (feed() | change).items() if x is not ...})
    check(model, feed())


def test_a_bad_library_or_setting_is_named(library, tmp_path):
    (tmp_path / "text.so").write_text("This is no library.")
    plain = tvm.compile(module(relax.op.negative, x=((2,), "float32")), "llvm")
    for given, settings, message in [
        (tmp_path / "absent.so", {}, "absent.so: there is no such file"),
        (tmp_path / "text.so", {}, "Cannot load .*text.so"),
        (matmul(2, 2, 2), {}, "must be a path or what compile returns"),
        (tvm.compile(matmul(2, 2, 2), "llvm"), {}, "holds no model"),
        (plain, {}, "does not describe its inputs"),
        (library, {"threads": 0}, "threads must be from 1"),
        (library, {"device": "cuda"}, "built for cpu"),
        (library, {"device": "abacus"}, "Unknown device"),
    ]:
        with pytest.raises(schedlib.SchedlibError, match=message):
            schedlib.load(given, **settings)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="It needs x86's features.")
def test_a_library_for_another_cpu_is_refused():
    # Only AMD's Bulldozer family had XOP.
    built = schedlib.compile(module(relax.op.negative, x=((8,), "float32")), "llvm -mcpu=bdver2")
    with pytest.raises(schedlib.SchedlibError, match="this CPU lacks: .*xop"):
        schedlib.load(built)


def test_outputs_are_the_callers_own():
    def body(x):
        twice = relax.BlockBuilder.current().emit(x + x)
        return relax.Tuple([relax.op.reshape(x, [4]), relax.const(TABLE), relax.Tuple([twice] * 2)])

    model = schedlib.load(schedlib.compile(module(body, x=((2, 2), "float32"))))
    assert [spec.name for spec in model.inputs + model.outputs][:2] == ["x", "output_0"]
    x = placed(np.ones((2, 2), "f"), 0)
    first = model(x)
    for output in first:
        output += 1
    for got, again, wanted in zip(first, model(x), [1, TABLE, 2, 2], strict=True):
        assert (got == wanted + 1).all() and (again == wanted).all()


def test_a_type_that_numpy_lacks():
    model = schedlib.load(schedlib.compile(module(lambda x: x + x, x=((3,), "bfloat16"))))
    (got,) = model(np.array([1, 2, 3], ml_dtypes.bfloat16))
    assert got.dtype == ml_dtypes.bfloat16 and got.tolist() == [2, 4, 6]


def test_a_file_that_was_built_again_is_read_again(tmp_path):
    models = []
    for shift in (1.0, 2.0):
        mod = module(lambda x, shift=shift: x + relax.const(shift), x=((1,), "float32"))
        schedlib.compile(mod).export_library(tmp_path / "m.so")
        models.append(schedlib.load(tmp_path / "m.so"))
    assert [model([0.0])[0].item() for model in models] == [1, 2]


def test_threads_share_a_model(library):
    model = schedlib.load(library)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda length: check(model, feed(length)), range(100, 300)))


def test_the_count_of_threads_may_rise_and_fall():
    counts = [1, 2, os.cpu_count() + 3, 1]
    with ThreadPoolExecutor(1) as caller:
        found = caller.submit(lambda: [run_on(n, tvm.runtime.num_threads) for n in counts])
    assert found.result() == counts


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_the_model(library):
    model = schedlib.load(library, threads=2)
    check(model, feed(512))
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            check(model, feed(512))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"own": "0::/a/b", "cpu.max": "max 1", "a/cpu.max": "250 100", "a/b/cpu.max": "9 1"}, 3),
        ({"own": "0::/gone", "cpu.max": "200 100"}, 2),
        (
            {
                "own": "4:cpu,cpuacct:/a",
                "cpu/a/cpu.cfs_quota_us": "5",
                "cpu/a/cpu.cfs_period_us": "9",
            },
            1,
        ),
        ({"own": "0::/a", "a/cpu.max": "max 100"}, None),
    ],
)
def test_the_tightest_quota_of_nested_cgroups(tmp_path, files, quota):
    for name, text in files.items():
        path = tmp_path / ("proc/self/cgroup" if name == "own" else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert cpu_quota(tmp_path) == quota


def test_a_fresh_process_respects_openmps_count_and_imports_no_frontend(monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    code = "import schedlib, sys, tvm; print(tvm.runtime.num_threads(), 'onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"1", b"False"]


def test_a_long_step_shows_progress_and_idle_warnings_are_dropped(monkeypatch, capfd):
    monkeypatch.setattr("schedlib.base.terminal._LOG_SECONDS", 0.01)
    said = ""
    with step("compiling"), without_idle_warnings():
        os.write(2, b"[01:02:03] /a/b.h:1: Warning: Fast mode segfaults when\nkept\n")
        while "compiling" not in said:
            time.sleep(0.01)
            said += capfd.readouterr().err
    said += capfd.readouterr().err
    assert "kept" in said and "Fast mode" not in said
