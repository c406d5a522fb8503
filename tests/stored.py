"""Work dirs with made-up times, written through the same code as measured ones."""

from support import HOST, module

import schedlib
from schedlib.analysis.ir import prim_funcs
from schedlib.base import ffi
from schedlib.database.journal import Named
from schedlib.database.records import encode_body
from schedlib.database.work_dir import WorkDir
from schedlib.database.workloads import Workload
from schedlib.rules.recipe import Recipe, first_fit, sign
from schedlib.rules.registry import find_schedulers


def store(path, func, times, target=HOST, name="main"):
    """One record for each {tile_m: seconds}. The first counts as the default."""
    workload = Workload.of(func)
    with WorkDir(path, create=True) as work_dir:
        work_dir.note(Named(workload.digest, name, 1))
        for index, (tile_m, seconds) in enumerate(times.items()):
            rules = find_schedulers("dense", target, {})
            attempt = first_fit(rules, workload.func, target, {"tile_m": tile_m})
            trial = f"{workload.digest}-{tile_m}"
            names = {"workload": workload.digest, "trial": trial}
            sign(attempt.sch, Recipe("dense", attempt.recipe.knobs, default=index == 0, **names))
            body = encode_body(attempt.sch.trace, [seconds] if seconds else [], target, workload)
            work_dir.add_record(workload, body)


def store_as_a_stock_tuner(path, mod):
    """For each function, the first draw from `schedlib.space`, as `tune_relax` would store it."""
    with WorkDir(path, create=True) as work_dir:
        for workload in map(Workload.of, prim_funcs(mod).values()):
            alone = module(main=workload.func)
            context = ffi.tune_context(alone, HOST, schedlib.space(target=HOST), None, 1)
            trace = context.generate_design_space()[0].trace
            work_dir.add_record(workload, encode_body(trace, [1e-3], HOST, workload))
