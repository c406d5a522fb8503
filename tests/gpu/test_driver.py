"""The `gpu` extra and a driver are enough. Each test starts a process on an emulated machine."""

import subprocess
import sys

import numpy as np
import pytest
import tvm
from simt.machine import emulated_machine
from support import relax_model
from tvm import relax

import schedlib

pytest.importorskip("cuda.bindings")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return emulated_machine(tmp_path_factory.mktemp("machine"))


def output_of(code, environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(tvm.cuda().exist, reason="a library is left as source only with no GPU")
def test_a_library_of_source_loads_though_tvm_was_imported_first(machine, tmp_path):
    mod = relax_model(relax.op.exp, np.zeros(8, "float32"))
    schedlib.compile(mod, "cuda -arch=sm_90").export_library(path := tmp_path / "model.so")
    code = f"""
import os, tvm
print(tvm.cuda().exist)
import schedlib
print(tvm.cuda().exist, schedlib.load({str(path)!r}).inputs[0].dtype, "site-packages" in os.environ["CUDA_PATH"])
"""
    with_nvrtc = {k: v for k, v in machine.items() if k != "SIMT_EDITS" and "CUDA" not in k}
    assert output_of(code, with_nvrtc).split() == ["False", "True", "float32", "True"]


@pytest.mark.long
def test_tuning_workers_find_the_gpu(machine, tmp_path):
    code = f"""
import schedlib
from gpu_cases import gemm_relu_add
tuned = schedlib.tune(gemm_relu_add(16, 16, 16), "cuda", work_dir={str(tmp_path)!r}, max_trials=2)
print(schedlib.explain(tuned)[0].origin)
"""
    assert output_of(code, machine).split() == ["tuned"]


@pytest.mark.long
def test_doctor_names_what_is_missing(machine, tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    broken = machine | {"LD_LIBRARY_PATH": f"{tmp_path}:{machine['LD_LIBRARY_PATH']}"}
    code = "from schedlib.cli import main; main(['doctor'])"
    assert "none found. Install NVIDIA's driver." in output_of(code, broken)
    without_pips = f"import os; exists = os.path.exists; os.path.exists = lambda p: 'libcudart' not in str(p) and exists(p); {code}"
    assert "none found. Install schedlib with its `gpu` extra." in output_of(without_pips, machine)
    assert "Emulated Hopper, compute 9.0" in output_of(code, machine)
