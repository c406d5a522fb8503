import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import Net, reference
from stored import store
from support import assert_close, free_port, matmul

from schedlib.cli import main


@pytest.fixture
def schedlib(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


@pytest.fixture
def model(tmp_path):
    n = Net("batch", 30)
    model = n.model(n("Tanh", n("MatMul", "x", n.weight(30, 100))))
    onnx.save(model, tmp_path / "m.onnx")
    return model


def test_a_compiled_library_needs_only_tvms_runtime(schedlib, model):
    schedlib("compile", "m.onnx", "--shape", "x=n,30", "-o", "my model.so")
    x = np.random.default_rng(0).standard_normal((7, 30), np.float32)
    np.save("x.npy", x)
    code = """
import sys, numpy as np, tvm
from tvm.runtime.vm import VirtualMachine
vm = VirtualMachine(tvm.runtime.load_module("my model.so"), tvm.cpu())
np.save("y.npy", vm["main"](tvm.runtime.tensor(np.load("x.npy"))).numpy())
assert "schedlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_close(np.load("y.npy"), reference(model, x)[0])


def test_tune_then_bench(schedlib, model):
    assert "tuned" in schedlib("tune", "m.onnx", "--shape", "8x30", "--max-trials", 2)
    output = schedlib("bench", "m.onnx", "--shape", "batch=8", "--work-dir", "work_dirs/default")
    for part in ("fused_matmul_tir_tanh", "tuned dense", "× ONNX Runtime", "relative error"):
        assert part in output


def test_profile_prints_rows_and_code_and_writes_a_page(schedlib, model, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.ones((8, 30), "float32"))
    name = "fused_matmul_tir_tanh"
    shown = ["--loops", name, "--assembly", name, "-o", "page.html"]
    output = schedlib("profile", "m.onnx", "--shape", "8x30", "--inputs", "data.npz", *shown)
    for part in ("of limit", "default dense", "inputs that were given", "T.vectorized", "ret"):
        assert part in output
    assert name in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile m.onnx --threads 0", "threads must be from 1"),
        ("compile m.onnx --shape y=1,30", "no input 'y'. It has: x"),
        ("compile m.onnx --shape x=1,2,3", "has 2 dimensions"),
        ("compile m.onnx --shape x=1,-3", "Bad --shape"),
        ("compile m.onnx --shape 1,30 -o m.onnx", "the model itself"),
        ("compile m.onnx --shape 1,30 -o no/m.so", "folder that exists"),
        ("compile m.onnx --shape 1,30 --target z80", "Unknown target"),
        ("profile m.onnx -o m.onnx", "is the model itself"),
        ("bench m.onnx --shape n,30", "needs a size"),
        ("compile absent.onnx", "Cannot read absent.onnx"),
        ("compile text.onnx", "text.onnx is not an ONNX model"),
        ("compile empty.onnx", "empty.onnx is not an ONNX model"),
        ("compile odd.onnx", "Frobnicate"),
        ("show absent", "absent does not exist"),
        ("prune absent --keep 0", "at least 1"),
    ],
)
def test_a_mistake_is_one_line(schedlib, model, tmp_path, arguments, message):
    (tmp_path / "text.onnx").write_text("This is no model.")
    (tmp_path / "empty.onnx").touch()
    n = Net(3)
    onnx.save(n.model(n("Frobnicate", "x")), tmp_path / "odd.onnx")
    (line,) = schedlib(*arguments.split(), status=1).splitlines()
    assert message in line


def test_show_merge_and_prune(schedlib):
    store("a", matmul(20, 30, 40), {1: 3e-3, 2: 1e-3, 3: None}, name="dense\x1b[31m")
    store("b", matmul(9, 9, 9), {1: 1e-6})
    assert "Added 4" in schedlib("merge", "a", "b", "-o", "all")
    table = schedlib("show", "all", "--trace")
    for part in ("dense\\x1b[31m", "1 ms", "3.00×", "3 (1 failed)", "tile_m=2", "sch.split("):
        assert part in table
    assert "Removed 2" in schedlib("prune", "all", "--keep", 1)
    rows = json.loads(schedlib("show", "all", "--json"))
    assert [(row["seconds"], row["trials"]) for row in rows] == [(1e-3, 1), (1e-6, 1)]


def test_doctor(schedlib):
    output = schedlib("doctor", "--rpc-tracker", f"127.0.0.1:{free_port()}")
    for part in ("apache-tvm-ffi", "-mcpu=", "threads", "C compiler", "GPU", "No RPC tracker"):
        assert part in output


@pytest.mark.long
def test_demo(schedlib):
    output = schedlib("demo", "--time-budget", 12)
    for part in ("unscheduled", "built-in", "tune, own", "load_tuning", "All answers match"):
        assert part in output


@pytest.mark.long
def test_the_quantizers_modes(schedlib, model):
    np.savez("data.npz", x=np.random.default_rng(0).standard_normal((2, 30), np.float32))
    weights = ("--quantize", "weights", "--nbit-weight", 4, "--group-size", 16)
    assert "Error of the outputs" in schedlib(
        "compile", "m.onnx", *weights, "--calibration", "data.npz"
    )
    assert "matches no layer" in schedlib(
        "compile", "m.onnx", "--quantize", "dynamic", "--skip", "a", status=1
    )
    assert "--smoothing needs --quantize" in schedlib(
        "compile", "m.onnx", "--smoothing", 0.5, status=1
    )
