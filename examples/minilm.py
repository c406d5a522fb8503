"""Tune MiniLM, reload it in a new process, and compare it with ONNX Runtime and stock TVM.

Needs the `bench` extra, and downloads Xenova/all-MiniLM-L6-v2 (90 MB).
"""

import argparse
import subprocess
import sys
import timeit

import numpy as np
import onnx
import onnxruntime
import tvm
from huggingface_hub import hf_hub_download
from tvm.relax.frontend.onnx import from_onnx

import schedlib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--time-budget", type=float, default=60)
parser.add_argument("--work-dir", default="work_dirs/minilm")
parser.add_argument("--load-only", action="store_true")
options = parser.parse_args()

path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
inputs = {
    "input_ids": np.random.default_rng(0).integers(0, 30000, (1, 128)),
    "attention_mask": np.ones((1, 128), "int64"),
    "token_type_ids": np.zeros((1, 128), "int64"),
}
mod = from_onnx(onnx.load(path), {name: [1, 128] for name in inputs})
target = schedlib.resolve_target()

if not options.load_only:
    schedlib.tune(mod, target, work_dir=options.work_dir, time_budget=options.time_budget)
    sys.exit(
        subprocess.call([sys.executable, __file__, "--load-only", "--work-dir", options.work_dir])
    )

tuned = schedlib.load_tuning(mod, options.work_dir, target=target)
print(schedlib.explain(tuned))
tensors = [tvm.runtime.tensor(values) for values in inputs.values()]
(wanted,) = onnxruntime.InferenceSession(path).run(None, inputs)
seconds = {}
for name, version, repeat in (("schedlib", tuned, 30), ("stock TVM", mod, 2)):
    vm = tvm.relax.VirtualMachine(tvm.compile(version, target), tvm.cpu())
    error = np.abs(vm["main"](*tensors).numpy() - wanted).max()
    seconds[name] = np.median(
        timeit.repeat(lambda vm=vm: vm["main"](*tensors), number=1, repeat=repeat)
    )
    print(f"{name}: {seconds[name] * 1e3:.1f} ms, within {error:.1e} of ONNX Runtime")
    assert error < 1e-4
print(f"{seconds['stock TVM'] / seconds['schedlib']:.0f}× faster than stock TVM")
