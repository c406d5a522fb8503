"""float32 matrix products beside NumPy's OpenBLAS. Packing is inside the timing."""

import argparse
import time
from statistics import median

import common
import numpy as np
import tvm

import schedlib
from schedlib.cli.timing import speed_ratio, time_in_turns


def measure(shape, options):
    m, n, k, layout = shape
    func, target = common.matmul(*shape), schedlib.resolve_target(options.target)
    start = time.perf_counter()
    mods = {"untuned": schedlib.apply_schedule(func, "dense", target=target)}
    apply_seconds = time.perf_counter() - start

    tensors = common.random_tensors(func)
    a, b = (np.from_dlpack(tensor) for tensor in tensors[:2])  # Both sides read the same memory.
    a, b = a if layout[0] == "N" else a.T, b if layout[1] == "N" else b.T
    wanted = a @ b
    rivals = {"numpy": lambda: np.matmul(a, b, out=wanted)}
    for name, mod in mods.items():
        kernel = tvm.compile(mod, target)["main"]
        tensors[2].copyfrom(np.full((m, n), np.nan, "float32"))
        kernel(*tensors)
        np.testing.assert_allclose(tensors[2].numpy(), wanted, atol=1e-5 * k)
        rivals[name] = lambda kernel=kernel: kernel(*tensors)
    times = time_in_turns(rivals, options.rounds)
    return {
        "shape": f"{m}×{n}×{k} {layout}",
        "OpenBLAS GFLOPS": 2e-9 * m * n * k / median(times["numpy"]),
        **{name: speed_ratio(times, name, "numpy") for name in mods},
        "apply seconds": apply_seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--name", default="dense", help="of the results file")
    options = parser.parse_args()
    rows = [measure(shape, options) for shape in common.DENSE_SHAPES]
    common.report(options.name, rows, ["untuned"], options.target)
