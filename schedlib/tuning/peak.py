"""The most float32 multiply-adds that a device does in a second."""

from tvm import te, topi
from tvm.target import Target

from schedlib.pipeline.outcomes import Subject
from schedlib.rules.recipe import first_fit
from schedlib.rules.registry import builtin_scheduler
from schedlib.schedules.program import function_of
from schedlib.target.cpu import cpu_of
from schedlib.tuning.harness import Harness
from schedlib.tuning.racing import race
from schedlib.tuning.replay import ReplayWriter
from schedlib.tuning.runners import Run
from schedlib.tuning.workers import CallFailed

_ROWS, _DEPTH = 384, 128
_SECONDS, _TIMEOUT = 1, 60  # long enough to see a shared core at its best


def measure_peak(harness: Harness, target: Target) -> float:
    """A product for each core, one tile wide, whose panel stays in L1. No cost model is asked."""
    cpu = cpu_of(target)
    width = cpu.lanes() * (3 if cpu.registers < 32 else 4)
    a, b = te.placeholder((cpu.cores, _ROWS, _DEPTH)), te.placeholder((cpu.cores, _DEPTH, width))
    func = te.create_prim_func([a, b, topi.nn.batch_matmul(a, b, transpose_b=False)])
    pinned = {"variant": "outer", "tile_m": 4, "tile_n": width, "packed": False}
    pinned |= {"block_m": _ROWS, "block_k": _DEPTH, "parallel": cpu.cores > 1}
    run = first_fit([builtin_scheduler("dense", target)], func, target, pinned)
    (library,) = harness.build([(function_of(run.sch), [])])
    if isinstance(library, CallFailed):
        raise library
    replay = ReplayWriter().alone({"peak": Subject.of(func)}, [{}], 0)
    arguments = ([[("peak", library)]], _SECONDS, False)
    result = harness.run(Run(None, replay, race, arguments, _TIMEOUT))
    return float(cpu.cores * _ROWS * _DEPTH * width / result.times[0][0].min())
