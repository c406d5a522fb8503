"""Operators on quantized tensors. Their sums are taken in int32, and so are exact."""

from typing import Any

import numpy as np
from tvm import te, tirx
from tvm.relax import op

from schedlib.frontends.onnx.converters.types import checked_type
from schedlib.frontends.onnx.node import Node, converts, microsoft
from schedlib.graph.grouped import GroupedWeights
from schedlib.graph.integers.values import nearest_byte
from schedlib.graph.rewriter import constant


def _spread(node: Node, position: int, rank: int, axis: int) -> Any:
    """A scale or a zero point, so that a vector of them lies along one axis."""
    if len(shape := node.shape(position)) != 1 or rank == 0:
        return node[position] if shape != [1] else node.reshape(node[position], [])
    return node.reshape(node[position], [*shape, *[1] * (rank - 1 - axis % rank)])


def _parameter(node: Node, position: int) -> Any:
    """That of QuantizeLinear or DequantizeLinear: for the tensor, an axis, or blocks along one."""
    shape, axis = node.shape(), node.get("axis", 1)
    if not (block := node.get("block_size", 0)):
        return _spread(node, position, len(shape), axis)
    axis = node.axis(axis)
    return node.compute(
        shape, lambda i, x: x(*i[:axis], i[axis] // block, *i[axis + 1 :]), node[position]
    )


def _saturated(node: Node, real: Any, zero: Any, dtype: str) -> Any:
    rounded = op.astype(op.round(real), "float32")
    shifted = rounded if zero is None else rounded + op.astype(zero, "float32")
    return op.astype(
        op.clip(shifted, *map(float, (np.iinfo(dtype).min, np.iinfo(dtype).max))), dtype
    )


def _suits_tvm(node: Node, *floats: str) -> bool:
    is_whole = node.has(2) or not node.shape(1)
    return is_whole and not node.get("block_size") and {node.dtype(1), *floats} == {"float32"}


@converts("QuantizeLinear")
@microsoft("QuantizeLinear")
def _quantize(node: Node) -> Any:
    code = node.get("output_dtype", 0)
    dtype = checked_type(code) if code else node.dtype(2) if node.has(2) else "uint8"
    precision = checked_type(node.get("precision")) if node.get("precision") else node.dtype(1)
    if _suits_tvm(node, node.dtype(), precision):
        return node.stock(precision=None)
    real = op.astype(node[0], precision) / op.astype(_parameter(node, 1), precision)
    return _saturated(node, real, _parameter(node, 2) if node.has(2) else None, dtype)


@converts("DequantizeLinear")
@microsoft("DequantizeLinear")
def _dequantize(node: Node) -> Any:
    code = node.get("output_dtype", 0)
    dtype = checked_type(code) if code else node.dtype(1)
    if _suits_tvm(node, dtype):
        return node.stock()
    whole = op.astype(node[0], "int32")
    whole = whole - op.astype(_parameter(node, 2), "int32") if node.has(2) else whole
    real = op.astype(whole, "float32") * op.astype(_parameter(node, 1), "float32")
    result = node.builder.emit(op.astype(real, dtype))
    if node.get("block_size") and len(node.shape()) == 2:
        _note_grouped(node, result)
    return result


def _note_grouped(node: Node, result: Any) -> None:
    """A product whose depth is the blocked axis can unpack these weights as it goes."""
    codes, scales = constant(node[0]), constant(node[1])
    zeros = constant(node[2]) if node.has(2) else np.zeros(node.shape(1), "uint8")
    if codes is None or scales is None or zeros is None or codes.itemsize > 1 or not codes.size:
        return
    axis, values = (
        node.axis(node.get("axis", 1)),
        [np.asarray(codes, "int16"), np.asarray(zeros, "int16")],
    )
    low, high = (int(pick([pick(x) for x in values])) for pick in (np.min, np.max))
    bits = 4 if (low >= 0 and high < 16) or (low >= -8 and high < 8) else 8
    codes, zeros = (np.asarray(x + (2 ** (bits - 1) if low < 0 else 0), "uint8") for x in values)
    codes, scales, zeros = (np.moveaxis(x, axis, 0) for x in (codes, scales, zeros))
    node.importer.grouped[result, axis] = GroupedWeights(
        codes, scales, zeros, bits, node.get("block_size")
    )


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> Any:
    """TVM's divides by zero if every value is zero, and the standard's body is forty operators."""
    x, zero = node[0], tirx.const(0, "float32")

    def scale_of(_: Any, low: Any, high: Any) -> Any:
        span = te.max(high(), zero) - te.min(low(), zero)
        return tirx.Select(span == 0, zero + 1, span / 255)

    def zero_of(_: Any, low: Any, scale: Any) -> Any:
        return nearest_byte(-te.min(low(), zero) / scale(), 0, "uint8")

    low, high = (node.builder.emit(extreme(x)) for extreme in (op.min, op.max))
    scale = node.compute([], scale_of, low, high)
    point = node.compute([], zero_of, low, scale)
    return [node.apply("QuantizeLinear", x, scale, point), scale, point]


def _centred(node: Node, position: int, zero: int, axis: int) -> Any:
    whole = op.astype(node[position], "int32")
    if not node.has(zero):
        return whole
    return whole - op.astype(_spread(node, zero, len(node.shape(position)), axis), "int32")


@converts("ConvInteger")
def _integer_convolution(node: Node, kernel: int = 1, kernel_zero: int = 3) -> Any:
    """The arguments are positions of its inputs. Only `QLinearConv` has a ninth, its bias."""
    operands = _centred(node, 0, 2, 1), _centred(node, kernel, kernel_zero, 0), node[8]
    return node.apply("Conv", *operands, **{name: node.get(name) for name in node.attributes})


def _rescaled(node: Node, sums: Any, rows: int, columns: int) -> Any:
    """The scales are inputs 1, 4 and 6, and the result's zero point is input 7."""
    rank = len(node.shape_of(sums))
    left, right, result = (
        op.astype(_spread(node, position, rank, axis), "float32")
        for position, axis in ((1, rows), (4, columns), (6, rows))
    )
    real = op.astype(sums, "float32") * (left * right / result)
    return _saturated(node, real, _spread(node, 7, rank, rows), node.dtype(7))


@converts("QLinearConv")
def _qlinear_conv(node: Node) -> Any:
    return _rescaled(node, _integer_convolution(node, kernel=3, kernel_zero=5), 1, 1)


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Any:
    sums = node.apply("MatMul", _centred(node, 0, 2, -2), _centred(node, 3, 5, -1))
    return _rescaled(node, sums, -2, -1)
