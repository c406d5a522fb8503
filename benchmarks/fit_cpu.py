"""Fit the cost model to this CPU, and print its row for `schedlib/target/microarchitectures.py`.

Each of a spread of layers is timed on one core with many register tiles. The row's numbers are then
moved, one at a time, until the model's choices lose the least against the fastest tiles. Every
third layer is held out of the fit, to show whether it has learned more than these layers.
"""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import common
import numpy as np
import tvm
from tvm import relax

import schedlib
from schedlib.analysis.contraction import Contraction
from schedlib.api import planned
from schedlib.kernels.dense.costs import TileModel
from schedlib.kernels.dense.rule import RegisterTiles, tiles_of
from schedlib.kernels.dense.variants import Variant
from schedlib.rules.recipe import new_schedule, with_constants
from schedlib.schedules.knobs import Knobs
from schedlib.schedules.program import Program

FITTED = (
    "issue_width",
    "vector_load_cycles",
    "scalar_load_cycles",
    "loop_cycles",
    "conflict_stall",
    "run_cycles",
)
FACTORS = (0.25, 0.5, 0.7, 0.85, 1.15, 1.4, 2, 4)
TILES_OF_A_WIDTH, SECONDS_A_TILE, LEAST_GAIN = 4, 0.06, 1.003
TARGET = schedlib.resolve_target("llvm -num-cores=1")
RANDOM = np.random.default_rng(0)


def conv(side, ins, outs, size=1, stride=1, groups=1):
    def build(x):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        kernel = weights(size, size, ins // groups, outs)
        y = relax.op.nn.conv2d(x, kernel, stride, size // 2, groups=groups, **layouts)
        return relax.op.nn.relu(y + weights(outs))

    return (1, side, side, ins), build


def depthwise(side, channels, size, stride=1):
    return conv(side, channels, channels, size, stride, channels)


def dense(rows, ins, outs):
    return (rows, ins), lambda x: relax.op.matmul(x, weights(ins, outs)) + weights(outs)


def pool(side, channels, size, stride):
    return (1, side, side, channels), lambda x: relax.op.nn.max_pool2d(
        x, size, stride, layout="NHWC"
    )


def weights(*shape):
    return relax.const(RANDOM.standard_normal(shape, "float32"))


LAYERS = {
    f"{make.__name__} {' '.join(map(str, sizes))}": (make, sizes)
    for make, spread in {
        conv: [
            *[(112, 16, 96), (112, 32, 16), (56, 24, 144), (56, 144, 24), (56, 64, 256)],
            *[(28, 192, 32), (28, 40, 240), (14, 64, 384), (14, 576, 96), (14, 112, 672)],
            *[(7, 160, 960), (7, 960, 320), (13, 512, 1000), (55, 128, 16)],
            *[(224, 3, 32, 3, 2), (224, 3, 64, 7, 2), (28, 128, 128, 3, 2), (40, 48, 96, 3, 2)],
        ],
        depthwise: [
            *[(112, 32, 3), (112, 96, 3, 2), (56, 144, 3), (28, 192, 3), (14, 384, 3), (7, 960, 3)],
            *[(56, 144, 5, 2), (28, 240, 5), (14, 672, 5), (28, 192, 7)],
        ],
        dense: [(128, 384, 1536), (197, 768, 768), (10, 1024, 1024), (400, 64, 80), (50, 256, 96)],
        pool: [(112, 64, 3, 2), (28, 256, 2, 2), (20, 256, 5, 1)],
    }.items()
    for sizes in spread
}


def module_of(name):
    make, sizes = LAYERS[name]
    shape, build = make(*sizes)
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(build(x))
        builder.emit_func_output(result)
    return schedlib.prepare(builder.get(), TARGET), shape


def model_of(name):
    (subject,) = planned(module_of(name)[0], TARGET).subjects.values()
    program = Program(new_schedule(with_constants(subject.canonical, subject.constants)), TARGET)
    program.inline()
    return RegisterTiles(program, Contraction.of(program.heaviest), Knobs(TARGET)).models["outer"]


def candidates(model):
    """For each width, the heights that the model likes best, and one of half their height."""
    ranked, found = sorted(tiles_of(model), key=lambda tile: model.rank(*tile)), []
    for width in {n for m, n in ranked if model.rank(m, n) < 1.6 * model.rank(*ranked[0])}:
        heights = [m for m, n in ranked if n == width]
        found += [(m, width) for m in {*heights[: TILES_OF_A_WIDTH - 1], -(-heights[0] // 2)}]
    return sorted(found)


def timed(name):
    """Seconds, by "rows x columns"."""
    (mod, shape), runs = module_of(name), {}
    x = tvm.runtime.tensor(RANDOM.standard_normal(shape, "float32"))
    for m, n in candidates(model_of(name)):
        pinned = {"variant": "outer", "tile_m": m, "tile_n": n}
        built, _ = planned(mod, TARGET, builds=True, pinned=pinned).build()
        main = relax.VirtualMachine(built, tvm.cpu())["main"]
        runs[f"{m}x{n}"] = lambda main=main: main(x)
    times = common.in_short_turns(runs, SECONDS_A_TILE * len(runs))
    typical = [median(each) for each in zip(*times.values(), strict=True)]  # in each round
    return {tile: median(np.divide(own, typical)) * median(typical) for tile, own in times.items()}


def share_of_fastest(model, seconds, chip):
    model = TileModel(Variant(model.view, replace(model.cpu, chip=chip)))
    chosen = min(seconds, key=lambda tile: model.rank(*map(int, tile.split("x"))))
    return min(seconds.values()) / seconds[chosen]


def fitted(chip, layers):
    def merit(chip):
        return geometric_mean(share_of_fastest(*layer, chip) for layer in layers)

    while True:
        moves = [
            replace(chip, **{name: round(getattr(chip, name) * factor, 2)})
            for name in FITTED
            for factor in FACTORS
        ]
        best = max((move for move in moves if move.conflict_stall >= 1), key=merit)
        if merit(best) < LEAST_GAIN * merit(chip):
            return chip
        chip = best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FILE", help="for the times, which are reused")
    options = parser.parse_args()
    os.environ["TVM_NUM_THREADS"] = "1"
    times = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    for name in (name for name in LAYERS if name not in times):
        times[name] = timed(name)
        if options.keep:
            options.keep.write_text(json.dumps(times))
    layers = {name: (model_of(name), times[name]) for name in LAYERS}
    held_out, row = list(LAYERS)[2::3], layers[next(iter(LAYERS))][0].cpu.chip
    new = fitted(row, [layer for name, layer in layers.items() if name not in held_out])
    rows = []
    for name, layer in layers.items():
        shares = {"today": share_of_fastest(*layer, row), "fitted": share_of_fastest(*layer, new)}
        prefix = "held out, " * (name in held_out)
        fastest = min(times[name], key=times[name].get)
        rows.append(
            {"layer": name, "fastest": fastest} | {prefix + k: v for k, v in shares.items()}
        )
    common.report(
        "fit-cpu", rows, ["today", "fitted", "held out, today", "held out, fitted"], TARGET
    )
    changes = [f"{n}={getattr(new, n)}" for n in FITTED if getattr(new, n) != getattr(row, n)]
    print(
        f"Wrap the row of {row.name} as: replace(row, {', '.join(changes)})"
        if changes
        else f"The row of {row.name} fits."
    )
