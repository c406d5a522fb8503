"""Quantized tensors, and arithmetic on their parts that is done at once where they are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from schedlib.analysis.ir import static
from schedlib.graph.rewriter import Graph, as_constant, constant, is_constant, shape_of

BYTES = ("int8", "uint8")
RESHAPES = ("reshape", "squeeze", "expand_dims", "flatten", "nn.batch_flatten")
NO_OFFSET = np.zeros((), "int32")
# Added to a float32, it leaves the nearest integer in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)

Value = Any  # an array where it is known, and a Relax expression otherwise


@dataclass(frozen=True)
class Quantized:
    """(data − zero) · scale, which broadcast together. With no scale, it is an int32."""

    data: Value
    zero: Value = None
    scale: Value = None

    @property
    def is_per_tensor(self) -> bool:
        return is_single(self.zero) and (self.scale is None or is_single(self.scale))


def nearest_byte(steps: ir.Expr, zero: ir.Expr | int, dtype: str) -> ir.Expr:
    """round(steps) + zero, saturated, in four instructions. A tie goes to the even side."""
    origin, limits = int(_ROUNDER.view("int32")), np.iinfo(dtype)
    bits = tirx.reinterpret("int32", steps + tirx.const(float(_ROUNDER), "float32"))
    start = origin - zero  # Clamping first keeps the difference from wrapping round.
    return (te.min(te.max(bits, start + limits.min), start + limits.max) - start).astype(dtype)


def value_of(graph: Graph, value: ir.Expr) -> Value:
    """Through the casts and reshapes that an importer puts on a constant."""
    if is_constant(value):
        return constant(value)
    made, shape = graph.producer(value, "astype", *RESHAPES), shape_of(value)
    if not made or shape is None or not is_known(inner := value_of(graph, made.args[0])):
        return value
    return inner.astype(type_of(value)).reshape([int(extent) for extent in shape])


def apply(graph: Graph, operator: str, left: Value, right: Value) -> Value:
    """ "add", "subtract" or "multiply"."""
    if is_known(left) and is_known(right):
        return np.asarray(getattr(np, operator)(left, right))
    if operator != "multiply" and is_zero(right):
        return left
    # TVM writes a scalar into the code, and then no two layers would share a function.
    rank = min(max(rank_of(left), rank_of(right)), 1)
    operands = [as_constant(ranked(x, rank)) if is_known(x) else x for x in (left, right)]
    return graph.emit(getattr(relax.op, operator)(*operands))


def cast(graph: Graph, value: Value, dtype: str) -> Value:
    if type_of(value) == dtype:
        return value
    return value.astype(dtype) if is_known(value) else graph.emit(relax.op.astype(value, dtype))


def reshaped(graph: Graph, value: Value, shape: Sequence[int]) -> Value:
    if is_known(value):
        return value.reshape(shape)
    return value if rank_of(value) == len(shape) else graph.emit(relax.op.reshape(value, shape))


def expression(value: Value) -> ir.Expr:
    return as_constant(value) if is_known(value) else value


def ranked(array: np.ndarray, rank: int) -> np.ndarray:
    return array.reshape([1] * (rank - array.ndim) + list(array.shape))


def offset(have: str, wanted: str) -> np.ndarray:
    """What is added to a byte and to its zero, to change their sign and nothing else."""
    return np.asarray(np.iinfo(wanted).min - np.iinfo(have).min, "int32")


def is_known(value: Value) -> bool:
    return isinstance(value, np.ndarray)


def is_zero(value: Value) -> bool:
    return is_known(value) and not value.any()


def is_single(value: Value) -> bool:
    shape = value.shape if is_known(value) else map(static, shape_of(value) or [])
    return math.prod(extent or 0 for extent in shape) == 1


def are_equal(left: Value, right: Value) -> bool:
    return is_known(left) and is_known(right) and bool((left == right).all())


def rank_of(value: Value) -> int:
    return int(value.ndim if is_known(value) else value.ty.ndim)


def type_of(value: Value) -> str:
    return str(value.dtype if is_known(value) else getattr(value.ty, "dtype", ""))
