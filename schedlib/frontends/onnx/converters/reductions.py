"""Reductions, scans and norms."""

from typing import Any

from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.extents import product
from schedlib.frontends.onnx.converters.arithmetic import in_float32
from schedlib.frontends.onnx.converters.types import checked_type
from schedlib.frontends.onnx.node import Node, converts
from schedlib.frontends.operators.norms import moments, standardized
from schedlib.frontends.operators.reductions import log_sum_exp, ranks, reduce, scan

_SORTED = ("float16", "float32", "float64", "int32", "int64")
# What is done to each term of a sum, and then to the total.
_SUMS = {
    "ReduceL1": (op.abs, None),
    "ReduceL2": (lambda x: x * x, op.sqrt),
    "ReduceLogSum": (None, op.log),
    "ReduceSumSquare": (lambda x: x * x, None),
}


def _axes(node: Node) -> tuple[list[int], bool]:
    """And whether they are kept."""
    given = [node.axis(axis) for axis in node.fixed("axes", 1, [])]
    every = [] if node.get("noop_with_empty_axes", 0) else list(range(len(node.shape())))
    return given or every, bool(node.get("keepdims", 1))


@converts("ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
def _reduce(node: Node) -> Any:
    return reduce(node, node.name.removeprefix("reduce"), node[0], *_axes(node))


@converts(" ".join(_SUMS))
def _sum_of_terms(node: Node) -> Any:
    (before, after), axes = _SUMS[node.proto.op_type], _axes(node)
    if not axes[0] and after is op.sqrt:
        return op.abs(node[0])
    x = _real(node) if after else node.widened(node[0])
    total = reduce(node, "sum", before(x) if before else x, *axes)
    return node.cast(after(total) if after else total, node.dtype())


@converts("ReduceLogSumExp")
def _log_sum_exp(node: Node) -> Any:
    return node.cast(log_sum_exp(node, _real(node), *_axes(node)), node.dtype())


def _real(node: Node) -> Any:
    return node.widened(node[0]) if "float" in node.dtype() else node.cast(node[0], "float64")


@converts("CumProd CumSum")
def _scan(node: Node) -> Any:
    options = (bool(node.get(name, 0)) for name in ("exclusive", "reverse"))
    return scan(node.name, node[0], node.axis(node.fixed("axis", 1)[0]), *options)


@converts("TopK")
def _top_k(node: Node) -> Any:
    axis, (count,) = (
        node.axis(node.get("axis", -1)),
        node.sizes("k", 1) if node.opset > 9 else [node.get("k")],
    )
    if not isinstance(count, int) or node.dtype() not in _SORTED:
        node.get("sorted")
        count = node.extents.named([count])[0] if node.is_from_data(1) else count
        return ranks(node, node[0], axis, bool(node.get("largest", 1)), 0, count)
    node.extents.assume_at_most(count, node.shape()[axis])
    return node.stock(sorted=None if node.choice("sorted", 1, 0) == 0 else 1)


@converts("Unique")
def _unique(node: Node) -> Any:
    """TVM's gives the inverse indices in the input's shape, and then expects a vector."""
    if node.get("axis") is None and len(node.shape()) != 1:
        return node.stock(node.reshape(node[0], [product(node.shape())]))
    return node.stock()


@converts("LpNormalization")
@in_float32
def _lp_normalization(node: Node) -> Any:
    x, axis = node[0], node.axis(node.get("axis", -1))
    if node.choice("p", 2, 1) == 1:
        norm = op.sum(op.abs(x), axis, keepdims=True)
    else:
        norm = op.sqrt(op.sum(x * x, axis, keepdims=True))
    return op.where(op.equal(norm, node.number(0)), node.number(0), x / norm)


@converts("LayerNormalization")
def _layer_norm(node: Node) -> Any:
    axis, shape = node.axis(node.get("axis", -1)), node.shape()
    stash = checked_type(node.choice("stash_type", 1, 11))
    affine = [node.shape(position) for position in (1, 2) if node.has(position)]
    is_whole = all(
        len(own) == len(shape) - axis and all(map(node.extents.equal, own, shape[axis:]))
        for own in affine
    )
    if is_whole and not node.wants(1, 2) and stash in ("float32", node.dtype()):
        return node.stock()
    x = op.astype(node[0], "float64" if node.dtype() == "float64" else stash)
    y, mean, inverse = standardized(node, x, range(axis, len(shape)), node.get("epsilon", 1e-5))
    y = node.apply("Mul", op.astype(y, node.dtype()), node[1])
    y = node.apply("Add", y, node[2]) if node.has(2) else y
    return [y, op.astype(mean, stash), op.astype(inverse, stash)]


@converts("RMSNormalization")
def _rms_norm(node: Node) -> Any:
    tail, scale = node.shape()[node.axis(node.get("axis", -1)) :], node.shape(1)
    is_whole = len(tail) == len(scale) and all(map(node.extents.equal, tail, scale))
    return node.stock() if is_whole and node.dtype(0) == node.dtype(1) else None


@converts("GroupNormalization")
def _group_norm(node: Node) -> Any:
    return node.stock() if node.get("stash_type", 1) == 1 else None


@converts("MeanVarianceNormalization")
@in_float32
def _mean_variance_norm(node: Node) -> Any:
    """TVM's and the standard's both take E[x²] − E[x]², and TVM's divides 0 by 0."""
    _, centred, variance = moments(node, node[0], node.get("axes", (0, 2, 3)))
    return centred / (op.sqrt(variance) + node.number(node.get("epsilon", 1e-9)))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Any:
    if node.opset < 14 and (node.wants(1, 2, 3, 4) or not node.get("is_test", 1)):
        raise SchedlibError("its training mode is supported from opset 14")
    if not node.get("training_mode", 0):
        return node.stock()
    rank, momentum = len(node.shape()), node.get("momentum", 0.9)
    wide = "float64" if node.dtype() == "float64" else "float32"
    x, scale, shift = (node.builder.emit(op.astype(node[position], wide)) for position in range(3))
    axes, along = [0, *range(2, rank)], [node.shape()[1]] + [1] * (rank - 2)
    mean = node.builder.emit(op.mean(x, axes))
    centred = node.builder.emit(x - node.reshape(mean, along))
    variance = node.builder.emit(op.mean(op.square(centred), axes))
    factor = scale * op.rsqrt(variance + node.number(node.get("epsilon", 1e-5), wide))
    y = centred * node.reshape(factor, along) + node.reshape(shift, along)
    old, new = (node.number(share, node.dtype(3)) for share in (momentum, 1 - momentum))
    running = [
        node[p] * old + op.astype(now, node.dtype(3)) * new for p, now in ((3, mean), (4, variance))
    ]
    return [node.builder.emit(each) for each in (op.astype(y, node.dtype()), *running)]


converts("InstanceNormalization")(in_float32(Node.stock))
