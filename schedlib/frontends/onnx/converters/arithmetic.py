"""Elementwise operators and matrix products."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.emitter import wide
from schedlib.frontends.extents import Extent, is_one
from schedlib.frontends.onnx.node import Node, converts
from schedlib.frontends.operators.arithmetic import integer_power, remainder, shift
from schedlib.graph.grouped import grouped_matmul
from schedlib.graph.rewriter import constant, is_constant

_BROADCASTING = """Add And BitwiseAnd BitwiseOr BitwiseXor Div Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mul Or Sub Sum Where Xor"""


def retyped(node: Node, position: int, shape: list[Extent]) -> Any:
    """An input under another spelling of its shape, which has been assumed equal."""
    if all(map(node.extents.equal, node.shape(position), shape)):
        return node[position]
    return node.reshape(node[position], shape)


def _within(shape: list[Extent], common: list[Extent]) -> list[Extent]:
    tail = common[len(common) - len(shape) :]
    return [own if is_one(own) else extent for own, extent in zip(shape, tail, strict=True)]


def aligned(node: Node) -> list[Any]:
    """The inputs, in shapes that TVM can prove to broadcast."""
    if node.get("broadcast") and (axis := node.get("axis")) is not None:  # before opset 7
        ones = [1] * (len(node.shape(0)) - node.axis(axis) - len(node.shape(1)))
        if ones:
            node.values[1] = node.reshape(node[1], node.shape(1) + ones)
    shapes = [node.shape(position) for position in range(len(node.values))]
    common = node.extents.broadcast(shapes)
    return [retyped(node, p, _within(shape, common)) for p, shape in enumerate(shapes)]


def in_float32(convert: Callable[[Node], Any]) -> Callable[[Node], Any]:
    """For a converter that would overflow or fail on 16-bit floats."""

    def widened(node: Node) -> Any:
        if wide(dtype := node.dtype()) == dtype:
            return convert(node)
        node.values = list(map(node.widened, node.tensors()))
        return op.astype(convert(node), dtype)

    return widened


@converts(_BROADCASTING)
def _broadcasting(node: Node) -> Any:
    return node.stock(*aligned(node))


@converts("Equal")
def _equal(node: Node) -> Any:
    """TVM compares truth values as if they were floats, which LLVM refuses."""
    if node.dtype() == "bool":
        return op.logical_not(op.logical_xor(*aligned(node)))
    return _broadcasting(node)


@converts("MatMul")
def _matmul(node: Node) -> Any:
    left, right = node.shape(0), node.shape(1)
    depth = node.extents.common([left[-1], right[-min(len(right), 2)]])
    batch = node.extents.broadcast([left[:-2], right[:-2]])
    left = [*_within(left[:-2], batch), *left[-2:-1], depth]
    right = [*_within(right[:-2], batch), depth, *right[1:][-1:]]
    if weights := node.importer.grouped.get((node[1], 0)):
        return grouped_matmul(node.builder, retyped(node, 0, left), weights, rounds_inputs=False)
    return op.matmul(retyped(node, 0, left), retyped(node, 1, right))


@converts("Gemm")
def _gemm(node: Node) -> Any:
    if (rank := len(node.shape())) > 2 and node.get("transA", 0):
        node.values[0] = node.builder.emit(op.permute_dims(node[0], [*range(rank - 2), -1, -2]))
    left, right, is_turned = node.shape(0), node.shape(1), node.get("transA", 0) and rank == 2
    along = -1 - bool(is_turned), node.get("transB", 0)
    left[along[0]] = right[along[1]] = node.extents.common([left[along[0]], right[along[1]]])
    if "int" in node.dtype() and any(node.get(name, 1) % 1 for name in ("alpha", "beta")):
        raise SchedlibError("alpha and beta must be whole numbers for integer matrices")
    bias = node[2] if node.get("beta", 1) else None
    if not is_turned and (weights := node.importer.grouped.get((node[1], along[1]))):
        result = grouped_matmul(node.builder, retyped(node, 0, left), weights, rounds_inputs=False)
        result = result * node.number(node.get("alpha", 1))
        return result if bias is None else result + bias * node.number(node.get("beta", 1))
    return node.stock(retyped(node, 0, left), retyped(node, 1, right), bias, transA=is_turned)


@converts("Pow")
def _power(node: Node) -> Any:
    base, exponent = aligned(node)
    dtype = node.dtype()
    if "float" in dtype:
        return node.stock(base, exponent if node.dtype(1) == dtype else op.astype(exponent, dtype))
    return integer_power(node, base, exponent)


@converts("Mod")
@in_float32
def _mod(node: Node) -> Any:
    if node.get("fmod", 0) or "float" not in node.dtype():
        return _broadcasting(node)
    return remainder(node, *aligned(node))


@converts("BitShift")
def _bit_shift(node: Node) -> Any:
    data, amount = map(node, aligned(node))
    return shift(data, amount, is_left=node.choice("direction", "LEFT", "RIGHT") == "LEFT")


@converts("IsInf")
def _is_inf(node: Node) -> Any:
    signs = [s for s, name in ((1, "positive"), (-1, "negative")) if node.get(f"detect_{name}", 1)]
    if len(signs) == 2:
        return node.stock()
    return op.equal(node[0], node.number(signs[0] * np.inf if signs else np.nan))


@converts("Expm1 Log1p")
def _near_zero(node: Node) -> Any:
    def element(index: list[Any], data: Any) -> Any:
        x = data(*index).astype("float64")
        if node.name == "log1p":
            return tirx.log1p(x).astype(data.dtype)
        near, far = tirx.tanh(x * 0.5) * (tirx.exp(x) + 1.0), tirx.exp(x) - 1.0
        return tirx.Select(tirx.abs(x) < 1.0, near, far).astype(data.dtype)

    return node.compute(node.shape(), element, node[0])


@converts("Elu Selu ThresholdedRelu")
def _float32_only(node: Node) -> Any:
    """TVM's converter has float32 constants."""
    return node.stock() if node.dtype() == "float32" else None


@converts("Dropout")
def _dropout(node: Node) -> Any:
    is_training = node.fixed("training_mode", 2, [False])[0] or not node.get("is_test", 1)
    if is_training and node.fixed("ratio", 1, [0.5])[0]:
        raise SchedlibError("training_mode drops at random, which is not supported")
    if not node.wants(1):
        return node.stock(node[0])
    dtype = "bool" if node.opset >= 10 else node.dtype()
    return [node[0], op.ones(relax.ShapeExpr(node.shape()), dtype)]


@converts("Ceil Floor Sqrt")
def _of_constants(node: Node) -> Any:
    """A size may pass through a float, as in a scale factor."""
    if not is_constant(node.values[0]):
        return node.stock()
    return node.number(getattr(np, node.proto.op_type.lower())(constant(node.values[0])))
