"""Reductions over axes. Over no axes, each still does what it would to one element."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import ir, te, tirx
from tvm.relax import op

from schedlib.frontends.emitter import Emitter, dims, number, replaced, type_of
from schedlib.frontends.extents import Extent, is_fixed
from schedlib.frontends.operators.indexing import cut

_OF_NOTHING = {"sum": 0, "prod": 1, "mean": np.nan, "max": -np.inf, "min": np.inf}


def reduce(
    emit: Emitter, kind: str, x: ir.Expr, axes: Sequence[int], keeps: bool, byte: str = "uint8"
) -> ir.Expr:
    """`kind` is a key of `_OF_NOTHING`. Truth values are reduced as the type `byte`."""
    shape, dtype = dims(x := emit(x)), type_of(x)
    kept = [d for d in range(len(shape)) if keeps or d not in axes]
    result = [1 if d in axes else shape[d] for d in kept]
    if not axes:
        return x
    if any(emit.extents.equal(shape[axis], 0) for axis in axes):
        return emit.broadcast(number(of_nothing(kind, dtype), dtype), result)
    if "float" not in dtype or kind not in ("max", "min"):
        if kind == "max" and not is_fixed([shape[axis] for axis in axes]):
            byte = "uint8"  # Over nothing, a signed one would give -128, which is true.
        x = emit.cast(x, byte) if dtype == "bool" else emit.widened(x)
        return emit.cast(getattr(op, kind)(x, list(axes), keeps), dtype)
    # TVM's starts from the largest finite number, and so never gives an infinity.
    start, pick = tirx.const(_OF_NOTHING[kind], dtype), getattr(tirx, kind)
    reducer = te.comm_reducer(lambda a, b: pick(a, b), lambda _: start)

    def element(index: list[Any], x: Any) -> Any:
        over = {d: te.reduce_axis((0, x.shape[d]), "k") for d in sorted(axes)}
        at = dict(zip(kept, index, strict=True)) | over
        return reducer(x(*(at[d] for d in range(len(shape)))), [*over.values()])

    return emit.compute(result, element, x)


def of_nothing(kind: str, dtype: str) -> Any:
    value = _OF_NOTHING[kind]
    if "float" in dtype or np.isfinite(value):
        return value
    ends = (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return 0 if np.isnan(value) else ends[value > 0]


def log_sum_exp(emit: Emitter, x: ir.Expr, axes: Sequence[int], keeps: bool) -> ir.Expr:
    if not axes or any(emit.extents.equal(dims(x)[axis], 0) for axis in axes):
        return reduce(emit, "max", x, axes, keeps)
    most = number(np.finfo(dtype := type_of(x)).max, dtype)  # An infinite shift would give NaN.
    peak = emit(op.maximum(op.minimum(op.max(x, list(axes), True), most), op.negative(most)))
    result = op.log(op.sum(op.exp(x - peak), list(axes), True)) + peak
    return result if keeps else op.squeeze(result, list(axes))


def scan(kind: str, x: Any, axis: int, exclusive: bool = False, reverse: bool = False) -> Any:
    """`kind` is "cumsum" or "cumprod"."""
    flip = (lambda x: op.flip(x, axis)) if reverse else (lambda x: x)
    return flip(getattr(op, kind)(flip(x), axis, exclusive=exclusive))


def in_order(emit: Emitter, x: ir.Expr, axis: int, descending: bool) -> list[ir.Expr]:
    """The sorted values, and their places. Ties keep their order."""
    order = emit(op.argsort(x, axis, descending, dtype="int64"))
    return [emit(op.gather_elements(x, order, axis=axis)), order]


def ranks(
    emit: Emitter, x: ir.Expr, axis: int, descending: bool, first: Extent, count: Extent
) -> list[ir.Expr]:
    """Some of those."""
    emit.extents.assume_at_most(0, first)
    emit.extents.assume_at_most(first + count, dims(x)[axis])
    shape = replaced(dims(x), axis, count)
    return [
        cut(emit, each, shape, {axis: (first, 1)}) for each in in_order(emit, x, axis, descending)
    ]
