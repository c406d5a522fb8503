"""Elementwise operators and matrix products."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx

from schedlib.base.errors import SchedlibError
from schedlib.frontends.onnx.extents import Extent, is_one
from schedlib.frontends.onnx.node import Node
from schedlib.graph.grouped import grouped_matmul
from schedlib.graph.rewriter import constant, is_constant

op = relax.op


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
        if (dtype := node.dtype()) not in ("float16", "bfloat16"):
            return convert(node)
        node.values = [node.builder.emit(op.astype(x, "float32")) for x in node.tensors()]
        return op.astype(convert(node), dtype)

    return widened


def _broadcasting(node: Node) -> Any:
    return node.stock(*aligned(node))


def _equal(node: Node) -> Any:
    """TVM compares truth values as if they were floats, which LLVM refuses."""
    if node.dtype() == "bool":
        return op.logical_not(op.logical_xor(*aligned(node)))
    return _broadcasting(node)


def _matmul(node: Node) -> Any:
    left, right = node.shape(0), node.shape(1)
    depth = node.extents.common([left[-1], right[-min(len(right), 2)]])
    batch = node.extents.broadcast([left[:-2], right[:-2]])
    left = [*_within(left[:-2], batch), *left[-2:-1], depth]
    right = [*_within(right[:-2], batch), depth, *right[1:][-1:]]
    if weights := node.importer.grouped.get((node[1], 0)):
        return grouped_matmul(node.builder, retyped(node, 0, left), weights, rounds_inputs=False)
    return op.matmul(retyped(node, 0, left), retyped(node, 1, right))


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


def _power(node: Node) -> Any:
    base, exponent = aligned(node)
    dtype = node.dtype()
    if "float" in dtype:
        return node.stock(base, exponent if node.dtype(1) == dtype else op.astype(exponent, dtype))
    real = op.power(op.astype(base, "float64"), op.astype(exponent, "float64"))
    if "float" in node.dtype(1):
        return op.astype(real, dtype)
    # By squaring, since a double holds only 53 bits. A negative power is 0, 1 or -1.
    result, square, count = op.ones_like(base), base, op.astype(exponent, "int64")
    for bit in range(6):
        is_set = op.not_equal(
            op.bitwise_and(count, node.number(1 << bit, "int64")), node.number(0, "int64")
        )
        result, square = op.where(is_set, result * square, result), square * square
    is_usual = op.equal(op.right_shift(count, node.number(6, "int64")), node.number(0, "int64"))
    return op.where(is_usual, result, op.astype(real, dtype))


def _mod(node: Node) -> Any:
    left, right = aligned(node)
    if node.get("fmod", 0) or "float" not in node.dtype():
        return node.stock(left, right)
    rest, zero = op.mod(left, right), node.number(0)
    differs = op.logical_xor(op.less(rest, zero), op.less(right, zero))
    signed_zero = op.where(op.less(right, zero), node.number(-0.0), zero)
    return op.where(op.equal(rest, zero), signed_zero, op.where(differs, rest + right, rest))


def _bit_shift(node: Node) -> Any:
    """LLVM leaves a shift by the whole width undefined."""
    data, amount = aligned(node)
    bits, known = 8 * np.dtype(node.dtype()).itemsize, constant(amount)
    if known is not None and ((known >= 0) & (known < bits)).all():
        return node.stock(data, amount)
    last = node.number(bits - 1)
    fits = op.logical_and(op.greater_equal(amount, node.number(0)), op.less_equal(amount, last))
    amount = op.where(fits, amount, last)
    if node.choice("direction", "LEFT", "RIGHT") == "LEFT":
        return op.where(fits, op.left_shift(data, amount), node.number(0))
    shifted = op.right_shift(data, amount)
    return op.where(fits, shifted, node.number(0)) if "uint" in node.dtype() else shifted


def _is_inf(node: Node) -> Any:
    signs = [s for s, name in ((1, "positive"), (-1, "negative")) if node.get(f"detect_{name}", 1)]
    if len(signs) == 2:
        return node.stock()
    return op.equal(node[0], node.number(signs[0] * np.inf if signs else np.nan))


def _in_float64(compute: Callable[[Any], Any]) -> Callable[[Node], Any]:
    def convert(node: Node) -> Any:
        dtype = node.dtype()
        return node.compute(
            node.shape(), lambda i, x: compute(x(*i).astype("float64")).astype(dtype), node[0]
        )

    return convert


def _expm1(x: Any) -> Any:
    return tirx.Select(
        tirx.abs(x) < 1.0, tirx.tanh(x * 0.5) * (tirx.exp(x) + 1.0), tirx.exp(x) - 1.0
    )


def _float32_only(node: Node) -> Any:
    """TVM's converter has float32 constants."""
    return node.stock() if node.dtype() == "float32" else None


def _dropout(node: Node) -> Any:
    is_training = node.fixed("training_mode", 2, [False])[0] or not node.get("is_test", 1)
    if is_training and node.fixed("ratio", 1, [0.5])[0]:
        raise SchedlibError("training_mode drops at random, which is not supported")
    if not node.wants(1):
        return node.stock(node[0])
    dtype = "bool" if node.opset >= 10 else node.dtype()
    return [node[0], op.ones(relax.ShapeExpr(node.shape()), dtype)]


def _of_constants(node: Node) -> Any:
    """A size may pass through a float, as in a scale factor."""
    if not is_constant(node.values[0]):
        return node.stock()
    return node.number(getattr(np, node.proto.op_type.lower())(constant(node.values[0])))


_BROADCASTING = """Add And BitwiseAnd BitwiseOr BitwiseXor Div Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mul Or Sub Sum Where Xor""".split()  # noqa: SIM905
CONVERTERS = {
    **dict.fromkeys(_BROADCASTING, _broadcasting),
    **dict.fromkeys(("Elu", "Selu", "ThresholdedRelu"), _float32_only),
    **dict.fromkeys(("Ceil", "Floor", "Sqrt"), _of_constants),
    "BitShift": _bit_shift,
    "Dropout": _dropout,
    "Equal": _equal,
    "Expm1": _in_float64(_expm1),
    "Gemm": _gemm,
    "IsInf": _is_inf,
    "Log1p": _in_float64(tirx.log1p),
    "MatMul": _matmul,
    "Mod": in_float32(_mod),
    "Pow": _power,
}
