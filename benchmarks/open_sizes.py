"""One dense layer with an open count of rows, against the static default at each count."""

import argparse
import time
from functools import partial
from statistics import median

import common
import numpy as np
import tvm
from tvm import relax, tirx

import schedlib
from schedlib.cli.timing import speed_ratio

# (N, K, layout). With "weights", B is a model's constant, and is packed ahead.
SHAPES = [
    *[(n, k, "weights") for n, k in ((384, 384), (768, 768), (3072, 768), (768, 3072))],
    *[(n, k, layout) for layout in ("NN", "NT") for n, k in ((768, 768), (1000, 2048))],
]


def build(m, weights, layout):
    """A function from an input to (what to time, its result)."""
    k, n = weights.shape
    if layout == "weights":
        builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((m, k), "float32"))
        with builder.function("main", [x]):
            builder.emit_func_output(builder.emit(relax.op.matmul(x, relax.const(weights))))
        main = relax.VirtualMachine(schedlib.compile(builder.get()), tvm.cpu())["main"]
        return lambda x: (partial(main, x), main(x))
    kernel = schedlib.compile(common.matmul(m, n, k, layout)).jit()["main"]
    b = tvm.runtime.tensor(weights if layout == "NN" else np.ascontiguousarray(weights.T))

    def on(x):
        kernel(x, b, c := tvm.runtime.empty((x.shape[0], n)))
        return partial(kernel, x, b, c), c

    return on


def measure(n, k, layout, options):
    random = np.random.default_rng(0)
    weights, start = random.standard_normal((k, n), np.float32), time.perf_counter()
    symbolic = build(tirx.Var("m", "int64"), weights, layout)
    row = {"shape": f"m×{n}×{k} {layout}", "compile seconds": time.perf_counter() - start}
    for m in options.rows:
        x, runs = random.standard_normal((m, k), np.float32), {}
        for name, built in {"open": symbolic, "static": build(m, weights, layout)}.items():
            runs[name], result = built(tvm.runtime.tensor(x))
            np.testing.assert_allclose(result.numpy(), x @ weights, atol=1e-5 * k)
        times = common.in_short_turns(runs, options.seconds)
        row[f"static µs at {m}"] = 1e6 * median(times["static"])
        row[f"at {m}"] = speed_ratio(times, "open", "static")
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 512])
    parser.add_argument("--seconds", type=float, default=1, help="for each shape and count")
    parser.add_argument("--name", default="open-sizes", help="of the results file")
    options = parser.parse_args()
    rows = [measure(*shape, options) for shape in SHAPES]
    common.report(options.name, rows, [f"at {m}" for m in options.rows])
