"""Reductions, scans and norms."""

from typing import Any

import numpy as np
from tvm import relax, te, tirx

from schedlib.base.errors import SchedlibError
from schedlib.frontends.onnx.extents import product
from schedlib.frontends.onnx.node import Node
from schedlib.frontends.onnx.operators.arithmetic import in_float32
from schedlib.frontends.onnx.operators.types import checked_type

op = relax.op

# What a reduction over no axes still does to each element.
_OF_ONE = {
    "ReduceL1": op.abs,
    "ReduceL2": op.abs,
    "ReduceLogSum": op.log,
    "ReduceSumSquare": op.square,
}
_SORTED = ("float16", "float32", "float64", "int32", "int64")
_OF_NONE = {
    "ReduceL1": 0,
    "ReduceL2": 0,
    "ReduceLogSum": -np.inf,
    "ReduceLogSumExp": -np.inf,
    "ReduceMax": -np.inf,
    "ReduceMean": np.nan,
    "ReduceMin": np.inf,
    "ReduceProd": 1,
    "ReduceSum": 0,
    "ReduceSumSquare": 0,
}


def _reduce(node: Node) -> Any:
    name, shape, dtype = node.proto.op_type, node.shape(), node.dtype()
    given, keeps = node.fixed("axes", 1, []), node.get("keepdims", 1)
    if (node.get("noop_with_empty_axes", 0) and not given) or not shape:
        return _OF_ONE[name](node[0]) if name in _OF_ONE else node[0]
    axes = [node.axis(axis) for axis in given] or list(range(len(shape)))
    if any(node.extents.equal(shape[axis], 0) for axis in axes):
        value = _OF_NONE[name]
        if "float" not in dtype and not np.isfinite(value):
            ends = (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            value = 0 if np.isnan(value) else ends[value > 0]
        kept = [1 if d in axes else e for d, e in enumerate(shape) if keeps or d not in axes]
        return node.apply("Expand", node.number(value), kept)
    operands = [node.number(given, "int64")] if node.has(1) else []
    if dtype == "bool":
        narrow = node.builder.normalize(op.astype(node[0], "uint8"))
        return op.astype(node.stock(narrow, *operands), "bool")
    if "int" in dtype and name in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        wide = node.builder.normalize(op.astype(node[0], "float64"))
        return op.astype(node.stock(wide, *operands), dtype)
    if "float" in dtype and name in ("ReduceMax", "ReduceMin"):
        return _extreme(node, axes, keeps)
    if "float16" in dtype:  # Its partial sums would be rounded, or overflow.
        wide = node.builder.normalize(op.astype(node[0], "float32"))
        return op.astype(node.stock(wide, *operands, axes=tuple(given) or None), dtype)
    return node.stock(node[0], *operands, axes=tuple(given) or None)


def _extreme(node: Node, axes: list[int], keeps: bool) -> Any:
    """TVM's starts from the largest finite number, and so never gives an infinity."""
    name, shape = node.proto.op_type, node.shape()
    start = tirx.const(_OF_NONE[name], node.dtype())
    pick = tirx.max if name == "ReduceMax" else tirx.min
    reducer = te.comm_reducer(lambda a, b: pick(a, b), lambda _: start)
    kept = [d for d in range(len(shape)) if keeps or d not in axes]

    def element(index: list[Any], x: Any) -> Any:
        over = {d: te.reduce_axis((0, x.shape[d]), "k") for d in sorted(axes)}
        at = dict(zip(kept, index, strict=True)) | over
        return reducer(x(*(at[d] for d in range(len(shape)))), [*over.values()])

    return node.compute([1 if d in axes else shape[d] for d in kept], element, node[0])


def _cumulative_product(node: Node) -> Any:
    axis = node.axis(node.fixed("axis", 1)[0])
    flip = (lambda x: op.flip(x, axis)) if node.get("reverse", 0) else (lambda x: x)
    return flip(op.cumprod(flip(node[0]), axis, exclusive=bool(node.get("exclusive", 0))))


def _cumulative_sum(node: Node) -> Any:
    node.fixed("axis", 1)
    return node.stock()


def _top_k(node: Node) -> Any:
    node.extents.assume_at_most(node.fixed("k", 1)[0], node.shape()[node.get("axis", -1)])
    if node.dtype() not in _SORTED:
        raise SchedlibError(f"it does not take the type {node.dtype()}")
    return node.stock(sorted=None if node.choice("sorted", 1, 0) == 0 else 1)


def _unique(node: Node) -> Any:
    """TVM's gives the inverse indices in the input's shape, and then expects a vector."""
    if node.get("axis") is None and len(node.shape()) != 1:
        return node.stock(node.reshape(node[0], [product(node.shape())]))
    return node.stock()


def _lp_normalization(node: Node) -> Any:
    x, axis = node[0], node.axis(node.get("axis", -1))
    if node.choice("p", 2, 1) == 1:
        norm = op.sum(op.abs(x), axis, keepdims=True)
    else:
        norm = op.sqrt(op.sum(x * x, axis, keepdims=True))
    return op.where(op.equal(norm, node.number(0)), node.number(0), x / norm)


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
    # The standard's body takes E[x²] − E[x]², which cancels.
    wide = "float64" if node.dtype() == "float64" else stash
    x, axes = op.astype(node[0], wide), list(range(axis, len(shape)))
    mean = op.mean(x, axes, keepdims=True)
    centred = node.builder.emit(x - mean)
    variance = op.mean(op.square(centred), axes, keepdims=True)
    inverse = op.rsqrt(variance + node.number(node.get("epsilon", 1e-5), wide))
    y = node.apply("Mul", op.astype(centred * inverse, node.dtype()), node[1])
    y = node.apply("Add", y, node[2]) if node.has(2) else y
    return [y, op.astype(mean, stash), op.astype(inverse, stash)]


def _rms_norm(node: Node) -> Any:
    tail, scale = node.shape()[node.axis(node.get("axis", -1)) :], node.shape(1)
    is_whole = len(tail) == len(scale) and all(map(node.extents.equal, tail, scale))
    return node.stock() if is_whole and node.dtype(0) == node.dtype(1) else None


def _group_norm(node: Node) -> Any:
    return node.stock() if node.get("stash_type", 1) == 1 else None


def _mean_variance_norm(node: Node) -> Any:
    """TVM's and the standard's both take E[x²] − E[x]², and TVM's divides 0 by 0."""
    axes = list(node.get("axes", (0, 2, 3)))
    centred = node.builder.emit(node[0] - op.mean(node[0], axes, keepdims=True))
    deviation = op.sqrt(op.mean(op.square(centred), axes, keepdims=True))
    return centred / (deviation + node.number(node.get("epsilon", 1e-9)))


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


CONVERTERS = {
    **dict.fromkeys(_OF_NONE, _reduce),
    "BatchNormalization": _batch_norm,
    "CumProd": _cumulative_product,
    "CumSum": _cumulative_sum,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": in_float32(Node.stock),
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
    "TopK": _top_k,
    "Unique": _unique,
}
