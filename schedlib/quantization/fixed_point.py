"""An integer tensor with its scale, and the integer arithmetic that changes that scale."""

from dataclasses import dataclass

import numpy as np
from tvm import ir, relax

from schedlib.graph.rewriter import Graph, as_constant
from schedlib.quantization.simulated import MOVES


@dataclass(frozen=True)
class Scaled:
    """The real value is data × scale. `scale` and `bound` broadcast against the data."""

    data: ir.Expr
    scale: np.ndarray
    bound: np.ndarray  # on the magnitude of the data, whatever the model's input

    @property
    def dtype(self) -> str:
        return str(self.data.ty.dtype)

    @property
    def reach(self) -> np.ndarray:
        return self.bound * self.scale


def integers(values: np.ndarray | float, dtype: str) -> ir.Expr:
    """A constant. One whose values are all equal is a scalar, which TVM writes into the code."""
    array = np.asarray(values)
    is_uniform = (array == array.flat[0]).all()
    return as_constant(np.asarray(array.flat[0] if is_uniform else array).astype(dtype))


def cast(graph: Graph, value: ir.Expr, dtype: str) -> ir.Expr:
    is_right = str(value.ty.dtype) == dtype and not _follows_a_mean(graph, value)
    return value if is_right else graph.emit(relax.op.astype(value, dtype))


def _follows_a_mean(graph: Graph, value: ir.Expr) -> bool:
    """TVM lowers a mean of int32 to an int64, whatever its type says."""
    while moved := graph.producer(value, *MOVES):
        value = moved.args[0]
    return bool(graph.producer(value, "mean"))


def rescale(
    graph: Graph,
    value: Scaled,
    scale: np.ndarray,
    rounding: str = "round",
    round_shift: bool = True,
) -> ir.Expr:
    """The data at another scale, in a type that is wide enough to hold it."""
    ratio = value.scale / scale
    if (ratio == 1).all():
        return value.data
    bound = max(float(np.max(value.bound)), 1)
    exponent = np.log2(ratio)
    if (exponent == np.round(exponent)).all() and np.abs(exponent).max() < 31:
        left, right, multiplier = np.maximum(exponent, 0), np.maximum(-exponent, 0), None
        rounding = "floor" if rounding == "round" and not round_shift else rounding
        largest = bound * 2 ** left.max() + 2 ** right.max()
    else:
        # Bytes times 22 bits fit in 32, which is twice as fast as 64.
        precision = 22 if bound < 256 and ratio.max() < 2**16 else 30
        right = np.clip(precision - np.ceil(exponent.max()), 0, 62)
        left, multiplier = np.zeros(()), np.round(ratio * 2**right)
        largest = bound * multiplier.max() + 2**right
    dtype = "int32" if largest < 2**31 else "int64"
    data = cast(graph, value.data, dtype)
    if multiplier is not None:
        data = graph.emit(relax.op.multiply(data, integers(multiplier, dtype)))
    elif left.any():
        data = graph.emit(relax.op.left_shift(data, integers(left, dtype)))
    if right.any():
        unit = np.left_shift(1, np.int64(right))
        if rounding != "floor":
            bias = unit // 2 if rounding == "round" else unit - 1
            data = graph.emit(relax.op.add(data, integers(bias, dtype)))
        data = graph.emit(relax.op.right_shift(data, integers(right, dtype)))
    return data


def clamp(
    graph: Graph, data: ir.Expr, low: np.ndarray | float | None, high: np.ndarray | float | None
) -> ir.Expr:
    dtype = str(data.ty.dtype)
    data, limits = cast(graph, data, dtype), np.iinfo(dtype)
    for operator, bound in ((relax.op.maximum, low), (relax.op.minimum, high)):
        if bound is not None:
            within = np.clip(np.round(bound), max(limits.min, -(2**62)), min(limits.max, 2**62))
            data = graph.emit(operator(data, integers(within, dtype)))
    return data
