"""The arithmetic that one call of a function does, and the bytes that it cannot help moving."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.ir import bytes_of, dtype_of, find, is_float, is_scheduled
from schedlib.profiling.steps import counted_steps, sizes_in, steps_of
from schedlib.tuning.samples import shape_at


@dataclass(frozen=True)
class Work:
    flops: int  # A multiply-add is two, of integers as of floats.
    bytes: int  # of its arguments: each once, or less of one that it only picks from
    constant_bytes: int  # among those
    number_type: str  # of most of its arithmetic


def work_of(func: tirx.PrimFunc, constants: Collection[int], arguments: Sequence[Any]) -> Work:
    steps = steps_of(func, sizes := sizes_in(func, arguments))
    if not all(step.is_exact for step in steps) and not is_scheduled(func):
        steps = counted_steps(func, arguments)
    touched: Counter[ir.Var] = Counter()
    for step in steps:
        for access in find(step.stmt, (ir.TensorLoad, tirx.BufferStore)):
            is_load = isinstance(access, ir.TensorLoad)
            lanes = (access if is_load else access.value).ty.dtype.lanes
            touched[access.source if is_load else access.buffer] += round(step.times * lanes)
    moved = {
        position: min(math.prod(shape_at(param, sizes)), touched[param]) * bytes_of(dtype_of(param))
        for position, param in enumerate(func.params)
        if tirx.is_buffer_var(param)
    }
    heaviest = max(steps, key=lambda step: step.flops, default=None)
    return Work(
        flops=round(sum(step.flops for step in steps)),
        bytes=sum(moved.values()),
        constant_bytes=sum(moved.get(position, 0) for position in constants),
        number_type=_number_type(heaviest.stmt.value) if heaviest else "float32",
    )


def _number_type(value: ir.Expr) -> str:
    """The kind of multiplier that it could use. Any other type is weighed as float32."""
    for product in find(value, (tirx.Mul, ir.Call)):
        loaded = {dtype_of(load).partition("x")[0] for load in find(product, ir.TensorLoad)}
        if loaded & {"int8", "uint8"} and not is_float(product):
            return "int8"
        if loaded == {"bfloat16"}:
            return "bfloat16"
    is_double = isinstance(value.ty, ir.PrimType) and dtype_of(value).startswith("float64")
    return "float64" if is_double else "float32"
