"""What every benchmark shares. Import it first: it sets the peers' threads before they load."""

import os

# Set for old builds on some machines, these would hold a current OpenBLAS back.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)

import argparse
import json
import platform
import tempfile
import time
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import threadpoolctl
import tvm
from tvm import te

import schedlib
from schedlib import ops
from schedlib.base.environment import read_setting, thread_count
from schedlib.base.text import format_table
from schedlib.target.resolve import target_key

threadpoolctl.threadpool_limits(thread_count())
PEERS = ("apache-tvm", "onnxruntime", "numpy")
RESULTS = Path(__file__).with_name("results")

# (M, N, K, layout). "NT" stores B as [N, K], as a linear layer does; "TN" stores A as [K, M].
DENSE_SHAPES = [
    *[(n, n, n, "NN") for n in (64, 128, 256, 512, 1024, 2048)],
    (1024, 1024, 1024, "NT"),
    (512, 512, 512, "TN"),
    (128, 384, 384, "NN"),
    (128, 1536, 384, "NT"),
    (512, 768, 3072, "NN"),
    (1, 1000, 2048, "NT"),
    (1, 4096, 1024, "NN"),
    (10, 100, 784, "NT"),
    (10, 1024, 1024, "NN"),
    (2048, 8, 512, "NN"),
    (4096, 1, 1024, "NN"),
    (127, 131, 137, "NN"),
    (509, 521, 523, "NN"),
    (1021, 1031, 1033, "NT"),
]


def matmul(m, n, k, layout="NN", dtypes=("float32",) * 3):
    a = te.placeholder((m, k) if layout[0] == "N" else (k, m), dtypes[0], "A")
    b = te.placeholder((k, n) if layout[1] == "N" else (n, k), dtypes[1], "B")
    r = te.reduce_axis((0, k), "k")

    def element(i, j):
        left = a[i, r] if layout[0] == "N" else a[r, i]
        right = b[r, j] if layout[1] == "N" else b[j, r]
        return te.sum(left.astype(dtypes[2]) * right.astype(dtypes[2]), r)

    return te.create_prim_func([a, b, te.compute((m, n), element, "C")])


def pfp_dense(batch, ins, outs):
    tensors = [te.placeholder(shape) for shape in [(batch, ins)] * 2 + [(outs, ins)] * 2]
    y = ops.pfp_dense(ops.MeanSecondMoment(*tensors[:2]), ops.MeanSecondMoment(*tensors[2:]))
    return te.create_prim_func([*tensors, y.mean, y.variance])


def random_tensors(func, device=None):
    random = np.random.default_rng(0)

    def draw(param):
        shape, dtype = [int(n) for n in param.ty.shape], str(param.ty.dtype)
        if "int" not in dtype:
            return random.standard_normal(shape).astype(dtype)
        return random.integers(0, 256, shape).astype(dtype)

    return [tvm.runtime.tensor(draw(param), device) for param in func.params]


def in_short_turns(runs, seconds):
    """A shared core's speed changes within milliseconds. These rivals share one pool of threads."""
    times, order, stop = {name: [] for name in runs}, list(runs), time.perf_counter() + seconds
    while time.perf_counter() < stop:
        order.reverse()
        for name in order:
            runs[name]()
            start, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < 0.002 or not calls:
                runs[name]()
                calls += 1
            times[name].append(elapsed / calls)
    return times


def onnx_session(model, threads=None):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads or thread_count(), 3
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])


def machine(target=None):
    lines = read_setting("/proc/cpuinfo").splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    blas = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    blas.sort(key=lambda pool: "numpy" not in pool["filepath"])  # SciPy brings its own.
    return {
        "cpu": names[0] if names else platform.processor(),
        "target": target_key(schedlib.resolve_target(target)),
        "threads": thread_count(),
        "blas": " ".join(
            str(blas[0].get(key)) for key in ("internal_api", "version", "architecture")
        ),
        **{p.name: p.version for p in metadata.distributions() if p.name in PEERS},
    }


def run_chosen_part(description, *parts):
    """(its name, its rows), of the part that the command line names."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("part", choices=by_name)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--keep", metavar="FOLDER", help="for the exports, which are reused")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return options.part, list(by_name[options.part](options.keep or scratch, options.only))


def report(name, rows, means=(), target=None, **facts):
    """Print the rows, with the geometric mean and minimum of some columns, and save them."""
    summary = {
        column: {"geometric mean": geometric_mean(values), "minimum": min(values)}
        for column in means
        if (values := [row[column] for row in rows if column in row])
    }
    header = list(dict.fromkeys(column for row in rows for column in row))
    print(
        format_table(header, [[_short(row.get(column, "-")) for column in header] for row in rows])
    )
    for column, figures in summary.items():
        print(f"{column}: " + ", ".join(f"{key} {value:.2f}" for key, value in figures.items()))
    result = {"machine": machine(target) | facts, "summary": summary, "rows": rows}
    print(result["machine"])
    RESULTS.mkdir(exist_ok=True)
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    (RESULTS / f"{name}.json").write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n")


def _short(value):
    if not isinstance(value, float):
        return value
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
