"""`schedlib demo`: an operator and a schedule of one's own, applied, tuned and reloaded."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

import numpy as np
import tvm
from tvm import s_tir, te, tirx

import schedlib
from schedlib.base.contention import BUSY, Contention
from schedlib.base.errors import SchedlibError
from schedlib.base.text import format_seconds, format_table
from schedlib.cli.timing import time_in_turns
from schedlib.target.resolve import target_key

_QUERIES, _POINTS, _FEATURES = 192, 1536, 96
_TOLERANCE = 1e-5


def manhattan_distances() -> tirx.PrimFunc:
    """From each query to each point. No BLAS has a call for it."""
    queries, points = te.placeholder((_QUERIES, _FEATURES)), te.placeholder((_FEATURES, _POINTS))
    k = te.reduce_axis((0, _FEATURES))
    distances = te.compute(
        (_QUERIES, _POINTS), lambda i, j: te.sum(te.abs(queries[i, k] - points[k, j]), k), "D"
    )
    return te.create_prim_func([queries, points, distances])


def tiled(sch: s_tir.Schedule, knobs: schedlib.Knobs) -> None:
    """A schedule as one first writes it, with sizes that are guesses for no CPU in particular."""
    rows = knobs.size("rows", [1, 2, 3, 4, 6, 8, 12], default=2)
    columns = knobs.size("columns", [8, 16, 32, 48, 64, 128], default=8)
    block = sch.get_sblock("D")
    i, j, k = sch.get_loops(block)
    (io, ii), (jo, ji) = sch.split(i, [None, rows]), sch.split(j, [None, columns])
    sch.reorder(*([jo, io] if knobs.switch("columns_first", False) else [io, jo]), k, ii, ji)
    outermost, tile = sch.get_loops(block)[:2]
    sch.reverse_compute_at(copy := sch.cache_write(block, 0, "local"), tile)
    sch.vectorize(sch.get_loops(copy)[-1])
    sch.unroll(ii)
    sch.vectorize(ji)
    sch.parallel(outermost)
    sch.decompose_reduction(block, k)


def demo(options: argparse.Namespace) -> None:
    func, target = manhattan_distances(), schedlib.resolve_target()
    print(
        f"Manhattan distances from {_QUERIES} queries to {_POINTS} points of {_FEATURES} features, "
        f"for {target_key(target)}\nThe operator and its schedule are in {__file__}"
    )
    mods = {
        "TVM, unscheduled": func,
        "apply_schedule, built-in": schedlib.apply_schedule(func, target=target),
        "apply_schedule, own": schedlib.apply_schedule(func, tiled, target=target),
    }
    with ExitStack() as stack:
        work_dir = options.work_dir or stack.enter_context(tempfile.TemporaryDirectory())
        mods["tune, own"] = schedlib.tune(
            func, target, schedule=tiled, work_dir=work_dir, time_budget=options.time_budget
        )
        mods["load_tuning"] = schedlib.load_tuning(func, work_dir, target=target)
    print("", schedlib.explain(mods["load_tuning"]), "", sep="\n")
    _compare({name: tvm.compile(mod, target)["main"] for name, mod in mods.items()})


def _compare(kernels: dict[str, Callable[..., None]]) -> None:
    random = np.random.default_rng(0)
    queries = random.standard_normal((_QUERIES, _FEATURES), np.float32)
    points = random.standard_normal((_FEATURES, _POINTS), np.float32)

    def with_numpy() -> np.ndarray:
        return np.array([np.abs(query[:, None] - points).sum(axis=0) for query in queries])

    wanted = with_numpy()
    tensors = [tvm.runtime.tensor(array) for array in (queries, points, wanted)]
    for name, kernel in kernels.items():
        tensors[2].copyfrom(np.full_like(wanted, np.nan))
        kernel(*tensors)
        if not np.allclose(tensors[2].numpy(), wanted, rtol=_TOLERANCE):
            raise SchedlibError(f"The answers of {name!r} differ from NumPy's.")

    contention = Contention()
    runs = {name: partial(kernel, *tensors) for name, kernel in kernels.items()}
    times = {n: median(t) for n, t in time_in_turns({"NumPy": with_numpy, **runs}, 5).items()}
    is_busy = contention.share > BUSY
    rows = [
        [name, format_seconds(seconds), "-" if is_busy else f"{times['NumPy'] / seconds:.1f}×"]
        for name, seconds in times.items()
    ]
    print(format_table(["version", "time", "speed against NumPy on one thread"], rows))
    print("\nAll answers match NumPy's.")
    if is_busy:
        print("This machine is busy with other work, so these times do not compare. Try it idle.")
