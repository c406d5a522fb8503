"""What tuning gains over the defaults. Each winner is loaded and timed in a new process."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import common
import networks
import numpy as np
import tvm
from models import runner
from search import convolution

import schedlib
from schedlib.cli.models import relative_error
from schedlib.cli.timing import speed_ratio
from schedlib.frontends.onnx import load_onnx
from schedlib.target import cpu, microarchitectures

MODELS = {
    "ResNet-50": (networks.resnet50, []),
    "MobileNetV2": (networks.mobilenet_v2, []),
    "MiniLM 1×128": (networks.minilm, ["1,128"]),
    "EfficientNet-B0": (networks.efficientnet_b0, []),
    "Darknet": (networks.darknet, []),
    "SqueezeNet": (networks.squeezenet, []),
}
POORLY_STARTED = {
    "dense 512³": lambda: common.matmul(512, 512, 512),
    "dense 128×1536×384 NT": lambda: common.matmul(128, 1536, 384, "NT"),
    "conv 3×3, 56×56×64": convolution,
}
LOADS = 5  # since where the weights happen to lie moves a model by 2%


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def tuning(mod, work_dir, seconds):
    start = time.perf_counter()
    schedlib.tune(mod, work_dir=work_dir, time_budget=seconds, seed=0)
    trials = (Path(work_dir) / "database_tuning_record.json").read_bytes().count(b"\n")
    return {"seconds": time.perf_counter() - start, "trials": trials}


def time_model(path, shape, work_dir, earlier):
    model = load_onnx(path, shape)
    inputs = model.random_inputs()
    if "input_ids" in inputs:
        inputs["input_ids"] = np.random.default_rng(0).integers(0, 30000, model.shapes["input_ids"])
    files = {version: f"{work_dir}/{version}.so" for version in ("default", "tuned")}
    schedlib.compile(model.mod).export_library(files["default"])
    schedlib.compile(model.mod, work_dir=work_dir).export_library(files["tuned"])
    if earlier:
        files["earlier"] = f"{work_dir}/earlier.so"
        command = [sys.executable, "-m", "schedlib", "compile", path, "-o", files["earlier"]]
        command += [f"--shape={each}" for each in shape]
        subprocess.run(command, cwd=earlier, env=os.environ | {"PYTHONPATH": earlier}, check=True)
    wanted, times = common.onnx_session(path).run(None, inputs)[0], {}
    for _ in range(LOADS):
        runs = {v: runner(tvm.runtime.load_module(file), inputs) for v, file in files.items()}
        assert relative_error(runs["tuned"]().numpy(), wanted) < 1e-3
        seconds = max(200 * common.in_short_turns(runs, 0.01)["default"][0], 2)
        for version, rounds in common.in_short_turns(runs, min(seconds, 8)).items():
            times.setdefault(version, []).extend(rounds)
    row = {"default ms": 1e3 * median(times["default"])}
    return row | {f"over {v}": speed_ratio(times, "tuned", v) for v in files if v != "tuned"}


def time_function(make, arguments, work_dirs):
    """The speed of each work dir's winner over today's default."""
    func, target = make(*arguments), schedlib.resolve_target()
    mods = {"default": schedlib.apply_schedule(func, target=target)}
    mods |= {name: schedlib.load_tuning(func, path) for name, path in work_dirs.items()}
    kernels, times = {n: tvm.compile(mod, target)["main"] for n, mod in mods.items()}, {}
    for _ in range(LOADS):
        tensors = common.random_tensors(func)
        runs = {n: lambda k=k, tensors=tensors: k(*tensors) for n, k in kernels.items()}
        for version, rounds in common.in_short_turns(runs, 0.8).items():
            times.setdefault(version, []).extend(rounds)
    return {name: speed_ratio(times, name, "default") for name in work_dirs}


def poorly_started(name):
    return POORLY_STARTED[name]()


def tune_as_another_chip(name, work_dir, seconds):
    """With a Cortex-A53's row of the table, and half of the registers."""
    (chip,) = (row for row in microarchitectures.TABLE if row.name == "Cortex-A53")
    own = cpu._cpu_of
    cpu._cpu_of = lambda text: replace(own(text), chip=chip, registers=own(text).registers // 2)
    schedlib.tune(poorly_started(name), work_dir=f"{work_dir} default", max_trials=1)
    return tuning(poorly_started(name), work_dir, seconds)


def models(folder, options):
    for name in options.only or MODELS:
        network, shape = MODELS[name]
        path, work_dir = str(network(folder)), f"{folder}/{name}"
        row = {"model": name} | tuning(load_onnx(path, shape).mod, work_dir, options.seconds or 120)
        yield row | in_a_new_process(time_model, path, shape, work_dir, options.earlier)


def dense(folder, options):
    for shape in common.DENSE_SHAPES:
        name = "{}×{}×{} {}".format(*shape)
        row = tuning(common.matmul(*shape), work_dir := f"{folder}/{name}", options.seconds or 30)
        speeds = in_a_new_process(time_function, common.matmul, shape, {"over default": work_dir})
        yield {"shape": name} | row | speeds


def poor(folder, options):
    """The best known is the better of our default and of tuning from it."""
    for name in options.only or POORLY_STARTED:
        ours, theirs, seconds = f"{folder}/{name}", f"{folder}/poor {name}", options.seconds or 60
        tuning(poorly_started(name), ours, seconds / 2)
        row = in_a_new_process(tune_as_another_chip, name, theirs, seconds)
        work_dirs = {"ours": ours, "before": f"{theirs} default", "after": theirs}
        speeds = in_a_new_process(time_function, poorly_started, [name], work_dirs)
        best = max(speeds.pop("ours"), 1)
        yield {"function": name} | row | {f"{k}, of the best": v / best for k, v in speeds.items()}


if __name__ == "__main__":
    parts = {"models": models, "dense": dense, "poor": poor}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seconds", type=float, help="for each, instead of the usual")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--earlier", metavar="CHECKOUT", help="also beat its defaults, for models")
    parser.add_argument("--keep", metavar="FOLDER", help="for the work dirs")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for row in parts[options.part](options.keep or scratch, options):
            print(row, flush=True)
            rows.append(row)
    common.report(f"tuned-{options.part}", rows, ["over default", "over earlier"])
