"""The most multiply-adds that a CPU does in a second."""

import math

from tvm import te
from tvm.target import Target

from schedlib.analysis.ir import bytes_of
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.pipeline.outcomes import Outcome, Subject, by_default
from schedlib.rules.registry import builtin_scheduler
from schedlib.schedules.knobs import Values
from schedlib.target.cpu import cpu_of
from schedlib.tuning.harness import Harness, Job
from schedlib.tuning.racing import race
from schedlib.tuning.replay import ReplayWriter
from schedlib.tuning.runners import Run
from schedlib.tuning.workers import CallFailed

_ROWS, _COLUMNS = 96, 192  # Most tiles divide these.
_DEPTH_BYTES, _REPEATS = 256, 64
# It would pack each repeat anew, so it gets a plain product that fits L2.
_FOR_A_MATRIX_UNIT = (192, 384, 1024, 1)
_SECONDS, _TIMEOUT = 1, 60  # long enough to see a shared core at its best


def measure_peak(harness: Harness, target: Target) -> float:
    """Of float32, on the harness's device."""
    product, multiply_adds = peak_product(target, ("float32",) * 3)
    (library,) = harness.build([Job(product.func, product.subject.constants)])
    if isinstance(library, CallFailed):
        raise library
    replay = ReplayWriter().alone({"peak": product.subject}, [{}], 0)
    arguments = ([[("peak", library)]], _SECONDS, False)
    result = harness.run(Run(None, replay, race, arguments, _TIMEOUT))
    return float(multiply_adds / result.times[0][0].min())


def peak_product(target: Target, types: tuple[str, ...]) -> tuple[Outcome, int]:
    """A product for each core, of the types (strip, panel, sum), and their multiply-adds.

    Each tile goes through one short strip and panel many times. So it reads only from L1, and
    waking the threads and storing the sums count for nothing.
    """
    cpu, (left, _, total) = cpu_of(target), types
    units = (k for k in MICRO_KERNELS.values() if k.is_matrix_unit and k.runs_on(cpu))
    if left != total and any(types in unit.types for unit in units):
        return _product(target, types, _FOR_A_MATRIX_UNIT, {})
    depth = _DEPTH_BYTES // bytes_of(left)
    pinned = {"variant": "outer", "packed": True, "prefetch": False, "parallel": cpu.cores > 1}
    pinned |= {"block_m": _ROWS, "block_n": _COLUMNS, "block_k": _REPEATS * depth}
    if left == total:  # 12 or 24 sums hide any core's latency, whatever the cost model believes.
        rows, vectors = (4, 3) if cpu.registers < 32 else (6, 4)
        width = vectors * cpu.lanes(bytes_of(total))
        pinned |= {"instruction": "plain", "tile_m": rows, "tile_n": width}
    return _product(target, types, (_ROWS, _COLUMNS, depth, _REPEATS), pinned)


def _product(
    target: Target, types: tuple[str, ...], sizes: tuple[int, ...], pinned: Values
) -> tuple[Outcome, int]:
    cores, (left, right, total), (rows, columns, depth, repeats) = (
        cpu_of(target).cores,
        types,
        sizes,
    )
    a = te.placeholder((cores, rows, depth), left)
    b = te.placeholder((cores, depth, columns), right)
    k = te.reduce_axis((0, depth))
    summed = [te.reduce_axis((0, repeats)), k] if repeats > 1 else [k]
    c = te.compute(
        (cores, rows, columns),
        lambda n, i, j: te.sum(a[n, i, k].astype(total) * b[n, k, j].astype(total), summed),
    )
    subject = Subject.of(te.create_prim_func([a, b, c]), constants=[1])
    product = by_default(subject, [builtin_scheduler("dense", target)], target, pinned)
    return product, cores * math.prod(sizes)
