"""Unmodified transformers with open dimensions: build times, speed, and the cost of being safe.

Needs the `bench` and `torch` extras. Each part is run apart: routes, lengths, compile or overhead.
"""

import common

# isort: split
import argparse
import contextlib
import os
import tempfile
import time
from functools import partial
from statistics import median
from unittest import mock

import numpy as np
import torch
import tvm
from transformer_exports import CHECKED_AT, MODELS, exported
from tvm import relax

import schedlib
from schedlib.base.environment import thread_count
from schedlib.cli.models import relative_error
from schedlib.cli.timing import speed_ratio, time_in_turns
from schedlib.frontends.torch.programs import as_program
from schedlib.torch_backend import backend


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def importer(name, route, options):
    """Reading a .pt2 file stands for PyTorch's export, and is not timed."""
    folder = exported(name, options.cache)
    if route == "onnx":
        return partial(schedlib.from_onnx, folder / "model.onnx")
    return partial(schedlib.from_torch, as_program(folder / "model.pt2", None, None))


def feed(name, batch, length):
    return {key: value.numpy() for key, value in MODELS[name].inputs(batch, length).items()}


def routes(name, options):
    wanted = torch.load(exported(name, options.cache) / "wanted.pt").numpy()
    for route in options.routes:
        mod, importing = timed(importer(name, route, options))
        # Loading is timed too, since that is when LLVM writes the machine code.
        model, building = timed(lambda mod=mod: schedlib.load(schedlib.compile(mod)))
        error = relative_error(model.run(feed(name, *CHECKED_AT))[0], wanted)
        yield {
            "route": route,
            "error": error,
            "import s": importing,
            "total s": importing + building,
        }


def lengths(name, options):
    peer = common.onnx_session(exported(name, options.cache) / "model.onnx")
    for route in options.routes:
        model = schedlib.load(schedlib.compile(importer(name, route, options)()))
        for batch, length in ((b, n) for b in (1, 4) for n in (8, 64, 384)):
            given = feed(name, batch, length)
            rivals = {"ours": partial(model.run, given), "peer": partial(peer.run, None, given)}
            error = relative_error(rivals["ours"]()[0], rivals["peer"]()[0])
            times = time_in_turns(rivals, options.rounds)
            yield {
                "route": route,
                "batch": batch,
                "length": length,
                "error": error,
                "ms": 1e3 * median(times["ours"]),
                "× ONNX Runtime": speed_ratio(times, "ours", "peer"),
            }


def against_inductor(name, options):
    """Inductor's cache starts empty. Its first model also pays for its one-time set-up."""
    model, given = MODELS[name].model(), MODELS[name].inputs(1, 128)
    rivals, seconds = {}, {}
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        wanted = model(**given)[0].numpy()
        torch.compiler.reset()
        for label, chosen in (("ours", backend), ("peer", "inductor")):
            rivals[label] = partial(torch.compile(model, backend=chosen), **given)
            seconds[label] = timed(rivals[label])[1]
        error = relative_error(rivals["ours"]()[0].numpy(), wanted)
        times = time_in_turns(rivals, options.rounds)
    yield {
        "error": error,
        "ms": 1e3 * median(times["ours"]),
        "× Inductor": speed_ratio(times, "ours", "peer"),
        "compile s": seconds["ours"],
        "Inductor's s": seconds["peer"],
        "share of its time": seconds["ours"] / seconds["peer"],
    }


def overhead(name, options):
    """A model's own noise would hide microseconds, so `run` is timed on one that does nothing."""

    def bare(executable, arrays):
        main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        return partial(main, *map(tvm.runtime.tensor, arrays))

    pair = torch.ones(1, 8), torch.ones(1, 8)
    idle = schedlib.compile(schedlib.from_torch(torch.nn.MSELoss(reduction="none"), pair))
    model, arrays = schedlib.load(idle), [x.numpy() for x in pair]
    named = dict(zip((spec.name for spec in model.inputs), arrays, strict=True))
    calls = time_in_turns({"run": partial(model.run, named), "bare": bare(idle, arrays)})

    mod, rivals = importer(name, options.routes[0], options)(), {}
    skipped = mock.patch("schedlib.pipeline.library.with_index_checks", lambda func, _: func)
    for label, context in (("checked", contextlib.nullcontext()), ("unchecked", skipped)):
        with context:
            rivals[label] = bare(schedlib.compile(mod), feed(name, 1, 64).values())
    times = time_in_turns(rivals, 5 * options.rounds)
    yield {
        "run over a bare call, µs": 1e6
        * float(np.median(np.subtract(calls["run"], calls["bare"]))),
        "index checks, %": 100 * (speed_ratio(times, "unchecked", "checked") - 1),
    }


# Each part's function, models, and columns to sum up.
PARTS = {
    "routes": (routes, list(MODELS), ["total s"]),
    "lengths": (lengths, ["distilbert"], ["× ONNX Runtime"]),
    "compile": (against_inductor, ["distilbert", "t5", "vit"], ["× Inductor", "share of its time"]),
    "overhead": (overhead, ["distilbert"], []),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--routes", nargs="+", choices=["torch", "onnx"], default=["torch", "onnx"])
    parser.add_argument("--cache", default="work_dirs/exports", help="a folder for the exports")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    measure, models, means = PARTS[options.part]
    torch.set_num_threads(thread_count())
    rows = []
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for name in options.models or models:
            for row in measure(name, options):
                rows.append({"model": name} | row)
                print(rows[-1], flush=True)
    common.report(f"dynamic_{options.part}", rows, means, torch=torch.__version__)
