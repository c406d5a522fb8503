"""How fast this machine can multiply and read, as measured now."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import tvm
from tvm import te
from tvm.target import Target

from schedlib.analysis.ir import dtype_of
from schedlib.base.environment import thread_count
from schedlib.base.options import Options
from schedlib.intrinsics.micro_kernels import best_input_type
from schedlib.pipeline.fallbacks import finish_or_fall_back
from schedlib.profiling.work import Work
from schedlib.rules.recipe import new_schedule
from schedlib.runtime.threads import run_on
from schedlib.target.cpu import FLOAT_BYTES, cpu_of
from schedlib.target.microarchitectures import KIB, MIB
from schedlib.tuning.peak import peak_product
from schedlib.tuning.samples import shape_at

Limit = Literal["compute", "memory"]
_SECONDS, _FEWEST_RUNS = 0.05, 3
_SUMS = 8  # vectors of them, so that no load waits for an addition
_FEWEST_BYTES, _BYTES_IN_A_RUN = 8 * KIB, 32 * MIB  # for each core
_best_so_far: dict[object, float] = {}


class Limits:
    """`weights` are the bytes of constants that pass through the caches in one run of a model."""

    def __init__(self, target: Target, weights: int):
        self.target, self._weights = target, weights
        self.peaks: dict[str, float] = {}  # operations a second, by the type of number
        self.bandwidths: dict[int, float] = {}  # bytes a second, by the bytes that are read over

    def least_seconds(self, calls: Sequence[Work]) -> tuple[Limit, float]:
        """Which limit holds some calls back the more, and how long it alone would make them."""
        compute = sum(call.flops / self._peak(call.number_type) for call in calls)
        memory = sum(map(self._reading_seconds, calls))
        return ("compute", compute) if compute > memory else ("memory", memory)

    def _reading_seconds(self, call: Work) -> float:
        """A weight was last read a whole run ago. The rest may be in any cache that holds it."""
        seconds = (call.bytes - call.constant_bytes) / self._bandwidth(call.bytes)
        return seconds + call.constant_bytes / self._bandwidth(max(self._weights, call.bytes))

    def _peak(self, number_type: str) -> float:
        if number_type not in self.peaks:
            self.peaks[number_type] = _peak(str(self.target), number_type)
        return self.peaks[number_type]

    def _bandwidth(self, footprint: int) -> float:
        """Of the power of two below, which is at least as fast."""
        cpu = cpu_of(self.target)
        beyond_caches = 4 * (cpu.chip.l3_bytes + cpu.cores * cpu.chip.l2_bytes)
        size = max(min(footprint, beyond_caches), cpu.cores * _FEWEST_BYTES)
        size = 2 ** int(math.log2(size))
        if size not in self.bandwidths:
            self.bandwidths[size] = _bandwidth(str(self.target), size)
        return self.bandwidths[size]


def _peak(target_json: str, number_type: str) -> float:
    call, multiply_adds = _multiplier(target_json, number_type)
    return 2 * multiply_adds / _best_seconds(call, (target_json, number_type))


@cache
def _multiplier(target_json: str, number_type: str) -> tuple[Callable[[], object], int]:
    target = Target(target_json)
    types = {
        "int8": (best_input_type(cpu_of(target)) or "int8", "int8", "int32"),
        "bfloat16": ("bfloat16", "bfloat16", "float32"),
    }
    product, multiply_adds = peak_product(target, types.get(number_type, (number_type,) * 3))
    func = finish_or_fall_back(product, Options(target, builds=True), False).hoisted.func
    tensors = [tvm.runtime.tensor(np.ones(shape_at(p, {}), dtype_of(p))) for p in func.params]
    kernel = tvm.compile(func, target)["main"]
    return partial(kernel, *tensors), multiply_adds


def _bandwidth(target_json: str, size: int) -> float:
    """Each core sums its own part of so many bytes, over and over."""
    cpu = cpu_of(Target(target_json))
    width = _SUMS * cpu.lanes()
    shape = cpu.cores, max(size // (cpu.cores * width * FLOAT_BYTES), 1), width
    values, sums = (tvm.runtime.tensor(np.ones(s, "float32")) for s in (shape, shape[::2]))
    repeats = max(cpu.cores * _BYTES_IN_A_RUN // size, 1)
    seconds = _best_seconds(
        partial(_reader(target_json), values, sums, repeats), (target_json, size)
    )
    return repeats * math.prod(shape) * FLOAT_BYTES / seconds


@cache
def _reader(target_json: str) -> Any:
    cpu = cpu_of(target := Target(target_json))
    rows, repeats = te.var("rows", "int64"), te.var("repeats", "int64")
    x = te.placeholder((cpu.cores, rows, width := _SUMS * cpu.lanes()))
    repeat, row = te.reduce_axis((0, repeats)), te.reduce_axis((0, rows))
    sums = te.compute((cpu.cores, width), lambda n, j: te.sum(x[n, row, j], [repeat, row]), "sums")
    sch = new_schedule(te.create_prim_func([x, sums, repeats]))
    core, lanes, *depth = sch.get_loops(block := sch.get_sblock("sums"))
    sch.reorder(*depth, lanes)
    sch.vectorize(lanes)
    sch.parallel(core)
    sch.decompose_reduction(block, depth[0])
    return tvm.compile(sch.mod, target)["main"]


def _best_seconds(call: Callable[[], object], key: object) -> float:
    """With earlier profiles' too, since other work on the machine can only slow it."""

    def best() -> float:
        times: list[float] = []
        while len(times) < _FEWEST_RUNS or sum(times) < _SECONDS:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return min(times)

    _best_so_far[key] = min(run_on(thread_count(), best), _best_so_far.get(key, math.inf))
    return _best_so_far[key]
