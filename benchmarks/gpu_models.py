"""Whole models on a GPU beside TVM's dlight, checked against ONNX Runtime on the CPU."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import common
import networks
import numpy as np
import tvm
from tvm import relax

import schedlib
from schedlib.cli.models import relative_error
from schedlib.cli.timing import speed_ratio, time_by_function, time_in_turns
from schedlib.frontends.onnx import load_onnx


def build(path, shape, version, library):
    """dlight gets the model as it is imported, and also as `prepare` leaves it."""
    mod, target = load_onnx(path, shape).mod, schedlib.resolve_target("cuda")
    if version == "schedlib":
        executable = schedlib.compile(mod, target)
    else:
        mod = schedlib.prepare(mod, target) if "prepared" in version else mod
        with target:
            mod = relax.transform.DecomposeOpsForInference()(mod)
            mod = relax.transform.FoldConstant()(mod)
            executable = tvm.compile(mod, target, relax_pipeline=relax.get_default_pipeline(target))
    executable.export_library(library)
    return library


def measure(name, path, shape, libraries, profile):
    model, device = load_onnx(path, shape), tvm.cuda()
    inputs = model.random_inputs()
    if "input_ids" in inputs:
        inputs["input_ids"] = np.random.default_rng(0).integers(0, 30000, model.shapes["input_ids"])
    wanted = common.onnx_session(path).run(None, inputs)[0]
    tensors = [tvm.runtime.tensor(values, device) for values in inputs.values()]

    def runner(library):
        main = relax.VirtualMachine(tvm.runtime.load_module(library), device)["main"]
        return lambda: (main(*tensors), device.sync())[0]

    runs = {version: runner(library) for version, library in libraries.items()}
    errors = {version: relative_error(run().numpy(), wanted) for version, run in runs.items()}
    assert errors["schedlib"] < 1e-4, errors
    times = time_in_turns(runs)
    if profile:
        vm = relax.VirtualMachine(tvm.runtime.load_module(libraries["schedlib"]), device)
        print(sorted(time_by_function(vm, device, tensors).items(), key=lambda item: -item[1][1]))
    row = {"model": name, "ms": 1e3 * median(times["schedlib"]), "error": errors["schedlib"]}
    for peer in [version for version in runs if version != "schedlib"]:
        row[f"against {peer}"] = speed_ratio(times, "schedlib", peer)
        row[f"{peer} is right"] = errors[peer] < 1e-3
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minilm", type=Path, help="its ONNX file, if it cannot be downloaded")
    parser.add_argument("--profile", action="store_true", help="print each function's time")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(mp_context=get_context("spawn")) as pool,
    ):
        minilm = options.minilm or networks.minilm(folder)
        models = {
            "MiniLM 1×128": (minilm, ["1,128"]),
            "MiniLM 8×64": (minilm, ["8,64"]),
            "ResNet-50": (networks.resnet50(folder), []),
        }
        builds = {
            name: {
                version: pool.submit(build, *model, version, f"{folder}/{index} {version}.so")
                for version in ("schedlib", "dlight", "prepared dlight")
            }
            for index, (name, model) in enumerate(models.items())
        }
        built = {
            name: {v: job.result() for v, job in jobs.items()} for name, jobs in builds.items()
        }
        rows = [measure(name, *models[name], built[name], options.profile) for name in models]
    common.report("gpu-models", rows, target="cuda", gpu=tvm.cuda().device_name)
