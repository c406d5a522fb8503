"""ONNX Runtime's quantized operators, and products with weights in groups."""

from typing import Any

import numpy as np
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.extents import is_fixed
from schedlib.frontends.onnx.converters.windows import windows_of
from schedlib.frontends.onnx.node import Node, microsoft
from schedlib.frontends.operators.pools import pads
from schedlib.graph.grouped import GroupedWeights, grouped_matmul
from schedlib.graph.rewriter import constant

_INT8_INPUTS = 4  # the `accuracy_level` that allows them


def _real(node: Node, position: int, axis: int = 1) -> Any:
    """An input that is followed by its scale and zero point."""
    return node.apply("DequantizeLinear", *(node[position + i] for i in range(3)), axis=axis)


def _stored(node: Node, real: Any, position: int, dtype: str) -> Any:
    zero = node[position + 1] if node.has(position + 1) else node.number(0, dtype)
    return node.apply("QuantizeLinear", real, node[position], zero)


@microsoft("QLinearAdd QLinearMul QLinearLeakyRelu QLinearSigmoid")
@microsoft("QLinearAveragePool QLinearGlobalAveragePool")
def _in_float(node: Node) -> Any:
    """Each input is followed by its scale and zero point, and the result's come last."""
    operator = node.proto.op_type.removeprefix("QLinear")
    count, is_last = 1 + (operator in ("Add", "Mul")), node.get("channels_last", 0)
    inputs = [_real(node, 3 * i) for i in range(count)]
    rank, own = len(node.shape()), set(node.attributes) - {"channels_last"}
    if is_last:
        inputs = [op.permute_dims(inputs[0], [0, rank - 1, *range(1, rank - 1)])]
    settings = {name: node.get(name) for name in own}
    if settings.get("ceil_mode") and settings.get("count_include_pad"):
        # Unlike `AveragePool`, it counts what hangs over the end too.
        windows = windows_of(node, node.shape_of(inputs[0])[2:], node.get("kernel_shape"))
        if not is_fixed([w.extent for w in windows]):
            raise SchedlibError("ceil_mode with count_include_pad needs an image of a fixed size")
        if (whole := pads([w.overhung() for w in windows])) != pads(windows):
            settings |= {"pads": whole, "ceil_mode": 0, "auto_pad": "NOTSET"}
    real = node.apply(operator, *inputs, **settings)
    real = op.permute_dims(real, [0, *range(2, rank), 1]) if is_last else real
    return _stored(node, real, 3 * count, node.dtype())


@microsoft("QLinearSoftmax")
def _softmax(node: Node) -> Any:
    shape, axis = node.shape(), node.axis(node.get("axis", -1))
    if node.count("opset") < 13 and axis != len(shape) - 1:
        raise SchedlibError("before opset 13, only the last axis is supported")
    return _stored(node, node.apply("Softmax", _real(node, 0), axis=axis), 3, node.dtype())


@microsoft("QLinearConcat")
def _concat(node: Node) -> Any:
    parts = [_real(node, position) for position in range(2, len(node.values), 3)]
    return _stored(node, node.apply("Concat", *parts, axis=node.get("axis")), 0, node.dtype(2))


@microsoft("QGemm")
def _gemm(node: Node) -> Any:
    turns = {name: node.get(name, 0) for name in ("transA", "transB")}
    real = node.apply("Gemm", _real(node, 0), _real(node, 3, axis=1 - turns["transB"]), **turns)
    if node.has(6):
        real = node.apply("Add", real, op.astype(node[6], "float32") * (node[1] * node[4]))
    real = real if (alpha := node.get("alpha", 1)) == 1 else real * node.number(alpha, "float32")
    return _stored(node, real, 7, node.dtype()) if node.has(7) else real


def _scaled_product(node: Node, left: Any, right: Any, bias: Any) -> Any:
    """Each side is (integers, scale, zero point)."""
    sums = node.apply("MatMulInteger", left[0], right[0], left[2], right[2])
    real = node.apply("Mul", op.astype(sums, str(left[1].ty.dtype)), left[1] * right[1])
    return real if bias is None else node.apply("Add", real, bias)


@microsoft("MatMulIntegerToFloat")
def _matmul_integer_to_float(node: Node) -> Any:
    return _scaled_product(
        node, [node[i] for i in (0, 2, 4)], [node[i] for i in (1, 3, 5)], node[6]
    )


@microsoft("DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(node: Node) -> Any:
    left = node.apply_all("DynamicQuantizeLinear", 3, node[0])
    return _scaled_product(node, left, [node[i] for i in (1, 2, 3)], node[4])


@microsoft("MatMulNBits")
def _matmul_n_bits(node: Node) -> Any:
    depth, columns, group = (node.count(name) for name in ("K", "N", "block_size"))
    bits, groups = node.choice("bits", 4, 8, 2), -(-depth // group)
    codes, scales, zeros = (constant(node[i]) if node.has(i) else None for i in (1, 2, 3))
    if codes is None or scales is None or (node.has(3) and zeros is None):
        raise SchedlibError("its weights, scales and zero points must be constants")
    if node.has(4):
        raise SchedlibError("its input 'g_idx' is not supported")
    if zeros is not None and zeros.dtype != "uint8":
        raise SchedlibError("its zero points must be integers")

    def unpacked(packed: np.ndarray, count: int) -> np.ndarray:
        fields = packed.reshape(columns, -1, 1) >> np.arange(0, 8, bits, dtype="uint8")
        return (fields & 2**bits - 1).reshape(columns, -1)[:, :count].T

    zeros = (
        np.full((groups, columns), 2 ** (bits - 1), "uint8")
        if zeros is None
        else unpacked(zeros, groups)
    )
    scales = scales.reshape(columns, groups).T
    weights = GroupedWeights(unpacked(codes, depth), scales, zeros, max(bits, 4), group)
    node.extents.assume_equal(node.shape()[-1], depth)
    rounds_inputs = node.get("accuracy_level", 0) == _INT8_INPUTS
    result = grouped_matmul(node.builder, node[0], weights, rounds_inputs)
    return result + node[5] if node.has(5) else result
