"""The tuner beside stock MetaSchedule, and its XGBoost model beside random search."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median
from unittest import mock

import common
import numpy as np
import psutil
import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

import schedlib
from schedlib.cli.timing import speed_ratio
from schedlib.database.work_dir import WorkDir
from schedlib.tuning.search import BATCH, KnobSearch, Proposal

TARGET = schedlib.resolve_target()
STOCK_SECONDS, OUR_SECONDS = 600, 30


def convolution():
    image, weights = te.placeholder((1, 56, 56, 64)), te.placeholder((3, 3, 64, 64))
    return te.create_prim_func([image, weights, topi.nn.conv2d_nhwc(image, weights, 1, 1, 1)])


# name: (function, how many of its parameters are outputs)
FUNCTIONS = {
    "dense 512³": (common.matmul(512, 512, 512), 1),
    "conv 3×3, 56×56×64": (convolution(), 1),
    "PFP dense 256×784→100": (common.pfp_dense(256, 784, 100), 2),
}


def tune_stock(name, folder):
    """Until its space runs out. The time-out is raised, since the builder's imports use it up."""
    builder = ms.builder.LocalBuilder(timeout_sec=300)
    ms.tune_tir(FUNCTIONS[name][0], TARGET, folder, 10**6, builder=builder, seed=1)


def tune_stock_for(seconds, name, folder):
    code = "import sys, search; search.tune_stock(*sys.argv[1:])"
    process = psutil.Popen(
        [sys.executable, "-c", code, name, folder.resolve()],
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        if status := process.wait(seconds):
            raise RuntimeError(f"Stock MetaSchedule failed, with status {status}")
    except psutil.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def time_checked(name, mods):
    """Rounds of times for some builds of a function, which must all give the same answers."""
    func, outputs = FUNCTIONS[name]
    tensors, rivals, answers = common.random_tensors(func), {}, []
    for version, mod in mods.items():
        kernel = tvm.compile(mod, TARGET)["main"]
        for tensor in tensors[-outputs:]:
            tensor.copyfrom(np.full(tensor.shape, np.nan, "float32"))
        kernel(*tensors)
        answers.append([tensor.numpy() for tensor in tensors[-outputs:]])
        np.testing.assert_allclose(answers[-1], answers[0], atol=0.02, equal_nan=False)
        rivals[version] = lambda kernel=kernel: kernel(*tensors)
    return common.in_short_turns(rivals, 6)


def against_stock(name, options):
    func, folder = FUNCTIONS[name][0], Path(options.work_dir, name)
    if not folder.exists():
        tune_stock_for(STOCK_SECONDS, name, folder)
    database = ms.database.JSONDatabase(work_dir=str(folder))
    mods = {"stock": ms.tir_integration.compile_tir(database, func, TARGET).mod}
    mods["untuned"] = schedlib.apply_schedule(func, target=TARGET)
    with tempfile.TemporaryDirectory() as ours:
        mods["tuned"] = schedlib.tune(func, TARGET, work_dir=ours, time_budget=OUR_SECONDS, seed=0)
    times = time_checked(name, mods)
    return {
        "function": name,
        "stock trials": len(database),
        "stock µs": 1e6 * median(times["stock"]),
        **{version: speed_ratio(times, version, "stock") for version in ("untuned", "tuned")},
    }


def with_our_parts(name, options):
    """`ms.tune_tir` with our space, builder and runner, against `tune` with as many trials."""
    import tvm.s_tir.tensor_intrin  # noqa: F401 - TVM's own 25 s are not counted.

    func, space = FUNCTIONS[name][0], schedlib.space(target=TARGET)
    with tempfile.TemporaryDirectory() as stock, tempfile.TemporaryDirectory() as ours:
        start, parts = (
            time.perf_counter(),
            {"builder": schedlib.builder(), "runner": schedlib.runner()},
        )
        ms.tune_tir(
            func, TARGET, stock, options.trials, space=space, seed=options.seed + 1, **parts
        )
        row = {"function": name, "seconds": time.perf_counter() - start}
        mods = {"stock": schedlib.load_tuning(func, stock, target=TARGET, strict=True)}
        mods["tune"] = schedlib.tune(
            func, TARGET, work_dir=ours, max_trials=options.trials, seed=options.seed
        )
    return row | {"against tune": speed_ratio(time_checked(name, mods), "stock", "tune")}


class RandomSearch:
    """Draws from the same space, with the same odds and limits, and learns nothing."""

    def __init__(self, space, _target, seed):
        self._space, self._chance = space, random.Random(seed)

    def propose(self):
        draws = (self._draw() for _ in range(100 * BATCH))
        return [Proposal(values) for values in draws if self._space.allow(values)][:BATCH]

    def learn(self, results):
        pass

    def _draw(self):
        return {
            knob.name: self._chance.choices(knob.candidates, knob.odds(knob.default))[0]
            for knob in self._space.knobs
        }


def against_random(name, options):
    """Speeds over the default's: of each search's winner, and of its later candidates."""
    func, winners, later = FUNCTIONS[name][0], {}, {}
    for label, search in {"XGBoost": KnobSearch, "random": RandomSearch}.items():
        with tempfile.TemporaryDirectory() as folder:
            with mock.patch("schedlib.tuning.task.KnobSearch", search):
                winners[label] = schedlib.tune(
                    func, TARGET, work_dir=folder, max_trials=options.trials, seed=options.seed
                )
            with WorkDir(folder) as work_dir:
                default, *others = (record.seconds for record in work_dir.records())
        later[label] = geometric_mean(default / t for t in others[len(others) // 2 :] if t)
    times = time_checked(name, {"default": schedlib.apply_schedule(func, target=TARGET), **winners})
    return {
        "function": name,
        **{f"{label} winner": speed_ratio(times, label, "default") for label in winners},
        **{f"{label} second half": speed for label, speed in later.items()},
    }


COMPARISONS = {"stock": against_stock, "parts": with_our_parts, "random": against_random}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=COMPARISONS)
    parser.add_argument(
        "--work-dir", default="work_dirs/benchmark-stock", help="stock results there are reused"
    )
    parser.add_argument("--trials", type=int, default=64, help="for each side")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    compare = COMPARISONS[options.peer]
    rows = [compare(name, options) for name in options.only or FUNCTIONS]
    common.report(f"search-{options.peer}", rows)
